"""Results that users have pickled keep loading."""

import pickle
from dataclasses import fields
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone


def load(name):
    with (Path(__file__).parent / "reference" / name).open("rb") as file:
        return pickle.load(file)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_results_stored_by_version_0_1_open_whole():
    models, results = load("stored.pickle")
    for model, X, scores in models:
        assert_allclose(model.decision_function(X), scores, atol=1e-12)
    for result in results:
        assert vars(result).keys() == {field.name for field in fields(result)}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_crda_models_stored_by_version_0_1_predict_the_same():
    stored = load("crda.pickle")
    for model, X, labels, probabilities in stored:
        assert_array_equal(model.predict(X), labels)
        assert_allclose(model.predict_proba(X), probabilities, atol=1e-12)
        result = getattr(model, "result_", model)
        assert vars(result).keys() == {field.name for field in fields(result)}
        assert set(result.summary()["feature"]) < {f"gene {j}" for j in range(12)}
    estimator = stored[-1][0]
    assert repr(clone(estimator)) == "CRDAClassifier(K=4, scale=False, selection='threshold')"
