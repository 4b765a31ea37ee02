"""Bad input is refused with a message that names the argument and the cause."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import crda_numba as crda
import msvm_numba as msvm
from tests.calls import clean, frame, readers

X, y, Z, V = (clean()[name] for name in ("X", "y", "Z", "V"))
# What the functions call the arguments of `clean()`
NAMES = {"Xt": "Xt?", "V": "(seedV|V|Vbar|q)", "B": "[BMq]", "lambda_": "lambda(_|s)"}


def assert_refused(name, value, cause):
    """Pass a bad value to every function that takes the argument."""
    for _, call in readers(name):
        with pytest.raises(
            (ValueError, TypeError), match=rf"\b{NAMES.get(name, name)}\b"
        ) as caught:
            call(clean() | {name: value})
        caught.match(cause)


def with_entry(array, entry, dtype=object):
    array = array.astype(dtype)
    array.flat[-1] = entry
    return array


MISSING = {
    "NaN": lambda a: with_entry(a, np.nan, float),
    "Inf": lambda a: with_entry(a, -np.inf, "float32"),
    "None": lambda a: with_entry(a, None).tolist(),
    "NA": lambda a: pd.DataFrame(with_entry(a, pd.NA)).convert_dtypes(),
    "mask": lambda a: np.ma.masked_invalid(with_entry(a, np.nan, float)),
    "hidden by a mask": lambda a: np.ma.masked_equal(a, a.flat[0]),
}
NOT_NUMBERS = {
    "text": lambda a: a.astype(str),
    "text in a list": lambda a: with_entry(a, "1.5").tolist(),
    "dates": lambda a: a.astype(int).astype("datetime64[D]"),
    "complex": lambda a: a + 0j,
}


@pytest.mark.parametrize("name", ["X", "Xt", "Z", "y", "rho", "V", "B", "folds"])
@pytest.mark.parametrize("kind", MISSING)
def test_missing_values(name, kind):
    assert_refused(name, MISSING[kind](clean()[name]), "missing")


@pytest.mark.parametrize("name", ["X", "Xt", "Z", "rho", "V", "B", "prior"])
@pytest.mark.parametrize("kind", NOT_NUMBERS)
def test_values_that_are_not_numbers(name, kind):
    assert_refused(name, NOT_NUMBERS[kind](clean()[name]), "real numbers|type")


@pytest.mark.parametrize("name", ["X", "Xt", "Z", "rho", "V", "B"])
def test_values_whose_squares_overflow(name):
    assert_refused(name, clean()[name] * 1e200, "overflow")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("X", X[:, 0], "2-D"),
        ("y", ["a"] * 23 + [np.nan], "missing"),
        ("y", pd.Series(["a"] * 23 + [None], dtype="category"), "missing"),
        ("y", ["a"] * 23 + [1], "int, str"),
        ("y", y + 0.5, "fractions|whole"),
        ("y", np.eye(3)[y - 1], "one-hot"),
        ("y", [], "empty"),
        ("rho", np.ones(5), "5 entries, but 24"),
        ("rho", np.arange(24) - 1, "non-negative"),
        ("rho", np.zeros(24), "not all zero"),
        ("folds", [0, 1], "2 entries, but 24"),
        ("folds", np.zeros(24), "two different"),
        ("prior", [1, 2], "2 entries, but 3"),
        ("prior", [1, 0, 1], "positive"),
        ("prior", "flat", "'uniform', 'estimated'"),
        ("prior", {1: 1, 2: 1}, "3 labels"),
        ("prior", {1: 1, 2: 1, 4: 1}, "3 labels"),
        *(("p", p, "1 to 2") for p in (0.99, 2.01, np.nan)),
        ("p", "1", "real numbers"),
        ("p", [1, 2], "2 entries"),
        ("p", None, "not None"),
        ("q", None, "not None"),
        *(("kappa", kappa, "greater than -1") for kappa in (-1, np.inf)),
        ("lambda_", -1, "positive"),
        *(("K", K, "whole number") for K in (0, 2.5)),
        *(("al", al, r"\[0, 1\)") for al in (1, -0.1)),
        ("al", 1 - 1e-16, "too near 1"),
        *(("q", q, "'inf', 'var' or a number") for q in (0.5, "max", -np.inf)),
    ],
)
def test_bad_arguments(name, value, cause):
    assert_refused(name, value, cause)


FIT, RESULT = msvm.msvm_fit(frame(X), y), crda.crda(frame(X).T, y)
SWAPPED = frame(X).iloc[:, [0, 2, 1, 3]]
RENAMED = frame(X).add_prefix("other ")
STEP = Z, y, None, 1, 0, 1, None, None


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: msvm.msvm_fit(X.T, y), r"\(4, 24\).*\(24,\).*objects x features.*X\.T"),
        (lambda: crda.crda(X, y), r"\(24, 4\).*\(24,\).*features x samples.*X\.T"),
        (lambda: FIT.predict(X[:, :3]), r"\(24, 3\).* 4 features"),
        (lambda: RESULT.predict(X), r"\(24, 4\).* 4 features.*Xt\.T"),
        (lambda: FIT.predict(SWAPPED), "'gene 2'.*'gene 1'"),
        (lambda: RESULT.predict(RENAMED.T), "lacks.*'gene .'"),
        (lambda: crda.CRDA0(RENAMED.T, frame(X).T, y), "lacks.*'gene .'"),
        (lambda: msvm.msvm_fit([[1, 2], [3]], [0, 1]), "X must be rectangular"),
        (lambda: crda.crda([[1, 2], [3]], [0, 1]), "X must be rectangular"),
        (lambda: msvm.msvm_fit(X, y * 0), "one class"),
        (lambda: crda.crda(X.T, y * 0), "one class"),
        (lambda: msvm.msvm_fit(sparse.csr_array(X * np.nan), y), "X has .*missing"),
        (lambda: msvm.msvm_fit(sparse.csr_array(X * 1j), y), "X must hold real"),
        (lambda: msvm.msvm_fit(X, y, seedV=V[1:]), r"seedV .*\(4, 2\).*\(5, 2\)"),
        (lambda: msvm.msvm_fit(X, y, solver="newton"), "'auto' or 'im'"),
        (lambda: msvm.msvm_fit(X, y, epsilon=-1), "epsilon"),
        (lambda: msvm.msvm_fit(X, y, lambda_=0), "lambda_ must be positive"),
        (lambda: msvm.msvmmaj(X, y, lambda_=0), "lambda_ must be positive"),
        (lambda: msvm.msvm_path(X, y, [1, 0]), "lambda_ must be positive"),
        (lambda: msvm.msvm_fit(X, y, max_iter=10**400), "max_iter"),
        (lambda: msvm.msvm_fit(X, y, max_iter=1.5), "max_iter"),
        (lambda: msvm.msvm_fit(X, y, n_threads=0), "n_threads"),
        (lambda: msvm.msvm_path(X, y, [1], lambda_=1), "no option 'lambda_'"),
        (lambda: msvm.msvm_predict(X, V[1:], V[0], ["a", "b"]), "classes has 2 entries"),
        (lambda: msvm.msvm_predict(X * 1e140, V[1:] * 1e140, V[0]), "overflow"),
        (lambda: msvm.getLoss(Z, y - 1, *STEP[2:], V), "fix_labels"),
        (lambda: msvm.getLoss(Z, y + 1, *STEP[2:], V), "4, but V is for 3"),
        (lambda: msvm.getLoss(*STEP[:5], 1e150, None, None, V * 1e100), "overflows"),
        (lambda: msvm.msvm_fit(X, y, rho=sparse.csr_array((1, 24))), "rho must be a dense"),
        (lambda: msvm.msvm_fit(X[:, :0], y), "no features"),
        (lambda: msvm.fix_labels(np.arange(1001)), "limit is 1000"),
        (lambda: crda.crda([np.arange(1001)], np.arange(1001)), "limit is 1000"),
        (lambda: msvm.msvm_fit(np.eye(2, 5001), [0, 1], solver="im"), "5000"),
        (lambda: msvm.msvm_fit(sparse.eye(1000, 2_000_000), np.arange(1000)), "100,000,000"),
        (lambda: replace(RESULT, B=RESULT.B * 1e200).predict([1e150] * 4), "scores overflow"),
        (lambda: msvm.getLoss(X, *STEP[1:], V[1:]), "column of ones"),
        (lambda: crda.crda(sparse.csr_array(X.T * 1j), y), "X must hold real"),
        (lambda: crda.crda(X.T, y, kgrid=[0, 2]), "kgrid"),
        (lambda: crda.crda(X.T, y, nfolds=1), "nfolds"),
        (lambda: crda.crda(X.T, y, nK=0), "nK"),
        (lambda: crda.crda(X.T, y, centerX="no"), "centerX"),
        (lambda: crda.crda(X.T, y, random_state=None), "random_state"),
        (lambda: crda.crda(X.T, y, folds=y > 1), "one class.*one K.*one q"),
        (lambda: crda.crda(X.T[:, :4], [0, 0, 1, 1]), "at least 4.*one K.*one q"),
        (lambda: crda.crda(np.outer([0.1, 0.7], y), y), "no variance within classes"),
        (lambda: crda.crda_regparam(np.full((3, 7), 0.1)), "no variance"),
        (lambda: crda.crda_regparam(X[:3].T), "at least 4"),
        (lambda: crda.CRDA0(X.T, X.T, y, B=RESULT.B), "together"),
        (lambda: crda.CRDA0(X.T, None, y, B=RESULT.B, M=RESULT.M.T), r"M .*\(3, 4\).*\(4, 3\)"),
        (lambda: crda.CRDA0(X.T, None, y), "only if B and M"),
        (lambda: crda.CRDA0(RENAMED.T, None, y, B=frame(X).T.iloc[:, :3], M=RESULT.M), "lacks"),
        (lambda: crda.hard_threshold(X[:, :1], q="var"), "two columns"),
    ],
)
def test_mismatches(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
