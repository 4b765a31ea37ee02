"""Kernel functions, a block at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing  # it is in scikit-learn's public reference
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.sparsefuncs import mean_variance_axis

from msvm_numba import _FEW_OBJECTS, _compiled, _cuts, _dense

from . import _gaussian
from ._common import Array, length

type Blocks = Callable[[Array, Array], Array]

KERNELS = ("linear", "rbf", "poly", "sigmoid", "precomputed")
# The kernels on which each of these parameters has an effect
READ_BY = {
    "gamma": ("rbf", "poly", "sigmoid"),
    "gamma_factor": ("rbf", "poly", "sigmoid"),
    "degree": ("poly",),
    "coef0": ("poly", "sigmoid"),
}

_BATCH_CELLS = 2**18  # the kernel values that prediction works on at a time
_MIN_BATCH = 32  # samples that are worth a matrix product, however many support vectors there are
_DEAR = 100  # with more features, computing a value again costs far more than looking it up
_WHOLE_SHARE = 0.75  # of the cache, that the whole matrix may take
_SAFETY = 5  # float32's effect on the loss must be this many times below the tolerance


class Prepared(NamedTuple):
    """Samples in the form that `Kernel.values` takes, and what brings others into it."""

    samples: Any
    convert: Callable[[Any], Any]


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

    def blocks(self, X: Any, megabytes: float, noise: float) -> tuple[Blocks, float]:
        """Return the function that `msvm_kernel_path` needs, and the megabytes left for it.

        `noise` is the error in a value that cannot matter. Within that, rbf works in float32.
        """
        if self.function == "precomputed":
            return partial(_look_up, X), megabytes
        samples, n, itemsize = self.prepared(X).samples, length(X), 8
        large_rbf = self.function == "rbf" and n > _FEW_OBJECTS
        if large_rbf and _SAFETY * _gaussian.float32_error(samples) < noise:
            samples, itemsize = samples.astype(np.float32), 4
        whole = n * n * itemsize / 1e6
        dear = callable(self.function) or sparse.issparse(X) or X.shape[1] > _DEAR
        if dear and whole <= _WHOLE_SHARE * megabytes:
            return partial(_look_up, self.values(samples, samples)), megabytes - whole

        def block(rows: Array, columns: Array) -> Array:
            return self.values(self.take(samples, rows), self.take(samples, columns))

        return block, megabytes

    def take(self, X: Any, rows: Array | slice) -> Any:
        """Return some samples. A callable's stay in the user's own kind of container."""
        return _safe_indexing(X, rows) if callable(self.function) else X[rows]

    def prepared(self, X: Any) -> Prepared:
        """Bring some samples into the form that `values` takes."""
        if callable(self.function) or self.function == "precomputed":
            return Prepared(X, lambda others: others)
        convert: Callable[[Any], Any] = _as_floats
        if self.function == "rbf":
            convert = partial(_gaussian.points, origin=_gaussian.origin(X), gamma=self.gamma)
        return Prepared(convert(X), convert)

    def times(self, X: Any, landmarks: Prepared, W: Array) -> Iterator[Array]:
        """Yield ``k(X, landmarks) @ W``, for a batch of samples at a time."""
        size = max(_MIN_BATCH, _BATCH_CELLS // (1 + len(W)))
        for rows in _cuts(max(1, length(X)), size):
            batch = X if length(X) <= size else self.take(X, rows)
            if not (len(W) and length(batch)):
                yield np.zeros((length(batch), W.shape[1]))
                continue
            total = self.values(landmarks.convert(batch), landmarks.samples) @ W
            if not np.isfinite(total).all():
                raise ValueError(
                    "The kernel is not finite on X; rescale X, or check its parameters"
                )
            yield total

    def values(self, rows: Any, columns: Any) -> Array:
        """Return the matrix of two sets of prepared samples.

        The columns of a precomputed kernel are positions among the training samples.
        """
        if self.function == "precomputed":
            return rows[:, columns]
        if self.function == "rbf":
            return _gaussian.values(rows, columns)
        if callable(self.function):
            values = np.asarray(_dense(self.function(rows, columns)))
            values = values if values.dtype == np.float32 else values.astype(float, copy=False)
            if values.shape != (shape := (length(rows), length(columns))):
                raise ValueError(f"kernel(A, B) must have the shape {shape}, not {values.shape}")
            return values
        with np.errstate(all="ignore"):
            values = safe_sparse_dot(rows, columns.T, dense_output=True)
            values *= self.gamma
            values += self.coef0
            if self.function == "sigmoid":
                return np.tanh(values, out=values)
            for band in _cuts(len(values), _MIN_BATCH):  # or its copies might exceed the cache
                values[band] = _power(values[band], self.degree)
            return values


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


def _as_floats(X: Any) -> Any:
    return X.astype(float, copy=False)


def _look_up(matrix: Any, rows: Array, columns: Array) -> Array:
    if sparse.issparse(matrix) or matrix.dtype not in (np.float32, float):
        return _dense(matrix[np.ix_(rows, columns)])
    return _gather(matrix, rows.view(np.uintp), columns.view(np.uintp))


@_compiled
def _gather(matrix: Array, rows: Array, columns: Array) -> Array:
    """Return a block, several times faster than NumPy's indexing does."""
    block = np.empty((len(rows), len(columns)), matrix.dtype)
    for i in range(len(rows)):
        row = matrix[rows[i]]
        for j in range(len(columns)):
            block[i, j] = row[columns[j]]
    return block


def _power(base: Array, degree: int) -> Array:
    """Raise by squaring, which is many times faster than NumPy's general power."""
    if degree == 1:
        return base
    half = _power(base * base, degree // 2)
    return half * base if degree % 2 else half
