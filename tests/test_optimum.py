"""The default solver ends at the optimum, whatever the start and the form of the data."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, sparse

import msvm_numba
from benchmarks.measure import peak
from msvm_numba import msvm_fit, msvm_path
from tests import naive
from tests.strategies import Problem, blobs, lambdas, points, problems, seeds, stacked


def solve(problem, **more):
    fit = msvm_fit(problem.X, problem.y, **problem.options, **more)
    assert fit.converged
    return fit


def same(loss):
    return pytest.approx(loss, rel=1e-8, abs=1e-20)


def polished(problem, V):
    """Return the least naive loss that SciPy's BFGS finds from V."""

    def loss(flat):
        return naive.loss(*problem.naive, flat.reshape(V.shape))

    with np.errstate(all="ignore"):
        return optimize.minimize(loss, V.ravel(), options={"maxiter": 5, "gtol": 0}).fun


@given(problems())
def test_an_independent_optimiser_cannot_lower_the_loss(problem):
    fit = solve(problem)
    assert fit.loss == same(naive.loss(*problem.naive, stacked(fit)))
    assert polished(problem, stacked(fit)) >= fit.loss * (1 - 1e-8) - 1e-20


@given(problems(lambdas=st.floats(0.1, 2), kappas=st.floats(-0.5, 3)))
def test_both_solvers_meet(problem):
    """Iterative majorization is slow, so it gets well-conditioned problems."""
    X = problem.X / (1 + np.abs(problem.X).max())
    problem = problem._replace(X=X, rho=1 + problem.rho / problem.rho.max())
    auto, im = solve(problem), solve(problem, solver="im", epsilon=1e-13)
    assert auto.loss <= im.loss * (1 + 1e-8)
    assert im.loss <= auto.loss * (1 + 1e-6)


@given(problems(), st.floats(-9, -2))
def test_converged_means_within_30_epsilon(problem, exponent):
    least, fit = solve(problem, epsilon=0), solve(problem, epsilon=10**exponent)
    assert fit.loss <= least.loss * (1 + 30 * 10**exponent) + 1e-20


@given(st.data(), problems(), st.sampled_from([1, 1e6]))
def test_any_start_gives_the_same_loss(data, problem, distance):
    seedV = distance * data.draw(points(problem))
    assert solve(problem, seedV=seedV).loss == same(solve(problem).loss)


@given(problems(), st.lists(lambdas, min_size=1, max_size=4))
def test_a_path_equals_separate_fits(problem, penalties):
    fits = msvm_path(problem.X, problem.y, penalties, rho=problem.rho, p=problem.p, kappa=0.0)
    for fit, lambda_ in zip(fits, penalties, strict=True):
        assert fit.loss == same(solve(problem._replace(lambda_=lambda_, kappa=0.0)).loss)


@given(problems(), seeds)
def test_shifting_and_rotating_X_change_nothing(problem, seed):
    rng, m = np.random.default_rng(seed), problem.X.shape[1]
    moved = problem.X @ np.linalg.qr(rng.normal(size=(m, m)))[0] + 100 * rng.normal(size=m)
    assert solve(problem._replace(X=moved)).loss == same(solve(problem).loss)


@given(problems(), seeds)
def test_permuting_rows_and_renaming_classes_change_nothing(problem, seed):
    rng = np.random.default_rng(seed)
    rows, names = rng.permutation(len(problem.y)), rng.permutation(problem.y.max() + 1)
    other = problem._replace(X=problem.X[rows], y=names[problem.y[rows]], rho=problem.rho[rows])
    assert solve(other).loss == same(solve(problem).loss)


@pytest.mark.parametrize("trivial", [np.inf, 0], ids=["Newton", "dual ascent first"])
@given(problems(), st.floats(0, 1), seeds)
def test_sparse_equals_dense(trivial, problem, density, seed):
    X = problem.X * (np.random.default_rng(seed).random(problem.X.shape) <= density)
    with mock.patch.object(msvm_numba, "_TRIVIAL", trivial):
        fit = solve(problem._replace(X=sparse.csr_array(X)))
    assert fit.loss == same(solve(problem._replace(X=X)).loss)
    assert fit.loss == same(naive.loss(*problem._replace(X=X).naive, stacked(fit)))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@given(st.data(), problems(kappas=st.floats(-0.5, 5)))
