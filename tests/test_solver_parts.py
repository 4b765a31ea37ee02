"""The parts of the default solver, through private names."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

import msvm_numba as msvm
from tests import naive
from tests.methods import ascent_alone, newton_alone
from tests.strategies import Problem, blobs, points, problems, same, solve, stacked

forms = pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])


def loss_of(problem, form=np.asarray):
    """Return the solvers' loss and coordinates."""
    n = problem.y.size
    data, space = msvm._features(form(problem.X), np.arange(n))
    return msvm._Loss(data, problem.y, problem.rho / n, msvm._Model(*problem[3:])), space


def theta_of(V):
    return V @ naive.simplex(V.shape[1] + 1).T


@given(problems())
def test_factoring_by_margins_reaches_the_same_optimum(problem):
    problem = problem._replace(rho=problem.rho + 1e-3)  # it is too coarse for a weightless class
    costs = msvm._newton_costs

    def by_margins_if_allowed(*arguments):
        with mock.patch.multiple(msvm, _ITERATION_COST=0, _WOODBURY_COST=-1e9):
            return msvm._Costs(1, 0.2, 0.1 if costs(*arguments).margins < np.inf else np.inf)

    with newton_alone(), mock.patch.object(msvm, "_newton_costs", by_margins_if_allowed):
        fit = solve(problem)
    assert fit.loss == same(solve(problem).loss)


@forms
@given(st.data(), problems(kappas=st.floats(-0.5, 5)))
def test_gradient_agrees_with_finite_differences(form, data, problem):
    problem = problem._replace(rho=problem.rho + 1e-3)
    loss, space = loss_of(problem, form)
    V = space.reduce(data.draw(points(problem)))
    direction = space.reduce(np.random.default_rng(0).normal(size=problem.shape))
    slope = np.vdot(loss.at(theta_of(V), slope=True).gradient, theta_of(direction))
    # L is convex, so its slope lies between the backward and the forward difference.
    down, here, up = (
        naive.loss(*problem.naive, space.restore(V + h * direction)) for h in (-1e-6, 0, 1e-6)
    )
    slack = 1e-7 * (here + abs(slope)) + 1e-12
    assert (here - down) / 1e-6 - slack <= slope <= (up - here) / 1e-6 + slack


def newton_step(factor, loss, point, ridge, b):
    step = factor(loss, point, ridge)(b)
    return step - step.mean(axis=1, keepdims=True)


@forms
@pytest.mark.parametrize("factor", [msvm._factor_whole, msvm._factor_margins])
@pytest.mark.parametrize("p", [1.0, 1.3, 2.0])
def test_hessian_agrees_with_finite_differences(form, factor, p):
    loss, _ = loss_of(Problem(*blobs(700, 4, 4), np.ones(700), p, 0.5, 0.01), form)
    theta, move = map(theta_of, np.random.default_rng(1).normal(size=(2, 5, 3)))
    here, ahead = loss.at(theta, slope=True), loss.at(theta + 1e-7 * move, slope=True)
    ridge = np.r_[1e-12, np.full(4, 0.04)]
    step = newton_step(factor, loss, here, ridge, ahead.gradient - here.gradient)
    assert_allclose(step / 1e-7, move, atol=1e-4)


@pytest.mark.parametrize("p", [1.0, 1.3, 2.0])
def test_a_line_has_the_derivatives_of_the_loss(p):
    loss, _ = loss_of(Problem(*blobs(700, 4, 4), np.ones(700), p, 0.5, 0.01))
    here, there = map(loss.at, map(theta_of, np.random.default_rng(1).normal(size=(2, 5, 3))))
    down, middle, up = (np.array(loss.between(here, there, 0.3 + h)) for h in (-1e-7, 0, 1e-7))
    assert middle[0] == pytest.approx(loss.at(0.7 * here.theta + 0.3 * there.theta).errors)
    assert_allclose((up - down)[:2] / 2e-7, middle[1:], rtol=1e-5)


@forms
def test_blocks_add_up_to_the_same_hessian(form, monkeypatch):
    steps, ridge = [], np.full(3, 0.4)
    for cells in 10**6, 999:
        monkeypatch.setattr(msvm, "_BLOCK_CELLS", cells)
        loss, _ = loss_of(Problem(*blobs(700, 2, 3), np.ones(700), 1.5, 0.5, 0.1), form)
        point = loss.at(np.zeros((3, 3)), slope=True)
        for factor in msvm._factor_whole, msvm._factor_margins:
            steps.append(newton_step(factor, loss, point, ridge, point.gradient))
    assert len(loss.data.blocks(3)) > 2
    assert_allclose(steps[1:], [steps[0]] * 3, atol=1e-10)


