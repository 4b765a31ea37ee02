"""The plots show the model's own numbers, and users' names as typed."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crda_numba import CRDA0, crda
from msvm_crda_extras import CRDAClassifier, MSVMClassifier, MSVMClassifierCV, plots
from msvm_numba import msvm_fit
from tests.calls import frame
from tests.strategies import blobs

plt.switch_backend("Agg")
NAMES = np.array([r"$\notmath$ cost", r"C:\new", "_hidden"])
X, codes = blobs(60, 30, 3, 0.4)
y = NAMES[codes]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn(ax, texts):
    ax.figure.canvas.draw()  # fails on a name that is read as mathematics
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    return [text.get_text() for text in texts]


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.parametrize(
    "fitter", [msvm_fit, MSVMClassifier().fit, MSVMClassifierCV({"lmd": [0.1]}).fit]
)
def test_simplex(K, fitter):
    labels = NAMES[codes % K]
    model = fitter(X, labels)
    fit = getattr(getattr(model, "best_estimator_", model), "result_", model)
    ax = plots.simplex(model, X, labels)
    assert drawn(ax, ax.get_legend().get_texts())[:K] == NAMES[:K].tolist()
    for k, region in enumerate(ax.patches):
        filled = ax.collections[2 * k + 1].get_offsets()
        assert_allclose(filled[:, : K - 1], (X @ fit.W + fit.t)[fit.support & (codes % K == k)])
        everyone = np.c_[X @ fit.W + fit.t, np.arange(60)][:, :2]
        assert_array_equal(region.get_path().contains_points(everyone), fit.predict(X) == NAMES[k])


@pytest.mark.parametrize("solver", ["auto", "im"])
def test_convergence(solver):
    fits = msvm_fit(X, y, solver=solver, lambda_=0.01, epsilon=1e-6), msvm_fit(X, y)
    given = plt.subplots()[1]
    assert plots.convergence(*fits, labels=NAMES[::2], ax=given) is given
    assert drawn(given, given.get_legend().get_texts()) == NAMES[::2].tolist()
    assert_array_equal(given.lines[0].get_ydata(), fits[0].history)


def test_cv_error():
    model = CRDAClassifier().fit(X, y)
    ax = plots.cv_error(model)
    assert drawn(ax, ax.get_legend().get_texts())[-1] == f"chosen: K = {model.K_}, q = {model.q_}"
    assert_array_equal([line.get_ydata() for line in ax.lines[:4]], model.result_.cverr.T)
    assert ax.lines[4].get_xydata().tolist() == [[model.K_, model.result_.cverr.min()]]


def test_top_features():
    table, result = frame(X).add_suffix(r" $\x$"), crda(X.T, y, kgrid=25)
    for ax in (
        plots.top_features(result, table.columns),
        plots.top_features(crda(table.T, y, kgrid=25)),
        plots.top_features(CRDAClassifier(25).fit(table, y)),
    ):
        assert drawn(ax, ax.get_yticklabels()) == table.columns[result.Ind[:20]].tolist()
        assert drawn(ax, ax.get_xticklabels()) == NAMES.tolist()
        assert_allclose(ax.images[0].get_array(), result.B[result.Ind[:20]])
    assert len(plots.top_features(CRDA0(None, X.T, y, 3)).get_yticklabels()) == 3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: plots.simplex(msvm_fit(X, np.arange(60) % 4), X, y), "two or three"),
        (lambda: plots.simplex(msvm_fit(X, y), X, codes), "one of the labels"),
        (lambda: plots.convergence(), "at least one fit"),
        (lambda: plots.convergence(MSVMClassifier()), "fitted estimator"),
        (lambda: plots.cv_error(crda(X.T, y, q=2, kgrid=3)), "no search"),
        (lambda: plots.top_features(crda(X.T, y), ["a"]), "1 entries.* 30"),
        (lambda: plots.top_features(crda(X.T, y), count=0), "count"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
