"""The search of `crda` beside the same search over the authors' R functions."""

from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.comparison import Speed, summarised
from benchmarks.gene_sets import gene_set
from benchmarks.measure import ms, race, size, table
from crda_numba import _stratified_folds, crda

NAMES = ["sorlie", "khan2001", "lymphoma", "prostate"]
FOLDS = 5


def compare(name: str) -> list[object]:
    X, y = gene_set(name)
    folds = _stratified_folds(y, FOLDS, 0)
    call = partial(crda, X.T, y, folds=folds)
    (ours,), result = race(call), call()
    theirs, cverr = peers.r_search(X.T, y, folds, result.kgrid)
    differs = f"{np.abs(cverr - result.cverr).max():.0e}"
    return [name, size((X, y)), ms(ours), ms(theirs), Speed(ours, theirs), differs]


def search() -> None:
    if peers.has_r():
        columns = "our time", "its time", "ratio", "cverr differs by"
        table("crda(X, y) beside the authors' R functions", "data", "n x p, G", *columns)
        summarised("All", map(compare, NAMES))
