"""Each method ends at the optimum, whatever the start and the form of the data."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import optimize, sparse

from msvm_numba import msvm_fit, msvm_path
from tests import naive
from tests.memory import peak
from tests.methods import ASCENT, AUTO, IM, NEWTON, each_method
from tests.strategies import Problem, blobs, points, same, seeds, solve, stacked


def polished(problem, V):
    """Return the least naive loss that SciPy's BFGS finds from V."""

    def loss_and_slope(flat):
        at = flat.reshape(V.shape)
        B = naive.majorizer_terms(*problem.naive[:5], at)[1]
        slope = 2 * problem.lambda_ * np.vstack([0 * at[0], at[1:]]) - 2 * problem.Z.T @ B
        return naive.loss(*problem.naive, at), slope.ravel()

    with np.errstate(all="ignore"):
        options = {"maxiter": 5, "gtol": 0}
        return optimize.minimize(loss_and_slope, V.ravel(), jac=True, options=options).fun


@each_method(auto=AUTO)
@given(st.data())
def test_an_independent_optimiser_cannot_lower_the_loss(method, data):
    problem = data.draw(method.problems)
    fit = method.solve(problem)
    assert fit.loss == same(naive.loss(*problem.naive, stacked(fit)))
    assert polished(problem, stacked(fit)) == method.same(fit.loss)


@each_method()
@given(st.data())
def test_the_methods_meet(method, data):
    problem = data.draw((ASCENT if method is NEWTON else method).problems)
    other = ASCENT if method is NEWTON else NEWTON
    assert method.solve(problem).loss == method.same(other.solve(problem).loss)


@pytest.mark.parametrize("method", [AUTO, ASCENT], ids=["auto", "ascent"])
@given(st.data(), st.floats(-9, -2))
def test_converged_means_within_30_epsilon(method, data, exponent):
    problem = data.draw(method.problems)
    least, fit = NEWTON.solve(problem, epsilon=0), method.solve(problem, epsilon=10**exponent)
    assert fit.loss <= least.loss * (1 + 30 * 10**exponent) + 1e-20


@each_method(auto=AUTO)
@given(st.data())
def test_any_start_gives_the_same_loss(method, data):
    problem = data.draw(method.problems)
    seedV = data.draw(st.sampled_from([1, 1e6])) * data.draw(points(problem))
    if method is IM:  # which only creeps from afar
        seedV = seedV / (1 + np.abs(seedV).max())
    assert method.solve(problem, seedV=seedV).loss == method.same(method.solve(problem).loss)


@each_method()
@given(st.data())
def test_a_path_equals_separate_fits(method, data):
    problem = data.draw(method.problems)
    penalties = data.draw(st.lists(method.lambdas, min_size=1, max_size=3))
    options = {"rho": problem.rho, "p": problem.p, "kappa": problem.kappa} | method.options
    with method.alone(), mock.patch("warnings.warn"):
        fits = msvm_path(problem.X, problem.y, penalties, **options)
    assume(method is NEWTON or all(fit.converged for fit in fits))
    for fit, lambda_ in zip(fits, penalties, strict=True):
        assert fit.loss == method.same(solve(problem._replace(lambda_=lambda_)).loss)


@each_method()
@given(st.data(), seeds)
def test_shifting_and_rotating_X_change_nothing(method, data, seed):
    problem = data.draw(method.problems)
    rng, m = np.random.default_rng(seed), problem.X.shape[1]
    moved = problem.X @ np.linalg.qr(rng.normal(size=(m, m)))[0] + 200 * rng.normal(size=m)
    assert method.solve(problem._replace(X=moved)).loss == method.same(solve(problem).loss)


