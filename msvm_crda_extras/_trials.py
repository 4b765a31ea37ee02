"""One task of the search: fit a family of candidates on one split, and score them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cache
from time import perf_counter
from traceback import format_exc
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import _safe_indexing, get_tags  # both are in scikit-learn's public reference
from threadpoolctl import ThreadpoolController

from ._common import Array
from ._grids import Path
from ._msvm import MSVMClassifier

Scorers = dict[str, Callable[..., Any]]


class Trial(NamedTuple):
    """What one candidate did on one split. A score that failed is absent."""

    scores: dict[tuple[str, str], float]  # keyed by "test" or "train", and the score's name
    fit_time: float
    score_time: float
    fit_error: str | None
    notes: list[str]  # warnings, which a worker could not show to the user


class _Part(NamedTuple):
    X: Any
    y: Any
    w: Array | None


def run_trials(
    family: list[Path],
    X: Any,
    y: Any,
    w: Array | None,
    split: tuple[Array, Array],
    scorers: Scorers,
    score_training: bool,
    blas_threads: int | None,
) -> dict[int, Trial]:
    """Try paths that can start from each other. Return the trials by their position in the grid."""
    train, test = split
    if get_tags(family[0].estimator).input_tags.pairwise:
        X = _safe_indexing(X, train, axis=1)

    def part(rows: Array) -> _Part:
        weights = None if w is None else w[rows]
        return _Part(_safe_indexing(X, rows), _safe_indexing(y, rows), weights)

    training = part(train)
    scored = {"test": part(test)}
    if score_training:
        scored["train"] = training
    starts: dict[float, Array] = {}

    def walk(estimator: MSVMClassifier, lmds: list[float]) -> list[Trial]:
        models = estimator.fit_path(training.X, training.y, lmds, training.w, starts)
        try:
            return _sharing_fit_time([_next_trial(models, scored, scorers) for _ in lmds])
        except Exception:
            if len(lmds) == 1:
                return [Trial({}, 0.0, 0.0, format_exc(), [])]
        return [walk(estimator, [lmd])[0] for lmd in lmds]  # one may have failed them all

    trials: dict[int, Trial] = {}
    with limited_blas(blas_threads):
        for path in family:
            trials.update(zip(path.positions, walk(path.estimator, path.lmds), strict=True))
    return trials


def _sharing_fit_time(trials: list[Trial]) -> list[Trial]:
    """Divide a path's time evenly, since its first model waits for the others."""
    share = sum(trial.fit_time for trial in trials) / len(trials)
    return [trial._replace(fit_time=share) for trial in trials]


def _next_trial(
    models: Iterator[MSVMClassifier], parts: dict[str, _Part], scorers: Scorers
) -> Trial:
    """Fit and score a path's next model, which is then free to go."""
    start = perf_counter()
    model = next(models)
    fitted = perf_counter()
    scores: dict[tuple[str, str], float] = {}
    notes: list[str] = []
    for side, part in parts.items():
        for name, scorer in scorers.items():
            try:
                found = _score(scorer, model, part, notes)
                named = found if isinstance(found, Mapping) else {name: found}
                scores |= {(side, key): float(value) for key, value in named.items()}
            except Exception:
                notes.append(f"Scoring failed, so the score is NaN. Details:\n{format_exc()}")
    return Trial(scores, fitted - start, perf_counter() - fitted, None, notes)


def _score(scorer: Callable[..., Any], model: MSVMClassifier, part: _Part, notes: list[str]) -> Any:
    """Call a scorer, with the weights if it takes them."""
    if part.w is not None:
        try:
            return scorer(model, part.X, part.y, sample_weight=part.w)
        except TypeError as error:  # the signature of a scorer from `make_scorer` does not tell
            if "sample_weight" not in str(error):
                raise
        notes.append("The scoring does not support sample_weight, so its scores are unweighted.")
    return scorer(model, part.X, part.y)


def accuracy(model: MSVMClassifier, X: Any, y: Array, sample_weight: Array | None = None) -> float:
    """The default score, without scikit-learn's checks, which take longer than a small fit."""
    return float(np.average(model.predict(X) == y, weights=sample_weight))


def limited_blas(threads: int | None) -> Any:
    """Return a context in which BLAS has at most so many threads; None sets no limit."""
    return nullcontext() if threads is None else _thread_pools().limit(limits=threads)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()  # finding the libraries takes longer than a small fit
