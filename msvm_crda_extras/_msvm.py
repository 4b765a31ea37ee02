"""GenSVM as a scikit-learn classifier."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.metaestimators import available_if

from msvm_numba import (
    _GAP_PER_EPSILON,
    MSVMFit,
    SimplexGen,
    _count,
    _kernel_path,
    _linear_path,
    _scalar,
)

from ._calibration import probabilities, splits, temperature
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
from ._kernels import KERNELS, READ_BY, Kernel, KernelFactor, default_gamma

_PATH_CELLS = 2**23  # the most coefficients that a path's waiting models hold between them


class Training(NamedTuple):
    """The samples that have weight, and their `rows` in the user's X."""

    X: Any
    y: Array
    rho: Array
    rows: Array
    kernel: Kernel | None
    total_weight: float

    def part(self, rows: Array) -> Training:
        """Return some of the samples, with `rows` that count among these."""
        if self.kernel and self.kernel.function == "precomputed":
            X = self.X[np.ix_(rows, rows)]
        else:
            X = self.samples(rows)
        return self._replace(X=X, y=self.y[rows], rho=self.rho[rows], rows=rows)

    def samples(self, rows: Array) -> Any:
        """Return some rows of X."""
        return self.kernel.take(self.X, rows) if self.kernel else self.X[rows]


def penalty(lmd: Any, total_weight: float) -> float:
    """Return the number that `lmd` stands for. "auto" is `SVC`'s C = 1."""
    rule = "'auto' or a positive number"
    if not isinstance(lmd, str):
        return _scalar("lmd", lmd, lambda x: x > 0, rule)
    if lmd != "auto":
        raise ValueError(f"lmd must be {rule}, not {lmd!r}")
    return 1 / (2 * total_weight)


def _is_calibrated(estimator: MSVMClassifier) -> bool:
    fitted_without = hasattr(estimator, "result_") and not hasattr(estimator, "temperature_")
    if not estimator.probability or fitted_without:
        raise AttributeError("predict_proba needs a fit with probability=True")
    return True