@each_method()
@given(st.data(), seeds)
def test_permuting_rows_and_renaming_classes_change_nothing(method, data, seed):
    problem, rng = data.draw(method.problems), np.random.default_rng(seed)
    rows, names = rng.permutation(len(problem.y)), rng.permutation(problem.y.max() + 1)
    other = problem._replace(X=problem.X[rows], y=names[problem.y[rows]], rho=problem.rho[rows])
    assert method.solve(other).loss == method.same(solve(problem).loss)


@each_method()
@given(st.data(), st.floats(0, 1), seeds)
def test_sparse_equals_dense(method, data, density, seed):
    problem = data.draw(method.problems)
    X = problem.X * (np.random.default_rng(seed).random(problem.X.shape) <= density)
    fit = method.solve(problem._replace(X=sparse.csr_array(X)))
    assert fit.loss == method.same(solve(problem._replace(X=X)).loss)
    assert fit.loss == same(naive.loss(*problem._replace(X=X).naive, stacked(fit)))


@each_method()
@given(st.data(), seeds)
def test_repeated_objects_equal_weights(method, data, seed):
    problem = data.draw(method.problems)
    n = problem.y.size
    rows = np.r_[np.arange(n), np.random.default_rng(seed).integers(n, size=n)]
    repeated = problem._replace(X=problem.X[rows], y=problem.y[rows], rho=problem.rho[rows])
    weighted = problem._replace(rho=problem.rho * np.bincount(rows) / 2)
    assert method.solve(repeated).loss == method.same(solve(weighted).loss)


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_fit_takes_less_than_twice_the_memory_of_the_data(form):
    X, y = blobs(100_000, 40, 8)
    X = form(X * (X > -1))
    msvm_fit(X[:9000], y[:9000])
    used = peak(lambda: msvm_fit(X, y, n_threads=1))
    assert used < 2 * X.size * (12 if sparse.issparse(X) else 8)


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_threads_change_nothing(form):
    X, y = blobs(120_000, 2, 3)
    X = form(np.c_[X, 1e9 * X[:, :1], 1e9 * X[:, :1]])  # singular, to rounding
    one, two = (msvm_fit(X, y, p=1.5, kappa=-0.9, n_threads=count) for count in (1, 2))
    np.testing.assert_array_equal(stacked(one), stacked(two))
    np.testing.assert_array_equal(one.history, two.history)


def test_wide_data_with_one_huge_feature():
    X, y = blobs(12, 40, 3)
    X[:, 0] *= 3e6
    problem = Problem(X, y, np.ones(12), 1.0, 0.5, 0.125)
    fit = solve(problem)
    assert fit.loss == pytest.approx(naive.loss(*problem.naive, stacked(fit)), rel=1e-8)


def separable(n, m, K):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, m))
    return X, (X @ rng.normal(size=(m, K))).argmax(axis=1)


def awkward_features():
    X, y = blobs(200, 6, 3)
    return np.c_[X, X[:, 0], X[:, 1] - X[:, 2], np.full(200, 1.7e18 / 3)], y


def conflicting_duplicates(n, m):
    X, y = blobs(n, m, 3)
    return np.vstack([X, X[:5]]), np.r_[y, (y[:5] + 1) % 3]


HARD = {
    "separable": separable(300, 20, 4),
    "constant, duplicated and collinear features": awkward_features(),
    "scales 1e6 apart": (blobs(200, 7)[0] * np.geomspace(1e-3, 1e3, 7), blobs(200, 7)[1]),
    "conflicting duplicates": conflicting_duplicates(60, 4),
    "wide, with conflicting duplicates": conflicting_duplicates(30, 300),
    "wide": blobs(30, 2000, 4, 0.05),
    "14 classes and a huge feature": (
        blobs(150, 30, 14)[0] * np.r_[1e7, np.ones(29)],
        blobs(150, 30, 14)[1],
    ),
    "50 classes": blobs(150, 3, 50),
    "one feature": blobs(40, 1, 2),
}