def test_gradient_agrees_with_finite_differences(form, data, problem):
    V, direction = data.draw(points(problem)), np.random.default_rng(0).normal(size=problem.shape)
    weight, K = problem.rho / problem.y.size, problem.y.max() + 1
    design = msvm_numba._Design(form(problem.X), problem.y, weight, K)
    V, direction = (design.to_V(design.to_theta(point)) for point in (V, direction))
    loss = msvm_numba._Loss(design, *problem[3:])
    loss.place(design.to_theta(V))
    slope = np.vdot(loss.gradient(), design.to_theta(direction))
    # L is convex, so its slope lies between the backward and the forward difference.
    down, here, up = (naive.loss(*problem.naive, V + h * direction) for h in (-1e-6, 0, 1e-6))
    slack = 1e-7 * (here + abs(slope)) + 1e-12
    assert (here - down) / 1e-6 - slack <= slope <= (up - here) / 1e-6 + slack


@pytest.mark.parametrize(
    ("form", "factor"),
    [
        (np.asarray, lambda loss, ridge: loss.factor_hessian(ridge, 1.0)),
        (sparse.csr_array, lambda loss, ridge: loss.factor_hessian(ridge, 1.0)),
        (np.asarray, lambda loss, ridge: loss.factor_margins(ridge)),
    ],
    ids=["dense", "sparse", "by margins"],
)
@pytest.mark.parametrize("p", [1.0, 1.3, 2.0])
def test_hessian_agrees_with_finite_differences(form, factor, p):
    X, y = blobs(700, 4, 4)
    design = msvm_numba._Design(form(X), y, np.full(y.size, 1 / y.size), 4)
    theta, move = (design.to_theta(V) for V in np.random.default_rng(1).normal(size=(2, 5, 3)))
    loss = msvm_numba._Loss(design, p, 0.5, 0.01)
    loss.place(theta + 1e-7 * move)
    ahead = loss.gradient()
    loss.place(theta)
    solve = factor(loss, np.r_[0, np.full(4, 0.04)])
    np.testing.assert_allclose(solve(ahead - loss.gradient()) / 1e-7, move, atol=1e-4)


def test_blocks_add_up_to_the_same_hessian(monkeypatch):
    X, y = blobs(700, 2, 3)
    steps, ridge = [], np.full(3, 0.4)
    for cells in 10**6, 999:
        monkeypatch.setattr(msvm_numba, "_BLOCK_CELLS", cells)
        loss = msvm_numba._Loss(msvm_numba._Design(X, y, np.full(700, 1 / 700), 3), 1.5, 0.5, 0.1)
        loss.place(np.zeros((3, 3)))
        for solver in loss.factor_hessian(ridge, 1.0), loss.factor_margins(ridge):
            steps.append(solver(loss.gradient()))
    assert len(loss.design.blocks) > 2
    np.testing.assert_allclose(steps[1:], [steps[0]] * 3, atol=1e-10)


def test_the_mean_hessian_is_the_hessian_for_two_classes():
    X, y = blobs(60, 3, 2)
    loss = msvm_numba._Loss(msvm_numba._Design(X, y, np.full(60, 1 / 60), 2), 1.0, 0.5, 0.1)
    loss.place(np.zeros((4, 2)))
    ridge, gradient = np.full(4, 0.4), loss.gradient()
    exact = loss.factor_hessian(ridge, 1.0)(gradient)
    np.testing.assert_allclose(loss.factor_average(ridge)(gradient), exact, atol=1e-12)


@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_the_scores_do_not_drift_without_the_true_hessian(monkeypatch):
    X, y = blobs(200, 20, 10, 5.0, 1)
    problem = Problem(1e3 * np.c_[X, X, X.sum(axis=1)], y, np.ones(200), 1.5, 0.0, 1e-4)
    monkeypatch.setattr(msvm_numba, "_MAX_FACTOR", 45)
    fit = msvm_fit(problem.X, y, max_iter=3000, **problem.options)
    assert fit.loss == same(naive.loss(*problem.naive, stacked(fit)))


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_share_of_the_objects_estimates_the_hessian(form, monkeypatch):
    X, y = blobs(6000, 2, 3)
    design = msvm_numba._Design(form(X), y, np.full(y.size, 1 / y.size), 3)
    msvm_numba._Loss(design, 1.5, 0.5, 0.01).place(design.to_theta(np.eye(3, 2)))
    whole = design.blocks[0].hessian(1.0, 1.5, 0.5, np.full(3, 0.1))
    monkeypatch.setattr(msvm_numba, "_BLOCK_CELLS", 999)
    estimate = design.blocks[0].hessian(0.3, 1.5, 0.5, np.full(3, 0.1))
    assert 0 < np.linalg.norm(estimate - whole) < 0.1 * np.linalg.norm(whole)


