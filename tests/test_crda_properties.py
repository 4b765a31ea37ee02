"""What CRDA computes, against its definitions, and what must not change it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

import crda_numba
from crda_numba import CRDA0, CRDA_coefmat, crda, crda_regparam, hard_threshold
from tests import naive
from tests.strategies import blobs, expression_data, matrices, seeds, selectors

each_selection = pytest.mark.parametrize("selection", ["threshold", "backward"])
fewer = settings(max_examples=max(3, settings().max_examples // 4))  # for many fits an example


def assert_close(B, expected, tolerance=1e-9):
    assert_allclose(B, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@given(st.data(), st.integers(1, 30), st.integers(2, 5), st.integers(1, 35), selectors)
def test_threshold_keeps_exactly_the_K_longest_rows(data, p, G, K, q):
    B = data.draw(matrices(p, G))
    result = hard_threshold(B, K, q)
    kept, dropped = result.Ind[:K], result.Ind[K:]
    assert (result.K, sorted(result.Ind)) == (min(K, p), list(range(p)))
    assert_array_equal(result.B[kept], B[kept])
    assert not result.B[dropped].any()
    ranked = naive.lengths(B / (np.abs(B).max() or 1), q)[result.Ind]
    assert np.all(np.diff(ranked) <= 1e-14)


@given(st.data(), st.integers(1, 30), st.integers(2, 5), st.integers(1, 35), selectors)
def test_threshold_is_idempotent(data, p, G, K, q):
    once = hard_threshold(data.draw(matrices(p, G)), K, q).B
    assert_array_equal(hard_threshold(once, K, q).B, once)


@given(seeds, selectors)
def test_equal_lengths_keep_their_order(seed, q):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, 4, size=300)
    B = rng.permuted(sizes[:, None] * np.array([1.0, -2, 7]), axis=1)
    assert_array_equal(hard_threshold(B, q=q).Ind, np.argsort(-sizes, kind="stable"))


@given(expression_data(), st.floats(0, 0.999), st.booleans())
def test_B_solves_the_p_by_p_system(problem, al, own_means):
    """Wide and tall data take different routes to this one answer."""
    X, y, _ = problem
    p, n = X.shape
    M = np.transpose([X[:, y == g].mean(axis=1) for g in np.unique(y)]) + own_means * X[:, :1]
    result = CRDA_coefmat(X, y, al, M if own_means else None)
    S = (X - M[:, y]) @ (X - M[:, y]).T / n
    assert_close(result.M, M)
    assert_close(result.B, np.linalg.solve(al * S + (1 - al) * np.trace(S) / p * np.eye(p), M))


@given(st.data(), st.integers(1, 40), st.integers(4, 40), st.booleans())
def test_alpha_lies_in_the_unit_interval(data, p, n, centerX):
    X = data.draw(matrices(p, n))
    X[0, 0] = X[0, 1] + 1  # some variance
    assert 0 <= crda_regparam(X, centerX) < 1


@given(expression_data())
def test_alpha_follows_its_formula(problem):
    X, y, _ = problem
    X[1::3] = 0.1  # constant features
    assert crda_regparam(X) == pytest.approx(naive.regparam(X), abs=1e-10)
    assert CRDA_coefmat(X, y).regparam == pytest.approx(naive.regparam(X), abs=1e-10)


def spoil(X, y, folds, how):
    if how == "outlier":
        X[:, np.argmax(folds == 1)] *= 1e5
    if how == "outlying class":
        X, y, folds = np.c_[X, 1e5 * X[:, 0]], np.r_[y, 9], np.r_[folds, 0]
    if how == "lone class":
        X, y, folds = np.c_[X, X[:, 0] + 3], np.r_[y, 9], np.r_[folds, 0]
    if how == "constant but for one fold":
        X[1::2, folds != 0], X[2::4, folds != 1] = 0.1, 1e3 / 7
    if how == "distant classes":
        X = X + 1e4 * np.sin(np.arange(1, len(X) + 1)[:, None] * (y + 1))
    return X, y, folds


@pytest.mark.parametrize(
    "how", ["clean", "outlier", "outlying class", "constant but for one fold", "distant classes"]
)
@fewer
@given(expression_data())
def test_cverr_equals_fitting_each_fold_on_its_own(how, problem):
    X, y, folds = spoil(*problem, how)
    result = crda(X, y, folds=folds, scale=False)
    assert_allclose(result.cverr, naive.cverr(X, y, folds, result.kgrid), atol=1e-12)


@pytest.mark.parametrize("label", [0, 3], ids=["in a class", "as a class"])
@pytest.mark.parametrize("p", [4, 90])
def test_a_held_out_outlier_costs_no_digits(label, p):
    X, y = blobs(30, p, 3)
    X, y, folds = np.c_[X.T, 1e12 * X[0]], np.r_[y, label], np.arange(31) % 2
    wild, calm = (
        crda(X[:, :n], y[:n], q=2, kgrid=3, folds=folds[:n], scale=False) for n in (31, 30)
    )
    assert_array_equal(wild.cvpred[:30:2], calm.cvpred[::2])


@fewer
@given(expression_data(), st.booleans(), st.none() | st.floats(0, 0.99), selectors)
def test_cverr_is_the_error_that_crda_itself_makes(problem, centerX, al, q):
    X, y, folds = problem
    options, shares = {"q": q, "centerX": centerX, "al": al, "scale": False}, np.bincount(y)
    result = crda(X + 3, y, prior="estimated", kgrid=[1, 3], folds=folds, **options)
    rates = np.zeros((folds.max() + 1, result.kgrid.size))
    for fold, row in np.ndindex(rates.shape):
        out, K = folds == fold, result.kgrid[row]
        prior = shares[np.unique(y[~out])]
        part = crda(X[:, ~out] + 3, y[~out], X[:, out] + 3, prior=prior, kgrid=K, **options)
        rates[fold, row] = np.mean(part.yhat != y[out])
        if K == result.K:
            assert_array_equal(result.cvpred[out], part.yhat)
    assert_allclose(result.cverr[:, 0], rates.mean(axis=0), atol=1e-12)
    assert_allclose(result.cvse[:, 0], rates.std(axis=0, ddof=1) / len(rates) ** 0.5, atol=1e-12)


def test_cverr_for_every_K():
    X, y = blobs(90, 23, 3, 0.4)
    folds, grid = np.arange(90) % 3, np.arange(1, 24)
    for kgrid in grid, grid[::2], grid[::3], grid[::5], grid[:3]:
        result = crda(X.T, y, kgrid=kgrid, folds=folds, scale=False)
        assert_allclose(result.cverr, naive.cverr(X.T, y, folds, kgrid), atol=1e-12)


@pytest.mark.parametrize("shape", [(700, 150), (900, 6), (25, 1200)])
def test_cverr_across_batches(shape, monkeypatch):
    monkeypatch.setattr(crda_numba, "_BATCH_CELLS", 0)
    X, y = blobs(*shape, spread=2 / np.sqrt(shape[1]))
    folds = np.arange(y.size) % (25 if y.size == 25 else 3)
    result = crda(X.T, y, folds=folds, scale=False)
    assert_allclose(result.cverr, naive.cverr(X.T, y, folds, result.kgrid), atol=1e-12)


@each_selection
@fewer
@given(expression_data(), st.sampled_from([0, 1e6]), st.sampled_from([1e-100, 1e-8, 3, 1e8, 1e100]))
def test_a_common_shift_and_scale_change_nothing(selection, problem, shift, scale):
    X, y, folds = problem
    X = np.round(X * 2**25) / 2**25  # so that the shift rounds nothing away
    plain = crda(X, y, X, folds=folds, selection=selection)
    for moved, factor in (X + shift, 1), (X * scale, scale):
        other = crda(moved, y, moved, folds=folds, selection=selection)
        assert_array_equal(other.cverr, plain.cverr)
        assert_array_equal(other.features, plain.features)
        assert_array_equal(other.yhat, plain.yhat)
        assert_close(other.B * factor, plain.B)


@each_selection
@fewer
@given(expression_data(), seeds)
def test_permuting_features_and_samples_changes_nothing(selection, problem, seed):
    X, y, folds = problem
    rng = np.random.default_rng(seed)
    folds = crda_numba._share_out(folds, y)  # which deals out samples in their order
    rows, columns = rng.permutation(len(X)), rng.permutation(y.size)
    plain = crda(X, y, X, folds=folds, selection=selection)
    other = crda(
        X[rows][:, columns], y[columns], X[rows], folds=folds[columns], selection=selection
    )
    assert_array_equal(other.cverr, plain.cverr)
    assert_array_equal(rows[other.features], plain.features)
    assert_array_equal(other.yhat, plain.yhat)


@given(expression_data(), st.integers(1, 20), selectors)
def test_scores_follow_their_formula(problem, K, q):
    X, y, _ = problem
    result = CRDA0(X, X, y, K, q)
    scores = naive.scores(X, naive.threshold(result.B, K, q), result.M, np.bincount(y) / y.size)
    assert_close(result.decision_function(X), scores)
    assert_array_equal(result.yhat, scores.argmax(axis=1))


@each_selection
@settings(max_examples=max(2, settings().max_examples // 50))
@given(seeds, st.integers(2, 3))
def test_on_noise_the_error_and_the_log_loss_stay_at_chance(selection, seed, G):
    """Each figure is a mean over 20 data sets, and each bound is several standard errors wide."""
    rng, y, Xt_labels = np.random.default_rng(seed), np.arange(60) % G, np.arange(120) % G
    held_out, fresh, losses = [], [], []
    for _ in range(20):
        X, Xt = np.split(rng.normal(size=(200, 180)), [60], axis=1)
        result = crda(X, y, Xt, selection=selection)
        held_out.append(result.cverr.mean())
        fresh.append(np.mean(result.yhat != Xt_labels))
        losses.append(-np.log(result.predict_proba(Xt)[np.arange(120), Xt_labels]).mean())
    assert np.mean(held_out) == pytest.approx(1 - 1 / G, abs=0.06)
    assert np.mean(fresh) == pytest.approx(1 - 1 / G, abs=0.06)
    assert np.log(G) - 0.02 < np.mean(losses) < np.log(G) + 0.2


@each_selection
@fewer
@given(expression_data(), seeds)
def test_with_scale_a_features_unit_changes_nothing(selection, problem, seed):
    X, y, folds = problem
    units = 10 ** np.random.default_rng(seed).uniform(-8, 8, (len(X), 1))
    options = {"folds": folds, "scale": True, "selection": selection}
    plain, other = crda(X, y, X, **options), crda(X * units, y, X * units, **options)
    assert_array_equal(other.yhat, plain.yhat)
    assert_array_equal(other.features, plain.features)
    assert_close(other.B * units, plain.B)
    assert_close(other.M / units, plain.M)
    assert_allclose(other.predict_proba(X * units), plain.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("how", ["clean", "outlier"])
@fewer
@given(expression_data())
def test_scale_is_the_search_on_standardised_data(how, problem):
    X, y, folds = spoil(*problem, how)
    result = crda(X, y, folds=folds, scale=True)
    standardised = X / X.std(axis=1, keepdims=True)
    assert_allclose(result.cverr, naive.cverr(standardised, y, folds, result.kgrid), atol=1e-12)


def turns(worth):
    """Return the features in the order in which the classes take them, and who takes each."""
    left, taken = list(range(worth.shape[0])), {}
    classes = np.argsort(-worth.max(axis=0).round(10), kind="stable")
    for g in np.resize(classes, len(left)):
        taken[left.pop(worth[left, g].argmax())] = g
    return np.array(list(taken)), np.array(list(taken.values()))


def backward(X, y, sizes):
    """Yield each step's features, B, M and turns for centred X, from blocks of the p x p Sigma."""
    (p, n), al = X.shape, max(naive.regparam(X), 0.3)
    classes, y = np.unique(y, return_inverse=True)
    M = X @ np.eye(classes.size)[y] / np.bincount(y)
    S = (X - M[:, y]) @ (X - M[:, y]).T / n
    Sigma = al * S + (1 - al) * np.trace(S) / p * np.eye(p)
    kept = np.arange(p)
    for size in sizes:
        kept = kept[:size]
        B = np.linalg.solve(Sigma[np.ix_(kept, kept)], M[kept])
        order, takers = turns(B * M[kept])
        kept = kept[order]
        yield kept, B[order], M[kept], takers


