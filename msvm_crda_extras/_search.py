"""scikit-learn's grid search, set up for GenSVM."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from joblib import effective_n_jobs, parallel_config
from sklearn import get_config
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from msvm_numba import _check_order

from ._common import Array, all_or_nothing, training_data, weights
from ._grids import Params, candidates, choices
from ._msvm import MSVMClassifier, penalty

_TIE = 1e-12  # mean scores this close are equal
_PROGRESS = 10  # the verbosity at which joblib counts off the fits, ever more rarely


class MSVMClassifierCV(GridSearchCV):
    """`GridSearchCV` over `MSVMClassifier`, with presets and a rule for ties.

    Parameters
    ----------
    param_grid : {"path", "rbf", "tiny", "small", "full"}, dict or list of dicts
        A grid over any parameters of `MSVMClassifier`, or the name of one in `PRESETS`. A grid
        without `lmd` gets the values of "path". `preset` adds further axes to a preset.
    cv, scoring, refit, return_train_score
        As for `GridSearchCV`.
    n_jobs : int, optional
        The number of joblib workers. If there are several, each fit has one thread.
    verbose : int
        If not 0, report how many fits are done. Higher levels print as `GridSearchCV` does.
    probability : bool
        Calibrate the winner, so that the search offers `predict_proba`.

    Attributes
    ----------
    best_estimator_, best_params_, best_score_, cv_results_, ...
        Those of `GridSearchCV`, except that of equal scores the largest `lmd` wins, and the
        order of the grid never matters.
    coef_, intercept_ : ndarray
        Those of `best_estimator_`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> search = MSVMClassifierCV({"lmd": [1e-3, 10.0]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_
    {'lmd': 0.001}
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **GridSearchCV._parameter_constraints,
        "param_grid": [str, Mapping, list, tuple],
    }
    # `GridSearchCV` reads these, which are no parameters here.
    pre_dispatch = "2*n_jobs"
    error_score = np.nan
    _threads_per_fit: int | None = None

    # Searches that were pickled without these parameters find them here.
    refit: Any = True
    return_train_score = False
    probability = False

    def __init__(
        self,
        param_grid: Any = "path",
        cv: Any = 5,
        scoring: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        *,
        refit: Any = True,
        return_train_score: bool = False,
        probability: bool = False,
    ) -> None:
        self.param_grid = param_grid
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.return_train_score = return_train_score
        self.probability = probability

    @property
    def estimator(self) -> MSVMClassifier:
        """The model whose parameters the candidates set."""
        calibrated = all(choices(self.param_grid, "probability", False))
        estimator = MSVMClassifier(n_threads=self._threads_per_fit, probability=calibrated)
        if get_config()["enable_metadata_routing"]:
            estimator.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        return estimator

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Search, then refit the best candidate. Weights count in both fitting and scoring."""
        with all_or_nothing(self), parallel_config(verbose=_PROGRESS if self.verbose else 0):
            for name in [name for name in vars(self) if name.endswith("_")]:
                del self.__dict__[name]  # what this fit does not set must not stay from the last
            # Refuse bad data once and in plain words, and not as the failure of every fit.
            convert = not any(callable(one.get("kernel")) for one in candidates(self.param_grid))
            vectors = {"sample_weight": sample_weight, "groups": groups}
            _, labels = training_data(MSVMClassifier(), X, y, convert=convert, **vectors)
            w = weights(sample_weight, labels)
            if sample_weight is not None:
                params["sample_weight"] = w
            if groups is not None:
                params["groups"] = groups
            self._total_weight = float(w.sum())
            self._folds = _unstratified_if_need_be(self.cv, labels)
            self._threads_per_fit = 1 if effective_n_jobs(self.n_jobs) > 1 else None
            # The user's own scorer or splitter gets y as it came.
            plain = isinstance(self.cv, Integral | None) and isinstance(self.scoring, str | None)
            super().fit(X, labels if plain else y, **params)
            if self.refit:
                self.best_estimator_.n_threads = self.best_params_.get("n_threads")
                if self.probability and not self.best_estimator_.probability:
                    self.best_estimator_.set_params(probability=True).fit(X, y, sample_weight)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the `scoring` of `best_estimator_`; of several scores, the one `refit` names."""
        if not self.refit:
            raise AttributeError("With refit=False there is no best_estimator_; use best_params_")
        check_is_fitted(self)
        _check_order("X", X, axis=0, y=y, sample_weight=sample_weight)
        weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
        scorer = check_scoring(self.best_estimator_, self.scoring)
        found = scorer(self.best_estimator_, X, y, **weighted)
        return found[self.refit] if isinstance(found, Mapping) else found

    @property
    def coef_(self) -> Array:
        return self.best_estimator_.coef_

    @property
    def intercept_(self) -> Array:
        return self.best_estimator_.intercept_

    def _run_search(self, evaluate_candidates: Callable[..., Any]) -> None:
        evaluate_candidates(candidates(self.param_grid), self._folds)

    def _select_best_index(self, refit: Any, refit_metric: str, results: dict[str, Any]) -> int:
        if callable(refit):
            return super()._select_best_index(refit, refit_metric, results)
        means = results[f"mean_test_{refit_metric}"]
        if np.isnan(means).all():
            raise ValueError(
                "Every candidate scored NaN, as the warnings explain; choose another cv or scoring"
            )
        winners = np.flatnonzero(means >= np.nanmax(means) - _TIE).tolist()
        results[f"rank_test_{refit_metric}"][winners] = 1
        return min(winners, key=lambda winner: self._precedence(results["params"][winner]))

    def _precedence(self, params: Params) -> tuple[float, str]:
        """Order tied candidates by falling `lmd`, and then by anything but their place."""
        candidate = vars(MSVMClassifier()) | params
        return -penalty(candidate["lmd"], self._total_weight), repr(sorted(candidate.items()))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.pairwise = "precomputed" in choices(self.param_grid, "kernel", None)
        return tags


def _unstratified_if_need_be(cv: Any, labels: Array) -> KFold | None:
    """Return plain folds if `cv` asks for more than any class has samples."""
    if isinstance(cv, Integral) and np.unique(labels, return_counts=True)[1].max() < int(cv):
        return KFold(int(cv), shuffle=True, random_state=0)
    return None
