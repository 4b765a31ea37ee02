"""Estimators that users pickled with version 0.1.0 open whole, and predict the same."""

import pickle
import warnings
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning

with warnings.catch_warnings():
    warnings.simplefilter("ignore", InconsistentVersionWarning)
    STORED = pickle.loads((Path(__file__).parent / "reference/estimators.pickle").read_bytes())


@pytest.mark.compiled
@pytest.mark.parametrize("stored", STORED, ids=lambda stored: type(stored[0]).__name__)
def test_an_estimator_stored_by_version_0_1(stored):
    model, params, X, columns, y, scores, labels, score = stored
    X = X if columns is None else pd.DataFrame(X, columns=columns)
    assert model.get_params().keys() == type(model)().get_params().keys()
    assert {name: model.get_params()[name] for name in params} == params
    assert repr(model) == repr(clone(model))
    for opened in model, pickle.loads(pickle.dumps(model)):
        assert_allclose(opened.decision_function(X), scores, atol=1e-9)
        assert_array_equal(opened.predict(X), labels)
        assert opened.score(X, y) == score
    assert clone(model).fit(X, y).classes_.tolist() == model.classes_.tolist()
