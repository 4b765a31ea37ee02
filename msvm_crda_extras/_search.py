"""A grid search for GenSVM that shares work between its candidates."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from numbers import Integral
from time import perf_counter
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import KFold, ParameterGrid, check_cv
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from msvm_numba import MSVMFit, msvm_fit, msvm_path

from ._common import Array, training_data, weights
from ._msvm import MSVMClassifier

_AXES = {"p": [1.0, 1.5, 2.0], "kappa": [-0.9, 0.5, 5.0], "class_weight": [None, "balanced"]}
PRESETS = {
    "small": _AXES | {"lmd": [1e-8, 1e-6, 1e-4, 1e-2, 1.0]},
    "full": _AXES | {"lmd": [2.0**power for power in range(-18, 19, 2)]},
}
_TIE = 1e-12  # mean scores this close are equal

Split = tuple[Array, Array]
Candidates = dict[int, MSVMClassifier]  # keyed by position in the grid


class MSVMClassifierCV(ClassifierMixin, BaseEstimator):
    """`MSVMClassifier` with its parameters chosen by cross-validation.

    It gives the scores of `GridSearchCV`, but factors each fold's kernel matrix once and walks
    the values of `lmd` with warm starts.

    Parameters
    ----------
    param_grid : {"small", "full"}, dict or list of dicts
        A grid over any parameters of `MSVMClassifier`. Both presets try p in {1, 1.5, 2}, kappa
        in {-0.9, 0.5, 5} and class_weight in {None, "balanced"}. "small" has lmd in
        {1e-8, 1e-6, ..., 1} and "full" in {2^-18, 2^-16, ..., 2^18}.
    cv : int, splitter or iterable of splits
        A number gives stratified folds. Splits that train on one class only are skipped.
    scoring : str or callable, optional
        One scikit-learn score. Accuracy by default.
    n_jobs : int, optional
        The number of joblib workers.
    verbose : int
        If not 0, show a progress bar.

    Attributes
    ----------
    best_estimator_, best_params_, best_score_, best_index_, cv_results_, n_splits_, classes_
        As for `GridSearchCV`, except that of equal scores the largest `lmd` wins, and the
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

    def __init__(
        self,
        param_grid: Any = "small",
        cv: Any = 5,
        scoring: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.param_grid = param_grid
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.verbose = verbose

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "MSVMClassifierCV":
        """Search, then refit the best candidate. Weights count in both fitting and scoring."""
        grid = self._grid()
        candidates = {i: MSVMClassifier().set_params(**params) for i, params in enumerate(grid)}
        if not grid:
            raise ValueError("param_grid is empty")
        table, y = training_data(self, X, y, sparse=True)
        for candidate in candidates.values():
            candidate._check_parameters(table, y)
            if effective_n_jobs(self.n_jobs) > 1:
                candidate.n_threads = 1  # the workers fill the cores
        if isinstance(self.scoring, list | tuple | set | dict):
            raise TypeError("scoring must be one score; for several, use GridSearchCV")
        scorer = (
            _accuracy if self.scoring is None else check_scoring(MSVMClassifier(), self.scoring)
        )
        w = None if sample_weight is None else weights(sample_weight, y)
        splits = _splits(self.cv, table, y, w, groups)

        tasks = [
            (fold, group) for group in _grouped(candidates, _shared) for fold in range(len(splits))
        ]
        parallel = Parallel(self.n_jobs, return_as="generator" if self.verbose else "list")
        done = parallel(
            delayed(_evaluate)(group, table, y, w, splits[f], scorer) for f, group in tasks
        )
        outcomes = np.empty((len(grid), len(splits), 3))
        with tqdm(total=len(grid) * len(splits), unit="fit", disable=not self.verbose) as bar:
            for (fold, _), found in zip(tasks, done, strict=True):
                outcomes[list(found), fold] = list(found.values())
                bar.update(len(found))

        self.cv_results_, self.n_splits_ = _results(grid, outcomes), len(splits)
        winners = np.flatnonzero(self.cv_results_["rank_test_score"] == 1).tolist()
        self.best_index_ = int(
            min(winners, key=lambda i: (-candidates[i].lmd, _path(candidates[i])))
        )
        self.best_params_ = grid[self.best_index_]
        self.best_score_ = float(self.cv_results_["mean_test_score"][self.best_index_])
        self.best_estimator_ = MSVMClassifier(**self.best_params_).fit(X, y, w)
        self.classes_ = self.best_estimator_.classes_
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the class scores of `best_estimator_`."""
        check_is_fitted(self)
        return self.best_estimator_.decision_function(X)

    def predict(self, X: Any) -> Array:
        """Return the labels that `best_estimator_` gives."""
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the `scoring` of `best_estimator_`."""
        check_is_fitted(self)
        weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
        return check_scoring(self.best_estimator_, self.scoring)(
            self.best_estimator_, X, y, **weighted
        )

    @property
    def coef_(self) -> Array:
        return self.best_estimator_.coef_

    @property
    def intercept_(self) -> Array:
        return self.best_estimator_.intercept_

    def _grid(self) -> list[dict[str, Any]]:
        if not isinstance(self.param_grid, str):
            return list(ParameterGrid(self.param_grid))
        if self.param_grid not in PRESETS:
            raise ValueError(
                f"param_grid must be 'small', 'full' or a grid, not {self.param_grid!r}"
            )
        return list(ParameterGrid(PRESETS[self.param_grid]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = any(c.get("kernel") == "precomputed" for c in self._grid())
        return tags


def _splits(cv: Any, X: Any, y: Array, w: Array | None, groups: Any) -> list[Split]:
    if isinstance(cv, Integral) and np.unique(y, return_counts=True)[1].max() < int(cv):
        cv = KFold(min(int(cv), y.size), shuffle=True, random_state=0)  # too few to stratify
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = list(check_cv(cv, y, classifier=True).split(X, y, groups))
    w = np.ones(y.size) if w is None else w
    splits = [(a, b) for a, b in splits if np.unique(y[a][w[a] > 0]).size > 1 and w[b].any()]
    if not splits:
        raise ValueError("No split of cv trains on more than one class; add samples or classes")
    return splits


def _accuracy(model: MSVMClassifier, X: Any, y: Array, sample_weight: Array | None = None) -> float:
    """The default score, without scikit-learn's checks, which take longer than a small fit."""
    return np.average(model.classes_[model._scores(X).argmax(axis=1)] == y, weights=sample_weight)


def _path(candidate: MSVMClassifier) -> str:
    """Name all of a candidate's parameters but `lmd`."""
    return repr(sorted((vars(candidate) | {"lmd": None}).items()))


def _shared(candidate: MSVMClassifier) -> Any:
    """Name the work that candidates share: a kernel's factor, or else warm starts on one hinge."""
    kernel = candidate.kernel, candidate.gamma, candidate.degree, candidate.coef0
    return candidate.kappa if candidate.kernel == "linear" else kernel


def _grouped(candidates: Candidates, key: Any) -> Iterable[Candidates]:
    groups: dict[Any, Candidates] = defaultdict(dict)
    for index, candidate in candidates.items():
        groups[key(candidate)][index] = candidate
    return groups.values()


def _evaluate(
    candidates: Candidates, X: Any, y: Array, w: Array | None, split: Split, scorer: Any
) -> dict[int, tuple[float, float, float]]:
    """Return the score, fitting time and scoring time on one split, for candidates that share."""
    (train, test), first, start = split, next(iter(candidates.values())), perf_counter()
    table = X[:, train] if first.kernel == "precomputed" else X
    training = first._prepare(
        table[train], y[train], np.ones(len(y[train])) if w is None else w[train]
    )
    held = table[test]
    weighted = {} if w is None else {"sample_weight": w[test]}
    preparing = (perf_counter() - start) / len(candidates)

    outcomes = {}
    seeds: dict[float, Array] = {}
    for path in _grouped(candidates, _path):
        start, options = perf_counter(), next(iter(path.values()))._options(training)
        data, lmds = (training.features, training.y), [c.lmd for c in path.values()]
        # The last path's fit at the same lmd is a nearer start than this path's at another.
        if seeds.keys() >= set(lmds):
            fits = [msvm_fit(*data, lambda_=lmd, seedV=seeds[lmd], **options) for lmd in lmds]
        else:
            fits = msvm_path(*data, lmds, **options)
        # Where the best intercept is not unique, a warm start would find another than a plain fit.
        fits = [
            fit
            if _pinned(fit, *data, options["kappa"])
            else msvm_fit(*data, lambda_=lmd, **options)
            for lmd, fit in zip(lmds, fits, strict=True)
        ]
        seeds = {lmd: np.vstack([fit.t, fit.W]) for lmd, fit in zip(lmds, fits, strict=True)}
        fitting = preparing + (perf_counter() - start) / len(path)
        for (index, candidate), fit in zip(path.items(), fits, strict=True):
            start, model = perf_counter(), copy(candidate)._adopt(fit, training)
            model.n_features_in_, model._columns = held.shape[1], None
            score = scorer(model, held, y[test], **weighted)
            outcomes[index] = score, fitting, perf_counter() - start
    return outcomes


def _pinned(fit: MSVMFit, X: Any, y: Array, kappa: float) -> bool:
    """Tell whether margins on the hinge's curved part link all classes, fixing the intercept."""
    scores, own = fit.decision_function(X), y[:, None] == fit.classes
    depths = (1 - scores[own][:, None] + scores) / (kappa + 1)
    links = own.T.astype(float) @ ((depths > 0) & (depths < 0.999))
    links += links.T
    return np.linalg.matrix_rank(np.diag(links.sum(axis=0)) - links) == fit.classes.size - 1


def _results(grid: list[dict[str, Any]], outcomes: Array) -> dict[str, Any]:
    """Lay out candidates x splits x (score, fit time, score time) as `GridSearchCV` does."""
    results: dict[str, Any] = {"params": grid}
    for name in sorted({name for params in grid for name in params}):
        values = np.fromiter((params.get(name) for params in grid), object)
        results[f"param_{name}"] = np.ma.array(values, mask=[name not in p for p in grid])
    for fold, scores in enumerate(outcomes[:, :, 0].T):
        results[f"split{fold}_test_score"] = scores
    for name, table in zip(("test_score", "fit_time", "score_time"), outcomes.T, strict=True):
        results[f"mean_{name}"], results[f"std_{name}"] = table.mean(axis=0), table.std(axis=0)
    if np.isnan(means := results["mean_test_score"]).all():
        raise ValueError("scoring gave NaN for every candidate; choose another score or cv")
    losses = np.nan_to_num(-means, nan=np.inf)
    results["rank_test_score"] = 1 + np.sort(losses).searchsorted(losses - _TIE)
    return results
