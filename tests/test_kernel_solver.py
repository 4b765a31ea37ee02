"""`msvm_kernel_path` solves the same problem as a linear fit to a kernel's features."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer

import msvm_numba
from msvm_numba import msvm_fit, msvm_kernel_path
from tests import naive
from tests.strategies import blobs, problems, same, solve, stacked

moderate = problems(lambdas=st.floats(-14, 8).map(lambda exponent: 2.0**exponent))


def blocks(matrix):
    return lambda rows, columns: matrix[np.ix_(rows, columns)]


def rbf(X):
    return np.exp(-cdist(X, X, "sqeuclidean") / X.shape[1])


def fit_kernel(matrix, problem, **more):
    options = problem.options
    lambdas = [options.pop("lambda_")]
    with mock.patch.object(msvm_numba, "_HANDFUL", 10):  # so that most problems start by ascent
        return msvm_kernel_path(blocks(matrix), problem.y, lambdas, **options, **more)[0]


def within_rounding(loss, matrix, fit):
    """Allow for the rounding of the kernel's values, which large coefficients magnify."""
    rounding = 1e-15 * (abs(matrix) @ abs(fit.W)).max()
    return pytest.approx(loss, rel=2e-8 + 100 * rounding, abs=1e-20)


@given(moderate)
def test_a_linear_kernel_gives_the_linear_fit(problem):
    matrix = problem.X @ problem.X.T
    fit = fit_kernel(matrix, problem)
    assert fit.converged
    least = within_rounding(solve(problem).loss, matrix, fit)
    assert fit.loss == least
    assert naive.loss(*problem.naive, np.vstack([fit.t, problem.X.T @ fit.W])) == least


@given(moderate)
def test_a_polynomial_kernel_gives_the_fit_to_its_features(problem):
    Z = problem.Z[:, :6] / 3
    matrix = (Z @ Z.T) ** 2
    fit = fit_kernel(matrix, problem)
    explicit = problem._replace(X=np.einsum("ia,ib->iab", Z, Z).reshape(len(Z), -1))
    assert fit.converged
    assert fit.loss == within_rounding(solve(explicit).loss, matrix, fit)


@pytest.mark.filterwarnings("ignore:The fit did not converge")
@given(st.data(), moderate)
def test_history_is_the_true_loss(data, problem):
    matrix = rbf(problem.X)
    whole = fit_kernel(matrix, problem)
    for k in {1, data.draw(st.integers(0, whole.n_iter)), whole.n_iter}:
        fit = fit_kernel(matrix, problem, max_iter=k)
        errors = naive.loss(*problem._replace(X=matrix, lambda_=0).naive, stacked(fit))
        true = errors + problem.lambda_ * np.vdot(fit.W, matrix @ fit.W)
        assert whole.history[k] == within_rounding(true, matrix, fit)


def test_raw_features_of_very_different_sizes_keep_their_signal():
    X, y = load_breast_cancer(return_X_y=True)
    (fit,) = msvm_kernel_path(blocks(X @ X.T), y, [1e-5])
    linear = msvm_fit(X, y, lambda_=1e-5)
    assert fit.converged
    assert fit.loss == pytest.approx(linear.loss, rel=1e-4)
    assert_array_equal(fit.predict(X @ X.T), linear.predict(X))


@pytest.mark.compiled
@pytest.mark.parametrize("megabytes", [1e-6, 0.5])
@pytest.mark.parametrize(("K", "p"), [(3, 1), (3, 2), (12, 1), (12, 1.5)])
def test_the_cache_changes_nothing(megabytes, K, p, monkeypatch):
    monkeypatch.setattr(msvm_numba._KernelAscent, "has_cost_enough", lambda _: False)
    X, y = blobs(500, 4, K, 1.5)
    fit, roomy = (
        msvm_kernel_path(blocks(rbf(X)), y, [1e-4], p=p, cache_size=size)[0]
        for size in (megabytes, 99)
    )
    explicit = np.linalg.cholesky(rbf(X) + 1e-13 * np.eye(500))
    monkeypatch.undo()
    assert fit.loss == same(msvm_fit(explicit, y, p=p, lambda_=1e-4).loss)
    assert fit.loss == same(roomy.loss)
    assert_allclose(fit.decision_function(rbf(X)), roomy.decision_function(rbf(X)), atol=1e-3)


@pytest.mark.compiled
def test_most_of_the_kernel_is_never_computed():
    X, y = blobs(3000, 4, 3, 3.0)
    matrix, asked = rbf(X), np.zeros((3000, 3000), bool)

    def kernel(rows, columns):
        assert np.all(np.diff(columns) > 0)
        asked[np.ix_(rows, columns)] = True
        return matrix[np.ix_(rows, columns)]

    fits = msvm_kernel_path(kernel, y, [1e-5, 1e-4], definite=True)
    assert asked.mean() < 0.5
    assert fits[0].loss == same(msvm_kernel_path(blocks(matrix), y, [1e-5])[0].loss)


