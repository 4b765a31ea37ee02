"""Each method's own iterates make progress, by a naive loss that shares no code with the module."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import msvm_numba as msvm
from msvm_numba import getUpdate, msvm_fit
from tests import naive
from tests.methods import ASCENT, NEWTON, ascent_alone, each_method, newton_alone
from tests.strategies import Problem, points, problems, stacked

pytestmark = pytest.mark.filterwarnings("ignore:The fit did not converge")


@pytest.mark.parametrize("stretch", [1, 2], ids=["plain", "step doubling"])
@given(st.data(), problems())
def test_updates_lower_the_loss(stretch, data, problem):
    V = data.draw(points(problem))
    for _ in range(8):
        before = naive.loss(*problem.naive, V)
        V = V + stretch * (getUpdate(*problem.mirrored, None, None, V)[0] - V)
        assert naive.loss(*problem.naive, V) <= before * (1 + 1e-9) + 1e-20


@contextmanager
def watched(owner, name):
    """Give a list that gets the arguments and the result of each call of a private function."""
    calls, function = [], getattr(owner, name)

    def watch(*arguments):
        calls.append((arguments, function(*arguments)))
        return calls[-1][1]

    with mock.patch.object(owner, name, watch):
        yield calls


def naive_loss(problem, V):
    """Return the loss of a problem in the solvers' coordinates, and its rounding."""
    Z, y, weight, model = problem
    loss, nearby = (naive.loss(Z, y, weight * y.size, *model, V * s) for s in (1, 1 - 1e-14))
    return loss, 1e-9 * loss + abs(nearby - loss) + 1e-20


@given(st.data(), problems())
def test_the_iterates_of_majorization_descend(data, problem):
    options = problem.options | {"seedV": data.draw(points(problem))}
    with watched(msvm, "_iterate") as calls:  # which include any that the solver would not pass on
        msvm_fit(problem.X, problem.y, solver="im", max_iter=60, **options)
    losses, roundings = np.transpose([naive_loss(*arguments) for arguments, _ in calls])
    assert losses.size > 1
    assert np.all(np.diff(losses) <= roundings[:-1])


@given(st.data(), problems())
def test_the_iterates_of_newtons_method_descend(data, problem):
    """A step lowers the loss with the hinge that is then in use, which may be a widened one."""
    options = problem.options | {"seedV": data.draw(points(problem))}
    with newton_alone(), watched(msvm, "_line_search") as calls:
        msvm_fit(problem.X, problem.y, **options)
    assert calls or np.unique(problem.y[problem.rho > 0]).size == 1
    for (loss, point, *_), (_, reached) in calls:
        before, rounding = naive_loss(loss.problem, point.V)
        assert naive_loss(loss.problem, reached.V)[0] <= before + rounding


@given(st.data(), problems())
def test_the_dual_objective_of_ascent_never_passes_the_least_loss(data, problem):
    """Ascent's iterates need not descend. Its bound holds but for the slope in the intercept."""
    options = problem.options | {"seedV": data.draw(points(problem))}
    with (
        ascent_alone(),
        watched(msvm._FeatureAscent, "lower_bound") as calls,
        watched(msvm, "_linear_objects") as made,
    ):
        fit = msvm_fit(problem.X, problem.y, max_iter=20, **options)
    least = NEWTON.solve(problem)
    assert fit.loss == NEWTON.same(least.loss) or not fit.converged
    intercept = made[0][1].space.reduce(stacked(least))[0]
    for (_, point), (bound, imbalance) in calls:
        unbalanced = np.linalg.norm(imbalance) * np.linalg.norm(point.V[0] - intercept)
        assert bound - unbalanced <= least.loss + 1e-9 * point.value + 1e-20


@each_method()
@given(st.data(), problems())
def test_history_is_the_loss_of_what_an_earlier_stop_returns(method, data, problem):
    options = problem.options | {"seedV": data.draw(points(problem))}
    options["solver"] = method.options.get("solver", "auto")
    with method.alone():
        check_history(data, problem, options, 1e-8 if method is ASCENT else 1e-9)


def check_history(data, problem, options, accuracy):
    whole = msvm_fit(problem.X, problem.y, max_iter=20, **options)
    assert (whole.history.size, whole.history[-1]) == (whole.n_iter + 1, whole.loss)
    for k in {0, data.draw(st.integers(0, whole.n_iter)), whole.n_iter}:
        V = stacked(msvm_fit(problem.X, problem.y, max_iter=k, **options))
        true = naive.loss(*problem.naive, V)
        rounding = abs(naive.loss(*problem.naive, V * (1 - 1e-14)) - true) + 1e-20
        assert abs(whole.history[k] - true) <= accuracy * true + rounding


@pytest.mark.parametrize("seed", [6, 22, 24])
def test_a_detour_through_huge_coefficients_leaves_no_rounding_in_the_loss(seed):
    y = np.array([0, 1, 1, 1])
    X = np.where(np.arange(33) % 8 == y[:, None], 1.0, 35.6)
    problem = Problem(X, y, np.array([100.0, 400, 1, 1]), 1.0, -0.999, 2.0**-16)
    start = np.random.default_rng(seed).normal(size=(34, 1)) / 100
    fit = msvm_fit(X, y, seedV=start, **problem.options)
    assert fit.loss == pytest.approx(naive.loss(*problem.naive, stacked(fit)), rel=1e-11, abs=0)
