"""Fit both classifiers to Khan's tumour data, and test them on its 20 held-out samples."""

from functools import partial
from timeit import timeit

from khan import load_khan

from crda_numba import crda
from msvm_numba import msvm_fit

X, y, Xt, yt = load_khan()
print(f"Khan's tumours: {len(X)} training samples, {len(Xt)} test samples, {X.shape[1]} genes")
print("The first run compiles for a few seconds; the times below are without that.\n")

fit_svm = partial(msvm_fit, X, y)
fit = fit_svm()
print(f"GenSVM  {(fit.predict(Xt) != yt).sum()} test errors of {len(yt)}")
print(f"        loss {fit.loss:.6f}, {fit.support.sum()} support vectors")
print(f"        fitted in {timeit(fit_svm, number=1) * 1e3:.1f} ms\n")

fit_crda = partial(crda, X.T, y)  # CRDA takes features x samples, as in R
result = fit_crda()
print(f"CRDA    {(result.predict(Xt.T) != yt).sum()} test errors of {len(yt)}")
print(f"        keeps {result.K} genes; the first ten (0-based): {result.features[:10].tolist()}")
print(f"        cross-validated and fitted in {timeit(fit_crda, number=1) * 1e3:.1f} ms")
