"""The estimators behave as scikit-learn expects, and give the modules' results."""

import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks

import msvm_crda_extras
from crda_numba import crda
from msvm_crda_extras import CRDAClassifier, MSVMClassifier, MSVMClassifierCV
from msvm_numba import msvm_fit
from tests.calls import frame
from tests.strategies import blobs

X, y = blobs(90, 5, 3)
GRID = {"lmd": [1e-3, 1e-1]}
each_estimator = pytest.mark.parametrize(
    "make",
    [MSVMClassifier, lambda: MSVMClassifierCV(GRID), CRDAClassifier],
    ids=["MSVM", "CV", "CRDA"],
)


@pytest.mark.compiled
@parametrize_with_checks(
    [
        MSVMClassifier(),
        MSVMClassifier(kernel="rbf"),
        MSVMClassifier(kernel="precomputed"),
        MSVMClassifierCV(GRID),
        CRDAClassifier(),
    ]
)
@pytest.mark.filterwarnings("default")  # the checks provoke warnings on purpose
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@each_estimator
@pytest.mark.parametrize("K", [2, 3])
def test_in_scikit_learns_machinery(make, K):
    X, y = blobs(90, 5, K, 2.0)
    table = frame(X)
    model = pickle.loads(pickle.dumps(make().fit(table, y)))
    assert model.feature_names_in_.tolist() == table.columns.tolist()
    assert model.coef_.shape == (K if K > 2 else 1, 5)
    assert_allclose(
        model.decision_function(table), (X @ model.coef_.T + model.intercept_).squeeze()
    )
    assert model.predict(table[:0]).shape == (0,)
    if make is not CRDAClassifier:  # which matches by name; see test_crda_lab.py
        with pytest.raises(ValueError, match="same order"):
            model.predict(table.iloc[:, ::-1])
    search = GridSearchCV(
        make_pipeline(StandardScaler(), make()), {"standardscaler__with_std": [True]}
    )
    assert search.fit(X, y).best_score_ > 0.9
    assert CalibratedClassifierCV(make(), cv=3).fit(X, y).score(X, y) > 0.9


@each_estimator
@pytest.mark.filterwarnings("ignore:the matrix subclass")
def test_input_that_scikit_learn_would_misread_or_refuse(make):
    assert_allclose(make().fit(np.matrix(X), y[None]).coef_, make().fit(X, y).coef_)
    for bad in (
        (np.ma.masked_greater(X, 2), y),
        (X, np.ma.masked_equal(y, 2)),
        (X, [*"ab" * 44, "a", np.nan]),
    ):
        with pytest.raises((ValueError, TypeError), match="missing"):
            make().fit(*bad)


@each_estimator
def test_pandas_labels_keep_their_type_and_any_column_names_are_checked(make):
    table = pd.DataFrame(X, columns=[7157, 1956, 672, 3, 4])
    assert make().fit(table, pd.Series(y > 0, dtype="boolean")).classes_.dtype == bool
    model = make().fit(table, pd.Series(y + 2**53, dtype="Int64"))
    assert model.classes_.tolist() == [2**53, 2**53 + 1, 2**53 + 2]
    with pytest.raises(ValueError, match="7157"):
        model.predict(table.rename(columns={7157: 7158}))
    with pytest.raises(ValueError, match=r"5 samples and y has 90.*X\.T"):
        make().fit(X.T, y)