@given(problems())
def test_factoring_by_margins_reaches_the_same_optimum(problem):
    costs = msvm_numba._Loss.factor_costs

    def by_margins_if_allowed(loss, *arguments):
        with mock.patch.object(loss, "factorable", return_value=False):
            margins = costs(loss, *arguments)[1]
        return 0.2, 0.1 if margins < np.inf else np.inf

    with mock.patch.object(msvm_numba._Loss, "factor_costs", by_margins_if_allowed):
        fit = solve(problem)
    assert fit.loss == same(solve(problem).loss)


@pytest.mark.compiled
@pytest.mark.parametrize(
    ("m", "decay", "route"),
    [(60, 0, ("_TRIVIAL", np.inf)), (30, 1, ("_STIFF", 0))],
    ids=["by dual ascent", "by margins"],
)
def test_many_classes_and_a_sharp_hinge_need_little_factoring(m, decay, route):
    X, y = blobs(150, m, 14)
    problem = Problem(X / np.arange(1, m + 1) ** decay, y, np.ones(150), 1.0, -0.9, 2.0**-14)
    work, factor = [], msvm_numba._Loss.factor

    def counted(loss, build, *ridge):
        work[-1] += len(build()) ** 3
        return factor(loss, build, *ridge)

    def fit():
        work.append(0)
        with mock.patch.object(msvm_numba._Loss, "factor", counted):
            return solve(problem).loss

    with mock.patch.object(msvm_numba, *route):  # closes that route
        least = fit()
    assert fit() == same(least)
    assert work[1] < work[0] / 2


@pytest.mark.compiled
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_a_fit_takes_less_than_twice_the_memory_of_the_data(form):
    X, y = blobs(100_000, 40, 8)
    X = form(X * (X > -1))
    msvm_fit(X[:9000], y[:9000])
    used = peak(lambda: msvm_fit(X, y, n_threads=1))
    assert used < 2 * X.size * (12 if sparse.issparse(X) else 8)


def test_threads_change_nothing(monkeypatch):
    X, y = blobs(1500, 2, 3)
    X = np.c_[X, 1e9 * X[:, :1], 1e9 * X[:, :1]]  # singular, to rounding
    whole = msvm_fit(X, y, p=1.5, kappa=-0.9)
    monkeypatch.setattr(msvm_numba, "_BLOCK_CELLS", 4000)
    one, two = (msvm_fit(X, y, p=1.5, kappa=-0.9, n_threads=count) for count in (1, 2))
    np.testing.assert_array_equal(stacked(one), stacked(two))
    np.testing.assert_array_equal(one.history, two.history)
    assert one.loss == same(whole.loss)


@pytest.mark.compiled
@pytest.mark.parametrize(
    "order", [np.argsort, lambda y: np.arange(y.size)], ids=["sorted", "mixed"]
)
def test_a_sample_gives_tall_data_a_good_start(order, monkeypatch):
    X, y = blobs(20_000, 3, 4)
    X, y, options = X[order(y)], y[order(y)], {"kappa": -0.9, "lambda_": 1e-3}
    plain = msvm_fit(X, y, **options)
    monkeypatch.setattr(msvm_numba, "_BLOCK_CELLS", 10_000)
    fit = msvm_fit(X, y, **options)
    assert fit.loss == same(plain.loss)
    assert fit.history[1] < 1.001 * fit.loss < plain.history[1]


def test_a_sample_that_misleads_does_no_harm(monkeypatch):
    X, y = blobs(2_000, 2, 3)
    plain, rough_start = msvm_fit(X, y), msvm_numba._rough_start
    monkeypatch.setattr(msvm_numba, "_BLOCK_CELLS", 1_000)
    monkeypatch.setattr(msvm_numba, "_rough_start", lambda loss: -1e3 * rough_start(loss))
    fit = msvm_fit(X, y)
    assert fit.history[1] == pytest.approx(plain.history[1], rel=0.05)
    assert fit.loss == same(plain.loss)


def test_dual_ascent_on_more_objects_than_a_block_holds(monkeypatch):
    X, y = blobs(60, 200, 3, 0.2)
    least = msvm_fit(X, y).loss
    monkeypatch.setattr(msvm_numba, "_BLOCK_CELLS", 200)
    assert msvm_fit(sparse.csr_array(X), y).loss == same(least)
    assert msvm_fit(X, y).loss == same(least)


