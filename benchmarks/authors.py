"""GenSVM beside its authors' own code: the C library, and the MATLAB function under Octave."""

import io
from contextlib import redirect_stdout
from functools import partial
from inspect import signature

import numpy as np
from numpy.typing import NDArray

from benchmarks import peers
from benchmarks.comparison import Accuracy, Speed, summarised
from benchmarks.measure import ms, race, size, table
from benchmarks.splits import SETS
from msvm_crda_extras import MSVMClassifier
from msvm_numba import msvmmaj
from tests import naive

NAMES = ["iris", "wine", "wdbc", "vehicle", "vowel", "digits", "segment", "satimage"]
GENSVM_LIMIT = 8  # seconds
OCTAVE_LIMIT = 20


def beside_gensvm(name: str) -> list[object]:
    X, Xt, y, yt = SETS[name]()
    model = MSVMClassifier(n_threads=1)
    (ours,) = race(partial(model.fit, X, y))
    run = peers.gensvm(X, Xt, y, GENSVM_LIMIT)
    theirs = ms(run["seconds"]) + (", cut off" if run["cut_off"] else "")
    accuracy = Accuracy(model.score(Xt, yt), np.mean(run["predicted"] == yt))
    return [name, size((X, y)), ms(ours), theirs, Speed(ours, run["seconds"]), accuracy]


def gensvm() -> None:
    if peers.has_gensvm():
        columns = "our time", "its time", "ratio", "accuracy, ours / its"
        table("MSVMClassifier() beside the C library's GenSVM()", "data", "n x m, K", *columns)
        summarised("All", map(beside_gensvm, NAMES))


def default_loss(X: NDArray, y: NDArray, V: NDArray) -> str:
    """Give the loss that msvmmaj minimises by default, by code that neither side uses."""
    parameters = signature(msvmmaj).parameters
    defaults = (parameters[name].default for name in ("p", "kappa", "lambda_"))
    return f"{naive.loss(np.column_stack([np.ones(y.size), X]), y, 1, *defaults, V):.10f}"


def beside_original(name: str) -> list[object]:
    X, _, y, _ = SETS[name]()
    call = partial(msvmmaj, X, y + 1, n_threads=1)
    with redirect_stdout(io.StringIO()):  # both print their iterations
        (ours,), (W, t) = race(call), call()
    if run := peers.msvmmaj(X, y + 1, OCTAVE_LIMIT):
        seconds, theirs, its_loss = run[0], ms(run[0]), default_loss(X, y, run[1])
    else:
        seconds, theirs, its_loss = OCTAVE_LIMIT, f"{ms(OCTAVE_LIMIT)}, cut off", ""
    losses = default_loss(X, y, np.vstack([t, W])), its_loss
    return [name, size((X, y)), ms(ours), theirs, Speed(ours, seconds), *losses]


def original() -> None:
    if peers.has_octave():
        columns = "our time", "its time", "ratio", "our loss", "its loss"
        table("msvmmaj(X, y) beside the original under Octave", "data", "n x m, K", *columns)
        summarised("All", map(beside_original, NAMES))
