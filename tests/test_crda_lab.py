"""What a lab needs of CRDA: honest probabilities, any units, a gene table, and new cohorts."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.metrics import balanced_accuracy_score, log_loss
from sklearn.model_selection import KFold, cross_val_score

import crda_numba
from crda_numba import CRDA0, CRDA_coefmat, crda
from msvm_crda_extras import CRDAClassifier
from tests.calls import frame
from tests.memory import peak
from tests.strategies import blobs

X, y = blobs(45, 60, 3, 0.5)
TABLE = frame(X)
each_selection = pytest.mark.parametrize("selection", ["threshold", "backward"])


@each_selection
@pytest.mark.parametrize("K", [None, 100])
def test_probabilities_are_as_sure_as_the_labels_are_right(selection, K):
    X, y = blobs(2100, 1000, 2, 0.15)
    result = crda(X[:100].T, y[:100], X[100:].T, q=2, kgrid=K, selection=selection)
    probabilities = result.predict_proba(X[100:].T)
    accuracy = np.mean(result.yhat == y[100:])
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.08)
    assert log_loss(y[100:], probabilities) < 0.5


def test_the_prior_counts_after_backward_selection():
    rng, y = np.random.default_rng(0), np.tile(np.arange(125) < 14, 17)
    X = rng.normal(size=(1000, y.size))
    X[:60] += 0.6 * y
    uniform, estimated = (
        crda(X[:, :125], y[:125], X[:, 125:], prior=prior, kgrid=128, selection="backward").yhat
        for prior in ("uniform", "estimated")
    )
    assert balanced_accuracy_score(y[125:], uniform) > balanced_accuracy_score(y[125:], estimated)
    assert uniform.sum() > 1.2 * estimated.sum()


@each_selection
def test_raw_wine_does_as_well_as_standardised(selection):
    X, y = load_wine(return_X_y=True)
    model = CRDAClassifier(selection=selection)
    assert cross_val_score(model, X, y).mean() > 0.96
    assert model.fit(X, y).scale_
    assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_)


@each_selection
@pytest.mark.parametrize("odd_one", ["large noise", "small signal"])
def test_one_feature_in_another_unit(selection, odd_one):
    X, y = blobs(560, 300, 2, 0.3 if odd_one == "large noise" else 0)
    X[:, 0] = 5e4 * X[::-1, 0] if odd_one == "large noise" else 1e-3 * (X[:, 0] + 5 * y)
    result = crda(X[:60].T, y[:60], X[60:].T, selection=selection)
    assert result.scale
    assert np.mean(result.yhat != y[60:]) < 0.05


def test_backward_selection_leaves_data_raw_if_the_quiet_features_are_noise():
    X, y = blobs(60, 5000, 2, 0)
    X[:, :40] = 10 * (X[:, :40] + 0.5 * y[:, None])
    assert not crda(X.T, y, selection="backward").scale


@each_selection
def test_standardising_ignores_features_that_are_constant_but_for_rounding(selection):
    flat = np.c_[X, np.full(45, 7.0), np.where(y, 0.1 + 0.2, 0.3)]
    result = crda(flat.T, y, kgrid=62, scale=True, selection=selection)
    assert not result.B[60:].any()
    assert not result.differences[-2:].any()


@each_selection
def test_folds_that_each_hold_a_whole_class_leave_nothing_to_calibrate_on(selection):
    result = crda(X.T, y, folds=y, selection=selection)
    assert result.temperature == 1
    assert_array_equal(result.cverr, 1)


def test_the_summary():
    labels = np.array(["a", "b", "c"])[y]
    result = crda(TABLE.T, labels, kgrid=5)
    summary = pd.DataFrame(result.summary()).set_index("feature")
    kept = TABLE.iloc[:, result.features]
    expected = ((kept - kept.mean()) / kept.std(ddof=0)).groupby(labels).mean().T
    assert summary.index.tolist() == kept.columns.tolist()
    assert_allclose(summary[["difference a", "difference b", "difference c"]], expected)
    assert_allclose(summary.filter(like="coefficient"), result.B[result.features])
    folds = crda_numba._stratified_folds(y, 5, 0)
    lists = [crda(X[folds != f].T, y[folds != f], q=result.q, kgrid=5).features for f in range(5)]
    shares = np.mean([np.isin(result.features, features) for features in lists], axis=0)
    assert_allclose(summary["share of folds"], shares)
    plain = CRDA0(None, X.T, y, 5)
    assert_array_equal(plain.summary()["feature"], plain.features)
    given = CRDA0(None, None, y, 5, B=plain.B, M=plain.M)
    assert list(given.summary()) == ["feature", "coefficient 0", "coefficient 1", "coefficient 2"]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table])
def test_a_named_table_needs_only_the_kept_features(convert):
    model = CRDAClassifier(K=6).fit(TABLE, y)
    names, expected = model.get_feature_names_out().tolist(), model.predict_proba(TABLE)
    others_missing = TABLE[names].reindex(columns=TABLE.columns)
    for cohort in TABLE[names[::-1]], others_missing, TABLE.assign(site="Oslo").iloc[:, ::-1]:
        assert_allclose(model.predict_proba(convert(cohort)), expected)
        assert_array_equal(model.transform(convert(cohort)), TABLE[names])
        assert_allclose(model.result_.predict_proba(cohort.T), expected)
        assert model.score(convert(cohort), y) == model.score(TABLE, y)
    assert model.result_.predict(TABLE[names].iloc[0]) == model.predict(TABLE)[0]
    with pytest.raises(ValueError, match=f"lacks 1 of the 6 .*'{names[2]}'"):
        model.predict(convert(TABLE.drop(columns=names[2])))
    with pytest.raises(ValueError, match=f"missing.*'{names[2]}'"):
        model.predict(convert(TABLE.assign(**{names[2]: np.nan})))


def test_names_that_cannot_be_matched():
    best = crda(X.T, y, kgrid=3).features[0]
    twice = TABLE.rename(columns={TABLE.columns[best - 1]: TABLE.columns[best]}).T
    result = crda(twice, y, kgrid=3)
    assert_array_equal(result.predict(twice), result.predict(X.T))
    with pytest.raises(ValueError, match=f"Several features are named 'gene {best}'"):
        result.predict(twice[::-1])
    numbered = crda(pd.DataFrame(X.T[:8]), y, kgrid=3)
    with pytest.raises(ValueError, match="transpose"):
        numbered.predict(pd.DataFrame(X[:, :8]))
    signature = pd.DataFrame(X.T).loc[numbered.features]
    assert_array_equal(numbered.predict(signature), numbered.predict(X.T[:8]))


def test_replicates_stay_in_one_fold():
    errors = []
    for rng in map(np.random.default_rng, range(10)):
        donor = np.arange(80) // 4
        X = rng.normal(size=(20, 300))[donor] + 0.3 * rng.normal(size=(80, 300))
        errors.append(CRDAClassifier().fit(X, donor % 2, groups=donor).result_.cverr.mean())
    assert np.mean(errors) == pytest.approx(0.5, abs=0.1)
    assert CRDAClassifier().fit(X, donor % 2).result_.cverr.min() == 0
    assert CRDAClassifier().fit(X, donor % 2, groups=donor // 7).result_.cvse is not None


@pytest.mark.parametrize("groups", [y * 0, np.where(y, y, np.nan), [None, *"ab" * 22], y[1:]])
@pytest.mark.parametrize("cv", [5, KFold(3)])
def test_bad_groups(groups, cv):
    with pytest.raises((ValueError, TypeError), match=r"^groups"):
        CRDAClassifier(cv=cv).fit(X, y, groups=groups)


def test_two_donors_of_a_class_never_share_a_fold():
    donor = np.arange(45) // 3
    for seed in range(12):
        model = CRDAClassifier(K=3, random_state=seed).fit(X, donor < 2, groups=donor)
        assert model.result_.cverr is not None


@pytest.mark.parametrize(("count", "shift"), [(10, 1.5), (100, 0.5)])
def test_a_class_from_one_donor_is_found_as_often_as_without_groups(count, shift):
    """Class 1 stands out in `count` features, and class 2, of one donor, in three."""
    donor, recalls = np.arange(1100) % 11, []
    y = np.where(donor == 10, 2, donor % 2)
    for rng in map(np.random.default_rng, range(6)):
        X = rng.normal(size=(1100, 500))
        X[y == 1, :count] += shift
        X[y == 2, count : count + 3] += 2
        models = (CRDAClassifier().fit(X[:66], y[:66], groups) for groups in (None, donor[:66]))
        recalls.append([np.mean(model.predict(X[66:][y[66:] == 2]) == 2) for model in models])
    plain, grouped = np.mean(recalls, axis=0)
    assert grouped > plain - 0.1 > 0.3


def test_a_splitter_gets_X_as_given():
    class ByIndex:
        def split(self, X, y, groups):
            for held in (X.index.isin(X.index[first::3]) for first in range(3)):
                yield np.flatnonzero(~held), np.flatnonzero(held)

    expected = crda(X.T, y, folds=np.arange(45) % 3, selection="backward").cverr
    assert_allclose(CRDAClassifier(cv=ByIndex()).fit(TABLE, y).result_.cverr, expected)


@pytest.mark.parametrize("name", [int, "V{}".format, "x.{:03}".format])
@pytest.mark.parametrize(("trained", "given"), [(1, 0), (0, 1), (2, 1)])
def test_numbered_columns_that_are_shifted_are_refused(name, trained, given):
    study, cohort = (
        pd.DataFrame(X, columns=[name(j + first) for j in range(60)]) for first in (trained, given)
    )
    model = CRDAClassifier(K=3).fit(study, y)
    assert_array_equal(model.predict(study.iloc[:, ::-1]), model.predict(study))
    for call in lambda: model.predict(cohort), lambda: model.result_.predict(cohort.T):
        with pytest.raises(ValueError, match="only numbered"):
            call()


def test_a_table_without_names_is_not_matched_to_numbers_that_were_filtered():
    model = CRDAClassifier(K=3).fit(pd.DataFrame(X).drop(columns=[0, 9]), y)
    with pytest.raises(ValueError, match="only numbered"):
        model.predict(pd.DataFrame(np.delete(X, [0, 9], axis=1)))


def test_a_labelled_xarray_is_read_as_pandas_is():
    labelled = xarray.DataArray(TABLE.T)
    result, expected = crda(labelled, y, labelled[::-1]), crda(TABLE.T, y, TABLE.T)
    assert_array_equal(result.yhat, expected.yhat)
    assert_array_equal(result.summary()["feature"], expected.summary()["feature"])
    model = CRDAClassifier().fit(labelled.T, y)
    assert_array_equal(model.predict(labelled.T[:, ::-1]), model.predict(TABLE))


def test_a_gene_symbol_that_occurs_twice():
    twice = TABLE.rename(columns={"gene 1": "gene 0"})
    model, expected = (CRDAClassifier(K=60).fit(table, y) for table in (twice, TABLE))
    assert_allclose(model.predict_proba(twice), expected.predict_proba(TABLE))
    assert_array_equal(model.get_feature_names_out(), twice.columns)


@each_selection
def test_numpy_may_raise_on_every_floating_point_error(selection):
    flat = np.c_[X, np.zeros(45), np.full(45, 0.1)].T
    with np.errstate(all="raise"):
        result = crda(sparse.csc_array(flat), y, selection=selection)
        assert_allclose(result.predict_proba(1e4 * flat).max(axis=1), 1)


@each_selection
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_held_out_scores_that_overflow_do_not_stop_the_search(selection):
    wild = 1e-100 * X.T
    wild[:, 0] = 1e150 * np.sign(wild[:, 0])
    assert np.isfinite(crda(wild, y, scale=False, selection=selection).cverr).all()


def test_ties_among_more_features_than_an_int32_can_square():
    sizes = np.arange(50_000) // 2
    ranking = crda_numba.hard_threshold(sizes[:, None]).Ind
    assert_array_equal(ranking, np.argsort(-sizes, kind="stable"))


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_data_give_the_dense_model(form):
    counts = np.maximum(X, 0).round().astype("uint8")
    dense, model = CRDAClassifier().fit(counts, y), CRDAClassifier().fit(form(counts), y)
    assert_allclose(model.predict_proba(form(counts)), dense.predict_proba(counts))
    assert_array_equal(model.transform(form(counts)).toarray(), dense.transform(counts))
    assert_allclose(CRDA_coefmat(form(counts.T), y).B, CRDA_coefmat(counts.T, y).B)
    assert model.result_.predict(form((60, 1))) == dense.predict(np.zeros((1, 60)))
    holed = X.T.copy()
    holed[3, 7] = np.nan
    for call in lambda: crda(form(holed), y), lambda: model.result_.predict(form(holed)):
        with pytest.raises(ValueError, match=r"missing.*row 3, column 7"):
            call()
    with pytest.raises(ValueError, match=r"missing.*row 7, column 3"):
        CRDAClassifier().fit(form(holed.T), y)


def test_sparse_entries_may_repeat_and_be_in_any_order():
    order = np.random.default_rng(0).permutation(120) % 60
    halves = X.astype("float32")[:, order] / 2
    jumbled = sparse.csr_array((halves.ravel(), np.tile(order, 45), np.arange(46) * 120))
    model, dense = (CRDAClassifier().fit(form, y) for form in (jumbled, X.astype("float32")))
    assert_allclose(model.result_.B, dense.result_.B)
    assert_array_equal(jumbled.indices[:120], order)


@pytest.mark.compiled
def test_predicting_takes_no_memory_for_samples_times_classes():
    X, y = blobs(1500, 5, 500, 3.0)
    model, many = CRDAClassifier().fit(X, y), np.tile(X, (100, 1))
    expected = np.tile(model.predict(X), 100)
    assert_array_equal(model.predict(many), expected)
    assert peak(lambda: model.predict(many)) < 8 * len(many) * 500 / 20


@pytest.mark.compiled
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")
def test_too_large_a_job_is_refused_before_it_takes_memory():
    code = """
