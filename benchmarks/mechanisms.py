"""What each mechanism of GenSVM's fast solver gains, on data of the kind that it is there for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

import msvm_numba as msvm
from benchmarks.datasets import Data, banking77, gaussian, one_hot, r8, real
from benchmarks.kernels import split
from benchmarks.measure import Call, race, row, table, times
from msvm_crda_extras import MSVMClassifier

Case = tuple[str, Callable[[], Data], dict[str, Any], dict[str, Any]]

NEWTON = {"_suits_newton": lambda *_: True}
ASCENT = {"_suits_newton": lambda *_: False, "_should_hand_over": lambda _: False}
RBF = {"kernel": "rbf"}
_choose, _extrapolate, _costs = msvm._choose, msvm._extrapolate, msvm._newton_costs


def all_margins(Q: Any, y: Any, admitted: Any, joining: int, *duals: Any) -> Any:
    return _choose(0 * Q, y, admitted, len(Q), *duals)


def without_stride(now: Any, before: Any, stride: float) -> None:
    _extrapolate(now, before, 0.0)


def without_woodbury(*arguments: Any) -> Any:
    return _costs(*arguments)._replace(margins=math.inf)


def resampled() -> Data:
    X, y = gaussian(700, 1_000, 10)
    rows = np.random.default_rng(0).integers(700, size=2_100)
    return X[rows], y[rows]


def with_large_columns() -> Data:
    """Standard features beside three in a unit a hundred times as large."""
    X, y = gaussian(700, 900, 10)
    X[:, :3] *= 100
    return X, y


def training(name: str, n: int) -> Data:
    X, _, y, _ = split(name, n)
    return X, y


# The data's name and loader, the estimator's parameters, and what turns the mechanism off
CASES: dict[str, Case] = {
    "Dual ascent": ("digits", partial(real, "digits"), {}, NEWTON),
    "Newton's method": ("chess, one-hot", partial(one_hot, "chess"), {}, ASCENT),
    "Working set": (
        "BANKING77, counts",
        partial(banking77, "counts"),
        {},
        {"_choose": all_margins},
    ),
    "Momentum": ("R8, counts", partial(r8, "counts"), {}, {"_extrapolate": without_stride}),
    "Merged rows": (
        "a bootstrap sample",
        resampled,
        {},
        {"_first_copies": lambda X, y, rows: rows},
    ),
    "Heavy features": ("three large columns", with_large_columns, {}, {"_HEAVY": 0}),
    "Class blocks": (
        "Gaussian, 100 classes",
        partial(gaussian, 5_000, 64, 100),
        {},
        {"_BARGAIN": math.inf},
    ),
    "Woodbury's identity": (
        "movement_libras, lmd = 1e-8",
        partial(real, "movement_libras"),
        {"lmd": 1e-8},
        {"_newton_costs": without_woodbury},
    ),
    "Sampled Hessian": ("Gaussian, tall", partial(gaussian, 150_000, 40, 8), {}, {"_SAMPLE": 1e9}),
    "Widening": (
        "segment, kappa = -0.999",
        partial(real, "segment"),
        {"kappa": -0.999},
        {"_FIRST_WIDTH": 0, "_FAR": math.inf},
    ),
    "Growth by stages": ("ring, rbf", partial(training, "ring", 5_000), RBF, {"_GROWTH": 1e9}),
}


def changed(changes: dict[str, Any], fit: Call) -> None:
    with patch.multiple(msvm, **changes):
        fit()


def mechanisms() -> None:
    table("The time without a mechanism, over the time with it", "mechanism", "data", "gain")
    for mechanism, (name, load, parameters, changes) in CASES.items():
        fit = partial(MSVMClassifier(n_threads=1, **parameters).fit, *load())
        with_it, without = race(fit, partial(changed, changes, fit))
        row(mechanism, name, times(without / with_it))
