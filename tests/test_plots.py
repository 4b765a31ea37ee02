"""The plots show the model's own numbers, and users' names as typed."""

from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.feature_selection import VarianceThreshold
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

from crda_numba import CRDA0, crda
from msvm_crda_extras import CRDAClassifier, MSVMClassifier, MSVMClassifierCV, plots
from msvm_numba import msvm_fit
from tests.calls import frame
from tests.strategies import blobs

plt.switch_backend("Agg")
NAMES = np.array([r"$\notmath$ cost", r"C:\new", "_hidden"])
X, codes = blobs(60, 30, 3, 0.4)
y = NAMES[codes]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn(ax, texts):
    ax.figure.canvas.draw()  # fails on a name that is read as mathematics
    assert ax.get_xlabel()
    assert ax.get_ylabel()
    return [text.get_text() for text in texts]


@pytest.mark.parametrize("K", [2, 3])
@pytest.mark.parametrize(
    "fitter", [msvm_fit, MSVMClassifier().fit, MSVMClassifierCV({"lmd": [0.1]}).fit]
)
def test_simplex(K, fitter):
    labels = NAMES[codes % K]
    model = fitter(X, labels)
    fit = getattr(getattr(model, "best_estimator_", model), "result_", model)
    ax = plots.simplex(model, X, labels)
    assert drawn(ax, ax.get_legend().get_texts())[:K] == NAMES[:K].tolist()
    for k, region in enumerate(ax.patches):
        filled = ax.collections[2 * k + 1].get_offsets()
        assert_allclose(filled[:, : K - 1], (X @ fit.W + fit.t)[fit.support & (codes % K == k)])
        everyone = np.c_[X @ fit.W + fit.t, np.arange(60)][:, :2]
        assert_array_equal(region.get_path().contains_points(everyone), fit.predict(X) == NAMES[k])


@pytest.mark.parametrize("solver", ["auto", "im"])
def test_convergence(solver):
    fits = msvm_fit(X, y, solver=solver, lambda_=0.01, epsilon=1e-6), msvm_fit(X, y)
    given = plt.subplots()[1]
    assert plots.convergence(*fits, labels=NAMES[::2], ax=given) is given
    assert drawn(given, given.get_legend().get_texts()) == NAMES[::2].tolist()
    least = min(fit.history.min() for fit in fits)
    assert_array_equal(given.lines[0].get_ydata(), fits[0].history - least)
    assert given.get_yscale() == "log"


def test_convergence_of_a_fit_that_starts_at_its_least_loss():
    fit = msvm_fit(X, y)
    ax = plots.convergence(replace(fit, history=fit.history[-1:]))
    assert drawn(ax, ax.get_legend().get_texts()) == ["fit 1"]


def test_cv_error():
    model = CRDAClassifier(selection="threshold").fit(X, y)
    ax = plots.cv_error(model)
    assert drawn(ax, ax.get_legend().get_texts())[-1] == f"chosen: K = {model.K_}, q = {model.q_}"
    assert_array_equal([line.get_ydata() for line in ax.lines[:4]], model.result_.cverr.T)
    result = model.result_
    chosen = result.cverr[result.kgrid == model.K_, result.selectors.index(model.q_)]
    assert ax.lines[4].get_xydata().tolist() == [[model.K_, *chosen]]
    bars = np.array([bars.get_segments() for bars in ax.collections])[..., 1]
    assert_allclose(bars.T, [result.cverr - result.cvse, result.cverr + result.cvse])


def test_cv_error_of_backward_selection_names_no_selector():
    model = CRDAClassifier().fit(X, y)
    ax = plots.cv_error(model)
    assert drawn(ax, ax.get_legend().get_texts()) == ["error rate", f"chosen: K = {model.K_}"]


def test_top_features():
    table, result = frame(X).add_suffix(r" $\x$"), crda(X.T, y, kgrid=25)
    differences = np.transpose([scale(X)[y == label].mean(axis=0) for label in NAMES])
    for ax in (
        plots.top_features(result, table.columns),
        plots.top_features(crda(table.T, y, kgrid=25)),
        plots.top_features(CRDAClassifier(25, selection="threshold").fit(table, y)),
    ):
        assert drawn(ax, ax.get_yticklabels()) == table.columns[result.Ind[:20]].tolist()
        assert drawn(ax, ax.get_xticklabels()) == NAMES.tolist()
        assert_allclose(ax.images[0].get_array(), differences[result.Ind[:20]])
    assert len(plots.top_features(CRDA0(None, X.T, y, 3)).get_yticklabels()) == 3
    given = CRDA0(None, None, y, 3, B=result.B, M=result.M)
    levels = plots.top_features(given).images[0].get_array()
    assert_array_equal(levels.argsort(axis=1), differences[given.features].argsort(axis=1))


