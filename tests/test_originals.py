"""The modules return what the MATLAB and R originals return; see reference/README.md."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crda_numba as crda
import msvm_numba as msvm
from examples.khan import load_khan

# The training samples of the CRDA authors' demo
DEMO = [60, 57, 61, 13, 7, 2, 21, 19, 8, 5, 20, 43, 51, 45, 46, 34, 33, 24, 39, 41, 30, 37]


def recorded(name):
    cases = json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())
    return pytest.mark.parametrize("case", cases, ids=range(len(cases)))


def assert_matches(value, expected):
    assert_allclose(value, expected, rtol=1e-9, atol=1e-11)


@recorded("msvm")
def test_msvm_pieces(case):
    y, K = msvm.fix_labels(case["y"])
    assert_array_equal(y, case["fixed_labels"])
    assert_matches(msvm.SimplexGen(K), case["SimplexGen"])
    R = msvm.categorymat(y, K)
    assert_array_equal(R, case["categorymat"])
    model = [case[key] for key in ("rho", "p", "kappa", "lambda")]
    arguments = np.c_[np.ones(y.size), case["X"]], y, *model, None, R, case["V0"]
    assert_matches(msvm.getLoss(*arguments), case["getLoss_at_V0"])
    newV, oldL = msvm.getUpdate(*arguments)
    assert_matches(newV, case["getUpdate_at_V0"])
    assert oldL == 0.0


@pytest.mark.compiled
@recorded("msvm")
def test_im_takes_the_original_iterates(case, capsys):
    arguments = [case[key] for key in ("X", "y", "rho", "p", "kappa", "lambda", "epsilon")]
    W, t = msvm.msvmmaj(*arguments, "show", 0, case["V0"], solver="im")
    index, loss, previous, drop = np.loadtxt(capsys.readouterr().out.splitlines()).T
    assert_array_equal(index, np.arange(case["n_iter"]))
    assert_matches(loss[:80], case["first_losses"])
    assert_matches(loss[-1], case["final_loss"])
    assert_matches(previous, np.r_[case["getLoss_at_V0"], loss[:-1]])
    assert_matches(drop, (previous - loss) / loss)
    assert_allclose(np.vstack([t, W]), [case["t"], *case["W"]], rtol=0, atol=1e-9)


@recorded("crda")
def test_crda_coefficients(case):
    X, y = case["X"], case["y"]
    assert_matches(crda.crda_regparam(X), case["alpha"])
    assert_matches(crda.crda_regparam(X, False), case["alpha_uncentred"])
    result = crda.CRDA_coefmat(X, y)
    assert_matches(result.regparam, case["alpha"])
    assert_matches(result.M, case["M"])
    assert_matches(result.B, case["B"])
    assert_matches(crda.CRDA_coefmat(X, y, M=case["M"]).B, case["B"])
    assert_matches(crda.CRDA_coefmat(X, y, 0.3).B, case["B_at_al_0.3"])


@recorded("crda")
def test_crda_rankings_and_labels(case):
    Xt, X, y = case["Xt"], case["X"], case["y"]
    for expected in case["selectors"]:
        q = expected["q"]
        result = crda.CRDA0(Xt, X, y, q=q)
        assert expected["default_K"] == result.K
        assert_array_equal(result.Ind + 1, expected["Ind"])
        assert_array_equal(result.yhat, expected["yhat_default"])
        again = crda.CRDA0(Xt, None, y, case["K"], q, "uniform", result.B, result.M)
        assert_array_equal(again.yhat, expected["yhat_at_K_uniform"])


@recorded("crda")
def test_crda_cross_validation(case):
    result = crda.crda(case["X"], case["y"], kgrid=case["kgrid"], folds=case["folds"])
    assert_allclose(result.cverr, case["cverr"], atol=1e-12)


def test_khan_on_the_split_of_the_authors_demo():
    X, y, _, _ = load_khan()
    train, test = DEMO, np.setdiff1d(np.arange(63), DEMO)
    results = [crda.crda(X[train].T, y[train], X[test].T, q, kgrid=115) for q in crda.SELECTORS]
    assert all((result.yhat == y[test]).all() for result in results)
    first = results[0]
    assert_matches(first.regparam, 0.446350920264298)
    assert_matches(np.abs(first.B).sum(), 13204.5866217949)
    assert [crda.hard_threshold(first.B, q=q).K for q in crda.SELECTORS] == [835, 612, 849, 857]
    assert (first.Ind[:5] + 1).tolist() == [1916, 846, 1915, 1066, 544]
    assert crda.crda(X[train].T, y[train]).kgrid[-2] == 612


def test_the_authors_demo_gives_their_genes():
    X, y, _, _ = load_khan()
    test = np.setdiff1d(np.arange(63), DEMO)
    folds = np.empty(len(DEMO), int)
    folds[np.argsort(y[DEMO], kind="stable")] = np.arange(len(DEMO)) % 5
    result = crda.crda(X[DEMO].T, y[DEMO], X[test].T, folds=folds)
    assert (result.K, result.q, result.scale) == (115, "inf", False)
    assert (result.features[:8] + 1).tolist() == [1916, 846, 1915, 1066, 544, 851, 107, 1427]
    assert_array_equal(result.yhat, y[test])


@pytest.mark.parametrize("offset", [0, 8])
def test_khan_on_the_usual_split(offset):
    X, y, Xt, yt = load_khan()
    result = crda.crda(X.T + offset, y, Xt.T + offset)
    assert_matches(result.regparam, 0.676329849850045)
    assert result.K == 115
    assert_array_equal(result.yhat, yt)
