"""What the estimators share: input checks, and scikit-learn's conventions for class scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, check_X_y, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from msvm_numba import read_array, read_table

Array = NDArray[Any]


class Classifier(ClassifierMixin):
    """scikit-learn's mixin, with a `score` that does not pair samples with each other's labels."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the samples that get their own label."""
        read_table(X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)


@contextmanager
def all_or_nothing(estimator: BaseEstimator) -> Iterator[None]:
    """Put an estimator back as it was if its fit fails, so that no model is half old, half new."""
    before = vars(estimator).copy()
    try:
        yield
    except BaseException:
        estimator.__dict__ = before
        raise


def _vector(name: str, value: Any) -> Array:
    """Convert as the modules do. scikit-learn would read ["a", nan] as text, and Int64 as float."""
    array = read_array(name, value)
    return array[0] if array.shape == (1, array.size) else array


def training_data(
    estimator: BaseEstimator, X: Any, y: Any, sparse: bool, **per_sample: Any
) -> tuple[Any, Array]:
    """Check X and y, and note the features on the estimator.

    `per_sample` holds the fit's other vectors, such as `groups`, whose ids must be in X's order.
    """
    # scikit-learn notes only names that are strings, and `_columns` holds any.
    table, estimator._columns = read_table(X, y=y, **per_sample)
    validate_data(estimator, _as_noted(X, table, estimator._columns), y, skip_check_array=True)
    y = _vector("y", y)
    if table.shape[0] != y.size == table.shape[1]:
        raise ValueError(
            f"X has shape {table.shape} and y {y.shape}; X must be samples x features (pass X.T)"
        )
    table, y = check_X_y(
        table, y, sparse, ensure_all_finite=False, ensure_min_samples=2, estimator=estimator
    )
    if y.dtype.kind not in "biuU":  # which can only be labels; the check is slow
        check_classification_targets(y)
    return table, y


def test_data(estimator: BaseEstimator, X: Any, sparse: bool) -> Any:
    """Check that the estimator is fitted, and that X has its features."""
    check_is_fitted(estimator)
    table, names = read_table(X, estimator._columns)
    validate_data(estimator, _as_noted(X, table, names), reset=False, skip_check_array=True)
    if sparse:
        return table
    return check_array(table, ensure_all_finite=False, ensure_min_samples=0, estimator=estimator)


def _as_noted(X: Any, table: Any, names: Array | None) -> Any:
    """Return what scikit-learn should read the features from: X only if it names them."""
    return table if names is None else X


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
