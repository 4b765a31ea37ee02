"""`MSVMClassifierCV` gives the results of `GridSearchCV`, on one core, several, or a cluster."""

import warnings
from functools import partial

import joblib
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from distributed import Client, LocalCluster, get_task_stream
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning, FitFailedWarning
from sklearn.metrics import check_scoring, make_scorer
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, ParameterGrid, ShuffleSplit
from threadpoolctl import threadpool_info, threadpool_limits

from msvm_crda_extras import PRESETS, MSVMClassifier, MSVMClassifierCV, _msvm, preset
from tests.calls import frame
from tests.memory import peak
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


def some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=2)


AXES = st.fixed_dictionaries(
    {},
    optional={
        "lmd": st.permutations([1e-4, 1e-2, 0.1]) | some(1e-3, 0.1, -1.0),
        "p": some(1, 1.5, 2.0, 3.0),
        "kappa": some(0.5, 5.0),
        "class_weight": some(None, "balanced", {0: 2.0}),
        "max_iter": st.sampled_from([[1], [-1]]),
        "epsilon": st.just([0.01]),
    },
)
SCORINGS = [
    {},
    {"scoring": "balanced_accuracy"},
    {"scoring": ["accuracy", "f1_macro"], "refit": "f1_macro"},
    {"scoring": lambda model, X, y: {"right": model.score(X, y), "n": len(y)}, "refit": "right"},
]


