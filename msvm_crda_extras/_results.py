"""What the search makes of its trials: the table `cv_results_`, and warnings about failures."""

import warnings
from collections import Counter
from numbers import Real
from typing import Any

import numpy as np
from sklearn.exceptions import FitFailedWarning

from ._common import Array
from ._grids import Params
from ._trials import Trial

_TIE = 1e-12  # mean scores this close are equal

Trials = list[list[Trial]]  # candidates x splits


def report_failures(trials: Trials) -> None:
    """Warn once of each thing that went wrong. It is an error if nothing gave a score."""
    flat = [trial for row in trials for trial in row]
    errors = Counter(trial.fit_error for trial in flat if trial.fit_error)
    details = "\n".join(f"{count} with this error:\n{error}" for error, count in errors.items())
    if errors.total() == len(flat):
        raise ValueError(f"All the {len(flat)} fits failed.\n{details}")
    if errors:
        message = f"{errors.total()} fits failed out of {len(flat)}, and score NaN.\n{details}"
        warnings.warn(message, FitFailedWarning, stacklevel=3)
    notes = dict.fromkeys(note for trial in flat for note in trial.notes)
    if not any(trial.scores for trial in flat):
        raise ValueError("\n".join(["scoring gave NaN for every candidate.", *notes]))
    for note in notes:
        warnings.warn(note, UserWarning, stacklevel=3)


def cv_results(grid: list[Params], trials: Trials) -> dict[str, Any]:
    """Lay out the trials as `GridSearchCV` does."""
    results: dict[str, Any] = {}

    def summarise(name: str, table: Any) -> None:
        results[f"mean_{name}"] = np.mean(table, axis=1)
        results[f"std_{name}"] = np.std(table, axis=1)

    summarise("fit_time", [[trial.fit_time for trial in row] for row in trials])
    summarise("score_time", [[trial.score_time for trial in row] for row in trials])
    for name in dict.fromkeys(name for params in grid for name in params):
        results[f"param_{name}"] = _column(name, grid)
    results["params"] = grid
    for side, name in dict.fromkeys(key for row in trials for trial in row for key in trial.scores):
        table = np.array(
            [[trial.scores.get((side, name), np.nan) for trial in row] for row in trials]
        )
        for split, scores in enumerate(table.T):
            results[f"split{split}_{side}_{name}"] = scores
        summarise(f"{side}_{name}", table)
        if side == "test":
            results[f"rank_test_{name}"] = _ranks(results[f"mean_test_{name}"])
    return results


def _column(name: str, grid: list[Params]) -> Array:
    """Return each candidate's value of a parameter, masked where the grid gives none."""
    given = {position: params[name] for position, params in enumerate(grid) if name in params}
    numeric = all(isinstance(value, Real) for value in given.values())
    column = np.ma.masked_all(len(grid), np.array([*given.values()]).dtype if numeric else object)
    for position, value in given.items():
        column[position] = value
    return column


def _ranks(means: Array) -> Array:
    """Rank from the highest score down, with NaN last. Equal scores share the better rank."""
    losses = np.nan_to_num(-means, nan=np.inf)
    return 1 + np.sort(losses).searchsorted(losses - _TIE)
