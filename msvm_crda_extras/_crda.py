"""CRDA as a scikit-learn classifier and feature selector."""

from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.model_selection import check_cv
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from crda_numba import crda

from ._common import Array, contrast, decision, test_data, training_data, unmasked


class CRDAClassifier(ClassifierMixin, SelectorMixin, BaseEstimator):
    """Compressive regularized discriminant analysis, which selects features as it fits.

    Standardise features that are in different units first.

    Parameters
    ----------
    K : int or sequence of int, optional
        The number of features to keep, or the numbers to try. By default a grid from 1 to all.
    q, prior, al
        As for `crda_numba.crda`.
    cv : int, splitter or iterable of splits
        The folds that choose `K` and `q`. Each sample must be held out exactly once.
    random_state : int, RandomState or None
        Shuffles the folds when `cv` is a number.

    Attributes
    ----------
    classes_ : ndarray, (G,)
    K_, q_, al_
        The values used.
    coef_, intercept_ : ndarray, (G, n_features) and (G,)
        The scores are ``X @ coef_.T + intercept_``. One row for two classes.
    result_ : crda_numba.CRDAResult
        The ranking of the features, the cross-validated errors and the rest.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(40, 500))
    >>> X[20:, 7] += 6
    >>> CRDAClassifier(K=1).fit(X, [0] * 20 + [1] * 20).get_feature_names_out().tolist()
    ['x7']
    """

    def __init__(
        self,
        K: Any = None,
        q: str | float = "cv",
        prior: Any = "uniform",
        al: float | None = None,
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        self.K = K
        self.q = q
        self.prior = prior
        self.al = al
        self.cv = cv
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> "CRDAClassifier":
        """Fit to X, samples x features. `groups` goes to the splitter."""
        X, y = training_data(self, X, y, sparse=False)
        folds = self._folds(X, y, groups)
        self.result_ = result = crda(X.T, y, None, self.q, self.prior, self.K, al=self.al, **folds)
        self.classes_, self.al_ = result.classes, result.regparam
        self.K_, self.q_ = result.K, result.q
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, samples x classes; for two classes, the second's lead."""
        X = test_data(self, X, sparse=False)
        return decision(self.result_.decision_function(X.T))

    def predict(self, X: Any) -> Array:
        """Return the label of each sample."""
        X = test_data(self, X, sparse=False)
        return self.result_.predict(X.T)

    def predict_proba(self, X: Any) -> Array:
        """Return class probabilities. They are overconfident if features outnumber samples."""
        X = test_data(self, X, sparse=False)
        return self.result_.predict_proba(X.T)

    def transform(self, X: Any) -> Any:
        """Return the features kept, in their order in X."""
        test_data(self, X, sparse=False)
        return super().transform(unmasked("X", X))

    @property
    def coef_(self) -> Array:
        return contrast(self.result_.B * self._get_support_mask()[:, None]).T

    @property
    def intercept_(self) -> Array:
        return contrast(self.result_.decision_function(np.zeros(self.n_features_in_))[0])

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.result_.features)

    def _folds(self, X: Array, y: Array, groups: Any) -> dict[str, Any]:
        """Return the keywords that tell `crda` how to split."""
        if self.cv is None or isinstance(self.cv, Integral):
            seed = self.random_state
            if not isinstance(seed, Integral):
                seed = check_random_state(seed).randint(2**31 - 1)
            return {"nfolds": check_cv(self.cv).get_n_splits(), "random_state": seed}
        folds, times = np.zeros((2, y.size), int)
        for fold, (train, test) in enumerate(check_cv(self.cv).split(X, y, groups)):
            folds[test] = fold
            times[test] += 1 if len(train) + len(test) == y.size else 2
        if (times != 1).any():
            raise ValueError(
                "cv must hold out each sample exactly once and train on all the others, "
                "as KFold, StratifiedKFold, GroupKFold and LeaveOneOut do"
            )
        return {"folds": folds}
