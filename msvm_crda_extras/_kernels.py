"""Kernel functions, a block at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.utils import _safe_indexing  # it is in scikit-learn's public reference
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.sparsefuncs import mean_variance_axis

from msvm_numba import _compiled

from ._common import Array, length

KERNELS = ("linear", "rbf", "poly", "sigmoid", "precomputed")
# The kernels on which each of these parameters has an effect
READ_BY = {
    "gamma": ("rbf", "poly", "sigmoid"),
    "gamma_factor": ("rbf", "poly", "sigmoid"),
    "degree": ("poly",),
    "coef0": ("poly", "sigmoid"),
}

_BATCH = 256  # test samples per block
_LANDMARKS = 384  # and support vectors, so that the block stays in the processor's cache
_FAR = 1e6  # gamma |x|^2 beyond which distances from inner products have too few digits
_LEAST_EXPONENT = -700.0  # the exponential of anything less is as good as 0
_SERIES = tuple(1 / math.factorial(power) for power in range(12, -1, -1))


class Kernel(NamedTuple):
    """One of `KERNELS` or a callable, with a number for gamma."""

    function: str | Callable[[Any, Any], Any]
    gamma: float
    degree: int
    coef0: float

    @property
    def definite(self) -> bool:
        """Whether no matrix of this kernel has a negative eigenvalue."""
        return self.function == "rbf" or (self.function == "poly" and self.coef0 >= 0)

    def blocks(self, X: Any) -> Callable[[Array, Array], Array]:
        """Return the function that `msvm_kernel_path` needs for the training samples X."""
        if self.function == "precomputed":
            return lambda rows, columns: _dense(X[np.ix_(rows, columns)])
        lifted = self._lifted(X, X)

        def block(rows: Array, columns: Array) -> Array:
            others = lifted if columns.size == length(X) else self.take(lifted, columns)
            return self._values(self.take(lifted, rows), others)

        return block

    def take(self, X: Any, rows: Array | slice) -> Any:
        """Return some samples. A callable's stay in the user's own kind of container."""
        return _safe_indexing(X, rows) if callable(self.function) else X[rows]

    def times(self, X: Any, landmarks: Any, W: Array) -> Iterator[Array]:
        """Yield ``k(X, landmarks) @ W``, for a batch of samples at a time.

        The landmarks of a precomputed kernel are positions among the training samples.
        """
        precomputed = self.function == "precomputed"
        lifted = landmarks if precomputed else self._lifted(landmarks, landmarks)
        parts = [slice(start, start + _LANDMARKS) for start in range(0, len(W), _LANDMARKS)]
        others = [self.take(lifted, part) for part in parts]
        for start in range(0, max(1, length(X)), _BATCH):
            batch = self.take(X, slice(start, start + _BATCH))
            total = np.zeros((length(batch), W.shape[1]))
            batch = batch if precomputed else self._lifted(batch, landmarks)
            for part, other in zip(parts, others, strict=True):
                total += (batch[:, other] if precomputed else self._values(batch, other)) @ W[part]
            if not np.isfinite(total).all():
                raise ValueError(
                    "The kernel is not finite on X; rescale X, or check its parameters"
                )
            yield total

    def _lifted(self, X: Any, landmarks: Any) -> Any:
        """Return the rows from which `_values` computes the kernel.

        For rbf they are [x, -|x|^2 / 2, 1] in a suitable unit, so that one matrix product gives the
        exponents. That loses digits far from the origin, so the first landmark becomes the origin,
        in the features where that keeps the zeros.
        """
        if callable(self.function):
            return X
        X = X.astype(float, copy=False)
        if self.function != "rbf":
            return X
        n, unit = X.shape[0], math.sqrt(2 * self.gamma)
        origin = _origin(landmarks)
        if not sparse.issparse(X):
            X = (X - _dense(origin)) * unit
            return np.c_[X, np.einsum("ij,ij->i", X, X) / -2, np.ones(n)]
        X = (X - sparse.csr_array(np.ones((n, 1))) @ sparse.csr_array(origin)) * unit
        return sparse.hstack([X, np.c_[(X * X).sum(axis=1) / -2, np.ones(n)]], "csr")

    def _values(self, rows: Any, others: Any) -> Array:
        if callable(self.function):
            values = np.asarray(_dense(self.function(rows, others)), float)
            if values.shape != (shape := (length(rows), length(others))):
                raise ValueError(f"kernel(A, B) must have the shape {shape}, not {values.shape}")
            return values
        if self.function == "rbf":
            m = rows.shape[1] - 2
            if rows.size and not sparse.issparse(rows) and rows[:, m].min() < -_FAR:
                exponents = cdist(rows[:, :m], _dense(others[:, :m]), "sqeuclidean") / -2
            else:
                exponents = np.ascontiguousarray(_products(rows[:, np.r_[:m, m + 1, m]], others))
            _exponentiate(exponents.reshape(-1))
            return exponents
        with np.errstate(all="ignore"):
            values = self.gamma * _products(rows, others) + self.coef0
            return np.tanh(values) if self.function == "sigmoid" else _power(values, self.degree)


class KernelFactor:
    """How a kernel is stored in estimators that version 0.1 pickled."""

    kernel: str
    gamma: float
    degree: int
    coef0: float
    origin: Array | None
    landmarks: Any

    def migrated(self) -> tuple[Kernel, Any]:
        """Return the kernel and its landmarks."""
        landmarks = self.landmarks
        if sparse.issparse(landmarks):
            landmarks = sparse.csr_array(landmarks)
        if self.origin is not None:
            ones = sparse.csr_array(np.ones((landmarks.shape[0], 1)))
            landmarks = landmarks + ones @ sparse.csr_array(self.origin)
        return Kernel(self.kernel, self.gamma, self.degree, self.coef0), landmarks


def default_gamma(gamma: str, X: Any, w: Array) -> float:
    """Return the number that "scale" or "auto" stands for, with each row counted `w` times."""
    if gamma == "auto":
        return 1 / X.shape[1]
    if sparse.issparse(X):
        means, variances = mean_variance_axis(X, 0, weights=w)
    else:
        means = w @ X / w.sum()
        deviations = X - means
        variances = np.einsum("i,ij,ij->j", w / w.sum(), deviations, deviations)
    return 1 / X.shape[1] / (float(variances.mean() + means.var()) or 1.0)


def _origin(landmarks: Any) -> Any:
    """Return the first landmark, without the features in which sparse landmarks have zeros."""
    if not landmarks.shape[0]:
        return np.zeros((1, landmarks.shape[1]))
    if not sparse.issparse(landmarks):
        return landmarks[:1]
    first = landmarks[:1]
    full = np.bincount(landmarks.indices)[first.indices] == landmarks.shape[0]
    return sparse.csr_array((first.data * full, first.indices, first.indptr), first.shape)


def _dense(matrix: Any) -> Any:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def _products(rows: Any, others: Any) -> Array:
    if sparse.issparse(rows) or sparse.issparse(others):
        return safe_sparse_dot(rows, others.T, dense_output=True)
    return rows @ others.T


def _power(base: Array, degree: int) -> Array:
    """Raise by squaring, which is many times faster than NumPy's general power."""
    if degree == 1:
        return base
    half = _power(base * base, degree // 2)
    return half * base if degree % 2 else half


@_compiled
def _exponentiate(x: Array) -> None:
    """Overwrite x with exp(min(x, 0)).

    NumPy's exp takes one number at a time on most processors. This compiles to vector instructions.
    """
    for i in range(len(x)):
        octaves = min(max(x[i], _LEAST_EXPONENT), 0.0) * (1 / math.log(2))
        whole = np.floor(octaves + 0.5)
        rest = (octaves - whole) * math.log(2)
        series = 0.0
        for term in _SERIES:
            series = series * rest + term
        # 2^whole is a float64 with just these exponent bits.
        scale = np.int64(np.int64(np.int32(whole) + 1023) << 52).view(np.float64)
        x[i] = series * scale if x[i] > _LEAST_EXPONENT else 0.0
