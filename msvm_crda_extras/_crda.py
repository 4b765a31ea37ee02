"""CRDA as a scikit-learn classifier and feature selector."""

from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.model_selection import StratifiedGroupKFold, check_cv
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from crda_numba import CRDAResult, _check_order, _feature_names, _ids, crda

from ._common import Array, all_or_nothing, contrast, decision, table, test_data, training_data


class CRDAClassifier(ClassifierMixin, SelectorMixin, BaseEstimator):
    """Compressive regularized discriminant analysis, which selects features as it fits.

    Its probabilities are calibrated, and the features may be in any units. X may be dense, sparse,
    a table or an AnnData. After a fit to named features, named test data need only the kept ones,
    in any order.

    Parameters
    ----------
    K : int or sequence of int, optional
        The number of features to keep, or the numbers to try. By default from 1 to 1,024.
    q, prior, al
        As for `crda_numba.crda`.
    cv : int, splitter or iterable of splits
        The folds that choose the features and calibrate the probabilities. Each sample must be
        held out exactly once.
    random_state : int, RandomState or None
        Shuffles the folds when `cv` is a number.
    scale : {"auto", True, False}
        Whether to standardise the features. "auto" lets cross-validation decide.
    selection : {"backward", "threshold"}
        Drop features in steps and fit again each time, or rank them once as the paper does.

    Attributes
    ----------
    classes_ : ndarray, (G,)
    K_, q_, al_, scale_
        The values used.
    coef_, intercept_ : ndarray, (G, n_features) and (G,)
        The scores are ``X @ coef_.T + intercept_``. One row for two classes.
    result_ : crda_numba.CRDAResult
        The table of the kept features (`summary`), the portable model (`scoring_table`), the
        cross-validated errors and the rest.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(40, 500))
    >>> X[20:, 7] += 6
    >>> CRDAClassifier(K=1).fit(X, [0] * 20 + [1] * 20).get_feature_names_out().tolist()
    ['x7']
    """

    _columns: Array | None

    def __init__(
        self,
        K: Any = None,
        q: str | float = "cv",
        prior: Any = "uniform",
        al: float | None = None,
        cv: Any = 5,
        random_state: Any = 0,
        *,
        scale: bool | str = "auto",
        selection: str = "backward",
    ) -> None:
        self.K = K
        self.q = q
        self.prior = prior
        self.al = al
        self.cv = cv
        self.random_state = random_state
        self.scale = scale
        self.selection = selection

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. One without `scale` and `selection` holds the published method."""
        super().__setstate__({"scale": False, "selection": "threshold"} | state)
        if hasattr(self, "result_"):
            self.result_: CRDAResult = replace(self.result_, feature_names=self._columns)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit to X, samples x features. Samples that share one of the `groups` share a fold."""
        with all_or_nothing(self):
            _check_order("X", _sample_ids(X), 0, y=y, groups=groups)
            values = _values(X)
            # Sparse data need no copy, unless it is to name the place of a missing value.
            is_ready = sparse.issparse(values) and values.format == "csr"
            is_ready = is_ready and np.isfinite(values.data).all()
            values, y = training_data(self, values, y, convert=not is_ready)
            self._columns = _feature_names(X, axis=-1)
            if self._columns is not None and all(isinstance(name, str) for name in self._columns):
                self.feature_names_in_ = self._columns  # also of an AnnData, or if some repeat
            options = self._folds(X, y, groups)
            options.update(al=self.al, scale=self.scale, selection=self.selection)
            result = crda(values.T, y, q=self.q, prior=self.prior, kgrid=self.K, **options)
            self.result_ = replace(result, feature_names=self._columns)
            self.classes_ = result.classes
            self.K_, self.q_, self.al_ = result.K, result.q, result.regparam
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the class scores, samples x classes; for two classes, the second's lead."""
        model, X = self._model_and_data(X)
        return decision(model.decision_function(X.T))

    def predict(self, X: Any) -> Array:
        """Return the label of each sample."""
        model, X = self._model_and_data(X)
        return model.predict(X.T)

    def predict_proba(self, X: Any) -> Array:
        """Return calibrated probabilities, for a population whose class shares are the prior."""
        model, X = self._model_and_data(X)
        return model.predict_proba(X.T)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the samples that get their own label."""
        _check_order("X", _sample_ids(X), 0, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def transform(self, X: Any) -> Any:
        """Return the features kept, in their order in the training data."""
        model, X = self._model_and_data(X)
        return X[:, model.features[self.result_.features.argsort()]]

    @property
    def scale_(self) -> bool:
        return self.result_.scale

    @property
    def coef_(self) -> Array:
        return contrast(self.result_.B * self._get_support_mask()[:, None]).T

    @property
    def intercept_(self) -> Array:
        return contrast(self.result_.decision_function(np.zeros(self.n_features_in_))[0])

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.result_.features)

    def _kept_columns(self, X: Any) -> Any:
        """Return a named table's kept features, best first, or None if names cannot be matched."""
        check_is_fitted(self)
        positions = self.result_.locate(X, axis=-1)
        if positions is None:
            return None
        # pyarrow's tables cannot be indexed by a list of positions
        if hasattr(X, "column_names"):
            return X.select(positions.tolist())
        return getattr(X, "iloc", _values(X))[:, positions.tolist()]

    def _model_and_data(self, X: Any) -> tuple[CRDAResult, Any]:
        """Check X. If its features can be found by name, cut it and the model to those kept."""
        columns = self._kept_columns(X)
        result = self.result_
        if columns is None:
            named = result.feature_names is not None
            if named and np.shape(X)[1:] == (result.K,) != (self.n_features_in_,):
                raise ValueError(
                    f"X has {result.K} features, but the training data had "
                    f"{self.n_features_in_}. To give only the kept features, pass a table with "
                    "their names"
                )
            return result, test_data(self, _values(X))
        kept = result.features
        B, M, muX = result.B[kept], result.M[kept], result.muX[kept]
        signature = replace(result, B=B, M=M, muX=muX, Ind=np.arange(result.K), feature_names=None)
        return signature, table(columns)

    def _folds(self, X: Any, y: Array, groups: Any) -> dict[str, Any]:
        """Return the keywords that tell `crda` how to split."""
        splitter = check_cv(self.cv)
        numbers = None if groups is None else _ids("groups", groups, y.size)
        if self.cv is None or isinstance(self.cv, Integral):
            seed = self.random_state
            if not isinstance(seed, Integral):
                seed = check_random_state(seed).randint(2**31 - 1)
            if numbers is None:
                return {"nfolds": splitter.get_n_splits(), "random_state": seed}
            count = min(splitter.get_n_splits(), numbers.max() + 1)
            splitter, groups = StratifiedGroupKFold(count, shuffle=True, random_state=seed), numbers
        folds, times = np.zeros((2, y.size), int)
        for fold, (train, test) in enumerate(splitter.split(X, y, groups)):
            folds[test] = fold
            times[test] += 1 if len(train) + len(test) == y.size else 2
        if (times != 1).any():
            raise ValueError(
                "cv must hold out each sample exactly once and train on all the others, "
                "as KFold, StratifiedKFold, GroupKFold and LeaveOneOut do"
            )
        return {"folds": folds}


def _values(X: Any) -> Any:
    """Return the matrix of an AnnData, or any other X as it is."""
    if not hasattr(type(X), "var_names"):
        return X
    if getattr(X, "isbacked", False):
        raise ValueError("X is an AnnData that is backed on disk; load it with X.to_memory()")
    if X.X is None:
        raise ValueError("X is an AnnData without an .X; set that to the layer you want to use")
    return X.X


def _sample_ids(X: Any) -> Any:
    """Return something whose rows are named as the samples of X are."""
    return X.obs_names.to_series() if hasattr(type(X), "obs_names") else X