@pytest.mark.compiled
def test_turns_do_not_stall_on_classes_that_overlap_and_differ_in_size(monkeypatch):
    """The objects that are furthest off are then all of one class, which alone can hardly move."""
    monkeypatch.setattr(msvm_numba._KernelAscent, "has_cost_enough", lambda _: False)
    X, y = blobs(3000, 5, 4, 0.2)
    options = {"kappa": -0.5, "epsilon": 1e-6, "cache_size": 0.3, "max_iter": 70}
    assert msvm_kernel_path(blocks(rbf(X)), y == 0, [1 / 6000], **options)[0].converged


@pytest.mark.compiled
def test_threads_change_nothing():
    X, y = blobs(2500, 4, 3)
    kernel = blocks(rbf(X))
    one, two = (msvm_kernel_path(kernel, y, [1e-4], n_threads=count)[0] for count in (1, 2))
    assert_array_equal(stacked(one), stacked(two))


@given(moderate)
def test_ascent_alone_claims_no_optimum_that_it_has_not_reached(problem):
    matrix = problem.X @ problem.X.T
    with (
        mock.patch.object(msvm_numba, "_suits_newton", return_value=False),
        mock.patch.object(msvm_numba._KernelAscent, "has_cost_enough", return_value=False),
        mock.patch("warnings.warn"),
    ):
        fit = fit_kernel(matrix, problem, max_iter=20)
    least = solve(problem).loss
    assert fit.loss == within_rounding(least, matrix, fit) or (
        fit.loss > least and not fit.converged
    )


@pytest.mark.parametrize("n", [40, 400], ids=["by Newton's method", "by ascent"])
def test_a_kernel_need_only_be_definite_once_it_is_centred(n):
    X, y = blobs(n, 4, 3, 2.0)
    (fit,) = msvm_kernel_path(blocks(-cdist(X, X, "sqeuclidean") / 2), y, [1e-2])
    linear = msvm_fit(X, y, lambda_=1e-2)
    assert fit.loss == same(linear.loss)
    assert fit.support.sum() <= linear.support.sum() < n / 2


@pytest.mark.parametrize("n", [40, 400])
def test_values_too_large_for_their_differences_give_a_warning(n):
    X, y = blobs(n, 4, 3, 2.0)
    with pytest.warns(RuntimeWarning, match="too large beside their differences"):
        (fit,) = msvm_kernel_path(blocks((X + 1e8) @ (X + 1e8).T), y, [1e-3])
    assert not fit.converged


@pytest.mark.parametrize("lambda_", [1e-3, 1e-9], ids=["by ascent", "by Newton's method"])
def test_only_objects_with_a_margin_below_one_have_coefficients(lambda_):
    X, y = blobs(150, 2, 3)
    matrix, rho = rbf(X), 1.0 * (np.arange(150) > 9)
    (fit,) = msvm_kernel_path(blocks(matrix), y, [lambda_], rho=rho)
    q, other = naive.margins(np.c_[np.ones(150), matrix], y, stacked(fit))
    assert not fit.W[~fit.support].any()
    assert not (fit.support & ~((q < 1 + 1e-3) & other).any(axis=1)).any()
    assert not fit.support[:10].any()


def test_an_indefinite_kernel_is_fitted_by_its_positive_part(monkeypatch):
    X, y = blobs(80, 4, 3)
    matrix = np.tanh(X @ X.T / 4)
    values, vectors = np.linalg.eigh(matrix)
    features = vectors * np.sqrt(values.clip(0))
    (fit,) = msvm_kernel_path(blocks(matrix), y, [1e-3])
    linear = msvm_fit(features, y, lambda_=1e-3)
    assert fit.loss == same(linear.loss)
    assert_allclose(fit.decision_function(matrix), linear.decision_function(features), atol=1e-3)
    monkeypatch.setattr(msvm_numba, "MAX_INDEFINITE_OBJECTS", 79)
    with pytest.raises(ValueError, match="negative eigenvalues, and then the limit is 79"):
        msvm_kernel_path(blocks(matrix), y, [1e-3])


@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        (blocks(np.triu(np.ones((6, 6)))), {}, "symmetric"),
        (blocks(np.full((6, 6), np.nan)), {}, "The kernel has values that are missing"),
        (lambda rows, columns: np.ones((2, 2)), {}, "shape"),
        (blocks(np.eye(6)), {"solver": "im"}, "solver='auto'"),
        (blocks(np.eye(6)), {"cache_size": 0}, "cache_size"),
    ],
)
def test_refusals(kernel, options, message):
    with pytest.raises(ValueError, match=message):
        msvm_kernel_path(kernel, [0, 1] * 3, [1.0], **options)
