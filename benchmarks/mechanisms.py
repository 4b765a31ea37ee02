"""What each mechanism of GenSVM's fast solver gains, on real data of the kind that it is for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

import msvm_numba as msvm
from benchmarks.measure import Call, race, row, table, times
from benchmarks.splits import SETS
from msvm_crda_extras import MSVMClassifier, _kernels

_choose, _extrapolate = msvm._choose, msvm._extrapolate


def all_margins(Q: Any, y: Any, admitted: Any, joining: int, *duals: Any) -> None:
    _choose(0 * Q, y, admitted, joining, *duals)


def without_stride(now: Any, before: Any, stride: float) -> None:
    _extrapolate(now, before, 0.0)


class Case(NamedTuple):
    data: str
    off: dict[str, Any]  # what turns the mechanism off
    parameters: Any = ()
    module: Any = msvm
    rows: Callable[[int], Any] = np.arange
    form: Callable[[Any], Any] = lambda X: X


def bootstrap(n: int) -> Any:
    return np.random.default_rng(0).integers(n, size=n)


RBF = {"kernel": "rbf"}
TWO = {"n_threads": 2}
CASES = {
    "Dual ascent": Case("optdigits", {"_suits_newton": lambda *_: True}),
    "Newton's method": Case(
        "satimage", {"_suits_newton": lambda *_: False, "_should_hand_over": lambda _: False}
    ),
    "Sampled Hessian": Case("letter", {"_SAMPLE": 10**9}),
    "Sparse form, for dense input": Case(
        "BANKING77, tf-idf", {"_SPARSE_SHARE": 0}, form=msvm._dense
    ),
    "Dense form, for sparse input": Case("letter", {"_DENSE_SHARE": 1}, form=sparse.csr_array),
    "Span": Case("gordon", {"_SPAN_SIDE": 0}),
    "Working set": Case("BANKING77, counts", {"_choose": all_margins, "_JOINING": 1000}),
    "Momentum": Case("R8, counts", {"_extrapolate": without_stride}),
    "Merged rows, on a bootstrap sample": Case(
        "Ohsumed, counts", {"_first_copies": lambda X, y, rows: rows}, rows=bootstrap
    ),
    "Heavy features": Case("Ohsumed, counts", {"_HEAVY": 0}),
    "Widening": Case("segment", {"_FIRST_WIDTH": 0.0, "_FAR": math.inf}, {"kappa": -0.999}),
    "Threads": Case("flights, one-hot", {"_THREADED_BLOCKS": math.inf}, TWO),
    "Cholesky on one thread": Case("flights, one-hot", {"_MAX_SERIAL": 0}, TWO),
    "Growth by stages": Case("ring", {"_FIRST_OBJECTS": 10_000}, RBF),
    "Kernel values in float32": Case("satimage", {"_SAFETY": math.inf}, RBF, _kernels),
    "The whole matrix at once": Case("MNIST", {"_DEAR": math.inf}, RBF, _kernels),
}


def without(case: Case, fit: Call) -> None:
    with patch.multiple(case.module, **case.off):
        fit()


def mechanisms() -> None:
    columns = "mechanism", "data", "parameters", "gain"
    table("The time without a mechanism, over the time with it", *columns)
    for mechanism, case in CASES.items():
        X, _, y, _ = SETS[case.data]()
        rows = case.rows(y.size)
        model = MSVMClassifier(n_threads=1).set_params(**dict(case.parameters))
        fit = partial(model.fit, case.form(X[rows]), y[rows])
        with threadpool_limits(model.n_threads):
            without(case, fit)  # compiles
            on, off = race(fit, partial(without, case, fit))
        row(mechanism, case.data, case.parameters or "", times(off / on))
