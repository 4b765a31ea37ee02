"""The values of the rbf kernel, from inner products."""

import math
from typing import Any

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from msvm_numba import _BLAS_SERIAL, _compiled, _cuts, _inlined

from ._common import Array

_ORIGIN_SAMPLES = 64  # whose median becomes the origin
_FAR = 1e6  # gamma |x|^2 beyond which distances from inner products have too few digits
_LANES = 32  # a compiled loop takes this many values at a time
_LOG_2 = math.log(2)
# For each precision: the least exponent that is not as good as 0, and the terms of exp's series
_LEAST_64, _SERIES_64 = -700.0, tuple(1 / math.factorial(power) for power in range(12, -1, -1))
_LEAST_32, _SERIES_32 = np.float32(-60), tuple(map(np.float32, _SERIES_64[-7:]))


class Points:
    """Samples in a unit in which the kernel is exp(x'z - |x|^2 / 2 - |z|^2 / 2)."""

    def __init__(self, X: Any, halves: Array) -> None:
        self.X = X
        self.halves = halves  # |x|^2 / 2

    def __getitem__(self, rows: Array) -> Points:
        X = self.X[rows] if sparse.issparse(self.X) else self.X.take(rows, axis=0)
        return Points(X, self.halves[rows])

    def astype(self, dtype: Any) -> Points:
        return Points(self.X.astype(dtype), self.halves.astype(dtype))


def origin(X: Any) -> Any:
    """Return a point amid the samples, since inner products lose digits far from the origin.

    For sparse samples it is zero in each feature that has a zero, so that they stay sparse.
    """
    if not sparse.issparse(X):
        some = X[:: 1 + len(X) // _ORIGIN_SAMPLES]
        return np.median(some.astype(float), axis=0) if len(X) else np.zeros(X.shape[1])
    first = X[:1]
    full = np.bincount(X.indices)[first.indices] == X.shape[0]
    return sparse.csr_array(
        (first.data[full], first.indices[full], [0, full.sum()]), (1, X.shape[1])
    )


def points(X: Any, origin: Any, gamma: float) -> Points:
    """Move and scale some samples. They become sparse or dense, as the origin is."""
    if not sparse.issparse(origin):
        X = np.subtract(X.toarray() if sparse.issparse(X) else X, origin, dtype=float, order="C")
    elif origin.nnz:
        X = sparse.csr_array(X, dtype=float) - origin[np.zeros(X.shape[0], int)]
    else:
        X = sparse.csr_array(X, dtype=float, copy=True)
    X *= math.sqrt(2 * gamma)
    return Points(X, row_norms(X, squared=True) / 2)


def float32_error(samples: Points) -> float:
    """Return the typical error of a value in float32, which grows with its exponent's terms."""
    with np.errstate(over="ignore"):
        return float(np.finfo(np.float32).eps * (1 + np.sqrt(np.mean(samples.halves**2))))


def values(rows: Points, columns: Points) -> Array:
    """Return the kernel matrix of two sets of points."""
    A, B = rows.X, columns.X
    if not sparse.issparse(A):
        if rows.halves.max(initial=0) > _FAR:
            return np.exp(np.maximum(cdist(A, B, "sqeuclidean") / -2, _LEAST_64))
        side = math.isqrt(_BLAS_SERIAL // A.shape[1]) // _LANES * _LANES
        if side > _LANES:
            return _by_small_products(A, rows.halves, B, columns.halves, side)
    products = np.ascontiguousarray(safe_sparse_dot(A, B.T, dense_output=True))
    for band in _cuts(len(products), _LANES):  # a copy, or the loop would not be vectorised
        _exponentiate(
            products[band].copy(), rows.halves[band], columns.halves, products, band.start, 0
        )
    return products


@_compiled
def _by_small_products(A: Array, a: Array, B: Array, b: Array, side: int) -> Array:
    """Do `values` in squares that stay in the cache, and for which BLAS starts no threads."""
    found = np.empty((len(A), len(B)), A.dtype)
    for left in range(0, len(B), side):
        for top in range(0, len(A), side):
            square = np.dot(A[top : top + side], B[left : left + side].T)
            _exponentiate(square, a[top:], b[left:], found, top, left)
    return found


@_inlined
def _exponentiate(products: Array, a: Array, b: Array, found: Array, top: int, left: int) -> None:
    """Turn inner products and both sides' half squares into values, from found[top, left] on."""
    for i in range(len(products)):
        row = found[top + i, left:]
        for j in range(products.shape[1]):
            x = products[i, j] - a[i] - b[j]
            row[j] = _exp_32(np.float32(x)) if products.itemsize == 4 else _exp_64(x)


@_compiled
def _exp_64(x: float) -> float:
    """Return exp(min(x, 0)). Unlike the library's, this compiles to vector instructions."""
    octaves = min(max(x, _LEAST_64), 0.0) * (1 / _LOG_2)
    whole = np.floor(octaves + 0.5)
    rest = (octaves - whole) * _LOG_2
    series = 0.0
    for term in _SERIES_64:
        series = series * rest + term
    # 2^whole is the number with just these exponent bits.
    return series * np.int64(np.int64(np.int32(whole) + 1023) << 52).view(np.float64)


@_compiled
def _exp_32(x: Any) -> Any:
    """The same in float32, of which twice as many fit in a vector."""
    octaves = min(max(x, _LEAST_32), np.float32(0)) * np.float32(1 / _LOG_2)
    whole = np.rint(octaves)
    rest = (octaves - whole) * np.float32(_LOG_2)
    series = np.float32(0)
    for term in _SERIES_32:
        series = series * rest + term
    return series * np.int32((np.int32(whole) + 127) << 23).view(np.float32)
