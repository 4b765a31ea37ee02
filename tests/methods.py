"""Each way to the optimum on its own, with the problems that it can finish alone."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pytest
from hypothesis import reject
from hypothesis import strategies as st

import msvm_numba as msvm
from tests.strategies import kappas, lambdas, problems


def newton_alone():
    return mock.patch.object(msvm, "_suits_newton", return_value=True)


def ascent_alone():
    return mock.patch.multiple(
        msvm, _suits_newton=lambda *_: False, _should_hand_over=lambda _: False
    )


def not_flat(problem):
    """Where L is nearly flat, ascent nears the optimum slowly, and Newton's method takes over.

    So here the weights are alike, and p is not just above 1.
    """
    rho = np.clip(np.ceil(problem.rho), 1, 3)
    return problem._replace(rho=rho, p=1.0 if problem.p < 1.2 else problem.p)


def well_conditioned(problem):
    """Iterative majorization is slow on any other problem."""
    return not_flat(problem)._replace(X=problem.X / (1 + np.abs(problem.X).max()))


class Method(NamedTuple):
    alone: Callable  # keeps the other methods out
    options: dict
    lambdas: Any
    kappas: Any
    tame: Callable
    accuracy: float

    @property
    def problems(self):
        return problems(self.lambdas, self.kappas).map(self.tame)

    def solve(self, problem, **more):
        """Fit a problem, which must converge.

        Ascent alone may not where L is flat, nor "im" if its doubled steps swing to and fro.
        They must still come close. "im" gets more steps for that, since it can take thousands
        to move a margin that has come to rest at 1.
        """

        def run(**changed):
            options = problem.options | self.options | more | changed
            with self.alone(), mock.patch("warnings.warn"):
                return msvm.msvm_fit(problem.X, problem.y, **options)

        fit = run()
        if "max_iter" in self.options and not fit.converged:
            fit = run(max_iter=50_000) if self is IM else fit
            assert fit.loss == pytest.approx(NEWTON.solve(problem).loss, rel=0.01)
            reject()
        assert fit.converged
        return fit

    def same(self, loss):
        return pytest.approx(loss, rel=self.accuracy, abs=1e-20)


AUTO = Method(nullcontext, {}, lambdas, kappas, lambda problem: problem, 1e-8)
NEWTON = AUTO._replace(alone=newton_alone)
ASCENT = Method(
    ascent_alone, {"max_iter": 300}, st.floats(0.01, 100), st.floats(-0.9, 5), not_flat, 1e-8
)
IM = Method(
    nullcontext,
    {"solver": "im", "epsilon": 1e-12, "max_iter": 5000},
    st.floats(0.1, 2),
    st.floats(-0.5, 3),
    well_conditioned,
    1e-6,
)
METHODS = {"im": IM, "newton": NEWTON, "ascent": ASCENT}


def each_method(**more):
    methods = METHODS | more
    return pytest.mark.parametrize("method", methods.values(), ids=methods.keys())
