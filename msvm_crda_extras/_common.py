"""What the estimators share: input checks, and scikit-learn's conventions for class scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d, indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from msvm_numba import (
    _array,
    _check_features,
    _check_order,
    _first_missing,
    _missing,
    _names,
    _real,
    _table,
)

type Array = NDArray[Any]


class Classifier(ClassifierMixin):
    """scikit-learn's mixin, with a `score` that does not pair samples with each other's labels."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the samples that get their own label."""
        _check_order("X", X, axis=0, y=y, sample_weight=sample_weight)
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
    array = _array(name, value)
    return array[0] if array.shape == (1, array.size) else array


def training_data(
    estimator: BaseEstimator, X: Any, y: Any, *, convert: bool = True, **per_sample: Any
) -> tuple[Any, Array]:
    """Check X and y, and note the features on the estimator.

    `per_sample` holds the fit's other vectors, such as `groups`, whose ids must be in X's order.
    """
    _check_order("X", X, axis=0, y=y, **per_sample)
    estimator._columns = _columns(X)  # scikit-learn notes only names that are strings
    samples = table(X, least=2) if convert else indexable(X)[0]
    _validate(estimator, X, samples, y=y)
    X, y = samples, column_or_1d(_vector("y", y), warn=True)
    if length(X) != y.size:
        raise ValueError(
            f"X has {length(X)} samples and y has {y.size}; X must be samples x features (pass "
            "X.T if it is the other way round)"
        )
    if y.dtype.kind not in "biuUO":  # which can only be labels; the check is slow
        check_classification_targets(y)
    return X, y


def test_data(estimator: BaseEstimator, X: Any, *, convert: bool = True) -> Any:  # noqa: PT028
    """Check that the estimator is fitted, and that X has its features."""
    check_is_fitted(estimator)
    _check_features("X", _columns(X), estimator._columns)
    samples = table(X) if convert else indexable(X)[0]
    _validate(estimator, X, samples, reset=False)
    return samples


def table(X: Any, least: int = 0) -> Any:
    """Convert at least so many samples to finite numbers, in an array or a canonical CSR array."""
    plain = (sparse.issparse(X) or type(X) is np.ndarray) and X.dtype in (np.float64, np.float32)
    if plain and X.ndim == 2 and X.shape[1] and X.shape[0] >= least:
        return _table("X", X)  # scikit-learn's checks would take longer than one prediction
    # scikit-learn would ignore a mask, and refuses the others or gets lost in them.
    unusual = isinstance(X, np.ma.MaskedArray | np.matrix) or hasattr(type(X), "obs_names")
    readable = _table("X", X) if unusual or _has_repeated_names(X) else X
    array = check_array(readable, True, ensure_all_finite=False, ensure_min_samples=least)
    array = array.astype(float) if array.dtype == np.longdouble else array  # which Numba lacks
    if sparse.issparse(array):
        return _table("X", array)
    array = _real("X", array)  # scikit-learn lets Python objects through, from lists and pyarrow
    if (index := _first_missing("X", array)) is not None:
        raise _missing("X", X, array.shape, index)
    return array


def _validate(estimator: BaseEstimator, X: Any, samples: Any, **options: Any) -> None:
    """Have scikit-learn note or check the features, if the samples have any."""
    X = samples if _columns(X) is None or _has_repeated_names(X) else X
    validate_data(estimator, X, skip_check_array=True, ensure_2d=_is_2d(X), **options)


def _is_2d(X: Any) -> bool:
    return len(getattr(X, "shape", ())) == 2


def _columns(X: Any) -> Array | None:
    return _names(X, axis=1) if _is_2d(X) else None


def _has_repeated_names(X: Any) -> bool:
    names = _columns(X)
    return names is not None and len(set(names)) < names.size


def length(X: Any) -> int:
    """Count the samples of a list, a table or a sparse matrix."""
    return X.shape[0] if hasattr(X, "shape") else len(X)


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
