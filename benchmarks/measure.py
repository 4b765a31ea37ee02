"""Timing, memory and table printing."""

import tracemalloc
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

import numpy as np

Call = Callable[[], Any]


def race(*calls: Call, budget: float = 0.4) -> list[float]:
    """Return each call's least time, over rounds in which they take turns.

    The first call is ours, and is run once beforehand so that compiling is not timed.
    """
    calls[0]()
    best, start = [np.inf] * len(calls), perf_counter()
    for round_ in range(1000):
        for index, call in enumerate(calls):
            before = perf_counter()
            call()
            best[index] = min(best[index], perf_counter() - before)
        if perf_counter() - start > (budget if round_ >= 2 else 10 * budget):
            break
    return best


def peak(call: Call) -> int:
    """Return the most bytes that a call holds at once in arrays and Python objects."""
    tracemalloc.start()
    call()
    _, most = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return most


def megabytes(call: Call) -> str:
    return f"{peak(call) / 1e6:.1f} MB"


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds < 1e-3 else 1 if seconds < 1 else 0}f} ms"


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
