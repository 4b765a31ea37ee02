"""The problems that Hypothesis draws, and seeded ones for the tests with fixed cases."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from msvm_numba import msvm_fit

ps = st.sampled_from([1.0, 1.5, 2.0, 1.0001, 1.9999]) | st.floats(1, 2)
kappas = st.sampled_from([-0.999, -0.9, 0.0, 0.5, 5.0, 100.0]) | st.floats(-0.999, 100)
lambdas = st.floats(-20, 18).map(lambda exponent: 2.0**exponent)
seeds = st.integers(0, 2**32 - 1)
selectors = st.sampled_from(["inf", "var", 2, 1, 3.5])


@st.composite
def margins(draw, p, kappa):
    """Draw any margin, or one on or beside a knot of the hinge or of its majorizer."""
    knots = [1.0, -kappa, (1 - kappa) / 2, (p + kappa - 1) / min(p - 2, -1e-5)]
    nudge = st.sampled_from([0.0, 0.0, 1e-15, -1e-15, 1e-7, -1e-7])
    return draw(st.floats(-1e3, 1e3) | st.builds(float.__add__, st.sampled_from(knots), nudge))


@st.composite
def matrices(draw, rows, columns):
    """Draw Gaussian entries, small whole numbers (which tie and hit knots), or Hypothesis's own."""
    kind, rng = draw(st.integers(0, 2)), np.random.default_rng(draw(seeds))
    if kind == 0:
        return rng.normal(size=(rows, columns))
    if kind == 1:
        return rng.integers(-2, 3, size=(rows, columns)).astype(float)
    return draw(arrays(float, (rows, columns), elements=st.floats(-10, 10)))


@st.composite
def labels(draw, n, K):
    """Draw n positions, among which each of 0..K-1 occurs."""
    rng = np.random.default_rng(draw(seeds))
    return rng.permutation(np.r_[np.arange(K), rng.integers(0, K, n - K)])


class Problem(NamedTuple):
    """An MSVM problem, with y in 0..K-1."""

    X: np.ndarray
    y: np.ndarray
    rho: np.ndarray
    p: float
    kappa: float
    lambda_: float

    @property
    def Z(self):
        return np.c_[np.ones(len(self.y)), self.X]

    @property
    def shape(self):
        """The shape of V."""
        return self.X.shape[1] + 1, int(self.y.max())

    @property
    def options(self):
        """The keywords of `msvm_fit`."""
        return {"rho": self.rho, "p": self.p, "kappa": self.kappa, "lambda_": self.lambda_}

    @property
    def mirrored(self):
        """The first six arguments of `getLoss`, `getUpdate` and `majorizer`."""
        return self.Z, self.y + 1, *self[2:]

    @property
    def naive(self):
        """The first six arguments of `naive.loss` and `naive.update`."""
        return self.Z, *self[1:]


@st.composite
def problems(draw, lambdas=lambdas, kappas=kappas):
    """Draw a tall or wide problem, with classes from mixed to far apart, and any weights."""
    K = draw(st.integers(2, 5))
    n, m = draw(st.integers(K, 30)), draw(st.integers(1, 6) | st.integers(1, 40))
    y = draw(labels(n, K))
    X = draw(matrices(n, m)) + draw(st.sampled_from([0, 1, 4])) * draw(matrices(K, m))[y]
    weights = st.sampled_from([0.0, 1.0]) | st.floats(1e-3, 1e3)
    rho = draw(st.just(np.ones(n)) | arrays(float, n, elements=weights).filter(np.any))
    return Problem(X, y, rho, draw(ps), draw(kappas), draw(lambdas))


@st.composite
def points(draw, problem):
    """Draw a V for a problem."""
    return draw(st.sampled_from([0, 0.01, 1, 1, 30])) * draw(matrices(*problem.shape))


@st.composite
def expression_data(draw):
    """Draw wide or tall CRDA data (X, y, folds) in which every fold can be fitted."""
    G, count = draw(st.integers(2, 4)), draw(st.integers(2, 6))
    n, p = draw(st.integers(4 * G + 4, 40)), draw(st.integers(1, 8) | st.integers(1, 80))
    rng = np.random.default_rng(draw(seeds))
    y = np.r_[0, 0, 0, 0, 1, 1, 1, 1, draw(labels(n - 8, G))]
    folds = np.r_[0, 0, 1, 1, 0, 0, 1, 1, draw(labels(n - 8, min(count, n - 8)))]
    noise = rng.standard_t(draw(st.sampled_from([2, 30])), size=(p, n))
    shared = draw(st.sampled_from([0, 2])) * rng.normal(size=(p, 1)) * rng.normal(size=n)
    order = rng.permutation(n)
    return (noise + shared + rng.normal(size=(p, G))[:, y])[:, order], y[order], folds[order]


def blobs(n=60, m=5, K=3, spread=1.0, seed=0):
    """Return samples x features of unit noise around class means, and labels 0..K-1."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(n) % K
    return rng.normal(size=(n, m)) + spread * rng.normal(size=(K, m))[y], y


def stacked(fit):
    """Return a fit's V."""
    return np.vstack([fit.t, fit.W])


def solve(problem, **more):
    """Fit a problem, which must converge."""
    fit = msvm_fit(problem.X, problem.y, **problem.options, **more)
    assert fit.converged
    return fit


def same(loss):
    return pytest.approx(loss, rel=1e-8, abs=1e-20)