@fewer
@given(expression_data(), st.booleans())
def test_each_backward_step_solves_its_block_of_Sigma(problem, scale):
    X, y, folds = problem
    options = {"folds": folds, "scale": scale, "selection": "backward"}
    sizes = crda(X, y, **options).kgrid[::-1]
    units = X.std(axis=1, keepdims=True) if scale else np.ones((len(X), 1))
    for kept, B, M, takers in backward((X - X.mean(axis=1, keepdims=True)) / units, y, sizes):
        result = crda(X, y, kgrid=kept.size, **options)
        assert_array_equal(result.features, kept)
        assert_array_equal(result.summary()["marks"], takers if y.max() > 1 else M.argmax(axis=1))
        assert_close((result.B * units)[kept], B)
        assert not result.B[result.Ind[kept.size :]].any()
        assert sorted(result.Ind) == list(range(len(X)))


@fewer
@pytest.mark.parametrize("how", ["clean", "lone class"])
@given(expression_data())
def test_backward_folds_equal_fitting_each_on_its_own(how, problem):
    X, y, folds = spoil(*problem, how)
    result = crda(X, y, folds=folds, scale=False, selection="backward")
    folds = crda_numba._share_out(folds, np.unique(y, return_inverse=True)[1])
    rates, times_kept = np.zeros((folds.max() + 1, result.kgrid.size)), np.zeros(len(X))
    for fold, row in enumerate(rates):
        out = folds == fold
        centred = X - X[:, ~out].mean(axis=1, keepdims=True)
        steps = backward(centred[:, ~out], y[~out], result.kgrid[::-1])
        for step, (kept, B, M, _) in enumerate(steps):
            best = naive.scores(centred[kept][:, out], B, M, 1).argmax(axis=1)
            labels = np.unique(y[~out])[best]
            row[-1 - step] = np.mean(labels != y[out])
            if kept.size == result.K:
                times_kept[kept] += 1
                assert_array_equal(result.cvpred[out], labels)
    assert_allclose(result.cverr[:, 0], rates.mean(axis=0), atol=1e-12)
    assert_allclose(result.fold_shares, times_kept[result.features] / len(rates))


