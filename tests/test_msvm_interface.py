"""What each MSVM function returns, prints and warns."""

from typing import get_args, get_origin

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import pdist

import msvm_numba as msvm
from tests import naive
from tests.strategies import Problem, blobs, stacked

X, y = blobs()
PROBLEM = Problem(X, y, np.linspace(0, 2, y.size), 1.3, 0.2, 0.01)
V = np.random.default_rng(1).normal(size=PROBLEM.shape)


def test_msvmmaj_has_the_defaults_of_the_original(capsys):
    W, t = msvm.msvmmaj(X, y)
    fit = msvm.msvm_fit(X, y, p=1, kappa=0.5, lambda_=0.125, epsilon=3e-10, verbose=True)
    assert_array_equal(np.vstack([t, W]), stacked(fit))
    shown = np.loadtxt(capsys.readouterr().out.splitlines())
    assert_allclose(shown[:, 1], np.tile(fit.history[1:], 2), atol=1e-15)


def test_the_default_penalty_suits_rows_of_unit_length():
    X, y = blobs(400, 50, 3)
    X, y = X / np.linalg.norm(X, axis=1, keepdims=True) / 3, y == 0
    fit = msvm.msvm_fit(X, y)
    assert_array_equal(fit.W, msvm.msvm_fit(X, y, lambda_=1 / 800).W)
    assert_array_equal(fit.predict(X), y)


def test_other_modes_print_nothing_and_empty_arrays_mean_none(capsys):
    W, _ = msvm.msvmmaj(X, y, [], 1, 0.5, 0.125, 3e-10, "quiet", 0, np.zeros((0, 0)))
    assert_array_equal(W, msvm.msvm_fit(X, y, lambda_=0.125).W)
    assert capsys.readouterr().out == ""


def test_prediction_is_the_nearest_vertex():
    fit = msvm.msvm_fit(X, np.array(["c", "a", "b"])[y])
    nearest = naive.nearest_vertex(X, fit.W, fit.t)
    assert_array_equal(fit.predict(X), np.array(["a", "b", "c"])[nearest])
    assert_array_equal(msvm.msvm_predict(X, fit.W, fit.t), nearest + 1)
    assert_array_equal(msvm.msvm_predict(X, fit.W, fit.t[:, None], fit.classes), fit.predict(X))
    assert_allclose(fit.decision_function(X), (X @ fit.W + fit.t) @ naive.simplex(3).T)


def test_a_tie_goes_to_the_first_class():
    assert msvm.msvm_fit(np.zeros((25, 2)), np.arange(25) % 5).predict([0, 0]) == 0
    assert msvm.msvm_predict(X[:2], np.zeros((5, 2)), [0, 0], ["a", "b", "c"]).tolist() == ["a"] * 2


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_support_marks_weighted_objects_with_a_margin_below_one(form):
    fit = msvm.msvm_fit(form(X), y, **PROBLEM.options)
    q, other = naive.margins(PROBLEM.Z, y, stacked(fit))
    assert_array_equal(fit.support, ((q < 1) & other).any(axis=1) & (PROBLEM.rho > 0))
    assert 0 < fit.support.sum() < y.size - 1


@pytest.mark.parametrize("form", [np.asarray, sparse.csc_matrix])
@pytest.mark.parametrize("p", [1.0, 1.3, 1.5, 2.0])
def test_update_is_the_papers(form, p):
    problem = PROBLEM._replace(p=p)
    arguments = form(problem.Z), *problem.mirrored[1:], None, None, V
    assert_allclose(msvm.getUpdate(*arguments)[0], naive.update(*problem.naive, V), atol=1e-12)
    assert msvm.getLoss(*arguments) == pytest.approx(naive.loss(*problem.naive, V), rel=1e-13)


def test_im_doubles_its_steps_from_the_52nd_iteration_and_works_on_wide_data():
    problem = Problem(*blobs(12, 30), np.ones(12), 1.5, 0.0, 1e-3)
    V = np.random.default_rng(0).normal(size=problem.shape)
    with pytest.warns(RuntimeWarning, match="max_iter=55"):
        fit = msvm.msvm_fit(*problem[:2], **problem.options, seedV=V, solver="im", max_iter=55)
    for index in range(55):
        V = V + (1 + (index >= 51)) * (naive.update(*problem.naive, V) - V)
    assert not fit.converged
    assert_allclose(stacked(fit), V, atol=1e-9)


@pytest.mark.parametrize("solver", ["auto", "im"])
def test_debug_warns_only_of_a_majorizer_that_does_not_touch(solver, monkeypatch):
    def run():
        return msvm.msvmmaj(X, y, *PROBLEM[2:], 1e-3, "quiet", 1, solver=solver)

    run()
    right = msvm.majorization_coefficients
    monkeypatch.setattr(
        msvm, "majorization_coefficients", lambda *a: np.add(right(*a), [[[0]], [[0]], [[1e-8]]])
    )
    with pytest.warns(RuntimeWarning, match="does not touch"):
        run()
    with pytest.warns(RuntimeWarning, match="does not touch"):
        msvm.getUpdate(*PROBLEM.mirrored, None, None, V, 1)


