"""What users pickled with earlier versions opens whole, and predicts the same."""

import pickle
import warnings
from dataclasses import fields

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning

from tests.test_stored import load

with warnings.catch_warnings():
    warnings.simplefilter("ignore", InconsistentVersionWarning)
    STORED = load("estimators.pickle") + load("estimators-0.2.pickle")


@pytest.mark.compiled
@pytest.mark.parametrize("stored", STORED, ids=lambda stored: type(stored[0]).__name__)
def test_a_stored_estimator(stored):
    model, params, X, columns, y, scores, labels, score = stored
    X = X if columns is None else pd.DataFrame(X, columns=columns)
    assert model.get_params().keys() == type(model)().get_params().keys()
    assert {name: model.get_params()[name] for name in params} == params
    assert repr(model) == repr(clone(model))
    for opened in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(opened.decision_function(X), scores, atol=1e-9)
        assert_array_equal(opened.predict(X), labels)
        assert opened.score(X, y) == score
    inner = getattr(model, "best_estimator_", model)
    if hasattr(inner, "lmd"):
        assert inner.lmd_ == inner.lmd
        assert not hasattr(model, "predict_proba")
    if hasattr(model, "cv_results_"):
        assert model.cv_results_["params"][model.best_index_] == model.best_params_
        assert model.n_features_in_ == X.shape[1]
    assert clone(inner).fit(X, y).score(X, y) == pytest.approx(inner.score(X, y), abs=0.05)


def test_fits_stored_by_version_0_2():
    for fit, X, scores in load("fits-0.2.pickle"):
        assert_allclose(fit.decision_function(X), scores, atol=1e-12)
        assert vars(fit).keys() == {field.name for field in fields(fit)}
