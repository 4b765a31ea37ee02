"""GenSVM as a scikit-learn classifier."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from msvm_numba import MAX_MAGNITUDE, MSVMFit, SimplexGen, msvm_path

from ._common import (
    Array,
    Classifier,
    all_or_nothing,
    contrast,
    decision,
    test_data,
    training_data,
    weights,
)
from ._kernels import KERNELS, KernelFactor

_PATH_CELLS = 2**23  # the most coefficients that a path's waiting models hold between them
_TIGHT_EPSILON = 1e-8  # up to this, a fit ends so near the optimum that its start does not show


class Training(NamedTuple):
    """The samples that have weight, ready for the linear model."""

    features: Any
    y: Array
    w: Array
    rows: Array
    kernel: KernelFactor | None


class MSVMClassifier(Classifier, BaseEstimator):
    """GenSVM, a multiclass support vector machine, linear or with a kernel.

    Parameters
    ----------
    p : float
        From 1 to 2. The norm that combines a sample's errors.
    lmd : float
        Above 0. The penalty, `lambda_` in `msvm_numba`.
    kappa : float
        Above -1. The hinge is quadratic for margins from ``-kappa`` to 1.
    epsilon : float
        The loss ends within ``30 * epsilon`` (relative) of the least.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's samples.
    kernel : {"linear", "rbf", "poly", "sigmoid", "precomputed"}
        All but "linear" take at most 10,000 samples.
    gamma, degree, coef0
        The kernel's parameters, as for `sklearn.svm.SVC`.
    warm_start : bool
        Start from the previous fit. This changes the time taken, not the optimum.
    max_iter, n_threads : int, optional
        As for `msvm_numba.msvm_fit`. Here -1 also gives the default.
    solver : {"auto", "im"}
        The fast solver, or the paper's far slower iterative majorization.
    verbose : bool or int
        Print the loss at each iteration.

    Attributes
    ----------
    classes_ : ndarray, (K,)
        The sorted labels of the samples that had weight.
    coef_, intercept_ : ndarray, (K, n_features) and (K,)
        Linear kernel only: the scores are ``X @ coef_.T + intercept_``. One row for two classes.
    support_ : ndarray
        The positions of the training samples with a margin below 1.
    n_iter_ : int
    result_ : msvm_numba.MSVMFit
        The fit to X or, with a kernel, to the kernel matrix's factor.

    Examples
    --------
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
    >>> MSVMClassifier(kernel="rbf").fit(X, y).predict([[0.9, 0.1]]).tolist()
    ['other']
    """

    # Estimators that were pickled without these parameters find them here.
    solver = "auto"
    verbose: int = 0

    def __init__(
        self,
        p: float = 1.0,
        lmd: float = 1e-5,
        kappa: float = 0.5,
        epsilon: float = 3e-10,
        class_weight: dict[Any, float] | str | None = None,
        kernel: str = "linear",
        gamma: str | float = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        warm_start: bool = False,
        *,
        max_iter: int | None = None,
        n_threads: int | None = None,
        solver: str = "auto",
        verbose: int = 0,
    ) -> None:
        self.p = p
        self.lmd = lmd
        self.kappa = kappa
        self.epsilon = epsilon
        self.class_weight = class_weight
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.warm_start = warm_start
        self.max_iter = max_iter
        self.n_threads = n_threads
        self.solver = solver
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MSVMClassifier":
        """Fit to X, samples x features. A `sample_weight` of 2 equals a repeated sample."""
        with all_or_nothing(self):
            training = self._prepare(X, y, sample_weight)
            (result,) = self._solve(training, [self.lmd], self._start(training))
            return self._adopt(result, training)

    def fit_path(
        self,
        X: Any,
        y: Any,
        lmds: Iterable[float],
        sample_weight: Any = None,
        starts: dict[float, Array] | None = None,
    ) -> Iterator["MSVMClassifier"]:
        """Yield a fitted copy of this estimator for each of `lmds`, in their order.

        The copies are the models that separate fits give, but share their work. They are made a
        few at a time, so a long path needs little memory unless they are kept.

        Paths on the same data that differ only in `p` or `class_weight` can share work too. Give
        them all one dict, empty at first, as `starts`, and each starts from the one before.
        """
        template = copy(self)
        training = template._prepare(X, y, sample_weight)
        lmds = list(lmds)
        size = self._shared_fits(training)
        if size == 1 or size < len(lmds):
            starts = None  # they would change the fits, or take too much memory
        for first in range(0, len(lmds), size):
            stretch = lmds[first : first + size]
            results = template._solve_from(starts, training, stretch)
            for lmd in stretch:
                template.lmd = lmd
                yield copy(template)._adopt(results.pop(0), training)

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, samples x classes; for two classes, the second's lead."""
        X = test_data(self, X, sparse=True)
        return decision(self._scores(X))

    def predict(self, X: Any) -> Array:
        """Return the label of each sample."""
        X = test_data(self, X, sparse=True)
        if not self._kernel:
            return self.result_.predict(X)  # which never holds all the scores at once
        return self.classes_[self._scores(X).argmax(axis=1)]

    @property
    def coef_(self) -> Array:
        return self._linear(self.result_.W).T

    @property
    def intercept_(self) -> Array:
        return self._linear(self.result_.t)

    def _linear(self, rows: Array) -> Array:
        if self._kernel:
            raise AttributeError("coef_ and intercept_ exist only with kernel='linear'")
        return contrast(rows @ SimplexGen(self.classes_.size).T)

    def _scores(self, X: Any) -> Array:
        if not self._kernel:
            return self.result_.decision_function(X)
        mapped = self._kernel.times(X, self._dual) + self.result_.t
        return mapped @ SimplexGen(self.classes_.size).T

    def _check_parameters(self, X: Any, y: Array) -> None:
        """Refuse the bad values that `msvm_numba` does not see."""
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS}, not {self.kernel!r}")
        if self.gamma not in ("scale", "auto"):
            check_scalar(self.gamma, "gamma ('scale', 'auto' or a number)", Real, min_val=0)
        if check_scalar(self.degree, "degree", Real, min_val=1) % 1 != 0:
            raise ValueError(f"degree must be a whole number, not {self.degree}")
        check_scalar(self.coef0, "coef0", Real)
        if self.kernel == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"A precomputed kernel matrix X must be square, not {X.shape}")
        if isinstance(self.class_weight, Mapping):
            labels, keys = set(y.tolist()), self.class_weight.keys()
            # A key to spare is a mistake only if one is missing.
            if labels - keys and keys - labels:
                raise ValueError(
                    f"class_weight has keys {keys - labels}, which are not labels in y"
                )
            for factor in self.class_weight.values():
                check_scalar(factor, "class_weight", Real, min_val=0)
        elif self.class_weight not in (None, "balanced"):
            raise ValueError("class_weight must be None, 'balanced' or a dict keyed by label")

    def _prepare(self, X: Any, y: Any, sample_weight: Any) -> Training:
        """Check the data and the parameters, and note the features."""
        X, y = training_data(self, X, y, sparse=True, sample_weight=sample_weight)
        self._check_parameters(X, y)
        w = weights(sample_weight, y)
        rows = np.flatnonzero(w)
        if (y[rows] == y[rows[0]]).all():
            raise ValueError("y has only one class with any weight; at least two are needed")
        if self.kernel != "linear":
            kernel = KernelFactor(self.kernel, self.gamma, int(self.degree), self.coef0)
            return Training(kernel.fit_transform(X, rows, w[rows]), y[rows], w[rows], rows, kernel)
        return Training(X if rows.size == y.size else X[rows], y[rows], w[rows], rows, None)

    def _start(self, training: Training) -> Array | None:
        """Return the last fit's coefficients, if they are wanted and suit this data."""
        last = getattr(self, "result_", None)
        if not self.warm_start or last is None:
            return None
        same_features = len(last.W) == training.features.shape[1]
        same_classes = np.array_equal(last.classes, np.unique(training.y))
        return _as_start(last) if same_features and same_classes else None

    def _shared_fits(self, training: Training) -> int:
        """Say how many fits of a path to make in one call, each starting from another."""
        tight = isinstance(self.epsilon, Real) and self.epsilon <= _TIGHT_EPSILON
        uncapped = _or_default(self.max_iter) is None
        if not (self.solver == "auto" and tight and uncapped):
            return 1  # a fit that may stop short of the optimum depends on its start
        cells = training.features.shape[1] * np.unique(training.y).size
        return max(1, _PATH_CELLS // cells)

    def _solve_from(
        self, starts: dict[float, Array] | None, training: Training, lmds: list[float]
    ) -> list[MSVMFit]:
        """Fit for each penalty, from `starts` if it has them all, and leave the new fits there."""
        if starts is None:
            return self._solve(training, lmds)
        # Another path's fit at the same lmd is a nearer start than this path's at another.
        if starts.keys() >= set(lmds):
            results = [self._solve(training, [lmd], starts[lmd])[0] for lmd in lmds]
        else:
            results = self._solve(training, lmds)
        starts.clear()
        starts.update(zip(lmds, map(_as_start, results), strict=True))
        return results

    def _solve(
        self, training: Training, lmds: list[float], seedV: Array | None = None
    ) -> list[MSVMFit]:
        """Fit the linear model for each penalty. Errors and warnings use the estimator's terms."""
        for lmd in lmds:
            if not (isinstance(lmd, Real) and 0 < float(lmd) <= MAX_MAGNITUDE):
                raise ValueError(f"lmd must be a number in (0, {MAX_MAGNITUDE:g}], not {lmd!r}")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*did not converge", RuntimeWarning)
            results = msvm_path(
                training.features,
                training.y,
                lmds,
                rho=self._rho(training),
                p=self.p,
                kappa=self.kappa,
                epsilon=self.epsilon,
                seedV=seedV,
                solver=self.solver,
                max_iter=_or_default(self.max_iter),
                n_threads=_or_default(self.n_threads),
                verbose=self.verbose,
            )
        for lmd, result in zip(lmds, results, strict=True):
            if not result.converged:
                warnings.warn(
                    f"The fit did not converge at lmd={float(lmd):g} (n_iter_={result.n_iter}). "
                    "Raise max_iter, scale the features, or raise lmd or kappa.",
                    ConvergenceWarning,
                    stacklevel=3,
                )
        return results

    def _rho(self, training: Training) -> Array:
        """Return the samples' weights, scaled to mean 1, times their classes' factors."""
        rho = training.w / training.w.mean()
        if self.class_weight is None:
            return rho
        classes, positions = np.unique(training.y, return_inverse=True)
        if isinstance(self.class_weight, Mapping):
            factors = np.array([self.class_weight.get(label, 1.0) for label in classes.tolist()])
            if not factors.any():
                raise ValueError("class_weight is 0 for every class")
        else:
            factors = rho.size / (classes.size * np.bincount(positions, rho))
        return rho * factors[positions]

    def _adopt(self, result: MSVMFit, training: Training) -> "MSVMClassifier":
        self.result_, self.classes_, self.n_iter_ = result, result.classes, result.n_iter
        self.support_ = training.rows[result.support]
        self._kernel = training.kernel and training.kernel.for_prediction()
        self._dual = training.kernel.apply(result.W) if training.kernel else result.W
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = self.kernel == "precomputed"
        return tags


def _as_start(result: MSVMFit) -> Array:
    return np.vstack([result.t, result.W])


def _or_default(limit: int | None) -> int | None:
    """Read scikit-learn's -1, for no limit of the user's own, as the module's None."""
    return None if limit == -1 else limit
