"""`MSVMClassifierCV` gives the results of `GridSearchCV`, on one core, several, or a cluster."""

import re

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import FitFailedWarning
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics import check_scoring
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    ParameterGrid,
    cross_val_score,
)

from msvm_crda_extras import PRESETS, MSVMClassifier, MSVMClassifierCV, preset
from tests.calls import frame
from tests.strategies import blobs

X, y = blobs(100, 4, 3, 0.8)
GRID = {"lmd": [1.0, 1e-2], "class_weight": [None, {0: 3}]}
KERNELS = [
    {"lmd": [1e-3, 0.1], "kernel": ["rbf"], "gamma": [0.1, "scale"], "p": [1, 2]},
    {"kappa": [0], "lmd": ["auto"]},
]


def scores(search):
    return np.array([search.cv_results_[f"split{k}_test_score"] for k in range(search.n_splits_)])


@pytest.mark.parametrize(
    ("table", "grid", "options"),
    [
        (X, GRID, {}),
        (sparse.coo_array(X), GRID, {"scoring": "f1_macro", "cv": 3}),
        pytest.param(X, KERNELS, {"cv": GroupKFold(4)}, marks=pytest.mark.compiled),
        (X @ X.T, {"lmd": [1e-3, 0.1], "kernel": ["precomputed"]}, {}),
    ],
    ids=["linear", "sparse", "kernels", "precomputed"],
)
def test_equals_grid_search(table, grid, options):
    groups = np.arange(100) % 7 if grid is KERNELS else None
    ours = MSVMClassifierCV(grid, **options).fit(table, y, groups=groups)
    base = MSVMClassifier(kernel="precomputed" if table.shape[1] == 100 else "linear")
    theirs = GridSearchCV(base, grid, **options).fit(table, y, groups=groups)
    assert_allclose(scores(ours), scores(theirs))
    assert ours.best_score_ == pytest.approx(theirs.best_score_)
    assert ours.cv_results_.keys() == theirs.cv_results_.keys()
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    assert_allclose(ours.cv_results_["std_test_score"], theirs.cv_results_["std_test_score"])
    assert pd.DataFrame(ours.cv_results_).loc[ours.best_index_, "rank_test_score"] == 1
    assert ours.score(table, y) == check_scoring(ours, ours.scoring)(ours.best_estimator_, table, y)
    refit = MSVMClassifier(**ours.best_params_).fit(table, y)
    assert_array_equal(ours.decision_function(table), refit.decision_function(table))


def both(grid, *data, **options):
    """Fit our search and scikit-learn's, and see that they have the same table of scores."""
    ours = MSVMClassifierCV(grid, **options).fit(*data)
    theirs = GridSearchCV(MSVMClassifier(), grid, **options).fit(*data)
    assert ours.cv_results_.keys() == theirs.cv_results_.keys()
    assert ours.cv_results_["params"] == theirs.cv_results_["params"]
    for key, expected in theirs.cv_results_.items():
        if key.startswith("param_"):
            assert ours.cv_results_[key].tolist() == expected.tolist()
            assert ours.cv_results_[key].dtype == expected.dtype
        elif not key.startswith(("params", "rank_")) and not key.endswith("_time"):
            assert_allclose(ours.cv_results_[key], expected, atol=1e-12, err_msg=key)
    return ours, theirs


@pytest.mark.parametrize("grid", [{"lmd": [0.1, 0.0, 1e-3]}, {"p": [1.0, 3.0, 2.0], "lmd": [0.1]}])
@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_a_candidate_that_cannot_be_fitted(grid):
    with pytest.warns(FitFailedWarning, match="5 fits failed"):
        ours, theirs = both(grid, X, y)
    assert np.isnan(ours.cv_results_["mean_test_score"]).tolist() == [False, True, False]
    assert ours.cv_results_["rank_test_score"][1] == theirs.cv_results_["rank_test_score"][1] == 3


class ByFirstGene:
    def get_n_splits(self, *_, **__):
        return 2

    def split(self, X, y, groups=None):
        high = (X["gene 0"] > X["gene 0"].median()).to_numpy() ^ (y.index % 2 == 0)
        return [(np.flatnonzero(side), np.flatnonzero(~side)) for side in (high, ~high)]


def test_the_users_code_gets_the_tables_as_they_came():
    def scorer(model, X, y):
        return np.average(model.predict(X) == y, weights=X["gene 1"].abs() + y.index)

    both(GRID, frame(X), pd.Series(y), scoring=scorer, cv=ByFirstGene())
    for library in pl.DataFrame, pa.table:
        table = library(frame(X).to_dict("list"))
        both(GRID, table, y, scoring=lambda m, X, y: m.score(X, y) + X["gene 1"].to_numpy().mean())


