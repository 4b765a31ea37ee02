"""Every public function that takes data, behind one calling convention, for the input tests.

Each entry of `CALLS` takes a dict like `clean()` and returns numbers to compare. Tables are
samples x features here; `turn` transposes them for CRDA, keeping their type.
"""

import numpy as np
import pandas as pd

import crda_numba as crda
import msvm_numba as msvm
from tests.strategies import blobs


def clean():
    """Return arguments whose tables hold whole numbers up to 255, which any type can hold."""
    X, y = blobs(24, 4, 3)
    X, rng = np.round((X - X.min()) / np.ptp(X) * 255), np.random.default_rng(0)
    return {
        "X": X,
        "Xt": X[:7].copy(),
        "Z": np.c_[np.ones(24), X],
        "y": y + 1,
        "rho": rng.integers(1, 4, 24).astype(float),
        "folds": np.arange(24) % 3,
        "prior": np.array([1.0, 2, 3]),
        "V": rng.normal(size=(5, 2)) / 100,
        "B": rng.integers(0, 255, (4, 3)).astype(float),
        "p": 1.5,
        "kappa": 0.5,
        "lambda_": 0.25,
        "K": 3,
        "al": 0.5,
        "q": 2,
    }


def turn(table):
    return [list(row) for row in zip(*table, strict=True)] if isinstance(table, list) else table.T


def model(a):
    return {name: a[name] for name in ("rho", "p", "kappa")}


def step(a):
    return a["Z"], a["y"], a["rho"], a["p"], a["kappa"], a["lambda_"]


def fitted(a):
    fit = msvm.msvm_fit(a["X"], a["y"], lambda_=a["lambda_"], seedV=a["V"], **model(a))
    return [fit.loss, *fit.classes.searchsorted(fit.predict(a["Xt"]))]


def searched(a):
    X, Xt = turn(a["X"]), turn(a["Xt"])
    result = crda.crda(X, a["y"], Xt, a["q"], a["prior"], folds=a["folds"], al=a["al"])
    return [
        *result.cverr.flat,
        *result.predict_proba(Xt).flat,
        *result.classes.searchsorted(result.yhat),
    ]


CALLS = {
    "msvm_fit": fitted,
    "msvm_path": lambda a: msvm.msvm_path(a["X"], a["y"], a["lambda_"], **model(a))[0].loss,
    "msvmmaj im": lambda a: msvm.msvmmaj(
        a["X"], a["y"], *model(a).values(), a["lambda_"], 1e-2, "quiet", 0, a["V"], solver="im"
    )[0],
    "msvm_predict": lambda a: msvm.msvm_predict(a["Xt"], clean()["V"][1:], [[0.5], [-1]]),
    "getLoss": lambda a: msvm.getLoss(*step(a), None, None, a["V"]),
    "getUpdate": lambda a: msvm.getUpdate(*step(a), None, None, a["V"])[0],
    "majorizer": lambda a: msvm.majorizer(*step(a), clean()["V"] * 2, a["V"]),
    "fix_labels": lambda a: msvm.fix_labels(a["y"])[0],
    "group_weights": lambda a: msvm.group_weights(a["y"]),
    "categorymat": lambda a: msvm.categorymat(a["y"], a["K"]),
    "huber_hinge": lambda a: msvm.huber_hinge(a["V"], a["kappa"]),
    "coefficients": lambda a: msvm.majorization_coefficients(a["B"], a["p"], a["kappa"]),
    "crda": searched,
    "CRDA0": lambda a: crda.CRDA0(
        turn(a["Xt"]), turn(a["X"]), a["y"], a["K"], a["q"], a["prior"]
    ).decision_function(turn(a["Xt"])),
    "CRDA_coefmat": lambda a: crda.CRDA_coefmat(turn(a["X"]), a["y"], a["al"], a["B"]).B,
    "crda_regparam": lambda a: crda.crda_regparam(turn(a["X"])),
    "hard_threshold": lambda a: crda.hard_threshold(a["B"], a["K"], a["q"]).B,
}
TAKES_POSITIONS = {"getLoss", "getUpdate", "majorizer", "categorymat"}


class Recorder(dict):
    """Arguments that note which of them are read."""

    def __init__(self, arguments):
        super().__init__(arguments)
        self.read = set()

    def __getitem__(self, name):
        self.read.add(name)
        return super().__getitem__(name)


def readers(*names):
    """Return the calls that read any of these arguments."""
    for label, call in CALLS.items():
        arguments = Recorder(clean())
        call(arguments)
        if arguments.read & set(names):
            yield label, call


def frame(table):
    return pd.DataFrame(table, index=np.arange(len(table))[::-1] * 3).add_prefix("gene ")