@given(problems())
def test_a_sampled_hessian_reaches_the_same_optimum(problem):
    tall = Problem(*(np.repeat(rows, 8, axis=0) for rows in problem[:3]), *problem[3:])
    with newton_alone(), mock.patch.multiple(msvm, _SAMPLE=2, _LEAST_SAMPLE=1):
        fit = solve(tall)
    assert fit.loss == same(solve(problem).loss)


@forms
def test_a_sampled_hessian_misses_no_rare_category_and_no_heavy_object(form):
    X, y = blobs(20_000, 4, 2)
    X[:, 2:], rho = 0, np.ones(y.size)
    X[:3, 2], X[3:6, 3], rho[6] = 1, 1, 5000
    loss, _ = loss_of(Problem(X, y, rho, 1.0, 0.5, 1e-9), form)
    point = loss.at(np.zeros((5, 2)), slope=True)
    arguments = loss, point, np.full(5, 4e-9), point.gradient
    chances = np.minimum(1, msvm._leverage(loss) / 20)
    assert chances.mean() < 0.1
    sampled = newton_step(partial(msvm._factor_whole, chances=chances), *arguments)
    exact = newton_step(msvm._factor_whole, *arguments)
    assert_allclose(sampled, exact, atol=0.2 * abs(exact).max())


@pytest.mark.parametrize("dtype", [float, np.float32, np.uint8, bool])
@pytest.mark.parametrize(("share", "kind"), [(0.05, msvm._Sparse), (0.9, msvm._Dense)])
def test_the_zeros_and_not_the_storage_choose_the_form(share, kind, dtype, monkeypatch):
    monkeypatch.undo()
    X, y = blobs(300, 40, 3)
    X = (np.quantile(X, share) > X).astype(dtype)
    problem = Problem(X, y, np.ones(300), 2.0, -0.5, 1e-3)
    for form in np.asarray, np.asfortranarray, sparse.csr_array:
        with mock.patch.object(msvm, "_minimise", wraps=msvm._minimise) as minimise:
            fit = solve(problem._replace(X=form(X)))
        assert type(minimise.call_args.args[0].data) is kind
        assert fit.loss == same(naive.loss(*problem.naive, stacked(fit)))


@pytest.mark.parametrize("p", [1.0, 2.0])
def test_wide_data_have_one_optimum_with_and_without_the_span(p, monkeypatch):
    problem = Problem(*blobs(50, 120, 4, 0.3), np.ones(50), p, -0.5, 0.01)
    with mock.patch.object(msvm, "_span", wraps=msvm._span) as span:
        spanned = solve(problem)
        monkeypatch.setattr(msvm, "_SPAN_SIDE", 0)
        assert_allclose(stacked(solve(problem)), stacked(spanned), atol=1e-4)
    assert span.call_count == 1


@forms
def test_the_mean_hessian_is_the_hessian_for_two_classes(form):
    loss, _ = loss_of(Problem(*blobs(60, 3, 2), np.ones(60), 1.0, 0.5, 0.1), form)
    point = loss.at(np.zeros((4, 2)), slope=True)
    arguments = loss, point, np.full(4, 0.4), point.gradient
    assert_allclose(
        newton_step(msvm._factor_average, *arguments), newton_step(msvm._factor_whole, *arguments)
    )


@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_the_scores_do_not_drift_without_the_true_hessian(monkeypatch):
    X, y = blobs(200, 20, 10, 5.0, 1)
    problem = Problem(1e3 * np.c_[X, X, X.sum(axis=1)], y, np.ones(200), 1.5, 0.0, 1e-4)
    monkeypatch.setattr(msvm, "_MAX_FACTOR", 45)
    with newton_alone():
        fit = msvm.msvm_fit(problem.X, y, max_iter=3000, **problem.options)
    assert fit.loss == same(naive.loss(*problem.naive, stacked(fit)))


@forms
def test_problems_too_large_to_factor_reach_the_optimum(form, monkeypatch):
    X, y = blobs(200, 12, 4)
    least = msvm.msvm_fit(X, y, lambda_=1e-4).loss
    monkeypatch.setattr(msvm, "_MAX_FACTOR", 5)
    monkeypatch.setattr(msvm, "_suits_newton", lambda *_: False)
    assert msvm.msvm_fit(form(X), y, lambda_=1e-4).loss == same(least)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("change", [1.0, np.nan], ids=["astray", "overflowing"])
