"""Kernels, as features on which to fit the linear model."""

from copy import copy
from typing import Any

import numpy as np
from scipy import linalg, sparse
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.sparsefuncs import mean_variance_axis

from ._common import Array

KERNELS = ("linear", "rbf", "poly", "sigmoid", "precomputed")
MAX_KERNEL_SAMPLES = 10_000

_CUTOFF = 1e-8  # eigenvalues below this share of the largest are dropped
_EIGEN_SAMPLES = 300  # up to here an eigendecomposition takes no time worth saving
_BATCH = 1_000  # test samples per kernel matrix


class KernelFactor:
    """Features F with F F' equal to the kernel matrix of the training samples `rows` of X.

    A sample x has the features ``k(x, landmarks) @ A``, where `apply` multiplies by A.
    """

    def __init__(self, kernel: str, gamma: str | float, degree: int, coef0: float) -> None:
        self.kernel, self.gamma, self.degree, self.coef0 = kernel, gamma, degree, coef0

    def fit_transform(self, X: Any, rows: Array, w: Array) -> Array:
        if rows.size > MAX_KERNEL_SAMPLES:
            raise ValueError(
                f"X has {rows.size} samples, but the limit with a kernel is {MAX_KERNEL_SAMPLES}. "
                "Put sklearn.kernel_approximation.Nystroem before a linear MSVMClassifier instead."
            )
        X = _floats(X)[rows]
        if self.gamma in ("scale", "auto"):
            self.gamma = 1 / X.shape[1] / (_variance(X, w) if self.gamma == "scale" else 1)
        # Distances come from inner products, which lose their digits far from the origin.
        self.origin = _origin(X) if self.kernel == "rbf" else None
        self.landmarks = rows if self.kernel == "precomputed" else self._moved(X)
        matrix = self._against_landmarks(X)
        definite = self.kernel == "rbf" or (self.kernel == "poly" and self.coef0 >= 0)
        self.triangular = definite and rows.size > _EIGEN_SAMPLES
        return self._cholesky(matrix) if self.triangular else self._eigenfactor(matrix)

    def _eigenfactor(self, matrix: Array) -> Array:
        if not np.allclose(matrix, matrix.T, atol=1e-5 * np.abs(matrix).max()):
            raise ValueError("A precomputed kernel matrix X must be symmetric")
        values, vectors = linalg.eigh(matrix, overwrite_a=True, driver="evd")
        if not values[-1] > 0:
            raise ValueError("The kernel matrix has no positive eigenvalue; check X and the kernel")
        kept = values > _CUTOFF * values[-1]
        self.factor = vectors[:, kept] / np.sqrt(values[kept])
        return self.factor * values[kept]

    def _cholesky(self, matrix: Array) -> Array:
        """Factor a definite kernel matrix at a tenth of an eigendecomposition's cost.

        The model is the same for every factor of one matrix. Pivoting goes on until all that is
        left lies below the eigenvalue cutoff, so this keeps at least what the eigenfactor does.
        """
        largest = max(matrix.diagonal().max(), matrix.sum() / len(matrix))  # a lower bound
        tolerance = _CUTOFF * largest / len(matrix)
        L, pivots, rank, _ = linalg.lapack.dpstrf(matrix.T, tolerance, lower=True, overwrite_a=True)
        L = np.tril(L[:, :rank])
        self.landmarks, self.factor = self.landmarks[pivots[:rank] - 1], L[:rank]
        return L[np.argsort(pivots)]

    def _moved(self, X: Any) -> Any:
        if self.origin is None:
            return X
        if sparse.issparse(X):
            return X - sparse.csr_array(np.ones((X.shape[0], 1))) @ sparse.csr_array(self.origin)
        return X - self.origin

    def _against_landmarks(self, X: Any) -> Array:
        if self.kernel == "precomputed":
            return (X.toarray() if sparse.issparse(X) else X)[:, self.landmarks]
        options = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
        with np.errstate(all="ignore"):
            matrix = pairwise_kernels(
                self._moved(X), self.landmarks, self.kernel, filter_params=True, **options
            )
        if not np.isfinite(matrix).all():
            raise ValueError("The kernel is not finite on X; rescale X, or check gamma and coef0")
        return matrix

    def apply(self, W: Array) -> Array:
        """Turn weights on the features into weights on the landmarks."""
        if self.triangular:
            return linalg.solve_triangular(
                self.factor, W, trans="T", lower=True, check_finite=False
            )
        return self.factor @ W

    def for_prediction(self) -> "KernelFactor":
        """Return a copy without the n x n factor, which `times` does not need."""
        light = copy(self)
        del light.factor
        return light

    def times(self, X: Any, weights: Array) -> Array:
        """Return ``k(X, landmarks) @ weights``."""
        X, starts = _floats(X), range(0, X.shape[0], _BATCH)
        parts = (self._against_landmarks(X[i : i + _BATCH]) @ weights for i in starts)
        return np.vstack([np.empty((0, weights.shape[1])), *parts])


def _floats(X: Any) -> Any:
    return X.astype(float, copy=False)


def _origin(X: Any) -> Array:
    """Return the first sample, with zeros for the features that have any, which are near enough."""
    first = X[[0]].toarray() if sparse.issparse(X) else X[:1]
    return first * ((X != 0).sum(axis=0) == X.shape[0])


def _variance(X: Any, w: Array) -> float:
    """Return the variance of all entries of X, with each row counted `w` times; 1 if it is 0."""
    if sparse.issparse(X):
        means, variances = mean_variance_axis(X, 0, weights=w)
    else:
        means = np.average(X, 0, w)
        variances = np.average((X - means) ** 2, 0, w)
    return float(variances.mean() + means.var()) or 1.0
