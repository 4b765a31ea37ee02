"""What the estimators share: input checks, and scikit-learn's conventions for class scores."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from msvm_numba import _array, _check_names, _names

Array = NDArray[Any]


def unmasked(name: str, value: Any) -> Any:
    """Refuse a mask, which scikit-learn would drop, and accept np.matrix, which it would refuse."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has missing (masked) values; drop or impute them")
    return np.asarray(value) if isinstance(value, np.matrix) else value


def _vector(name: str, value: Any) -> Array:
    """Convert as the modules do. scikit-learn would read ["a", nan] as text, and Int64 as float."""
    array = _array(name, value)
    return array[0] if array.shape == (1, array.size) else array


def training_data(estimator: BaseEstimator, X: Any, y: Any, sparse: bool) -> tuple[Any, Array]:
    """Check X and y, and note the features on the estimator."""
    y, shape = y if y is None else _vector("y", y), getattr(X, "shape", [])
    if y is not None and len(shape) == 2 and shape[0] != y.size == shape[1]:
        raise ValueError(
            f"X has shape {shape} and y {y.shape}; X must be samples x features (pass X.T)"
        )
    estimator._columns = _names(X)  # scikit-learn notes only names that are strings
    options = {"accept_sparse": sparse and "csr", "ensure_min_samples": 2}
    X, y = validate_data(estimator, unmasked("X", X), y, **options)
    if y.dtype.kind not in "biuU":  # which can only be labels; the check is slow
        check_classification_targets(y)
    return X, y


def test_data(estimator: BaseEstimator, X: Any, sparse: bool) -> Any:
    """Check that the estimator is fitted, and that X has its features."""
    check_is_fitted(estimator)
    options = {"accept_sparse": sparse and "csr", "ensure_min_samples": 0}
    table = validate_data(estimator, unmasked("X", X), reset=False, **options)
    _check_names(X, estimator._columns)
    return table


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
