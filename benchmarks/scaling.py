"""How time and memory change with the size of the data, the cores, and a cold start."""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.datasets import SETTINGS, Data, documents, gaussian
from benchmarks.measure import Call, mean, megabytes, ms, race, row, table, times
from benchmarks.msvm import fitter
from crda_numba import crda
from tests.memory import peak


def msvm_calls(data: Data) -> list[Call]:
    return [fitter(data, setting) for setting in SETTINGS]


def crda_calls(data: Data) -> list[Call]:
    return [partial(crda, data[0].T, data[1])]


def size() -> None:
    table("Ten times the data", "work", "small", "large", "ratio", "extra memory over X's")
    cases: list[tuple[str, Callable[[Data], list[Call]], Callable[[int], Data]]] = [
        ("MSVM, 30,000 to 300,000 x 40, 8", msvm_calls, lambda k: gaussian(30_000 * k, 40, 8)),
        ("MSVM, 150 x 8,000 to 80,000, 5", msvm_calls, lambda k: gaussian(150, 8_000 * k, 5)),
        (
            "MSVM, 8,000 to 80,000 documents, 10",
            msvm_calls,
            lambda k: documents(8_000 * k, 30_000, 10),
        ),
        ("CRDA, 10,000 to 100,000 x 200, 10", crda_calls, lambda k: gaussian(200, 10_000 * k, 10)),
        ("CRDA, 50 x 30,000 to 300,000, 5", crda_calls, lambda k: gaussian(30_000 * k, 50, 5)),
    ]
    for name, calls, make in cases:
        data = make(10)
        small, large = (mean(race(call)[0] for call in calls(d)) for d in (make(1), data))
        X = data[0]
        held = X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes
        extra = max(map(peak, calls(data))) / held
        row(name, ms(small), ms(large), times(large / small), times(extra))


def cores() -> None:
    table("Two cores beside one", "data", "one", "two", "ratio", "losses differ", "memory")
    for n, m, K in (150_000, 40, 8), (1_000_000, 15, 4), (10_000, 600, 10):
        data, seconds, losses = gaussian(n, m, K), [], []
        for count in 1, 2:
            with threadpool_limits(count):
                fits = [fitter(data, setting, n_threads=count) for setting in SETTINGS]
                seconds.append(mean(race(fit, budget=1)[0] for fit in fits))
                losses.append(fits[1]().loss)
        cells = *map(ms, seconds), times(seconds[0] / seconds[1]), f"{np.ptp(losses):.0e}"
        row(f"{n:,} x {m}, {K}", *cells, megabytes(fits[1]))


def startup() -> None:
    data = "import numpy as np; X = np.random.default_rng(0).normal(size=(150, 4)); y = X.argmax(1)"
    scripts = {
        "LinearSVC": "from sklearn.svm import LinearSVC; LinearSVC().fit(X, y).predict(X)",
        "msvm_fit": "from msvm_numba import msvm_fit; msvm_fit(X, y).predict(X)",
        "msvm_fit, p = 1.5": "from msvm_numba import msvm_fit; msvm_fit(X, y, p=1.5).predict(X)",
        "crda": "from crda_numba import crda; crda(X.T, y, X.T)",
    }

    def run(name: str, cold: bool = False) -> None:
        with TemporaryDirectory() as empty:
            env = os.environ | ({"NUMBA_CACHE_DIR": empty} if cold else {})
            command = [sys.executable, "-c", f"{data}; {scripts[name]}"]
            subprocess.run(command, env=env, cwd=Path(__file__).parent.parent, check=True)

    columns = "cached", "share of LinearSVC's time", "cold cache", "share", "LinearSVC"
    table("A small script, start to end", "call", *columns)
    for name in list(scripts)[1:]:
        calls = partial(run, name), partial(run, name, cold=True), partial(run, "LinearSVC")
        warm, cold, theirs = race(*calls, budget=10)
        row(name, ms(warm), f"{warm / theirs:.2f}", ms(cold), f"{cold / theirs:.1f}", ms(theirs))
