"""The time of a small script, with and without compiled code on disk."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import ms, race, row, table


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
        warm, cold, theirs = race(*calls)
        row(name, ms(warm), f"{warm / theirs:.2f}", ms(cold), f"{cold / theirs:.1f}", ms(theirs))
