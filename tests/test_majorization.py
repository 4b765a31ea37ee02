"""The majorization inequality, on which iterative majorization rests."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from msvm_numba import getLoss, getUpdate, huber_hinge, majorization_coefficients, majorizer
from tests import naive
from tests.strategies import kappas, margins, points, problems, ps, seeds


def rounding(a, b, c, x):
    """Bound the rounding error of a x^2 - 2 b x + c."""
    return 1e-13 * (a * x * x + 2 * abs(b * x) + abs(c))


@given(st.data(), ps, kappas)
def test_hinge_follows_its_definition(data, p, kappa):
    q = data.draw(margins(p, kappa))
    assert huber_hinge(q, kappa) == approx(naive.hinge(q, kappa), rel=1e-12, abs=0)


@given(st.data(), ps, kappas)
def test_quadratic_lies_above_the_error(data, p, kappa):
    """h(x)^p <= a x^2 - 2 b x + c for every x."""
    q, far = data.draw(margins(p, kappa)), data.draw(margins(p, kappa))
    a, b, c = majorization_coefficients(q, p, kappa)
    offsets = np.geomspace(1e-4, 1e6, 200)
    x = np.r_[far, q + offsets, q - offsets]
    slack = rounding(a, b, c, x) + rounding(a, b, c, q)  # b and c were themselves rounded at q
    assert np.all(naive.hinge(x, kappa) ** p <= a * x * x - 2 * b * x + c + slack)


@given(st.data(), ps, kappas)
def test_quadratic_touches_the_error(data, p, kappa):
    """h(q)^p = a q^2 - 2 b q + c, with the paper's a."""
    q = data.draw(margins(p, kappa))
    a, b, c = majorization_coefficients(q, p, kappa)
    assert abs(a * q * q - 2 * b * q + c - naive.hinge(q, kappa) ** p) <= rounding(a, b, c, q)
    # The paper's a jumps at two knots, and either side's value is right there.
    sides = q + np.array([-1e-13, 0, 1e-13]) * (1 + abs(q))
    assert np.isclose(a, naive.quadratic_coefficient(sides, p, kappa), 1e-9, 0).any()


@given(ps, kappas)
def test_a_margin_of_exactly_one_belongs_to_the_curved_part(p, kappa):
    a = float(naive.quadratic_coefficient(np.float64(1), p, kappa))
    assert majorization_coefficients(1, p, kappa) == approx((a, a, a), rel=1e-12)


@given(st.data(), problems())
def test_majorizer_lies_above_the_loss(data, problem):
    """L(V) <= g(V, Vbar), for V near Vbar and far from it."""
    Vbar = data.draw(points(problem))
    V = Vbar + data.draw(points(problem))
    assert (
        naive.loss(*problem.naive, V) <= majorizer(*problem.mirrored, V, Vbar) * (1 + 1e-9) + 1e-9
    )


@given(st.data(), problems())
def test_majorizer_touches_the_loss(data, problem):
    """g(V, V) = L(V)."""
    V = data.draw(points(problem))
    loss = approx(naive.loss(*problem.naive, V), rel=1e-10)
    whole, size = naive.majorizer(*problem.naive, V, V)
    assert whole == approx(loss.expected, abs=1e-12 * size)
    assert majorizer(*problem.mirrored, V, V) == loss
    assert getLoss(*problem.mirrored, None, None, V) == loss
    assert getUpdate(*problem.mirrored, None, None, V, debug=1)[1] == loss


@given(st.data(), problems(), seeds)
def test_majorizer_is_the_papers(data, problem, seed):
    """Vbar is Gaussian, since g jumps where a margin meets a knot."""
    Vbar = np.random.default_rng(seed).normal(size=problem.shape)
    V = data.draw(points(problem))
    whole, size = naive.majorizer(*problem.naive, V, Vbar)
    assert majorizer(*problem.mirrored, V, Vbar) == approx(whole, abs=1e-9 * size)


@given(st.data(), problems())
def test_sandwich(data, problem):
    """L(V+) <= g(V+, V) <= g(V, V) = L(V), and V+ minimises g(., V)."""
    V = data.draw(points(problem))
    newV, _ = getUpdate(*problem.mirrored, None, None, V)
    before, after = naive.loss(*problem.naive, V), naive.loss(*problem.naive, newV)
    between, slack = majorizer(*problem.mirrored, newV, V), 1e-9 * before + 1e-20
    assert after <= between + slack
    assert between <= before + slack
    nudge = 1e-3 * data.draw(points(problem))
    assert between <= majorizer(*problem.mirrored, newV + nudge, V) + slack