@each_selection
@pytest.mark.parametrize("spread", [0.3, 3], ids=["mixed", "apart"])
@pytest.mark.parametrize("K", [4, 30])
def test_the_temperature_minimises_the_held_out_log_loss(selection, spread, K):
    X, y = blobs(48, 30, 3, spread)
    folds, prior, scores = np.arange(48) % 4, np.array([0.1, 0.3, 0.6]), np.zeros((48, 3))
    options = {"q": 2, "kgrid": K, "scale": False, "selection": selection}
    for out in folds == np.arange(4)[:, None]:
        scores[out] = crda(X[~out].T, y[~out], **options).decision_function(X[out].T)
    targets = np.where(np.eye(3)[y], 1 - 0.5 / 49, 0.5 / 49 / 2)
    if selection == "threshold":  # which weighs the classes, and adds the prior before dividing
        targets, scores = targets * prior[y, None], scores + np.log(prior)
    best = minimize_scalar(lambda t: -np.sum(targets * log_softmax(scores / np.exp(t), axis=1)))
    result = crda(X.T, y, prior=prior, folds=folds, **options)
    assert result.temperature == pytest.approx(np.exp(best.x), rel=1e-5)
    log_odds = scores / result.temperature + np.log(prior) * (selection == "backward")
    assert_array_equal(result.cvpred, log_odds.argmax(axis=1))


@each_selection
def test_a_share_of_many_samples_calibrates_as_well_as_all(selection, monkeypatch):
    X, y = blobs(6000, 40, 3, 0.2)
    options = {"q": 2, "kgrid": 8, "selection": selection}
    whole = crda(X.T, y, **options)
    monkeypatch.setattr(crda_numba, "_CALIBRATION_CELLS", 9000)
    share = crda(X.T, y, **options)
    assert 0 < abs(share.temperature / whole.temperature - 1) < 0.1
    assert_array_equal(share.cverr, whole.cverr)
