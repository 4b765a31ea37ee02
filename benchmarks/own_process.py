"""One fit in a process of its own, so that the process's peak memory is that fit's."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any

from numpy.typing import NDArray
from sklearn.base import clone
from threadpoolctl import threadpool_limits

from benchmarks.measure import once

WARM_UP = 3_000  # samples, whose fit compiles the code or loads it
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes


def fit_alone(model: Any, X: NDArray, y: NDArray) -> tuple[Any, float, int]:
    """Return the fitted model, the fit's seconds on one core, and the process's peak bytes."""
    _warm_up(model, X, y)  # here too, since the compiler's memory is no part of a fit
    # On Linux, a spawned process would start with this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver")) as process:
        return process.submit(_fit, model, X, y).result()


def _warm_up(model: Any, X: NDArray, y: NDArray) -> None:
    clone(model).fit(X[:WARM_UP], y[:WARM_UP])


def _fit(model: Any, X: NDArray, y: NDArray) -> tuple[Any, float, int]:
    with threadpool_limits(1):
        _warm_up(model, X, y)
        seconds, _ = once(partial(model.fit, X, y))
    return model, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT
