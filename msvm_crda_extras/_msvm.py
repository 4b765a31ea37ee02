"""GenSVM as a scikit-learn classifier."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_scalar

from msvm_numba import MAX_MAGNITUDE, MSVMFit, SimplexGen, msvm_kernel_path, msvm_path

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
from ._kernels import KERNELS, Kernel, KernelFactor, default_gamma

_PATH_CELLS = 2**23  # the most coefficients that a path's waiting models hold between them
_TIGHT_EPSILON = 1e-8  # up to this, a fit ends so near the optimum that its start does not show


class Training(NamedTuple):
    """The samples that have weight, and their `rows` in the user's X."""

    X: Any
    y: Array
    w: Array
    rows: Array
    kernel: Kernel | None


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
    kernel : {"linear", "rbf", "poly", "sigmoid", "precomputed"} or callable
        A callable takes two tables of samples, and returns the matrix of their kernel values.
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
    cache_size : float
        The most megabytes in which to keep kernel values. It changes the time, not the model.

    Attributes
    ----------
    classes_ : ndarray, (K,)
        The sorted labels of the samples that had weight.
    coef_, intercept_ : ndarray, (K, n_features) and (K,)
        The linear kernel's scores are ``X @ coef_.T + intercept_``. One row for two classes.
    support_ : ndarray
        The positions of the training samples with a margin below 1.
    n_support_ : ndarray, (K,)
        How many of those each class has.
    support_vectors_, dual_coef_ : ndarray, (n_support, n_features) and (K, n_support)
        Another kernel's scores are ``kernel(X, support_vectors_) @ dual_coef_.T + intercept_``.
        A precomputed kernel has no vectors, and uses its columns `support_`.
    n_iter_ : int
    result_ : msvm_numba.MSVMFit
        With a kernel, its features are the kernel values with the support vectors.

    Examples
    --------
    >>> X, y = [[0, 0], [1, 1], [0, 1], [1, 0]], ["same", "same", "other", "other"]
    >>> MSVMClassifier(kernel="rbf").fit(X, y).predict([[0.9, 0.1]]).tolist()
    ['other']
    """

    # Estimators that were pickled without these parameters find them here.
    solver = "auto"
    verbose: int = 0
    cache_size: float = 1000

    def __init__(
        self,
        p: float = 1.0,
        lmd: float = 1e-5,
        kappa: float = 0.5,
        epsilon: float = 3e-10,
        class_weight: dict[Any, float] | str | None = None,
        kernel: str | Callable[[Any, Any], Any] = "linear",
        gamma: str | float = "scale",
        degree: int = 3,
        coef0: float = 0.0,
        warm_start: bool = False,
        *,
        max_iter: int | None = None,
        n_threads: int | None = None,
        solver: str = "auto",
        verbose: int = 0,
        cache_size: float = 1000,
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
        self.cache_size = cache_size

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
        if size == 1 or size < len(lmds) or training.kernel:
            starts = None  # they would change the fits, take too much memory, or share no rows
        for first in range(0, len(lmds), size):
            stretch = lmds[first : first + size]
            results = template._solve_from(starts, training, stretch)
            for lmd in stretch:
                template.lmd = lmd
                yield copy(template)._adopt(results.pop(0), training)

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, samples x classes; for two classes, the second's lead."""
        X = test_data(self, X, sparse=True)
        if not self._kernel:
            return decision(self.result_.decision_function(X))
        return decision(np.concatenate(list(self._kernel_scores(X))))

    def predict(self, X: Any) -> Array:
        """Return the label of each sample."""
        X = test_data(self, X, sparse=True)
        if not self._kernel:
            return self.result_.predict(X)
        best = [scores.argmax(axis=1) for scores in self._kernel_scores(X)]
        return self.classes_[np.concatenate(best)]

    @property
    def coef_(self) -> Array:
        if self._kernel:
            raise AttributeError("coef_ exists only with kernel='linear'; see dual_coef_")
        return self._per_class(self.result_.W).T

    @property
    def intercept_(self) -> Array:
        return self._per_class(self.result_.t)

    @property
    def dual_coef_(self) -> Array:
        if not self._kernel:
            raise AttributeError("With kernel='linear' there is no dual_coef_; see coef_")
        return self._per_class(self.result_.W).T

    @property
    def support_vectors_(self) -> Any:
        if not self._kernel:
            raise AttributeError("With kernel='linear' the support vectors are X[support_]")
        return np.empty((0, 0)) if self._kernel.function == "precomputed" else self._landmarks

    def _per_class(self, rows: Array) -> Array:
        return contrast(rows @ SimplexGen(self.classes_.size).T)

    def _kernel_scores(self, X: Any) -> Iterator[Array]:
        """Yield the class scores of a batch of samples at a time."""
        assert self._kernel
        vertices = SimplexGen(self.classes_.size)
        for mapped in self._kernel.times(X, self._landmarks, self.result_.W):
            yield (mapped + self.result_.t) @ vertices.T

    def _check_parameters(self, X: Any, y: Array) -> None:
        """Refuse the bad values that `msvm_numba` does not see."""
        if not callable(self.kernel) and self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS} or a callable, not {self.kernel!r}")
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
        if rows.size < y.size:
            X = X[np.ix_(rows, rows)] if self.kernel == "precomputed" else X[rows]
        kernel = None
        if self.kernel != "linear":
            gamma = self.gamma
            if isinstance(gamma, str):
                named = self.kernel in ("rbf", "poly", "sigmoid")
                gamma = default_gamma(gamma, X, w[rows]) if named else 0.0
            kernel = Kernel(self.kernel, float(gamma), int(self.degree), float(self.coef0))
        return Training(X, y[rows], w[rows], rows, kernel)

    def _start(self, training: Training) -> Array | None:
        """Return the last fit's coefficients, if they are wanted and suit this data."""
        last = getattr(self, "result_", None)
        if not self.warm_start or last is None or bool(self._kernel) != bool(training.kernel):
            return None
        if not np.array_equal(last.classes, np.unique(training.y)):
            return None
        if not training.kernel:
            return _as_start(last) if len(last.W) == training.X.shape[1] else None
        if (last.support.size, last.support.sum()) != (training.y.size, len(last.W)):
            return None
        start = np.zeros((1 + training.y.size, last.t.size))
        start[np.append(True, last.support)] = _as_start(last)
        return start

    def _shared_fits(self, training: Training) -> int:
        """Say how many fits of a path to make in one call, each starting from another."""
        tight = isinstance(self.epsilon, Real) and self.epsilon <= _TIGHT_EPSILON
        uncapped = _or_default(self.max_iter) is None
        if not (self.solver == "auto" and tight and uncapped):
            return 1  # a fit that may stop short of the optimum depends on its start
        rows_of_W = training.y.size if training.kernel else training.X.shape[1]
        return max(1, _PATH_CELLS // (rows_of_W * np.unique(training.y).size))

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
        """Fit for each penalty. Errors and warnings use the estimator's terms."""
        for lmd in lmds:
            if not (isinstance(lmd, Real) and 0 < float(lmd) <= MAX_MAGNITUDE):
                raise ValueError(f"lmd must be a number in (0, {MAX_MAGNITUDE:g}], not {lmd!r}")
        path = partial(msvm_path, training.X)
        if kernel := training.kernel:
            blocks = kernel.blocks(training.X)
            settings: Any = {"cache_size": self.cache_size, "definite": kernel.definite}
            path = partial(msvm_kernel_path, blocks, **settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*did not converge", RuntimeWarning)
            results = path(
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
        self.result_ = result
        self.classes_ = result.classes
        self.n_iter_ = result.n_iter
        self.support_ = training.rows[result.support]
        positions = result.classes.searchsorted(training.y[result.support])
        self.n_support_ = np.bincount(positions, minlength=result.classes.size)
        self._kernel = training.kernel
        self._landmarks = None
        if training.kernel:
            self.result_ = replace(result, W=result.W[result.support])
            precomputed = training.kernel.function == "precomputed"
            self._landmarks = self.support_ if precomputed else training.X[result.support]
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. In version 0.1's, a kernel model's W was for a factor of the matrix."""
        state = dict(state)
        coefficients = state.pop("_dual", None)
        if isinstance(state.get("_kernel"), KernelFactor):
            state["_kernel"], state["_landmarks"] = state["_kernel"].migrated()
            state["result_"] = replace(state["result_"], W=coefficients)
        super().__setstate__(state)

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
