"""One problem has one answer, and awkward data still get it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, sparse
from sklearn.datasets import load_wine
from sklearn.preprocessing import minmax_scale

from msvm_numba import group_weights, msvm_fit
from tests import naive
from tests.strategies import Problem, blobs, points, problems, same, solve, stacked


def test_wine_gets_the_same_labels_in_any_form_and_order():
    X, y = load_wine(return_X_y=True)
    X, rho = minmax_scale(X), group_weights(y)
    forms = (X, y, rho), (sparse.csr_array(X), y, rho), (X[::-1], y[::-1], rho[::-1])
    labels = [msvm_fit(a, b, rho=c, lambda_=1, kappa=-0.9).predict(X) for a, b, c in forms]
    assert_array_equal(labels, [labels[0]] * 3)
    assert np.sum(labels[0] == y) == 163


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("shape", [(60, 3), (60, 300)], ids=["tall", "wide"])
def test_a_free_intercept_maps_the_weighted_mean_to_the_centre(form, shape):
    X, y = blobs(*shape, K=4)
    y[:9] = 0
    X, rho = X * (X > 0), group_weights(y)
    seedV = np.random.default_rng(0).normal(size=(X.shape[1] + 1, 3)) / 100
    fit = msvm_fit(form(X), y, rho=rho, lambda_=1e3, kappa=-0.9, seedV=seedV)
    assert_allclose(np.average(X, axis=0, weights=rho) @ fit.W + fit.t, 0, atol=1e-12)


@given(st.data(), problems(lambdas=st.floats(0.1, 1e3), kappas=st.floats(-0.9, 1)))
def test_the_intercept_does_not_depend_on_the_start(data, problem):
    """Equal weights and a strong penalty often leave the loss flat in the intercept."""
    problem = problem._replace(p=1.0, rho=np.minimum(np.ceil(problem.rho), 1))
    cold = solve(problem, epsilon=0)
    warm = solve(problem, epsilon=0, seedV=data.draw(points(problem)))
    assert_allclose(warm.t, cold.t, atol=1e-4)


def test_a_confined_intercept_is_the_nearest_of_the_best():
    X, y = blobs(40, 2, 4)
    problem = Problem(X, y, 1.0 * (y < 3), 1.0, 0.5, 0.1)  # the last class has no weight
    fit = solve(problem)
    mean = np.average(X, axis=0, weights=problem.rho) @ fit.W

    def spare(t):
        return 1e3 * (fit.loss + 1e-10 - naive.loss(*problem.naive, np.vstack([t, fit.W])))

    limit = {"type": "ineq", "fun": spare}
    best = optimize.minimize(lambda t: np.sum((mean + t) ** 2), fit.t + 0.1, constraints=limit)
    assert_allclose(fit.t, best.x, atol=1e-3)


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_bootstrap_sample_costs_what_its_distinct_rows_do(form):
    X, y = blobs(150, 200, 10, 0.1)
    rows = np.random.default_rng(0).integers(150, size=450)
    drawn = msvm_fit(form(X[rows]), y[rows], lambda_=1e-5)
    merged = msvm_fit(form(X), y, rho=np.bincount(rows, minlength=150) / 3, lambda_=1e-5)
    assert drawn.loss == same(merged.loss)
    assert drawn.n_iter <= merged.n_iter + 3
    assert_array_equal(drawn.support, merged.support[rows])


def test_rows_that_differ_only_beside_a_huge_feature_are_not_merged():
    X, y = blobs(20, 30, 2)
    problem = Problem(X, y, np.ones(20), 1.0, 0.5, 0.1)
    assert solve(problem._replace(X=np.c_[X, np.full(20, 1e30)])).loss == same(solve(problem).loss)


@pytest.mark.compiled
@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("shape", [(360, 8, 6), (400, 9, 5)])
def test_features_with_very_heavy_tails(shape, seed):
    X, y = blobs(*shape, 2.0, seed)
    problem = Problem(np.exp(2 * X), y, np.ones(y.size), 1.0, 0.5, 1e-5)
    fit = solve(problem, max_iter=1000)
    assert fit.loss == same(solve(problem._replace(X=problem.X[::-1], y=y[::-1])).loss)


@pytest.mark.compiled
def test_columns_in_units_of_all_sizes():
    X, y = blobs(400, 160, 10, 0.15)
    X *= 10 ** np.random.default_rng(0).uniform(-2, 5, 160)
    problem = Problem(X, y, np.ones(400), 1.0, 0.5, 0.125)
    fit = solve(problem, max_iter=500)
    assert fit.loss == same(solve(problem, seedV=0.5 * stacked(fit)).loss)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_hard_margin_has_its_support(form):
    X, y = blobs(20, 200, 3, 0.5)
    fit = msvm_fit(form(1e3 * X), y, lambda_=1e-8)
    assert fit.support.any()
    assert_array_equal(fit.support, msvm_fit(X, y, lambda_=1e-4).support)


@pytest.mark.parametrize("seed", range(40))
def test_classes_without_weight_leave_the_intercept_in_bounds(seed):
    """The loss is flat far along their intercepts, where float64 would lose the margins."""
    X, y = blobs(7, 3, 4, seed=seed)
    rho = np.where(y < 2, 10 ** np.random.default_rng(seed).uniform(-3, 3, 7), 0)
    assert abs(solve(Problem(X, y, rho, 2.0, 100.0, 8.0), max_iter=300).t).max() < 1e4


def two_classes(m):
    """Return 300 Gaussian rows whose classes are 4 apart in feature 0. Row 1 is of the high one."""
    X, y = np.random.default_rng(0).normal(size=(300, m)), np.arange(300) % 2
    X[:, 0] += 4 * y
    return X, y


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("fill", [1e8, 1e12, 1e20, 9.97e36])
@pytest.mark.parametrize("m", [5, 200, 400])
def test_a_fill_value_on_its_right_side_changes_nothing(m, fill, form):
    X, y = two_classes(m)
    least = msvm_fit(X, y, rho=np.arange(300) != 1).loss
    X[1, 0] = fill
    assert msvm_fit(form(X), y).loss == same(least)


@pytest.mark.compiled
@pytest.mark.parametrize("m", [5, 200])
def test_huge_values_that_defeat_the_solver_are_named(m):
    X, y = two_classes(m)
    X[1, 3] = -1e20
    X[:, 3] += 4 * y
    with pytest.warns(RuntimeWarning, match="column 3 spans 1e\\+20"):
        assert not msvm_fit(X, y).converged


@pytest.mark.compiled
@pytest.mark.parametrize("unit", [1e6, 1e9, 1e12])
@pytest.mark.parametrize("m", [5, 200, 400])
def test_large_and_nearly_equal_columns_give_the_optimum(m, unit):
    X, y = two_classes(m)
    X[:, 1] *= unit
    X[:, 0] += X[:, 1]
    turned = np.c_[(X[:, 0] - X[:, 1]) / np.sqrt(2), (X[:, 0] + X[:, 1]) / np.sqrt(2), X[:, 2:]]
    fit = msvm_fit(X, y, max_iter=50)
    assert fit.converged
    assert fit.loss == pytest.approx(msvm_fit(turned, y).loss, 1e-15 * unit + 1e-8)


@pytest.mark.parametrize("seed", [178, 213, 256, 265, 334])
def test_rows_that_are_equal_but_for_rounding_reach_a_hard_margin(seed):
    rng = np.random.default_rng(seed)
    X, y = np.zeros((15, 30)), np.arange(15) % 3
    X[rng.integers(15, size=4), rng.integers(30, size=4)] = rng.integers(-10, 11, 4)
    X += (8 * rng.integers(-1, 2, (3, 30)) * (rng.random((3, 30)) < 0.2))[y]
    problem = Problem(X, y, np.ones(15), 1.0, -0.999, 2e-6)
    moved = X @ np.linalg.qr(rng.normal(size=(30, 30)))[0] + 200 * rng.normal(size=30)
    assert solve(problem._replace(X=moved)).loss == same(solve(problem).loss)


@pytest.mark.compiled
def test_sparse_data_with_a_start_and_an_end_time():
    rng = np.random.default_rng(0)
    y, words = rng.integers(4, size=600), sparse.random(600, 1500, 0.01, random_state=0)
    start, length = 1.7e9 + rng.uniform(0, 3e7, 600), rng.uniform(0, 100, 600)
    times, turned = np.c_[start, start + length], np.c_[2 * start + length, length] / np.sqrt(2)
    X = sparse.hstack([words, times], "csr")
    fit = msvm_fit(X, y, max_iter=50)
    assert fit.loss == pytest.approx(msvm_fit(sparse.hstack([words, turned]), y).loss, rel=1e-7)
    errors = naive.loss(X @ fit.W + fit.t, y, 1, 1.0, 0.5, 0, np.eye(3))
    assert fit.loss == pytest.approx(errors + np.sum(fit.W**2) / 1200, rel=1e-7)


@pytest.mark.parametrize("p", [1.0, 1.5])
@pytest.mark.parametrize("heavy", [116, 118, 121])
@pytest.mark.parametrize("exponent", [-16, -18, -20])
def test_a_class_without_weight_does_not_block_convergence(p, heavy, exponent):
    X, y, rho = np.zeros((14, 1)), np.arange(14) % 3, np.zeros(14)
    X[0], rho[:4] = 4, [heavy, 0, 0.125, 3]
    fit = solve(Problem(X, y, rho, p, -0.999, 2.0**exponent))
    assert fit.converged
    # Rows 2 and 3 conflict, so their depths add up to 2, and the lighter row takes nearly all.
    assert fit.loss == pytest.approx(0.125 / 14 * (2 - 0.0005 * (1 + 0.125 / 3)), rel=1e-8)