def test_a_dual_ascent_that_fails_does_no_harm(change, monkeypatch):
    X, y = blobs(60, 200, 3, 0.2)
    least = msvm.msvm_fit(X, y).loss

    def sweep(*arguments):
        state = arguments[-2]
        state[:, 0] += change
        state[:, 1] -= change
        return change

    monkeypatch.setattr(msvm, "_sweep", sweep)
    assert msvm.msvm_fit(X, y).loss == same(least)


@pytest.mark.parametrize(("p", "kappa"), [(1, -0.9), (1.3, 0), (1.5, 0), (2, 5)])
@pytest.mark.parametrize(
    ("form", "unit"),
    [(np.asarray, 1), (sparse.csr_array, 1), (sparse.csr_array, 1e5), (sparse.csr_array, 1e12)],
)
def test_dual_ascent_needs_no_help_on_wide_data(form, p, kappa, unit):
    """Newton's method would mend its faults unseen, at many times the cost."""
    X, y = blobs(40, 400, 5, 0.3)
    X[:, :3] *= unit
    problem = Problem(X, y, np.ones(40), p, kappa, 2**-14)
    with ascent_alone():
        fit = solve(problem._replace(X=form(X)), max_iter=40)
    X[:, :3] /= max(1, unit / 1e5)  # the penalty on such features is nothing in either unit
    with newton_alone():
        assert fit.loss == same(solve(problem).loss)


def test_a_slope_in_the_intercept_counts_in_full_where_no_margin_is_curved():
    X, y = blobs(60, 5, 2)
    imbalance = np.array([1e-6, -1e-6])
    for kappa, curved in (0.5, True), (-0.5, False):
        loss, _ = loss_of(Problem(X, y, np.ones(60), 1.0, kappa, 1.0))
        point = loss.at(np.zeros((6, 2)))._replace(penalty=0.1)  # or the tolerance would tighten
        assert loss.is_near_least(point, 0.9e-8 * point.value, 0 * imbalance, 1e-8)
        assert not loss.is_near_least(point, 1.1e-8 * point.value, 0 * imbalance, 1e-8)
        assert not loss.is_near_least(point, 0.9e-8 * point.value, 30 * imbalance, 1e-8)
        assert loss.is_near_least(point, 0.0, imbalance, 1e-8) == curved


@pytest.mark.parametrize("p", [1.0, 1.9])
@pytest.mark.parametrize(("stretch", "certified"), [(0, True), (1e-7, False)])
def test_wider_hinges_certify_a_nearly_hard_margin_only_at_its_optimum(p, stretch, certified):
    problem = Problem(*blobs(20, 30, 3), np.ones(20), p, 0.0, 1e-7)
    loss, space = loss_of(problem)
    best = loss.at(theta_of(space.reduce(stacked(solve(problem)))))
    assert 2e-8 < best.errors / best.value < 1e-6  # too much for one wider hinge to bound
    steps = msvm._hard_margin(loss, loss.at(best.theta * (1 + stretch)), 9e-9)
    assert any(done for _, done in steps) == certified


@pytest.mark.parametrize("rank", [12, 5])
def test_the_serial_cholesky_factor_is_lapacks(rank):
    root = np.random.default_rng(0).normal(size=(9, rank))
    for serial in True, False:
        L = np.tril(msvm._cholesky(lambda: np.triu(root @ root.T), serial))
        assert_allclose(L @ L.T, root @ root.T, atol=1e-9)


@forms
@pytest.mark.parametrize("p", [1.0, 1.5])
def test_warm_starts_spare_sweeps(form, p):
    X, y = blobs(150, 400, 4, 0.2)
    X, lambdas = form(X * (X > 0) / 14), np.geomspace(1e-2, 1e-5, 7)

    def sweeps(call):
        with ascent_alone(), mock.patch.object(msvm, "_sweep", wraps=msvm._sweep) as sweep:
            call()
        return sweep.call_count

    cold = [sweeps(lambda x=x: msvm.msvm_fit(X, y, p=p, lambda_=x)) for x in lambdas]
    assert sweeps(lambda: msvm.msvm_path(X, y, lambdas, p=p)) < 0.8 * sum(cold)
    seedV = stacked(msvm.msvm_fit(X, y, p=p, lambda_=lambdas[2]))
    assert sweeps(lambda: msvm.msvm_fit(X, y, p=p, lambda_=lambdas[2], seedV=seedV)) < cold[2] / 2