@pytest.mark.compiled
@settings(max_examples=max(10, settings.default.max_examples // 2))
@given(
    grid=AXES | st.lists(AXES, min_size=1, max_size=2),
    K=st.integers(2, 4),
    seed=st.integers(0, 99),
    form=st.sampled_from([np.asarray, sparse.csc_matrix, frame, np.ndarray.tolist]),
    cv=st.sampled_from([2, KFold(3), ShuffleSplit(2, test_size=0.3, random_state=0)]),
    scoring=st.sampled_from(SCORINGS),
    return_train_score=st.booleans(),
)
def test_any_search_equals_grid_search(grid, K, seed, form, cv, scoring, return_train_score):
    X, y = blobs(48, 3, K, 0.8, seed)
    options = {"cv": cv, "return_train_score": return_train_score, **scoring}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the candidates that fail or stop early
        if all(c.get("lmd") == -1 or c.get("p") == 3 for c in ParameterGrid(grid)):
            with pytest.raises(ValueError, match="fits failed"):
                MSVMClassifierCV(grid, **options).fit(form(X), y)
            return
        ours, theirs = both(grid, form(X), y, **options)
        refit = MSVMClassifier(**ours.best_params_).fit(form(X), y)
    assert ours.best_score_ == pytest.approx(theirs.best_score_)
    assert ours.multimetric_ == theirs.multimetric_
    assert ours.score(form(X), y) == pytest.approx(score_of(refit, theirs, form(X), y))


def score_of(model, search, X, y):
    search.best_estimator_ = model
    return search.score(X, y)


@pytest.mark.parametrize("grid", [{"lmd": [0.1, 0.0, 1e-3]}, {"p": [1.0, 3.0, 2.0]}])
@pytest.mark.filterwarnings("ignore:One or more of the test scores")
def test_a_candidate_that_cannot_be_fitted(grid):
    with pytest.warns(FitFailedWarning, match="5 fits failed") as caught:
        ours, theirs = both(grid, X, y)
    assert len(caught.list) >= 2
    assert np.isnan(ours.cv_results_["mean_test_score"]).tolist() == [False, True, False]
    assert ours.cv_results_["rank_test_score"][1] == theirs.cv_results_["rank_test_score"][1] == 3


def test_a_score_that_fails_for_one_candidate():
    with pytest.warns(UserWarning, match="(?s)Scoring failed.*ZeroDivisionError"):
        search = MSVMClassifierCV({"p": [1, 2]}, scoring=lambda m, *_: 1 / (m.p - 1)).fit(X, y)
    assert_array_equal(search.cv_results_["mean_test_score"], [np.nan, 1])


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


@pytest.mark.parametrize("form", [tuple, list, lambda rows: np.isin(range(100), rows)])
def test_folds_in_any_form(form):
    folds = [(form(train), form(test)) for train, test in KFold(3).split(X)]
    folds.append((form(range(100)), form([])))  # which has nothing to score, and is skipped
    search = MSVMClassifierCV(GRID, cv=folds).fit(X, y)
    assert_array_equal(scores(search), scores(both(GRID, X, y, cv=KFold(3))[0]))


@pytest.mark.parametrize(
    "scoring",
    [lambda model, X, y: model.score(X, y), make_scorer(lambda y, found: np.mean(y == found))],
    ids=["function", "make_scorer"],
)
def test_weights_reach_the_scorers_that_take_them(scoring):
    w, grid = 1.0 + np.arange(100) % 3, {"lmd": [0.01]}
    plain, weighted = [], []
    for train, test in KFold(3).split(X):
        model = MSVMClassifier(lmd=0.01).fit(X[train], y[train], w[train])
        plain.append([model.score(X[test], y[test])])
        weighted.append([model.score(X[test], y[test], w[test])])
    with pytest.warns(UserWarning, match="does not support sample_weight"):
        assert_allclose(scores(MSVMClassifierCV(grid, KFold(3), scoring).fit(X, y, w)), plain)
    for takes_them in None, "recall_micro":
        assert_allclose(scores(MSVMClassifierCV(grid, KFold(3), takes_them).fit(X, y, w)), weighted)


@pytest.mark.parametrize(
    "short", [{"max_iter": [1]}, {"epsilon": [0.03]}, {"solver": ["im"], "epsilon": [1e-3]}]
)
def test_fits_that_stop_short_do_not_start_from_each_other(short):
    def loss(model, X, y):
        return model.result_.loss

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        ours, theirs = both({"lmd": [1e-4, 1e-2, 1.0], "p": [1, 2], **short}, X, y, scoring=loss)
    assert ours.best_params_ == theirs.best_params_


def test_a_folds_first_path_is_one_call_and_the_others_start_from_it(monkeypatch):
    calls, solve = [], _msvm.msvm_path

    def noting(X, y, lmds, **options):
        calls.append((len(lmds), options["seedV"] is not None))
        return solve(X, y, lmds, **options)

    monkeypatch.setattr(_msvm, "msvm_path", noting)
    MSVMClassifierCV(GRID, cv=2, refit=False).fit(X, y)
    assert calls == ([(3, False)] + [(1, True)] * 9) * 2


@pytest.mark.compiled
def test_a_path_of_large_models_takes_no_more_memory_than_grid_search():
    rng, y = np.random.default_rng(0), np.arange(80) % 20
    words = rng.integers(2**19, size=400)
    X = sparse.csr_array((np.ones(400), (np.arange(400) // 5, words)), (80, 2**19))
    grid = {"lmd": [1e-3, 1e-2, 1e-1], "p": [1, 2]}
    for p in grid["p"]:
        MSVMClassifier(p=p).fit(X, y)  # compiles
    peaks = []
    for search in MSVMClassifierCV(grid, 2), GridSearchCV(MSVMClassifier(), grid, cv=2):
        peaks.append(peak(partial(search.fit, X, y)))
    assert peaks[0] < 1.02 * peaks[1]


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


def test_the_penalties_share_their_kernel_rows():
    def values_computed(search):
        sizes = []

        def kernel(A, B):
            sizes.append(len(A) * len(B))
            return rbf_kernel(A, B)

        search({"kernel": [kernel], "lmd": [1e-4, 1e-3, 1e-2, 0.1]}).fit(X, y)
        return sum(sizes)

    ours = values_computed(lambda grid: MSVMClassifierCV(grid, refit=False))
    assert ours < values_computed(lambda grid: GridSearchCV(MSVMClassifier(), grid)) / 2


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
def test_the_small_grid_and_the_progress_bar(capsys):
    assert len(MSVMClassifierCV("small", cv=2, verbose=1).fit(X, y).cv_results_["params"]) == 90
    assert "180/180" in capsys.readouterr().err


def test_the_default_grid_is_a_path_of_lmd():
    assert PRESETS["path"].keys() == {"lmd"}
    assert MSVMClassifierCV().fit(X, y).cv_results_["param_lmd"].tolist() == PRESETS["path"]["lmd"]


def test_presets():
    full = list(ParameterGrid(PRESETS["full"]))
    assert len(full) == 342
    tiny = MSVMClassifierCV("tiny", cv=2).fit(X, y).cv_results_["params"]
    assert all(params in full for params in tiny)
    assert [(c["p"], c["kappa"], np.log2(c["lmd"])) for c in tiny] == [
        *[(2, 5, -16), (2, 5, -18), (2, 0.5, -18), (2, 5, -18), (2, -0.9, -18)],
        *[(2, 5, -14), (2, 0.5, -18), (1.5, -0.9, -18), (2, 0.5, -16), (2, 0.5, -16)],
    ]
    assert [i for i, c in enumerate(tiny) if c["class_weight"] == "balanced"] == [3, 6, 9]


@pytest.mark.parametrize("name", PRESETS)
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


def test_rare_classes_and_more_folds_than_samples():
    assert MSVMClassifierCV(GRID).fit(X, np.r_[y[1:], 3]).n_splits_ == 5
    assert MSVMClassifierCV(GRID, cv=50).fit(X[:9], [0, 1, 2] * 3).n_splits_ == 9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"param_grid": "huge"}, "'small', 'full'"),
        ({"param_grid": {"gamma": [0.1, 1]}}, "gamma, but no kernel that uses it"),
        ({"param_grid": {"coef0": [1]}}, "coef0, but no kernel"),
        ({"param_grid": {"kernel": ["rbf"], "degree": [2, 3]}}, "degree.*'poly'"),
        ({"param_grid": {"kernel": ["precomputed"]}}, "square"),
        ({"param_grid": {"p": [0, 3]}}, "(?s)All the 10 fits failed.*from 1 to 2"),
        ({"scoring": lambda *_: "high"}, "(?s)NaN for every.*'high'"),
        ({"scoring": lambda *_: {"a": 1}}, "one score"),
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


def most_threads(model, *_):
    """A score that tells how many threads a fit may use."""
    return max(model.n_threads, *(pool["num_threads"] for pool in threadpool_info()))


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_other_backends_with_the_progress_bar(backend, capsys):
    with joblib.parallel_config(backend), threadpool_limits(2):
        before = threadpool_info()
        spread = MSVMClassifierCV(GRID, n_jobs=2, verbose=1).fit(X, y)
        threads = MSVMClassifierCV(GRID, n_jobs=2, scoring=most_threads).fit(X, y)
        assert threadpool_info() == before
    assert "60/60" in capsys.readouterr().err
    assert_array_equal(scores(spread), scores(MSVMClassifierCV(GRID).fit(X, y)))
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
        Client(cluster) as client,
        get_task_stream() as tasks,
        joblib.parallel_config("dask"),
    ):
        spread = MSVMClassifierCV(GRID, verbose=1).fit(X, y)
        for worker in client.nthreads():  # as if it had been started with no limit on BLAS
            client.submit(lambda: bool(threadpool_limits(2)), workers=[worker], pure=False).result()
        threads = MSVMClassifierCV(GRID, scoring=most_threads).fit(X, y)
    assert (scores(threads) == 1).all()
    assert len({task["worker"] for task in tasks.data}) == 2
    assert_array_equal(scores(spread), scores(MSVMClassifierCV(GRID).fit(X, y)))