class MSVMClassifier(Classifier, BaseEstimator):
    """GenSVM, a multiclass support vector machine, linear or with a kernel.

    Parameters
    ----------
    p : float
        From 1 to 2. The norm that combines a sample's errors.
    lmd : "auto" or float
        Above 0. The penalty, `lambda_` in `msvm_numba`. "auto" is `SVC`'s C = 1, which is
        1 / (2 x the sum of the sample weights).
    kappa : float
        Above -1. The hinge is quadratic for margins from ``-kappa`` to 1.
    epsilon : float
        The loss ends within ``30 * epsilon`` (relative) of the least.
    class_weight : dict or "balanced", optional
        A factor on the weights of each class's samples.
    kernel : {"linear", "rbf", "poly", "sigmoid", "precomputed"} or callable
        A callable takes two parts of X, as it was given, and returns their kernel matrix.
    gamma, degree, coef0
        The kernel's parameters, as for `sklearn.svm.SVC`.
    warm_start : bool
        Start from the previous fit. This changes the time taken, not the optimum.
    max_iter, n_threads : int, optional
        As for `msvm_numba.msvm_fit`. Here -1 also gives the default.
    solver : {"auto", "im"}
        The fast solver, or the paper's far slower iterative majorization (linear only).
    verbose : bool or int
        Print the loss at each iteration.
    cache_size : float
        The most megabytes for kernel values. It changes the time, not the optimum.
    gamma_factor : float
        Multiplies `gamma`, so that a grid can try widths around "scale" in any unit.
    probability : bool
        Offer `predict_proba`. Calibrating it takes five more fits, and changes no label.

    Attributes
    ----------
    classes_ : ndarray, (K,)
        The sorted labels of the samples whose `sample_weight` is above 0.
    coef_, intercept_ : ndarray, (K, n_features) and (K,)
        The linear kernel's scores are ``X @ coef_.T + intercept_``. One row for two classes.
    support_ : ndarray
        The positions of the training samples with a margin below 1. With a kernel, those that
        have a coefficient, which are all if it has negative eigenvalues.
    n_support_ : ndarray, (K,)
        How many of those each class has.
    support_vectors_, dual_coef_ : ndarray, (n_support, n_features) and (K, n_support)
        Another kernel's scores are ``kernel(X, support_vectors_) @ dual_coef_.T + intercept_``.
        A precomputed kernel has no vectors, and uses its columns `support_`.
    lmd_, gamma_ : float
        The numbers used. Only "rbf", "poly" and "sigmoid" have a `gamma_`.
    temperature_ : float
        With `probability`, what the class scores are divided by before the softmax.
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
    gamma_factor = 1.0
    probability = False

    def __init__(
        self,
        p: float = 2.0,
        lmd: float | str = "auto",
        kappa: float = -0.5,
        epsilon: float = 1e-6,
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
        gamma_factor: float = 1.0,
        probability: bool = False,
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
        self.gamma_factor = gamma_factor
        self.probability = probability

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to X, samples x features. A `sample_weight` of 2 equals a repeated sample."""
        with all_or_nothing(self):
            training = self._prepare(X, y, sample_weight)
            lmds = [penalty(self.lmd, training.total_weight)]
            (result,) = self._solve(training, lmds, self._start(training))
            (T,) = self._temperatures(training, lmds)
            return self._adopt(result, training, lmds[0], T)

    def fit_path(
        self, X: Any, y: Any, lmds: Iterable[float | str], sample_weight: Any = None
    ) -> Iterator[MSVMClassifier]:
        """Yield a fitted copy of this estimator for each of `lmds`, in their order.

        Each fit starts from a neighbour's, and so ends within `epsilon`'s bound of a separate one.
        They are made a few at a time, so a long path needs little memory unless they are kept.
        """
        template = copy(self)
        training = template._prepare(X, y, sample_weight)
        lmds = list(lmds)
        rows_of_W = training.y.size if training.kernel else training.X.shape[1]
        size = max(1, _PATH_CELLS // (rows_of_W * np.unique(training.y).size))
        for first in range(0, len(lmds), size):
            given = lmds[first : first + size]
            numbers = [penalty(lmd, training.total_weight) for lmd in given]
            temperatures = template._temperatures(training, numbers)
            results = template._solve(training, numbers)
            for lmd, number, T in zip(given, numbers, temperatures, strict=True):
                template.lmd = lmd
                yield copy(template)._adopt(results.pop(0), training, number, T)

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, samples x classes; for two classes, the second's lead."""
        return decision(self._scores(self._checked(X)))

    def predict(self, X: Any) -> Array:
        """Return the label of each sample."""
        X = self._checked(X)
        if not self._kernel:
            return self.result_.predict(X)
        best = [scores.argmax(axis=1) for scores in self._kernel_scores(X)]
        return self.classes_[np.concatenate(best)]

    @available_if(_is_calibrated)
    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities, samples x classes. The likeliest is `predict`'s."""
        return probabilities(self._scores(self._checked(X)), self.temperature_)

    @property
    def gamma_(self) -> float:
        if not self._kernel or self._kernel.function not in READ_BY["gamma"]:
            raise AttributeError(f"gamma_ exists only with a kernel among {READ_BY['gamma']}")
        return self._kernel.gamma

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

    def _checked(self, X: Any) -> Any:
        return test_data(self, X, convert=not callable(self.kernel))

    def _scores(self, X: Any) -> Array:
        """Return the scores of checked samples, with a column for each class."""
        if not self._kernel:
            return self.result_.decision_function(X)
        return np.concatenate(list(self._kernel_scores(X)))

    def _kernel_scores(self, X: Any) -> Iterator[Array]:
        """Yield the class scores of a batch of samples at a time."""
        assert self._kernel
        vertices = SimplexGen(self.classes_.size)
        for mapped in self._kernel.times(X, self._prepared, self.result_.W):
            yield (mapped + self.result_.t) @ vertices.T

    def _prepare(self, X: Any, y: Any, sample_weight: Any) -> Training:
        """Check the data and the parameters, and note the features."""
        convert = not callable(self.kernel)
        X, y = training_data(self, X, y, convert=convert, sample_weight=sample_weight)
        w = weights(sample_weight, y)
        rows = np.flatnonzero(w)
        if (y[rows] == y[rows[0]]).all():
            raise ValueError("y has only one class with any weight; at least two are needed")
        rho = self._rho(y, w / w[rows].mean())
        training = Training(X, y, rho, rows, self._read_kernel(X, w), float(w.sum()))
        return training.part(rows) if rows.size < y.size else training

    def _read_kernel(self, X: Any, w: Array) -> Kernel | None:
        """Check the kernel's parameters. The linear kernel is None."""
        if not callable(self.kernel) and self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS} or a callable, not {self.kernel!r}")
        if self.kernel == "precomputed" and X.shape[0] != X.shape[1]:
            raise ValueError(f"A precomputed kernel matrix X must be square, not {X.shape}")
        rule = "'scale', 'auto' or a finite number from 0 up"
        if not isinstance(self.gamma, str):
            gamma = _scalar("gamma", self.gamma, lambda x: x >= 0, rule)
        elif self.gamma in ("scale", "auto"):
            gamma = default_gamma(self.gamma, X, w) if self.kernel in READ_BY["gamma"] else 0.0
        else:
            raise ValueError(f"gamma must be {rule}, not {self.gamma!r}")
        gamma *= _scalar("gamma_factor", self.gamma_factor, lambda x: x > 0, "finite and above 0")
        degree = _count("degree", self.degree, 1)
        coef0 = _scalar("coef0", self.coef0, math.isfinite, "finite")
        return None if self.kernel == "linear" else Kernel(self.kernel, gamma, degree, coef0)

    def _rho(self, y: Array, w: Array) -> Array:
        """Return the samples' weights times their classes' factors."""
        if self.class_weight is None:
            return w
        classes, positions = np.unique(y, return_inverse=True)
        if isinstance(self.class_weight, Mapping):
            labels, keys = classes.tolist(), self.class_weight.keys()
            spare = keys - labels
            if spare and labels - keys:  # a key to spare is a mistake only if one is missing
                raise ValueError(f"class_weight has keys {spare}, which are not labels in y")
            given = [self.class_weight.get(label, 1) for label in labels]
            rule = "finite and at least 0"
            factors = np.array([_scalar("class_weight", f, lambda x: x >= 0, rule) for f in given])
        elif isinstance(self.class_weight, str) and self.class_weight == "balanced":
            totals = np.bincount(positions, w)
            factors = w.sum() / np.count_nonzero(totals) / np.where(totals, totals, 1)
        else:
            raise ValueError("class_weight must be None, 'balanced' or a dict keyed by label")
        rho = w * factors[positions]
        if not rho.any():
            raise ValueError("class_weight is 0 for every class")
        return rho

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

    def _solve(
        self, training: Training, lmds: list[float], seedV: Array | None = None
    ) -> list[MSVMFit]:
        """Fit for each penalty. Errors and warnings use the estimator's terms."""
        path: Callable[..., list[Any]] = partial(_linear_path, training.X)
        settings: Any = {}
        if kernel := training.kernel:
            blocks, megabytes = kernel.blocks(training.X, *self._allowances(training, lmds))
            path = partial(_kernel_path, blocks)
            settings = {"cache_size": megabytes, "definite": kernel.definite}
        outcomes = path(
            training.y,
            lmds,
            rho=training.rho,
            p=self.p,
            kappa=self.kappa,
            epsilon=self.epsilon,
            seedV=seedV,
            solver=self.solver,
            max_iter=_or_default(self.max_iter),
            n_threads=_or_default(self.n_threads),
            verbose=self.verbose,
            **settings,
        )
        for fit, lmd, advice in outcomes:
            if not fit.converged:
                message = f"The fit did not converge at lmd={lmd:g}. {advice}"
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return [outcome.fit for outcome in outcomes]

    def _allowances(self, training: Training, lmds: list[float]) -> tuple[float, float]:
        """Return the megabytes for kernel values, and the error in a value that cannot matter.

        An error changes the loss by a share of up to C times as much.
        """
        megabytes = _scalar("cache_size", self.cache_size, lambda x: x > 0, "positive")
        epsilon = _scalar("epsilon", self.epsilon, lambda x: x >= 0, "finite and at least 0")
        C = training.rho.max() / (2 * training.y.size * min(lmds))
        return megabytes, _GAP_PER_EPSILON * epsilon / max(1, C)

    def _temperatures(self, training: Training, lmds: list[float]) -> Sequence[float | None]:
        """Calibrate the model of each penalty, if probabilities are wanted."""
        if not self.probability:
            return [None] * len(lmds)
        classes, positions = np.unique(training.y, return_inverse=True)
        scores = np.zeros((len(lmds), positions.size, classes.size))
        counted = np.zeros(positions.size)
        for train, held_out in splits(positions):
            part, samples = training.part(train), training.samples(held_out)
            counted[held_out] = training.rho[held_out]
            for table, lmd, result in zip(scores, lmds, self._solve(part, lmds), strict=True):
                table[held_out] = copy(self)._adopt(result, part, lmd)._scores(samples)
        return [temperature(table, positions, counted) for table in scores]

    def _adopt(
        self, result: MSVMFit, training: Training, lmd: float, T: float | None = None
    ) -> MSVMClassifier:
        """Set the fitted attributes."""
        self.__dict__.pop("temperature_", None)
        if T is not None:
            self.temperature_ = T
        self.lmd_ = lmd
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
            vectors = np.flatnonzero(result.support)
            self._landmarks = self.support_ if precomputed else training.samples(vectors)
        self._prepare_landmarks()
        return self

    def _prepare_landmarks(self) -> None:
        """Do once what each prediction would need of the support vectors."""
        kernel = getattr(self, "_kernel", None)
        self._prepared: Any = kernel and kernel.prepared(self._landmarks)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in super().__getstate__().items() if name != "_prepared"
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. In version 0.1's, a kernel model's W was for a factor of the matrix."""
        state = dict(state)
        if "result_" in state:
            state.setdefault("lmd_", state["lmd"])
        coefficients = state.pop("_dual", None)
        if isinstance(state.get("_kernel"), KernelFactor):
            state["_kernel"], state["_landmarks"] = state["_kernel"].migrated()
            state["result_"] = replace(state["result_"], W=coefficients)
        super().__setstate__(state)
        self._prepare_landmarks()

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
