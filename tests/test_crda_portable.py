"""A CRDA model that leaves its process: as a scoring table, or as a pickle."""

from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

from crda_numba import CRDA0, crda
from msvm_crda_extras import CRDAClassifier
from tests.calls import frame
from tests.strategies import blobs, expression_data
from tests.test_stored import load


def scored(table, X, names):
    """Return the probabilities that a scoring table gives for X, features x samples."""
    rows = dict(zip(names, X, strict=True)) | {"(intercept)": np.ones(X.shape[1])}
    weights = np.array([column for title, column in table.items() if title.startswith("weight")])
    return softmax(weights @ [rows[name] for name in table["feature"]], axis=0).T


@given(expression_data(), st.sampled_from(["threshold", "backward", None]), st.booleans())
def test_the_scoring_table_is_predict_proba(problem, selection, centerX):
    X, y, folds = problem
    X, prior = X + 5, np.arange(y.max() + 1) + 1
    if selection is None:
        model = CRDA0(None, X, y, prior=prior)
    else:
        model = crda(X, y, prior=prior, centerX=centerX, folds=folds, selection=selection)
    table = model.scoring_table()
    assert_allclose(scored(table, X, range(len(X))), model.predict_proba(X), atol=1e-8)
    assert_allclose(table["mean"], [1, *X[model.features].mean(axis=1)])


def test_numpy_alone_scores_from_the_csv(tmp_path):
    X, y = blobs(45, 60, 3, 0.5)
    study, path = frame(X + 8), tmp_path / "model.csv"
    model = CRDAClassifier(prior=[1, 2, 5]).fit(study, np.array(["a", "b", "c"])[y])
    pd.DataFrame(model.result_.scoring_table()).to_csv(path, index=False)
    header, *rows = np.loadtxt(path, str, delimiter=",")
    assert header.tolist() == ["feature", "mean", "weight a", "weight b", "weight c"]
    weights = np.array(rows)[:, 2:].astype(float)
    kept = [study.columns.tolist().index(row[0]) for row in rows[1:]]
    odds = np.exp(weights[0] + (X + 8)[:, kept] @ weights[1:])
    assert_allclose(odds / odds.sum(axis=1, keepdims=True), model.predict_proba(study))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("file", ["crda.pickle", "crda-0.2.pickle"])
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_stored_models_predict_the_same_and_give_their_tables(file):
    stored = load(file)
    assert len(stored) > 2
    for model, X, labels, probabilities in stored:
        assert_array_equal(model.predict(X), labels)
        assert_allclose(model.predict_proba(X), probabilities, atol=1e-12)
        result = getattr(model, "result_", model)
        assert vars(result).keys() == {field.name for field in fields(result)}
        X, names = X if result is model else X.T, [f"gene {j}" for j in range(len(result.B))]
        table, summary = result.scoring_table(), result.summary()
        assert_allclose(scored(table, X, names), probabilities, atol=1e-12)
        assert_array_equal(table["feature"][1:], summary["feature"])
        assert set(summary.get("marks", [])) <= set(result.classes)
        if result.muX.any():
            assert_array_equal(table["mean"][1:], result.muX[result.features])