@pytest.mark.parametrize("start", [V, 0 * V], ids=["anywhere", "zero"])
def test_debug_warns_of_a_majorizer_that_is_too_flat(start, monkeypatch):
    right = msvm._sum_of_a
    monkeypatch.setattr(msvm, "_sum_of_a", lambda *a: right(*a) / 100)
    with pytest.warns(RuntimeWarning, match="The majorizer") as caught:
        _, oldL = msvm.getUpdate(*PROBLEM.mirrored, None, None, start, 1)
    assert "lies below" in str(caught[-1].message)
    assert (oldL > 2 * naive.loss(*PROBLEM.naive, start)) == start.any()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_mirrored_steps_take_no_penalty(form):
    problem = PROBLEM._replace(lambda_=0.0)
    arguments = form(problem.Z), *problem.mirrored[1:]
    assert msvm.getLoss(*arguments, None, None, V) == pytest.approx(naive.loss(*problem.naive, V))
    newV, _ = msvm.getUpdate(*arguments, None, None, V)
    assert_allclose(newV, naive.update(*problem.naive, V), atol=1e-12)
    whole, _ = naive.majorizer(*problem.naive, newV, V)
    assert msvm.majorizer(*arguments, newV, V) == pytest.approx(whole)


@pytest.mark.parametrize("solver", ["auto", "im"])
def test_a_cap_warns_with_the_remedy(solver):
    with pytest.warns(RuntimeWarning, match="Raise max_iter") as caught:
        fit = msvm.msvm_fit(X, y, solver=solver, max_iter=1)
    assert (fit.converged, fit.n_iter, caught[0].filename) == (False, 1, __file__)


def test_the_weights_are_divided_by_n_and_zero_weight_removes_all_influence():
    rho = (y != 2) * (np.arange(y.size) % 4 > 0)
    fit = msvm.msvm_fit(X, y, rho=rho)
    assert fit.loss == pytest.approx(naive.loss(PROBLEM.Z, y, rho, 1, 0.5, 1 / 120, stacked(fit)))
    wild = msvm.msvm_fit(np.where(rho[:, None], X, 1e100), y, rho=rho)
    assert_array_equal(stacked(wild), stacked(fit))
    assert msvm.msvm_fit(X, y, rho=y == 1).loss == 0


def test_a_start_at_the_optimum_saves_work():
    cold = msvm.msvm_fit(X, y, kappa=-0.9, lambda_=1e-3)
    warm = msvm.msvm_fit(X, y, kappa=-0.9, lambda_=1e-3, seedV=stacked(cold))
    assert warm.n_iter == 1 < cold.n_iter


def test_sparse_columns_that_are_empty_or_far_from_zero():
    shifted = sparse.csr_array(np.c_[np.zeros((y.size, 20)), X + 1e6])
    fit = msvm.msvm_fit(shifted, y)
    assert fit.loss == pytest.approx(msvm.msvm_fit(X, y).loss, rel=1e-8)
    assert fit.predict(shifted[[0]].reshape(-1)) == fit.predict(shifted)[0]
    assert_array_equal(fit.predict(shifted), msvm.msvm_fit(X, y).predict(X))


@pytest.mark.parametrize("solver", ["auto", "im"])
@pytest.mark.parametrize("shape", [(20, 3), (6, 30)])
@pytest.mark.parametrize(("scale", "weight"), [(1e149, 1), (1e149, 1e150), (1e-200, 1)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_extreme_magnitudes_give_no_nan(solver, shape, scale, weight):
    X, y = blobs(*shape)
    fit = msvm.msvm_fit(X * scale, y, rho=np.full(y.size, weight), solver=solver, max_iter=300)
    assert np.isfinite([*stacked(fit).flat, *fit.history]).all()


def test_small_helpers():
    assert_allclose(pdist(msvm.SimplexGen(7)), 1)
    assert_allclose(msvm.group_weights(["b", "a", "b", "b"]), [2 / 3, 2, 2 / 3, 2 / 3])
    labels, K = msvm.fix_labels([10, -3, 10, 7])
    assert (labels.tolist(), K) == ([3, 1, 3, 2], 3)
    assert msvm.huber_hinge([[-2, 0], [1, 3]], 1).tolist() == [[2, 0.25], [0, 0]]
    assert isinstance(msvm.huber_hinge(0, 1), float)
    assert [np.shape(part) for part in msvm.majorization_coefficients(X, 1.5, 0)] == [X.shape] * 3
    assert len(repr(msvm.msvm_fit(X, y))) < 120


@pytest.mark.compiled
def test_no_compiled_function_returns_arrays_in_a_tuple():
    """Ctrl-C would become a SystemError there."""
    loops = [value.py_func for value in vars(msvm).values() if hasattr(value, "py_func")]
    returned = {loop.__name__: loop.__annotations__["return"] for loop in loops}
    assert "_sweep" in returned
    tuples = [get_args(kind) for kind in returned.values() if get_origin(kind) is tuple]
    assert not [parts for parts in tuples if msvm.Array in parts]