def test_refit():
    search = MSVMClassifierCV(GRID).fit(X, y)
    best = search.best_params_
    assert search.set_params(refit=False).fit(X, y).best_params_ == best
    assert not any(hasattr(search, name) for name in ("best_estimator_", "predict", "coef_"))
    with pytest.raises(AttributeError, match="refit=False"):
        search.score(X, y)
    ours, theirs = both(GRID, X, y, refit=lambda results: results["mean_test_score"].argmin())
    assert_array_equal(ours.coef_, theirs.best_estimator_.coef_)
    assert not hasattr(ours, "best_score_")
    with pytest.raises(IndexError, match="out of range"):
        MSVMClassifierCV(GRID, refit=lambda _: -1).fit(X, y)
    ours, _ = both(GRID, X, y, scoring={"a": "accuracy", "f": "f1_macro"}, refit=False)
    assert ours.scorer_.keys() == {"a", "f"}
    assert not hasattr(ours, "best_index_")


def test_ties_have_one_winner_in_any_order():
    X, y = blobs(30, 4, 3, 9.0)
    grid = {"lmd": [1e-4, 1e-2], "p": [2.0, 1.0], "class_weight": ["balanced", None]}
    forward, backward = (
        MSVMClassifierCV({name: values[::step] for name, values in grid.items()}).fit(X, y)
        for step in (1, -1)
    )
    assert (forward.cv_results_["rank_test_score"] == 1).all()
    assert forward.best_params_ == backward.best_params_
    assert forward.best_params_["lmd"] == 1e-2


@pytest.mark.parametrize("name", ["path", "tiny"])
def test_a_preset_with_a_kernel(name):
    plain = list(ParameterGrid(PRESETS[name]))
    wider = list(ParameterGrid(preset(name, kernel=["rbf"], gamma=[0.1, 1.0])))
    for gamma in 0.1, 1.0:
        expected = [params | {"kernel": "rbf", "gamma": gamma} for params in plain]
        assert [params for params in wider if params["gamma"] == gamma] == expected
    assert list(ParameterGrid(PRESETS[name])) == plain


