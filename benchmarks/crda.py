"""CRDA's default search beside the same search in NumPy and in R.

Run alone, it races another version of the module: python -m benchmarks.crda path/to/crda_numba.py
"""

import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from types import ModuleType

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks import peers
from benchmarks.datasets import correlated, gaussian, real
from benchmarks.gene_sets import gene_set
from benchmarks.measure import megabytes, ms, race, row, table, times
from crda_numba import _stratified_folds, crda
from tests import naive

LOGGED = ["brain", "gravier", "khan2001", "lymphoma", "prostate", "singh2002", "sorlie", "su"]


def search() -> None:
    with_r = peers.has_r()
    columns = "ours", "NumPy", "ratio", "R", "ratio", "Gram products", "cverr differs", "memory"
    table("CRDA's default search", "data", "p x n, G", *columns)
    for name, (X, y), in_r in [
        ("khan", real("khan", scaled=False), with_r),
        ("Gaussian", gaussian(200, 20_000, 10), with_r),
        ("Gaussian, tall", gaussian(200_000, 50, 5), False),  # R would form an n x n matrix
        ("nci60", real("nci60", scaled=False), False),  # R needs all classes in a fold
        ("Gaussian, few classes", gaussian(120, 50_000, 3, seed=1), False),
        ("Gaussian, not tuned on", gaussian(90, 12_000, 6, seed=2), False),
        ("correlated, not tuned on", correlated(300, 4_000, 2, seed=2), False),
    ]:
        X = np.ascontiguousarray(X.T)
        ours, folds = partial(crda, X, y), _stratified_folds(y, 5, 0)
        result = ours()
        plain = partial(naive.cverr, X, y, folds, result.kgrid)
        mine, numpy, gram = race(ours, plain, partial(naive.smaller_gram, X), budget=3)
        tables, cells = [plain()], ["", ""]
        if in_r:
            seconds, cverr = peers.r_search(X, y, folds, result.kgrid)
            tables, cells = [*tables, cverr], [ms(seconds), times(seconds / mine)]
        row(
            name, f"{len(X):,} x {y.size:,}, {y.max() + 1}", ms(mine), ms(numpy),
            times(numpy / mine), *cells, f"{mine / gram:.1f}",
            f"{np.abs(np.array(tables) - result.cverr).max():.0e}",
            megabytes(ours),
        )  # fmt: skip


def other_version(path: str) -> None:
    other = sys.modules["other_crda"] = ModuleType("other_crda")
    SourceFileLoader("other_crda", path).exec_module(other)
    selections = "threshold", "backward"
    table("Our time, and its ratio to the other version's", "data", *selections)
    tall = {"Gaussian, tall": gaussian(200_000, 50, 5)}
    for name, (X, y) in ({name: gene_set(name) for name in LOGGED} | tall).items():
        cells = []
        for selection in selections:
            calls = [partial(fit, X.T, y, selection=selection) for fit in (crda, other.crda)]
            calls[1]()  # compiles
            mine, theirs = race(*calls, budget=2)
            cells.append(f"{ms(mine)}, {times(mine / theirs)}")
        row(name, *cells)


if __name__ == "__main__":
    with threadpool_limits(1):
        other_version(sys.argv[1])
