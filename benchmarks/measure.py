"""Timing, memory and table printing."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

from tests.memory import peak

Call = Callable[[], Any]


def race(*calls: Call, budget: float = 0.4) -> list[float]:
    """Return each call's least time, over rounds in which they take turns.

    The first call is ours, and is run once beforehand so that compiling is not timed.
    """
    calls[0]()
    best, start = [np.inf] * len(calls), perf_counter()
    for round_ in range(1000):
        for index, call in enumerate(calls):
            best[index] = min(best[index], once(call)[0])
        if perf_counter() - start > (budget if round_ >= 2 else 10 * budget):
            break
    return best


def once(call: Call) -> tuple[float, Any]:
    """Return the time of one call, and its result."""
    start = perf_counter()
    result = call()
    return perf_counter() - start, result


def megabytes(call: Call) -> str:
    return f"{peak(call) / 1e6:.1f} MB"


def size(data: tuple[Any, Any]) -> str:
    X, y = data
    return f"{X.shape[0]:,} x {X.shape[1]:,}, {y.max() + 1}"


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
