"""A grid search for GenSVM that shares work between its candidates."""

import warnings
from collections.abc import Mapping
from numbers import Integral
from operator import index
from time import perf_counter
from typing import Any

import numpy as np
from joblib import effective_n_jobs
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import check_scoring
from sklearn.model_selection import KFold, check_cv
from sklearn.utils import indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted
from tqdm.auto import tqdm

from msvm_numba import read_table

from ._common import Array, all_or_nothing, training_data, weights
from ._grids import Params, candidates, families, has_precomputed, precedence
from ._msvm import MSVMClassifier
from ._results import Trials, cv_results, report_failures
from ._trials import Scorers, accuracy, limited_blas, run_trials

Split = tuple[Array, Array]


def _refits(search: "MSVMClassifierCV") -> bool:
    if not search.refit:
        raise AttributeError("With refit=False there is no best_estimator_; use best_params_")
    return True


class MSVMClassifierCV(ClassifierMixin, BaseEstimator):
    """`MSVMClassifier` with its parameters chosen by cross-validation.

    It gives the scores of `GridSearchCV`, but neighbouring candidates share their work, through
    `MSVMClassifier.fit_path`. One that cannot be fitted scores NaN, with a warning.

    Parameters
    ----------
    param_grid : {"path", "tiny", "small", "full"}, dict or list of dicts
        A grid over any parameters of `MSVMClassifier`, or the name of one in `PRESETS`. "path"
        tries a few values of `lmd`; the others also vary p, kappa and class_weight.
        `preset` adds further axes, such as a kernel's.
    cv : int, splitter or iterable of splits
        A number gives stratified folds. Splits that train on one class only are skipped.
    scoring : str, callable, list or dict, optional
        One or several scikit-learn scores. Accuracy by default.
    n_jobs : int, optional
        The number of joblib workers. If there are several, each has one thread.
    verbose : int
        If not 0, show a progress bar.
    refit : bool, str or callable
        Whether to fit the winner to all the data. A string names the score that picks it from
        several. A callable picks it: it gets `cv_results_` and returns `best_index_`.
    return_train_score : bool
        Put the scores on the training parts in `cv_results_` too.

    Attributes
    ----------
    best_estimator_, best_params_, best_score_, best_index_, cv_results_, classes_
        As for `GridSearchCV`, except that of equal scores the largest `lmd` wins, and the
        order of the grid never matters.
    n_splits_, refit_time_, multimetric_, scorer_
        As for `GridSearchCV`.
    coef_, intercept_ : ndarray
        Those of `best_estimator_`.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> search = MSVMClassifierCV({"lmd": [1e-3, 10.0]}).fit(*load_iris(return_X_y=True))
    >>> search.best_params_
    {'lmd': 0.001}
    """

    # Searches that were pickled without these parameters find them here.
    refit: Any = True
    return_train_score = False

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
    ) -> None:
        self.param_grid = param_grid
        self.cv = cv
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.refit = refit
        self.return_train_score = return_train_score

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> "MSVMClassifierCV":
        """Search, then refit the best candidate. Weights count in both fitting and scoring."""
        with all_or_nothing(self):
            for name in [name for name in vars(self) if name.endswith("_")]:
                delattr(self, name)  # what this fit does not set must not stay from the last
            grid = candidates(self.param_grid)
            trials = self._search(grid, X, y, sample_weight, groups)
            report_failures(trials)
            self.cv_results_ = cv_results(grid, trials)
            self.n_splits_ = len(trials[0])
            self.multimetric_ = "mean_test_score" not in self.cv_results_
            if self.refit or not self.multimetric_:
                self._choose(grid)
            if self.refit:
                start = perf_counter()
                self.best_estimator_ = MSVMClassifier(**self.best_params_).fit(X, y, sample_weight)
                self.refit_time_ = perf_counter() - start
                self.classes_ = self.best_estimator_.classes_
        return self

    @available_if(_refits)
    def decision_function(self, X: Any) -> Array:
        """Return the class scores of `best_estimator_`."""
        check_is_fitted(self)
        return self.best_estimator_.decision_function(X)

    @available_if(_refits)
    def predict(self, X: Any) -> Array:
        """Return the labels that `best_estimator_` gives."""
        check_is_fitted(self)
        return self.best_estimator_.predict(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the `scoring` of `best_estimator_`; of several scores, the one `refit` names."""
        _refits(self)
        check_is_fitted(self)
        read_table(X, y=y, sample_weight=sample_weight)  # refuses ids in different orders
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

    def _search(
        self, grid: list[Params], X: Any, y: Any, sample_weight: Any, groups: Any
    ) -> Trials:
        """Check the data, split it, and try each candidate on each split."""
        table, labels = training_data(
            self, X, y, sparse=True, sample_weight=sample_weight, groups=groups
        )
        if has_precomputed(self.param_grid) and table.shape[0] != table.shape[1]:
            raise ValueError(f"A precomputed kernel matrix X must be square, not {table.shape}")
        w = None if sample_weight is None else weights(sample_weight, labels)
        scorers = self._scorers()
        self.scorer_ = scorers["score"] if scorers.keys() == {"score"} else scorers
        if self.scoring in (None, "accuracy"):
            scorers = {"score": accuracy}

        # The user's own code gets X and y as they came. All else is faster on checked arrays.
        own_splitter = not isinstance(self.cv, Integral | None)
        own_scorer = callable(self.scoring) or isinstance(self.scoring, Mapping)
        to_split = indexable(X, y) if own_splitter else (table, labels)
        to_score = indexable(X, y) if own_scorer else (table, labels)
        splits = _usable(_splits(self.cv, labels, (*to_split, groups)), labels, w)

        threads = 1 if effective_n_jobs(self.n_jobs) > 1 else None  # the workers fill the cores
        options = scorers, self.return_train_score, threads
        tasks = [
            delayed(run_trials)(family, *to_score, w, split, *options)
            for family in families(grid, threads)
            for split in splits
        ]
        bar = tqdm(total=len(grid) * len(splits), unit="fit", disable=not self.verbose)
        # Workers that are threads share this process's limit, so it is restored here.
        with bar, limited_blas(threads):
            done = _ParallelWithBar(self.n_jobs, bar, len(tasks))(tasks)

        trials: Trials = [[] for _ in grid]
        for found in done:
            for position, trial in found.items():
                trials[position].append(trial)
        return trials

    def _scorers(self) -> Scorers:
        """Return the scorers by the names that they have in `cv_results_`."""
        estimator = MSVMClassifier()
        scorer = check_scoring(estimator, self.scoring)
        if isinstance(self.scoring, Mapping):
            named = self.scoring
        elif isinstance(self.scoring, list | tuple | set):
            named = {name: name for name in self.scoring}
        else:
            return {"score": scorer}
        self._check_refit(list(named))
        return {name: check_scoring(estimator, scoring) for name, scoring in named.items()}

    def _check_refit(self, names: list[str]) -> None:
        if self.refit and not callable(self.refit) and self.refit not in names:
            raise ValueError(
                f"With several scores, refit must name the one score that picks the winner (one "
                f"of {sorted(names)}), or be a callable or False, not {self.refit!r}"
            )

    def _choose(self, grid: list[Params]) -> None:
        """Set the `best_` attributes, but for the estimator."""
        results = self.cv_results_
        if callable(self.refit):
            self.best_index_ = index(self.refit(results))
            if not 0 <= self.best_index_ < len(grid):
                raise IndexError(f"refit returned {self.best_index_}, which is out of range")
        else:
            name = self.refit if self.multimetric_ else "score"
            if self.multimetric_:  # a callable's scores show their names only now
                ranks = [key for key in results if key.startswith("rank_test_")]
                self._check_refit([key.removeprefix("rank_test_") for key in ranks])
            means = results[f"mean_test_{name}"]
            if np.isnan(means).all():
                raise ValueError("scoring gave NaN for every candidate; choose another score or cv")
            winners = np.flatnonzero(results[f"rank_test_{name}"] == 1).tolist()
            self.best_index_ = min(winners, key=lambda winner: precedence(grid[winner]))
            self.best_score_ = float(means[self.best_index_])
        self.best_params_ = grid[self.best_index_]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = has_precomputed(self.param_grid)
        return tags


class _ParallelWithBar(Parallel):
    """joblib's `Parallel`, which reports to a progress bar, as it can on every backend."""

    def __init__(self, n_jobs: int | None, bar: tqdm, n_tasks: int) -> None:
        super().__init__(n_jobs)
        self.bar = bar
        self.n_all_tasks = n_tasks

    def print_progress(self) -> None:
        reached = self.bar.total * self.n_completed_tasks // self.n_all_tasks
        self.bar.update(reached - self.bar.n)


def _splits(cv: Any, labels: Array, data: tuple[Any, ...]) -> list[Split]:
    """Return the positions that `cv` trains and tests on. `data` holds X, y and the groups."""
    if isinstance(cv, Integral) and np.unique(labels, return_counts=True)[1].max() < int(cv):
        cv = KFold(min(int(cv), labels.size), shuffle=True, random_state=0)  # too few to stratify
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        splits = list(check_cv(cv, labels, classifier=True).split(*data))
    rows = np.arange(labels.size)

    def positions(part: Any) -> Array:
        return rows[list(part) if isinstance(part, tuple) else part]  # a tuple would index axes

    return [(positions(train), positions(test)) for train, test in splits]


def _usable(splits: list[Split], labels: Array, w: Array | None) -> list[Split]:
    """Keep the splits that have two classes to train on and something to test on."""
    counts = np.ones(labels.size, bool) if w is None else w > 0
    usable = []
    for train, test in splits:
        trained = labels[train[counts[train]]]
        if np.unique(trained).size > 1 and counts[test].any():
            usable.append((train, test))
    if not usable:
        raise ValueError("No split of cv trains on more than one class; add samples or classes")
    return usable
