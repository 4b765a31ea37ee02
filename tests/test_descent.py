"""The loss never rises, as recomputed by a naive loss that shares no code with the module."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msvm_numba import getUpdate, msvm_fit
from tests import naive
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


@pytest.mark.parametrize(("solver", "cap"), [("auto", None), ("im", 70)])
@given(st.data(), problems())
def test_history_is_the_true_loss_and_never_rises(solver, cap, data, problem):
    """history[k] is the loss of what max_iter=k returns."""
    options = problem.options | {"solver": solver, "seedV": data.draw(points(problem))}
    whole = msvm_fit(problem.X, problem.y, max_iter=cap, **options)
    assert np.all(np.diff(whole.history) <= 0)
    assert (whole.history.size, whole.history[-1]) == (whole.n_iter + 1, whole.loss)
    for k in {0, 1, data.draw(st.integers(0, whole.n_iter)), whole.n_iter}:
        V = stacked(msvm_fit(problem.X, problem.y, max_iter=k, **options))
        true = naive.loss(*problem.naive, V)
        rounding = abs(naive.loss(*problem.naive, V * (1 - 1e-14)) - true) + 1e-20
        assert abs(whole.history[k] - true) <= 1e-9 * true + rounding


@pytest.mark.parametrize("seed", [6, 22, 24])
def test_a_detour_through_huge_coefficients_leaves_no_rounding_in_the_loss(seed):
    y = np.array([0, 1, 1, 1])
    X = np.where(np.arange(33) % 8 == y[:, None], 1.0, 35.6)
    problem = Problem(X, y, np.array([100.0, 400, 1, 1]), 1.0, -0.999, 2.0**-16)
    start = np.random.default_rng(seed).normal(size=(34, 1)) / 100
    fit = msvm_fit(X, y, seedV=start, **problem.options)
    assert fit.loss == pytest.approx(naive.loss(*problem.naive, stacked(fit)), rel=1e-11, abs=0)
