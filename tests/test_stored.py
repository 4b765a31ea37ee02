"""Results that users have pickled keep loading."""

import pickle
from dataclasses import fields
from pathlib import Path

import pytest
from numpy.testing import assert_allclose


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_results_stored_by_version_0_1_open_whole():
    models, results = pickle.loads((Path(__file__).parent / "reference/stored.pickle").read_bytes())
    for model, X, scores in models:
        assert_allclose(model.decision_function(X), scores, atol=1e-12)
    for result in results:
        assert vars(result).keys() == {field.name for field in fields(result)}