def test_a_kernels_parameter_may_be_idle_for_some_candidates():
    grid = {"kernel": ["linear", "rbf"], "gamma": [0.1, 1.0], "degree": [2], "lmd": [0.01]}
    assert both(grid, X, y, cv=2)[0].cv_results_["param_gamma"].size == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"param_grid": "huge"}, "'small', 'full'"),
        ({"param_grid": {"gamma": [0.1, 1]}}, "gamma, but no kernel that uses it"),
        ({"param_grid": {"gamma_factor": [1, 2]}}, "gamma_factor, but no kernel"),
        ({"param_grid": {"coef0": [1]}}, "coef0, but no kernel"),
        ({"param_grid": {"kernel": ["rbf"], "degree": [2, 3]}}, "degree.*'poly'"),
        ({"param_grid": {"kernel": ["precomputed"]}}, "square"),
        ({"param_grid": {"p": [0, 3], "lmd": [1]}}, "(?s)All the 10 fits failed.*from 1 to 2"),
        ({"scoring": lambda *_: "high"}, "must return a number"),
        ({"scoring": lambda *_: {"a": 1}}, "refit must be set"),
        ({"param_grid": {"probability": True}}, "needs to be a list"),
        ({"param_grid": []}, "empty"),
        ({"param_grid": {"C": [1]}}, "Invalid parameter 'C'"),
        ({"scoring": ["accuracy", "f1_macro"]}, "refit must be set"),
        ({"scoring": lambda *_: np.nan}, "Every candidate scored NaN"),
        ({"cv": [(np.flatnonzero(y == 0), np.flatnonzero(y > 0))]}, "one class"),
    ],
)
@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_refusals(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        MSVMClassifierCV(**{"param_grid": {"lmd": [1]}} | options).fit(X, y)


def test_a_grid_without_lmd_gets_the_default_path():
    search = MSVMClassifierCV([{"kernel": ["rbf"]}, {"lmd": [5.0]}], cv=2).fit(X, y)
    assert search.cv_results_["param_lmd"].tolist() == [*PRESETS["path"]["lmd"], 5]


def test_the_rbf_preset_suits_any_unit_and_its_winner_can_be_made_again():
    search, in_grams = (MSVMClassifierCV("rbf", cv=2).fit(unit * X, y) for unit in (1, 1000))
    assert search.best_params_ == in_grams.best_params_
    assert_array_equal(scores(search), scores(in_grams))
    again = MSVMClassifier(**in_grams.best_params_).fit(1000 * X, y)
    assert_array_equal(again.decision_function(1000 * X), in_grams.decision_function(1000 * X))
    assert again.gamma_ == pytest.approx(again.gamma_factor / (4 * np.var(1000 * X)))


def test_a_kernels_own_parameters():
    grid = {"kernel": [RBF()], "kernel__length_scale": [3, 0.1], "lmd": [0.01]}
    ours, _ = both(grid, X, y, cv=2)
    assert ours.best_estimator_.kernel.length_scale == 3
    assert np.ptp(ours.cv_results_["mean_test_score"]) > 0.1


def test_a_score_that_is_named_score_does_not_pick_the_winner():
    scoring = {"score": lambda model, *_: model.lmd, "other": lambda model, *_: -model.lmd}
    assert MSVMClassifierCV(GRID, 2, scoring, refit="other").fit(X, y).best_params_["lmd"] == 0.01


def test_groups_and_weights_with_and_without_metadata_routing():
    w, groups, folds = 1.0 + np.arange(100) % 3, np.arange(100) % 7, GroupKFold(3)
    expected = [
        [MSVMClassifier(lmd=0.1).fit(X[a], y[a], w[a]).score(X[b], y[b], w[b])]
        for a, b in folds.split(X, y, groups)
    ]
    search = MSVMClassifierCV({"lmd": [0.1]}, folds)
    assert_allclose(scores(search.fit(X, y, w, groups)), expected)
    with config_context(enable_metadata_routing=True):
        assert_allclose(scores(search.fit(X, y, w, groups)), expected)
        nested = cross_val_score(search, X, y, cv=folds, params={"groups": groups})
    assert nested.min() > 0.5


def test_auto_takes_its_place_among_tied_penalties():
    X, y = blobs(30, 4, 3, 9.0)
    for other, winner in (1e-3, "auto"), (0.1, 0.1):
        assert MSVMClassifierCV({"lmd": ["auto", other]}).fit(X, y).best_params_ == {"lmd": winner}


def test_more_folds_than_any_class_has_samples():
    assert MSVMClassifierCV(GRID).fit(X[:9], [0, 1, 2] * 3).n_splits_ == 5


def test_ctrl_c_ends_the_search():
    def interrupted(A, B):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        MSVMClassifierCV({"kernel": ["linear", interrupted], "lmd": [0.1]}).fit(X, y)


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_workers_have_one_thread_each_and_report_progress(backend, capsys):
    with joblib.parallel_config(backend):
        spread = MSVMClassifierCV(GRID, n_jobs=2, verbose=1).fit(X, y)
        threads = MSVMClassifierCV(GRID, 2, lambda model, *_: model.n_threads, n_jobs=2).fit(X, y)
    assert re.search(r"20 out of +20", capsys.readouterr().err)
    assert_array_equal(scores(spread), scores(MSVMClassifierCV(GRID).fit(X, y)))
    assert (scores(threads) == 1).all()
    assert spread.best_estimator_.n_threads is None


@pytest.mark.filterwarnings("default")  # Dask's own
def test_a_dask_cluster_gives_the_serial_scores():
    shape = {"n_workers": 2, "threads_per_worker": 1, "processes": True}
    with (
        LocalCluster(
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **shape,
        ) as cluster,
        Client(cluster),
        get_task_stream() as tasks,
        joblib.parallel_config("dask"),
    ):
        spread = MSVMClassifierCV(GRID, verbose=1).fit(X, y)
    assert len({task["worker"] for task in tasks.data}) == 2
    assert_array_equal(scores(spread), scores(MSVMClassifierCV(GRID).fit(X, y)))


def test_probability_calibrates_only_the_winner():
    X, y = blobs()
    w = 1 + np.arange(y.size) % 3
    search = MSVMClassifierCV({"lmd": [1e-3, 1.0]}, probability=True).fit(X, y, w)
    winner = MSVMClassifier(**search.best_params_, probability=True).fit(X, y, w)
    np.testing.assert_array_equal(search.predict_proba(X), winner.predict_proba(X))
    assert not hasattr(MSVMClassifierCV({"lmd": [1.0]}).fit(X, y), "predict_proba")
