"""GenSVM as a scikit-learn classifier."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_scalar

from msvm_numba import MSVMFit, SimplexGen, msvm_fit

from ._common import Array, contrast, decision, test_data, training_data, weights
from ._kernels import KERNELS, KernelFactor


class Training(NamedTuple):
    """The samples that have weight, ready for the linear model."""

    features: Any
    y: Array
    w: Array
    rows: Array
    kernel: KernelFactor | None


class MSVMClassifier(ClassifierMixin, BaseEstimator):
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
        As for `msvm_numba.msvm_fit`.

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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "MSVMClassifier":
        """Fit to X, samples x features. A `sample_weight` of 2 equals a repeated sample."""
        X, y = training_data(self, X, y, sparse=True)
        self._check_parameters(X, y)
        training = self._prepare(X, y, weights(sample_weight, y))
        seedV, last = None, getattr(self, "result_", None)
        if self.warm_start and last and len(last.W) == training.features.shape[1]:
            same_classes = np.array_equal(last.classes, np.unique(training.y))
            seedV = np.vstack([last.t, last.W]) if same_classes else None
        options = self._options(training)
        result = msvm_fit(training.features, training.y, lambda_=self.lmd, seedV=seedV, **options)
        return self._adopt(result, training)

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, samples x classes; for two classes, the second's lead."""
        X = test_data(self, X, sparse=True)
        return decision(self._scores(X))

    def predict(self, X: Any) -> Array:
        """Return the label of each sample."""
        X = test_data(self, X, sparse=True)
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
        """Refuse bad values here if `msvm_fit` does not see them, or has another name for them."""
        check_scalar(self.lmd, "lmd", Real, min_val=0, include_boundaries="neither")
        if self.kernel not in KERNELS:
            raise ValueError(f"kernel must be one of {KERNELS}, not {self.kernel!r}")
        if self.gamma not in ("scale", "auto"):
            check_scalar(self.gamma, "gamma ('scale', 'auto' or a number)", Real, min_val=0)
        check_scalar(self.degree, "degree", Integral, min_val=1)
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

    def _prepare(self, X: Any, y: Array, w: Array) -> Training:
        rows = np.flatnonzero(w)
        if (y[rows] == y[rows[0]]).all():
            raise ValueError("y has only one class with any weight; at least two are needed")
        if self.kernel != "linear":
            kernel = KernelFactor(self.kernel, self.gamma, self.degree, self.coef0)
            return Training(kernel.fit_transform(X, rows, w[rows]), y[rows], w[rows], rows, kernel)
        return Training(X if rows.size == y.size else X[rows], y[rows], w[rows], rows, None)

    def _options(self, training: Training) -> dict[str, Any]:
        """Return the keywords of `msvm_fit`, but for the penalty and the start."""
        y, rho = training.y, training.w / training.w.mean()
        if self.class_weight is not None:
            classes, positions = np.unique(y, return_inverse=True)
            if isinstance(self.class_weight, Mapping):
                factors = np.array(
                    [self.class_weight.get(label, 1.0) for label in classes.tolist()]
                )
            else:
                factors = y.size / (classes.size * np.bincount(positions, rho))
            rho = rho * factors[positions]
        names = "p", "kappa", "epsilon", "max_iter", "n_threads"
        return {name: getattr(self, name) for name in names} | {"rho": rho}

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