@pytest.mark.parametrize("fitter", [msvm_fit, MSVMClassifier().fit, MSVMClassifierCV(cv=2).fit])
def test_top_features_of_gensvm(fitter):
    table = frame(X).add_suffix(r" $\x$")
    model = fitter(table, y)
    ax = plots.top_features(model, count=4)
    shown = drawn(ax, ax.get_yticklabels())
    steps = pd.DataFrame(np.eye(31, 30), [*table.columns, "origin"], table.columns)
    scores = pd.DataFrame(model.decision_function(steps), steps.index)
    effects = scores - scores.loc["origin"]
    assert shown == (effects.max(axis=1) - effects.min(axis=1)).nlargest(4).index.tolist()
    assert_allclose(ax.images[0].get_array(), effects.loc[shown])


@pytest.mark.parametrize("model", [CRDAClassifier(3), MSVMClassifier(probability=True)])
def test_reliability(model):
    model.fit(X[:30], y[:30])
    ax = plots.reliability(model, X[30:], y[30:], bins=3)
    assert drawn(ax, ax.get_legend().get_texts())[0] == "30 samples"
    claimed = model.predict_proba(X[30:]).max(axis=1)
    right, thirds = model.predict(X[30:]) == y[30:], claimed.argsort().reshape(3, 10)
    assert_allclose(ax.lines[0].get_data(), np.mean([claimed[thirds], right[thirds]], axis=2))
    alike = plots.reliability(crda(X.T, y), X[[0, 0]].T, y[[0, 0]])
    assert len(alike.lines[0].get_xdata()) == 1


def test_pipelines_and_searches():
    table = frame(np.c_[np.ones(60), X])
    steps = make_pipeline(VarianceThreshold(), "passthrough", StandardScaler(), CRDAClassifier(5))
    search = GridSearchCV(steps, {"crdaclassifier__K": [4]}).fit(table, y)
    result = search.best_estimator_[-1].result_
    for model in search, search.best_estimator_:
        ax = plots.top_features(model)
        assert drawn(ax, ax.get_yticklabels()) == table.columns[result.features + 1].tolist()
        assert plots.cv_error(model).lines[0].get_ydata() == result.cverr[0]
        assert plots.reliability(model, table, y, bins=1).lines[0].get_ydata() == model.score(
            table, y
        )
    svm = make_pipeline(StandardScaler(), MSVMClassifierCV({"lmd": [0.1]})).fit(9 * X, y)
    piped, direct = plots.simplex(svm, 9 * X, y), plots.simplex(svm[-1], scale(X), y)
    assert_allclose(piped.collections[1].get_offsets(), direct.collections[1].get_offsets())
    assert plots.convergence(svm).lines[0].get_ydata()[-1] == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: plots.simplex(msvm_fit(X, np.arange(60) % 4), X, y), "two or three"),
        (lambda: plots.simplex(msvm_fit(X, y), X, codes), "one of the labels"),
        (lambda: plots.convergence(), "at least one fit"),
        (lambda: plots.convergence(MSVMClassifier()), "fitted estimator"),
        (lambda: plots.cv_error(crda(X[:4].T, list("aabb"), q=2, kgrid=3)), "no search"),
        (lambda: plots.reliability(crda(X.T, y), X.T, codes), "one of the labels"),
        (lambda: plots.reliability(crda(X.T, y), X.T, y, bins=0), "bins"),
        (lambda: plots.top_features(crda(X.T, y), ["a"]), "1 entries.* 30"),
        (lambda: plots.reliability(MSVMClassifier().fit(X, y), X, y), "probability=True"),
        (lambda: plots.top_features(MSVMClassifier(kernel="rbf").fit(X, y)), "kernel='linear'"),
        (lambda: plots.top_features(crda(X.T, y), count=0), "count"),
    ],
)
def test_refusals(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