import resource, numpy as np, pytest
from scipy import sparse
from crda_numba import crda, crda_regparam
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
rng, y = np.random.default_rng(0), np.arange(400_000) % 1000
tall = rng.normal(size=(5, 400_000))
huge = np.broadcast_to(1.0, (10_000, 40_000))
for call, cause in [
    (lambda: crda(np.broadcast_to(1.0, (20_000, 20_000)), y[:20_000] % 2), "features x samples"),
    (lambda: crda(sparse.eye(2**20, 2000), y[:2000] % 2), "features x samples"),
    (lambda: crda_regparam(sparse.eye(8001)), "shorter side"),
    (lambda: crda_regparam(sparse.eye(1, 10**8)), "number of samples"),
    (lambda: crda(sparse.eye(10_001, 1000), y[:1000]), "features x classes"),
    (lambda: crda(tall, y, selection="backward"), "held-out scores"),
    (lambda: crda(huge, y[:40_000], selection="backward"), "held-out scores"),
    (lambda: crda(huge, y[:40_000] % 2, kgrid=9000, selection="backward"), "smaller K"),
    (lambda: crda(np.broadcast_to(1, (10**5, 10**5)), y[: 10**5] % 2, selection="backward"), "cop"),
    (lambda: crda(tall, y, nK=10**9), "nK"),
]:
    with pytest.raises(ValueError, match=cause):
        call()
assert crda(tall[:, :50_000], y[:50_000], q=2).classes.size == 1000
"""
    root = Path(__file__).parent.parent
    subprocess.run([sys.executable, "-c", code], cwd=root, check=True, timeout=120)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": "yes"}, "'auto', True or False"),
        ({"scale": 2}, "'auto', True or False"),
        ({"selection": "forward"}, "'threshold' or 'backward'"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ValueError, match=cause):
        crda(X.T, y, **options)