@pytest.mark.compiled
@pytest.mark.parametrize("name", HARD)
@pytest.mark.parametrize(
    "extreme",
    [
        {"lambda_": 1e-10},
        {"lambda_": 2.0**18},
        {"kappa": -0.999},
        {"kappa": 100.0},
        {"p": 1.0001},
        {"p": 1.9999},
    ],
    ids=str,
)
def test_hard_problems_reach_one_optimum_from_two_starts(name, extreme):
    X, y = HARD[name]
    problem = Problem(X, y, np.ones(y.size), 1.0, 0.5, 2.0**-8)._replace(**extreme)
    cold = solve(problem)
    other = solve(problem._replace(X=X[::-1], y=y[::-1]), seedV=0.7 * stacked(cold), epsilon=1e-12)
    assert cold.loss == same(other.loss)
    assert cold.loss == same(naive.loss(*problem.naive, stacked(cold)))


@pytest.mark.parametrize("seed", range(3))
def test_collinear_features_do_not_make_the_scores_drift(seed):
    X, y = blobs(200, 20, 10, 5.0, seed)
    problem = Problem(np.c_[X, X, X.sum(axis=1)], y, np.ones(200), 1.5, 0.0, 1e-4)
    U, singular, _ = np.linalg.svd(problem.X, full_matrices=False)
    fit = solve(problem)
    assert fit.loss == same(solve(problem._replace(X=(U * singular)[:, :20])).loss)
    assert fit.loss == same(naive.loss(*problem.naive, stacked(fit)))


@pytest.mark.parametrize("shape", [(60, 6), (20, 200)], ids=["tall", "wide"])
@pytest.mark.parametrize(("scale", "epsilon"), [(1e3, 3e-10), (1e9, 0)])
def test_errors_lost_in_rounding_give_the_hard_margin(shape, scale, epsilon):
    X, y = separable(*shape, 3)
    limit = msvm_fit(X, y, p=2, lambda_=1e-14)
    fit = msvm_fit(X * scale, y, p=2, lambda_=1e-10, epsilon=epsilon)
    assert fit.loss * scale**2 / 1e4 == pytest.approx(limit.loss, rel=1e-8, abs=0)
    assert fit.loss == pytest.approx(1e-10 * np.sum(fit.W**2), rel=1e-8, abs=0)
    np.testing.assert_array_equal(fit.support, msvm_fit(X, y, p=2, lambda_=1e-7).support)


@pytest.mark.parametrize("scale", np.linspace(1e9, 1.4e9, 20))
def test_a_hard_margin_keeps_no_error_from_rounding(scale):
    X, y = separable(60, 6, 3)
    fit = msvm_fit(X * scale, y, p=2, lambda_=1e-10)
    assert fit.loss == pytest.approx(1e-10 * np.sum(fit.W**2), rel=1e-10, abs=0)


def test_sparse_data_on_which_dual_ascent_stalls():
    X, y = conflicting_duplicates(20, 400)
    X = np.c_[X * (X > 1.5), np.zeros((25, 900)), 1e3 + X[:, 0]]
    options = {"rho": np.arange(25) != 7, "lambda_": 1e-6}
    fit, dense = msvm_fit(sparse.csr_array(X), y, **options), msvm_fit(X, y, **options)
    assert fit.loss == same(dense.loss)
    np.testing.assert_allclose(fit.decision_function(X), dense.decision_function(X), atol=1e-3)


@pytest.mark.compiled
def test_few_sparse_rows_take_no_matrix_of_the_features():
    rng = np.random.default_rng(0)
    X = rng.poisson(0.1, size=(60, 9900)).astype(float)
    X[-1], y = X[0], np.arange(60) % 2
    least = msvm_fit(X, y, lambda_=1e-5).loss
    rows = sparse.csr_array(X)
    assert NEWTON.solve(Problem(rows, y, None, 1.0, 0.5, 1e-5)).loss == same(least)
    assert peak(lambda: msvm_fit(rows, y, lambda_=1e-5)) < 20e6