def test_class_weights():
    def coef(y, class_weight=None, w=None):
        return MSVMClassifier(lmd=0.1, epsilon=0, class_weight=class_weight).fit(X, y, w).coef_

    uneven = np.minimum(np.arange(90) // 20, 2)
    assert_allclose(coef(uneven, "balanced"), coef(uneven, {0: 1.5, 1: 1.5, 2: 0.6}), atol=1e-6)
    assert_allclose(coef(y.astype(str), {"1": 5}), coef(y, {0: 1, 1: 5, 2: 1, 9: 1}), atol=1e-6)
    assert_allclose(coef(y, {0: 2, 1: 1}, y > 0), coef(y, None, y > 0), atol=1e-6)
    with pytest.raises(ValueError, match="non-negative"):
        coef(y, None, y - 1)


@pytest.mark.parametrize("kernel", ["rbf", "poly"])
def test_kernels_on_sparse_data_with_repeated_entries_and_a_far_column(kernel):
    dense = np.c_[np.maximum(X, 0), X[:, 0] + (1e7 if kernel == "rbf" else 1)]
    A = sparse.csr_array(dense)
    halves = sparse.csr_array((A.data.repeat(2) / 2, A.indices.repeat(2), A.indptr * 2), A.shape)
    model = MSVMClassifier(lmd=0.01, epsilon=0, kernel=kernel, gamma=0.2)
    expected = model.fit(dense, y).decision_function(dense)
    assert_allclose(model.fit(halves, y).decision_function(halves), expected, atol=1e-6)


def test_msvm_is_the_modules_fit():
    w = np.arange(90) % 3
    model = MSVMClassifier(1.5, 0.01, 0.0).fit(X, y, w[:, None])
    fit = msvm_fit(X, y, rho=w / w.mean(), p=1.5, kappa=0.0, lambda_=0.01)
    assert_allclose(model.decision_function(X), fit.decision_function(X), atol=1e-6)
    assert_array_equal(model.support_, np.flatnonzero(fit.support))


@pytest.mark.parametrize("kernel", ["linear", "rbf", "poly"])
@pytest.mark.parametrize("class_weight", ["balanced", {0: 3.0}])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_weights_equal_repeated_rows(kernel, class_weight, form):
    w = np.random.default_rng(0).integers(0, 3 + 2 * y)
    model = MSVMClassifier(lmd=1e-2, epsilon=0, class_weight=class_weight, kernel=kernel)
    weighted = model.fit(form(X), y, w).decision_function(form(X))
    assert_allclose(
        weighted, model.fit(X.repeat(w, 0), y.repeat(w)).decision_function(X), atol=1e-5
    )


def test_warm_starts_save_work_and_survive_other_data():
    model = MSVMClassifier(kappa=-0.9, warm_start=True)
    assert model.fit(X, y).n_iter_ > model.fit(X, y).n_iter_
    for data in (X, y % 2), (X[:, :3], y % 2), (X[:, :3], np.array(["a", "b"])[y % 2]):
        assert_array_equal(model.fit(*data).coef_, MSVMClassifier(kappa=-0.9).fit(*data).coef_)


@pytest.mark.parametrize("kernel", ["rbf", "poly", "sigmoid"])
@pytest.mark.parametrize("n", [80, 40])
def test_a_kernel_is_the_linear_model_on_its_eigenfactor(kernel, n):
    X, y = blobs(n + 1200, 3, 3)
    X[:10] = X[10:20]  # duplicates put eigenvalues just below zero
    matrix = pairwise_kernels(X, X[:n], kernel, gamma=0.2, filter_params=True, coef0=0.5)
    values, vectors = np.linalg.eigh(matrix[:n])
    kept = values > 1e-14 * values[-1]
    features = matrix @ vectors[:, kept] / np.sqrt(values[kept])
    linear = MSVMClassifier(lmd=0.01, epsilon=0).fit(features[:n], y[:n])
    expected = linear.decision_function(features)
    options = {"lmd": 0.01, "epsilon": 0, "gamma": 0.2, "coef0": 0.5}
    for name, table in (kernel, X), ("precomputed", matrix):
        model = MSVMClassifier(kernel=name, **options).fit(table[:n], y[:n])
        assert_allclose(model.decision_function(table), expected, atol=1e-4)
    assert not hasattr(model, "coef_")
    assert len(pickle.dumps(model)) < 100 * n + 5000


def test_kernels_ignore_the_origin_and_the_unit():
    def scores(X, **options):
        return MSVMClassifier(lmd=0.01, epsilon=0, **options).fit(X, y).decision_function(X)

    far = (X + 20_000).astype("float32")
    assert_allclose(
        scores(far, kernel="rbf"), scores(far - np.float64(20_000), kernel="rbf"), atol=1e-6
    )
    for kernel in "rbf", "poly", "sigmoid":
        assert_allclose(scores(100 * X, kernel=kernel), scores(X, kernel=kernel), atol=1e-6)
    assert_allclose(scores(X, kernel="rbf", gamma="auto"), scores(X, kernel="rbf", gamma=0.2))


@pytest.mark.parametrize(
    ("model", "table", "cause"),
    [
        (MSVMClassifier(kernel="sigmoid"), blobs(10_001)[0], "negative eigenvalues.*10,000"),
        (MSVMClassifier(kernel=lambda A, B: A * B), blobs(99)[0], "must have the shape"),
        (MSVMClassifier(kernel="precomputed"), X, "square"),
        (MSVMClassifier(kernel="precomputed"), X[:5], "symmetric"),
        (MSVMClassifier(kernel="precomputed"), -np.eye(6), "no positive eigenvalue"),
        (MSVMClassifier(kernel="laplace"), X, "rbf"),
        (MSVMClassifier(kernel="poly", gamma=1), X * 1e110, "not finite"),
        (MSVMClassifier(class_weight={7: 1}), X, "not labels"),
        (MSVMClassifier(class_weight={0: -1}), X, "class_weight"),
        (MSVMClassifier(class_weight={0: 0, 1: 0}), X, "class_weight is 0"),
        (MSVMClassifier(class_weight="even"), X, "balanced"),
        *((MSVMClassifier(lmd=lmd), X, "lmd") for lmd in (0, np.nan, np.inf, "1")),
        (MSVMClassifier(degree=2.5), X, "degree must be a whole number"),
        (MSVMClassifier(solver="newton"), X, "'auto' or 'im'"),
        *(
            (MSVMClassifier(kernel="poly", **{name: value}), X, f"{name} must")
            for name in ("gamma", "gamma_factor", "degree", "coef0", "cache_size")
            for value in (np.nan, np.inf, "wide", None)
        ),
        (MSVMClassifier(class_weight={0: np.nan}), X, "class_weight"),
        (CRDAClassifier(cv=ShuffleSplit()), X, "exactly once"),
        (CRDAClassifier(cv=TimeSeriesSplit()), X, "exactly once"),
    ],
)
def test_refusals(model, table, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        model.fit(table, np.arange(len(table)) % 2)


@each_estimator
def test_a_fit_that_fails_changes_nothing(make):
    table, other = frame(X), frame(X).add_prefix("new ")
    model = make()
    with pytest.raises(ValueError, match="class"):
        model.fit(other, y * 0)
    with pytest.raises(NotFittedError):
        model.predict(other)
    expected = model.fit(table, y).predict(table)
    with pytest.raises(ValueError, match="class"):
        model.fit(other, y * 0)
    assert_array_equal(model.predict(table), expected)
    with pytest.raises(ValueError, match="gene 0"):
        model.predict(other)


@pytest.mark.parametrize("solver", ["auto", "im"])
def test_stopping_early_warns_in_scikit_learns_terms(solver):
    with pytest.warns(ConvergenceWarning, match=r"lmd=0\.001.*max_iter") as caught:
        assert MSVMClassifier(lmd=1e-3, max_iter=1, solver=solver).fit(X, y).n_iter_ == 1
    assert [warning.filename for warning in caught] == [__file__]


def test_a_fit_warns_while_another_thread_is_fitting():
    inside, done = Event(), Event()

    def waiting(A, B):
        inside.set()
        done.wait(60)
        return A @ B.T

    with ThreadPoolExecutor(1) as pool, pytest.warns(ConvergenceWarning):  # noqa: PT031
        filters = list(warnings.filters)
        other = pool.submit(MSVMClassifier(kernel=waiting).fit, X, y)
        inside.wait(60)
        meanwhile = list(warnings.filters)
        MSVMClassifier(max_iter=1).fit(X, y)
        done.set()
    assert other.result().result_.converged
    assert meanwhile == filters


def test_the_default_penalty_is_a_C_of_one():
    """For two classes and a hinge that is all quadratic, the model is LinearSVC's."""
    w, labels = 1.0 + np.arange(90) % 3, y > 0
    ours = MSVMClassifier(kappa=99).fit(X, labels, 200 * w)  # the hinge is divided by 2 (kappa + 1)
    theirs = LinearSVC(tol=1e-12, intercept_scaling=1e4).fit(X, labels, w)
    assert ours.lmd_ == 1 / (2 * 200 * w.sum())
    assert_allclose(ours.coef_, theirs.coef_, atol=1e-4)


def test_values_as_gensvm_and_scikit_learn_spell_them():
    theirs = MSVMClassifier(kernel="poly", degree=2.0, max_iter=-1, n_threads=-1).fit(X, y)
    ours = MSVMClassifier(kernel="poly", degree=2).fit(X, y)
    assert_array_equal(theirs.decision_function(X), ours.decision_function(X))
    assert MSVMClassifier(max_iter=1e8).fit(X, y).result_.converged


def test_solver_and_verbose(capsys):
    model = MSVMClassifier(lmd=0.1, solver="im", verbose=1).fit(X, y)
    assert len(capsys.readouterr().out.splitlines()) == model.n_iter_
    fit = msvm_fit(X, y, p=2, kappa=-0.5, lambda_=0.1, epsilon=1e-6, solver="im")
    assert_array_equal(model.result_.history, fit.history)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_path_gives_the_separate_fits(kernel):
    table, lmds, w = frame(X), [1e-2, 0.1, "auto", 0.1], np.arange(90) % 4
    template = MSVMClassifier(kernel=kernel, class_weight="balanced", epsilon=0)
    models = list(template.fit_path(table, y, lmds, w))
    assert vars(template) == template.get_params()
    for lmd, model in zip(lmds, models, strict=True):
        alone = template.set_params(lmd=lmd).fit(table, y, w)
        assert model.get_params() == alone.get_params()
        assert_allclose(model.decision_function(table), alone.decision_function(table), atol=1e-5)


def test_dir_lists_the_names():
    names = {"MSVMClassifier", "MSVMClassifierCV", "CRDAClassifier", "PRESETS", "preset", "plots"}
    assert names <= set(dir(msvm_crda_extras))


def test_one_class_with_weight_is_refused():
    with pytest.raises(ValueError, match="one class"):
        MSVMClassifier().fit(X, y, y == 0)


def test_crda_is_the_modules_fit_and_a_selector():
    X, y = blobs(40, 200, 3, 0.4)
    table, groups = frame(X), np.arange(40) % 4
    model = CRDAClassifier(random_state=3).fit(table, y)
    result = crda(X.T, y, random_state=3, selection="backward")
    assert_array_equal(model.result_.cverr, result.cverr)
    assert_allclose(model.predict_proba(table), result.predict_proba(X.T))
    kept = np.sort(result.features)
    assert_array_equal(model.get_feature_names_out(), table.columns[kept])
    assert_array_equal(model.transform(table), X[:, kept])
    grouped = CRDAClassifier([3, 30], cv=GroupKFold(4), selection="threshold").fit(X, y, groups)
    assert_allclose(grouped.result_.cverr, crda(X.T, y, kgrid=[3, 30], folds=groups).cverr)
    assert CRDAClassifier(5, 2, random_state=np.random.RandomState(0)).fit(X, y).K_ == 5


@pytest.mark.parametrize(("blocked", "extra"), [("sklearn", "sklearn"), ("matplotlib", "plots")])
def test_each_extra_works_without_the_other(blocked, extra, monkeypatch):
    for name in list(sys.modules):
        if name.startswith("msvm_crda_extras."):
            monkeypatch.delitem(sys.modules, name)
        elif name.partition(".")[0] == blocked:
            monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setitem(sys.modules, blocked, None)
    missing, present = ("CRDAClassifier", "plots")[:: 1 if extra == "sklearn" else -1]
    assert msvm_crda_extras.__getattr__(present)
    with pytest.raises(ImportError, match=rf"\[{extra}\]"):
        msvm_crda_extras.__getattr__(missing)
    assert not hasattr(msvm_crda_extras, "SVC")
