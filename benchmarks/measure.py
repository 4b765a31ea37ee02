"""Timing, memory and table printing."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

type Call = Callable[[], Any]

SLOW = 2.0  # seconds
LEAST_RUNS = 3


def race(*calls: Call, budget: float = 0.4) -> list[float]:
    """Return each call's least time, over rounds in which they take turns.

    A call drops out once it has had its share of `budget` seconds and `LEAST_RUNS` runs. One that
    is slow runs once, or twice if it is the first: that one is ours, and may have had to compile.
    """
    runs: list[list[float]] = [[] for _ in calls]

    def finished(index: int) -> bool:
        seconds = runs[index]
        if min(seconds) > SLOW:
            return index > 0 or len(seconds) > 1
        return len(seconds) >= LEAST_RUNS and sum(seconds[1:]) > budget / len(calls)

    running = list(range(len(calls)))
    while running:
        for index in running:
            runs[index].append(once(calls[index])[0])
        running = [index for index in running if not finished(index)]
    return [min(seconds) for seconds in runs]


def once(call: Call) -> tuple[float, Any]:
    """Return the time of one call, and its result."""
    start = perf_counter()
    result = call()
    return perf_counter() - start, result


def size(data: tuple[Any, Any]) -> str:
    X, y = data
    return f"{X.shape[0]:,} x {X.shape[1]:,}, {np.unique(y).size}"


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{1 if seconds < 0.1 else 0}f} ms"


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 100 else 0}f}x"


def mean(values: Iterable[float]) -> float:
    """Return the geometric mean."""
    return float(np.exp(np.mean(np.log(list(values)))))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))
