"""How `crda` builds its grid and folds and makes its choice, and what the results hold."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import crda_numba
from crda_numba import CRDA0, CRDA_coefmat, crda, hard_threshold
from tests import naive
from tests.strategies import blobs

X, y = blobs(33, 410, 3, 0.25)
X, y = X.T[:, :-4] + 2, y[:-4]
each_selection = pytest.mark.parametrize("selection", ["threshold", "backward"])


def test_the_default_grid():
    result = crda(X, y, nK=4)
    Kup = min(hard_threshold(result.B, q=q).K for q in result.selectors)
    core = np.geomspace(20.5, Kup, 4).round().tolist()
    assert result.kgrid.tolist() == [1, 2, 4, 8, 16, 20, *core[1:], 410]  # 20.5 rounds to even
    assert result.selectors == ("inf", "var", 2, 1)
    assert result.cverr.shape == (result.kgrid.size, 4)
    assert_array_equal(result.features, hard_threshold(result.B, q=result.q).Ind[: result.K])


def test_a_given_grid_is_sorted_and_clipped_and_one_cell_needs_no_search():
    assert crda(X, y, kgrid=[900, 5, 5.0, 410, 2]).kgrid.tolist() == [2, 5, 410]
    assert crda(X, y, kgrid=7).cverr.shape == (1, 4)
    single = crda(X[:, :4], [0, 0, 1, 1], q=math.inf, kgrid=7)
    assert (single.cverr, single.yhat, single.K, single.q) == (None, None, 7, "inf")
    assert (single.temperature, single.cvpred) == (1, None)
    assert "share of folds" not in single.summary()


@pytest.mark.parametrize(
    ("mistakes", "core", "choice"),
    [
        ([[0, 0], [9, 9], [0, 9], [0, 9]], [2, 3], (2, 0)),  # the first K of the core
        ([[0, 0], [9, 9], [0, 9], [0, 9]], [3, 2], (3, 0)),  # in the core's own order
        ([[0, 9], [0, 9], [0, 0], [9, 8]], [2, 3], (2, 1)),  # the selector that is best in the core
        ([[9, 0], [9, 0], [0, 0], [9, 9]], [2, 3], (2, 0)),  # and then the first
        ([[0, 0], [0, 9], [1, 1], [9, 9]], [2, 3], (2, 0)),  # one mistake is one standard error
        ([[0, 0], [0, 9], [2, 2], [9, 9]], [2, 3], (1, 0)),  # two are more; the nearest K wins
        ([[9, 9], [5, 5], [5, 5], [0, 0]], [1, 2], (3, 0)),
    ],
)
def test_the_choice_among_cells(mistakes, core, choice):
    wrong, folds = np.arange(20) < np.array(mistakes)[:, :, None], np.arange(20) % 2
    assert crda_numba._choose(wrong.mean(axis=2), wrong, folds, np.array(core)) == choice


def test_a_tie_goes_to_the_first_K_as_given():
    X, y = blobs(40, 300, 2, 2.0)
    for kgrid in [200, 100, 50], [100, 200, 50]:
        result = crda(X.T, y, kgrid=kgrid)
        assert not result.cverr.any()
        assert kgrid[0] == result.K


@each_selection
def test_a_few_true_genes_among_many_are_found(selection):
    rng = np.random.default_rng(0)
    y = np.arange(660) % 2
    X = rng.normal(size=(5000, 660))
    X[:8] += 1.6 * y
    result = crda(X[:, :60], y[:60], X[:, 60:], selection=selection)
    assert result.K < 5000 / 20
    assert np.mean(result.yhat != y[60:]) < 0.06


def test_folds_are_stratified_and_seeded():
    folds = crda_numba._stratified_folds(y, 5, 0)
    assert np.ptp(np.bincount(folds)) <= 1
    assert np.ptp(pd.crosstab(folds, y).to_numpy(), axis=0).max() <= 1
    assert_array_equal(crda(X, y).cverr, crda(X, y, folds=["abcde"[f] for f in folds]).cverr)
    assert not np.array_equal(crda(X, y).cverr, crda(X, y, random_state=1).cverr)
    assert_allclose(crda(X, y, nfolds=99).cverr, crda(X, y, folds=np.arange(y.size)).cverr)


def test_centring():
    centred, raw = crda(X, y), crda(X, y, centerX=False)
    assert_allclose(centred.muX, X.mean(axis=1))
    assert_allclose(centred.B, CRDA_coefmat(X - centred.muX[:, None], y).B, atol=1e-12)
    assert_allclose(centred.M, raw.M - centred.muX[:, None], atol=1e-12)
    assert not raw.muX.any()
    assert_allclose(raw.B, CRDA_coefmat(X, y).B, atol=1e-12)
    assert raw.regparam == pytest.approx(naive.regparam(X))


def test_priors():
    names = np.array(["b", "c", "a"])[y]
    shares = pd.Series(names).value_counts().sort_index().to_numpy() / y.size
    counts = pd.Series(pd.Categorical(names, ["unused", "c", "b", "a"])).value_counts()
    for prior in "estimated", counts, counts.to_dict() | {"absent": 9}, 7 * shares:
        assert_allclose(crda(X, names, prior=prior).prior, shares)
    assert_allclose(CRDA0(None, X, names).prior, shares)
    assert_allclose(crda(X, names).prior, 1 / 3)
    assert set(crda(X, names, X, kgrid=1, prior=[1, 1e99, 1]).yhat) == {"b"}


@each_selection
def test_labels_scores_and_probabilities_agree(selection):
    result = crda(X, y + 5, 1e3 * X, prior=[1, 5, 2], selection=selection)
    probabilities, scores = result.predict_proba(1e3 * X), result.decision_function(1e3 * X)
    assert np.abs(scores).max() > 1e3
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(probabilities.argmax(axis=1) + 5, result.yhat)
    odds = np.exp(result.decision_function(X) / result.temperature)
    assert_allclose(result.predict_proba(X), odds / odds.sum(axis=1, keepdims=True))


def test_a_tie_goes_to_the_first_class():
    twins = [[-1, 1, -1, 1, -1, 1, -1, 1]]
    result = crda(twins, list("bbaabbaa"), [[5]], folds=[0] * 4 + [1] * 4)
    assert (result.yhat.tolist(), result.predict_proba([5]).tolist()) == (["a"], [[0.5, 0.5]])
    uneven = crda([[-1, 1] * 6], list("aaaabb") * 2, folds=[0] * 6 + [1] * 6)
    assert_allclose(uneven.cverr, 1 / 3)


@each_selection
@pytest.mark.parametrize("shape", [(500, 60), (40, 24), (6, 36)])
def test_genotypes_in_any_order_give_the_same_errors(shape, selection):
    for rng in map(np.random.default_rng, range(10)):
        genotypes, order = rng.binomial(2, 0.3, shape), rng.permutation(shape[1])
        labels, folds = np.arange(shape[1]) % 3, np.arange(shape[1]) // 3 % 4
        plain = crda(genotypes, labels, folds=folds, selection=selection)
        other = crda(genotypes[:, order], labels[order], folds=folds[order], selection=selection)
        assert_array_equal(other.cverr, plain.cverr)
        assert_array_equal(other.cvpred, plain.cvpred[order])
        assert_array_equal(other.features, plain.features)


@pytest.mark.parametrize("seed", range(8))
def test_rounding_breaks_no_ties(seed):
    rng = np.random.default_rng(seed)
    genotypes, labels, folds = (
        rng.binomial(2, 0.3, (500, 60)),
        np.arange(60) % 3,
        np.arange(60) // 12,
    )
    plain = crda(genotypes, labels, folds=folds)
    other = crda(genotypes[:, ::-1] * 1e-8, labels[::-1], folds=folds[::-1])
    assert_array_equal(other.cverr, plain.cverr)
    assert_array_equal(other.Ind[:100], plain.Ind[:100])
    twin = rng.normal(size=(50, 10))
    twins, labels = np.c_[twin, twin, twin[::-1] + 1], np.repeat([0, 1, 2], 10)
    assert 1 not in crda(twins, labels, twins, q=2, kgrid=50).yhat


def test_large_common_scores_are_not_taken_for_ties():
    far = CRDA0(X[:3] + 1e6, X[:3] + 1e6, y, 3)
    assert_array_equal(far.yhat, CRDA0(X[:3], X[:3], y, 3).yhat)


def test_threshold_corners():
    B = np.array([[1e3, 1e3], [1.1e3, 0], [0, 0]])
    assert hard_threshold(B, q=1e6).Ind.tolist() == [1, 0, 2]
    assert hard_threshold(B[::-1] * 1e-200, q=2, Ind=[0, 1, 2]).Ind.tolist() == [2, 1, 0]
    assert hard_threshold(np.full((30, 2), 0.1)).K == 1
    assert hard_threshold(B, 2.0).B.tolist() == B.tolist()


def test_few_samples_many_classes_and_brief_results():
    assert np.isfinite(CRDA_coefmat(X[:, :3], [0, 0, 1], al=0.5).B).all()
    many, labels = blobs(149, 20, 50, 5.0)
    result = crda(many.T, np.r_[labels[:-1], 50], many.T)
    assert np.mean(result.yhat == labels) > 0.95
    assert all(len(repr(r)) < 120 for r in (crda(X, y), CRDA_coefmat(X, y), CRDA0(X, X, y)))


def test_the_two_modules_share_the_same_text():
    shared = re.compile(r"^# ---- Shared with \S+(.*?)^# ---- End of the shared part", re.S | re.M)
    ours, theirs = (
        shared.findall((Path(__file__).parent.parent / name).read_text(encoding="utf-8"))
        for name in ("crda_numba.py", "msvm_numba.py")
    )
    assert ours
    assert ours == theirs