@pytest.mark.parametrize("change", [1.0, np.nan], ids=["astray", "overflowing"])
def test_a_dual_ascent_that_fails_does_no_harm(change, monkeypatch):
    X, y = blobs(60, 200, 3, 0.2)
    least = msvm_fit(X, y).loss

    def sweep(*arguments):
        W = arguments[-2][1]
        W[0] += 1
        W[1] -= 1
        return change

    monkeypatch.setattr(msvm_numba, "_sweep", sweep)
    assert msvm_fit(X, y).loss == same(least)


def test_the_cholesky_kernel_agrees_with_lapack():
    X, _ = blobs(20, 7)
    A = X.T @ X
    assert not msvm_numba._cholesky(A)
    np.testing.assert_allclose(np.triu(A), np.linalg.cholesky(X.T @ X).T)
    assert msvm_numba._cholesky(np.ones((2, 2)))


def test_wide_data_with_one_huge_feature():
    X, y = blobs(12, 40, 3)
    X[:, 0] *= 3e6
    problem = Problem(X, y, np.ones(12), 1.0, 0.5, 0.125)
    fit = solve(problem)
    assert fit.loss == pytest.approx(naive.loss(*problem.naive, stacked(fit)), rel=1e-8)


def test_a_sloping_intercept_is_not_converged_even_with_no_errors():
    X, y = blobs(60, 5, 10, 5.0)
    problem = Problem(X, y, np.ones(60), 1.0, -0.9, 1e-10)
    fit = solve(problem, epsilon=0)
    design = msvm_numba._Design(X, y, np.full(60, 1 / 60), 10)
    loss = msvm_numba._Loss(design, *problem[3:])
    loss.place(design.to_theta(stacked(fit)))
    # With tiny errors, only the intercept's tie to W's scores says that this slope is too steep.
    gradient = np.zeros_like(loss.theta)
    gradient[0, :2] = 0.01 * fit.loss, -0.01 * fit.loss
    loss.errors = 0.0
    assert loss.excess(gradient, 1e-8) > 1


def test_the_slopes_of_W_and_the_intercept_share_one_tolerance():
    X, y = blobs(60, 5, 2)
    loss = msvm_numba._Loss(msvm_numba._Design(X, y, np.full(60, 1 / 60), 2), 1.0, 0.0, 1.0)
    value, gradient = loss.place(np.zeros((6, 2))), np.zeros((6, 2))
    gradient[1, 0] = np.sqrt(8 * 0.8e-8 * value)  # W may still gain 0.8 of the tolerance
    assert loss.excess(gradient, 1e-8) == pytest.approx(0.8)
    gradient[0, 0] = 0.3e-8 * value / 4  # and the intercept 0.3, over four widths
    assert loss.excess(gradient, 1e-8) > 1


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


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_problems_too_large_to_factor_reach_the_optimum(form, monkeypatch):
    X, y = blobs(200, 12, 4)
    least = msvm_fit(X, y, lambda_=1e-4).loss
    monkeypatch.setattr(msvm_numba, "_MAX_FACTOR", 5)
    monkeypatch.setattr(msvm_numba, "_PATIENCE", 1)
    monkeypatch.setattr(msvm_numba, "_MAX_DENSIFIED", 0)
    monkeypatch.setattr(msvm_numba, "_TRIVIAL", 0)
    assert msvm_fit(form(X), y, lambda_=1e-4).loss == same(least)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("p", "kappa"), [(1, -0.9), (1.5, 0), (2, 5)])
def test_dual_ascent_needs_no_help_on_wide_data(form, p, kappa, monkeypatch):
    """Newton's method would mend its faults unseen, at many times the cost."""
    X, y = blobs(40, 400, 5, 0.3)
    monkeypatch.setattr(msvm_numba, "_patience", lambda *_: 20)
    monkeypatch.setattr(msvm_numba, "_auto", lambda loss, _: msvm_numba._dual_ascent(loss, 1e-8))
    assert msvm_fit(form(X), y, p=p, kappa=kappa, lambda_=2**-14).converged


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


def test_sparse_data_on_which_dual_ascent_stalls(monkeypatch):
    X, y = conflicting_duplicates(20, 400)
    X = np.c_[X * (X > 1.5), np.zeros((25, 900)), 1e3 + X[:, 0]]
    options = {"rho": np.arange(25) != 7, "lambda_": 1e-6}
    monkeypatch.setattr(msvm_numba, "_MAX_FACTOR", 100)
    fit, dense = msvm_fit(sparse.csr_array(X), y, **options), msvm_fit(X, y, **options)
    assert fit.loss == same(dense.loss)
    np.testing.assert_allclose(fit.decision_function(X), dense.decision_function(X), atol=1e-3)
