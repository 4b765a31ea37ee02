"""What the estimators share: input checks, and scikit-learn's conventions for class scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from msvm_numba import fix_labels

Array = NDArray[Any]


def _unmasked(name: str, value: Any) -> Any:
    """Refuse a mask, which scikit-learn would drop, and accept np.matrix, which it would refuse."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has missing (masked) values; drop or impute them")
    return np.asarray(value) if isinstance(value, np.matrix) else value


def _vector(name: str, value: Any) -> Any:
    value = _unmasked(name, value)
    return value[0] if isinstance(value, np.ndarray) and value.shape == (1, value.size) else value


def training_data(estimator: BaseEstimator, X: Any, y: Any, sparse: bool) -> tuple[Any, Array]:
    """Check X and y, and note the features on the estimator."""
    X, labels = validate_data(
        estimator,
        _unmasked("X", X),
        _vector("y", y),
        accept_sparse=sparse and "csr",
        ensure_min_samples=2,
    )
    check_classification_targets(labels)
    if isinstance(y, list | tuple):
        fix_labels(y)  # refuses ["a", nan], which NumPy has read as ["a", "nan"]
    return X, labels


def test_data(estimator: BaseEstimator, X: Any, sparse: bool) -> Any:
    """Check that the estimator is fitted, and that X has its features."""
    check_is_fitted(estimator)
    X = _unmasked("X", X)
    return validate_data(
        estimator, X, accept_sparse=sparse and "csr", reset=False, ensure_min_samples=0
    )


def weights(sample_weight: Any, y: Array) -> Array:
    """Check the sample weights, which are all 1 by default."""
    if sample_weight is None:
        return np.ones(y.size)
    given = _vector("sample_weight", sample_weight)
    w = column_or_1d(check_array(given, ensure_2d=False, dtype=float, input_name="sample_weight"))
    check_consistent_length(w, y)
    if w.min() < 0 or not w.any():
        raise ValueError("sample_weight must be non-negative, and not all zero")
    return w


def contrast(scores: Array) -> Array:
    """With two classes on the last axis, keep only the second's lead over the first."""
    return np.diff(scores) if scores.shape[-1] == 2 else scores


def decision(scores: Array) -> Array:
    """Shape samples x classes scores as `decision_function` returns them: 1-D for two classes."""
    return contrast(scores)[:, 0] if scores.shape[1] == 2 else scores
