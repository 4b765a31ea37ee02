"""`MSVMClassifierCV` gives the results of `GridSearchCV`, on one core, several, or a cluster."""

import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, get_task_stream
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, GroupKFold

from msvm_crda_extras import MSVMClassifier, MSVMClassifierCV, _kernels
from tests.strategies import blobs

X, y = blobs(100, 4, 3, 0.8)
GRID = {"lmd": [1e-4, 1.0, 1e-2], "p": [1.0, 2.0], "class_weight": [None, {0: 3}]}
KERNELS = [
    {"lmd": [1e-3, 0.1], "kernel": ["rbf"], "gamma": [0.1, "scale"], "p": [1, 2]},
    {"kappa": [0]},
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


@pytest.mark.compiled
def test_equals_grid_search_where_the_intercept_is_not_unique():
    X, y = load_iris(return_X_y=True)
    grid = {"lmd": [2.0**18, 2.0**6, 4.0], "kappa": [-0.9], "p": [1.5, 1.0, 2.0]}
    ours, theirs = MSVMClassifierCV(grid), GridSearchCV(MSVMClassifier(), grid)
    assert_allclose(scores(ours.fit(X, y)), scores(theirs.fit(X, y)))


def test_each_folds_kernel_is_factored_once(monkeypatch):
    calls, factor = [], _kernels.KernelFactor.fit_transform
    monkeypatch.setattr(
        _kernels.KernelFactor, "fit_transform", lambda *a: calls.append(1) or factor(*a)
    )
    MSVMClassifierCV(KERNELS[0], cv=3).fit(X, y)
    assert len(calls) == 3 * 2 + 1  # folds x gammas, and the refit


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


@pytest.mark.compiled
def test_the_default_grid_and_the_progress_bar(capsys):
    assert len(MSVMClassifierCV(cv=2, verbose=1).fit(X, y).cv_results_["params"]) == 90
    assert "180/180" in capsys.readouterr().err


def test_preset_names():
    assert len(MSVMClassifierCV("full")._grid()) == 342


def test_rare_classes_and_more_folds_than_samples():
    assert MSVMClassifierCV(GRID).fit(X, np.r_[y[1:], 3]).n_splits_ == 5
    assert MSVMClassifierCV(GRID, cv=50).fit(X[:9], [0, 1, 2] * 3).n_splits_ == 9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"param_grid": "tiny"}, "'small', 'full'"),
        ({"param_grid": []}, "empty"),
        ({"param_grid": {"C": [1]}}, "Invalid parameter 'C'"),
        ({"scoring": ["accuracy", "f1_macro"]}, "one score"),
        ({"scoring": lambda *_: np.nan}, "NaN for every"),
        ({"cv": [(np.flatnonzero(y == 0), np.flatnonzero(y > 0))]}, "one class"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        MSVMClassifierCV(**{"param_grid": {"lmd": [1]}} | options).fit(X, y)


def test_local_workers_give_the_serial_scores_on_one_thread_each():
    serial = MSVMClassifierCV(GRID).fit(X, y)
    assert_array_equal(scores(MSVMClassifierCV(GRID, n_jobs=2).fit(X, y)), scores(serial))
    threads = MSVMClassifierCV(GRID, n_jobs=2, scoring=lambda model, *_: model.n_threads).fit(X, y)
    assert (scores(threads) == 1).all()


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
