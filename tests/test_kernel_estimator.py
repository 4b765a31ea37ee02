"""`MSVMClassifier` with a kernel: its forms, its attributes and its size."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import additive_chi2_kernel, pairwise_kernels

from msvm_crda_extras import MSVMClassifier, MSVMClassifierCV, _gaussian
from tests import naive
from tests.memory import peak
from tests.strategies import blobs

X, y = blobs(300, 4, 3)
SETTINGS = {"gamma": 0.3, "coef0": 1.0, "degree": 2}


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ["rbf", "poly", "sigmoid"])
def test_a_name_a_callable_and_a_matrix_give_one_model(name, form):
    function = partial(pairwise_kernels, metric=name, filter_params=True, **SETTINGS)
    matrix, w = function(X, X[:200]), np.arange(200) % 3
    scores = [
        MSVMClassifier(kernel=kernel, lmd=1e-4, epsilon=0, **SETTINGS)
        .fit(form(table[:200]), y[:200], w)
        .decision_function(form(table))
        for kernel, table in ((name, X), (function, X), ("precomputed", matrix))
    ]
    assert_allclose(scores[1:], [scores[0]] * 2, atol=1e-4)


@pytest.mark.parametrize("K", [2, 3])
def test_the_support_vectors_alone_give_the_scores(K):
    X, y = blobs(600, 4, K, 2.0)
    model = MSVMClassifier(kernel="rbf", gamma=0.3).fit(X, y)
    values = pairwise_kernels(X, model.support_vectors_, "rbf", gamma=0.3)
    scores = values @ model.dual_coef_.T + model.intercept_
    assert_allclose(scores.squeeze(), model.decision_function(X), atol=1e-10)
    assert_array_equal(model.support_vectors_, X[model.support_])
    assert_array_equal(model.n_support_, np.bincount(y[model.support_]))
    assert len(pickle.dumps(model)) < 70 * model.support_.size + 4000 < X.nbytes


def shared_letters(A, B):
    return np.array([[len(set(a) & set(b)) for b in B] for a in A])


BITS = X > 0
WORDS = ["".join(np.array([*"abcd"])[row]) for row in BITS]
AS_GIVEN = {
    "booleans": (BITS, lambda A, B: (A[:, None] & B).sum(axis=2)),
    "csr_matrix": (sparse.csr_matrix(BITS * 1.0), lambda A, B: A * B.T),
    "strings": (WORDS, shared_letters),
    "Series": (pd.Series(WORDS, index=np.arange(300)[::-1]), shared_letters),
    "ragged lists": ([list(word) for word in WORDS], shared_letters),
    "DataFrame": (pd.DataFrame({"w": WORDS}), lambda A, B: shared_letters(A["w"], B["w"])),
}


@pytest.mark.parametrize(("samples", "kernel"), AS_GIVEN.values(), ids=AS_GIVEN)
def test_a_callable_gets_the_samples_as_given(samples, kernel):
    w, options = np.arange(300) % 3, {"lmd": 0.01, "epsilon": 0}
    expected = MSVMClassifier(**options).fit(BITS, y, w).decision_function(BITS)
    grid = {name: [value] for name, value in options.items()} | {"kernel": [kernel]}
    for model in MSVMClassifier(kernel=kernel, **options), MSVMClassifierCV(grid, cv=2):
        assert_allclose(model.fit(samples, y, w).decision_function(samples), expected, atol=1e-4)
        assert_array_equal(model.predict(samples[1:]), model.predict(samples)[1:])


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("kernel", ["rbf", "poly", "precomputed"])
def test_long_double_gives_the_float64_result(kernel, form):
    table = X[:60] @ X[:60].T if kernel == "precomputed" else X[:60]
    long, plain = (
        MSVMClassifier(kernel=kernel).fit(data, y[:60]).decision_function(data)
        for data in (form(table.astype(np.longdouble)), form(table))
    )
    assert_array_equal(long, plain)


def test_the_fitted_gamma():
    model = MSVMClassifier(kernel="rbf", gamma_factor=2).fit(X, y)
    assert model.gamma_ == pytest.approx(2 / (4 * X.var()))
    same = MSVMClassifier(kernel="rbf", gamma=model.gamma_).fit(X, y)
    assert_array_equal(same.decision_function(X), model.decision_function(X))
    assert not hasattr(MSVMClassifier().fit(X, y), "gamma_")


def test_a_small_feature_beside_a_large_one_keeps_its_signal():
    rng = np.random.default_rng(0)
    y = np.arange(40) % 2
    X = np.c_[2 * y - 1 + rng.normal(size=40) / 10, 1e4 * (1 + rng.normal(size=40) / 10)]
    explicit = np.c_[X**2, np.sqrt(2) * X.prod(axis=1)]
    model = MSVMClassifier(kernel="poly", degree=2, gamma=1).fit(X, y)
    assert model.score(X, y) == MSVMClassifier().fit(explicit, y).score(explicit, y) == 1


def test_distances_stay_exact_in_a_huge_unit():
    far = X + 1e8 * (np.arange(300) % 2)[:, None]
    matrix = np.exp(-0.3 * cdist(far, far, "sqeuclidean"))
    expected = (
        MSVMClassifier(kernel="precomputed", epsilon=0).fit(matrix, y).decision_function(matrix)
    )
    model = MSVMClassifier(kernel="rbf", gamma=0.3, epsilon=0).fit(far, y)
    assert_allclose(model.decision_function(far), expected, atol=1e-3)


def test_a_warm_start_saves_work_and_survives_other_data():
    model = MSVMClassifier(kernel="rbf", lmd=1e-3, epsilon=1e-10, warm_start=True)
    assert model.fit(X, y).n_iter_ > model.fit(X, y).n_iter_
    for data in (X[::-1], y[::-1]), (X[:99], y[:99]):
        cold = MSVMClassifier(kernel="rbf", lmd=1e-3, epsilon=1e-10).fit(*data)
        assert model.fit(*data).result_.loss == pytest.approx(cold.result_.loss, rel=1e-8)


@pytest.mark.compiled
def test_identical_samples_in_any_number():
    model = MSVMClassifier(kernel="rbf", cache_size=50).fit(
        np.zeros((3000, 1)), np.arange(3000) < 9
    )
    assert not model.predict([[0.0]])[0]


@pytest.mark.compiled
def test_memory_is_the_cache_and_a_few_tables_of_scores():
    X, y = blobs(20_000, 3, 3, 3.0)
    model = MSVMClassifier(kernel="rbf", cache_size=20).fit(X[:500], y[:500])
    assert peak(lambda: model.fit(X, y)) < 70e6
    assert peak(lambda: model.predict(X)) < 5e6


def test_verbose_shows_each_iteration(capsys):
    model = MSVMClassifier(kernel="rbf", verbose=1).fit(X, y)
    assert len(capsys.readouterr().out.splitlines()) == model.n_iter_


@pytest.mark.parametrize(("dtype", "least"), [(np.float64, 699), (np.float32, 59)])
def test_the_exponential_is_as_accurate_as_its_argument(dtype, least):
    x = -np.r_[0, np.geomspace(1e-18, least, 4001)].astype(dtype)
    found, true = np.empty((1, x.size), dtype), np.exp(x.astype(float))
    _gaussian._exponentiate(x[None], np.zeros(1, dtype), 0 * x, found, 0, 0)
    assert np.all(abs(found - true) <= 2 * np.finfo(dtype).eps * (1 - x) * true)


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("m", "cache_size"), [(4, 1000), (150, 1000), (150, 1)], ids=["cheap", "whole", "in tiles"]
)
@pytest.mark.parametrize(("epsilon", "lmd"), [(1e-6, "auto"), (1e-10, "auto"), (1e-6, 1e-6)])
def test_the_precision_of_the_values_keeps_epsilons_promise(epsilon, lmd, m, cache_size, form):
    X, y = blobs(600, m, 3, 4 / m**0.7)
    X *= 1 - 4 / m < X
    model = MSVMClassifier(kernel="rbf", epsilon=epsilon, lmd=lmd, cache_size=cache_size)
    model.set_params(gamma=1 / m).fit(form(X + 1e4 * np.eye(m)[0]), y)
    matrix = np.exp(-model.gamma_ * cdist(X, X, "sqeuclidean"))
    least = MSVMClassifier(kernel="precomputed", epsilon=0, lmd=lmd).fit(matrix, y).result_.loss
    values, W = matrix[:, model.support_], model.result_.W
    V = np.vstack([model.result_.t, W])
    loss = naive.loss(np.c_[np.ones(600), values], y, 1, model.p, model.kappa, 0, V)
    loss += model.lmd_ * np.vdot(W, values[model.support_] @ W)
    assert loss == pytest.approx(least, rel=30 * epsilon)


@pytest.mark.parametrize("fitted", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("name", ["rbf", "poly"])
def test_one_row_gets_its_scores_in_either_form(name, fitted):
    model = MSVMClassifier(kernel=name).fit(fitted(X * (X > 0) + [0, 0, 0, 5]), y)
    scores = model.decision_function(X)
    for form in np.asarray, sparse.csr_array:
        assert_allclose(model.decision_function(form(X[7:8])), scores[7:8], atol=1e-10)


@pytest.mark.compiled
def test_the_additive_chi2_kernel_keeps_only_support_vectors():
    X, y = load_digits(return_X_y=True)
    assert MSVMClassifier(kernel=additive_chi2_kernel).fit(X[:500], y[:500]).support_.size < 250


def test_a_float32_kernel_warns_only_if_its_rounding_matters():
    X, y = load_breast_cancer(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="compute it in float64"):
        MSVMClassifier(kernel=lambda A, B: A @ B.T).fit(X.astype(np.float32), y)
    X, y = load_iris(return_X_y=True)
    matrix = pairwise_kernels(X.astype(np.float32), metric="rbf")
    assert MSVMClassifier(kernel="precomputed", lmd=1e-6).fit(matrix, y).result_.converged
