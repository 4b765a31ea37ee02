"""Each public function beside its obvious NumPy version, which checks no input."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

import crda_numba as crda
import msvm_numba as msvm
from benchmarks.datasets import gaussian
from benchmarks.measure import Call, megabytes, ms, race, row, table, times
from tests import naive

Pairs = Iterator[tuple[str, Call, Call]]
LAMBDAS = [2.0**-7, 2.0**-5, 2.0**-3]


def msvm_pairs(X: NDArray, y: NDArray) -> Pairs:
    Z, labels, rho = np.c_[np.ones(y.size), X], y + 1, np.ones(y.size)
    fit = msvm.msvm_fit(X, y, p=1.3)
    V, model = np.vstack([fit.t, fit.W]) / 2, (rho, 1.3, 0.5, 0.125)

    def our_loop() -> float:
        newV = msvm.getUpdate(Z, labels, *model, None, None, V)[0]
        return msvm.getLoss(Z, labels, *model, None, None, newV)

    def majorize(lambda_: float, V: NDArray) -> NDArray:
        """Iterate to the original's stopping rule, with step doubling."""
        problem, losses = (Z, y, *model[:3], lambda_), [np.inf]
        while len(losses) < 3 or losses[-2] - losses[-1] > 3e-10 * losses[-1]:
            V = V + (1 + (len(losses) > 51)) * (naive.update(*problem, V) - V)
            losses.append(naive.loss(*problem, V))
        return V

    def path() -> NDArray:
        last = 0 * V
        for lambda_ in LAMBDAS[::-1]:
            last = majorize(lambda_, last)
        return last[1:]

    yield (
        "msvmmaj",
        lambda: msvm.msvmmaj(X, y, *model, mode="quiet", n_threads=1)[0],
        lambda: majorize(0.125, 0 * V)[1:],
    )
    yield "msvm_path", lambda: msvm.msvm_path(X, y, LAMBDAS, p=1.3, n_threads=1)[0].W, path
    yield (
        "getUpdate, getLoss",
        our_loop,
        lambda: naive.loss(Z, y, *model, naive.update(Z, y, *model, V)),
    )
    yield (
        "msvm_predict",
        lambda: msvm.msvm_predict(X, fit.W, fit.t),
        lambda: naive.nearest_vertex(X, fit.W, fit.t) + 1,
    )


def crda_pairs(X: NDArray, y: NDArray) -> Pairs:
    result, K = crda.crda(X, y, kgrid=len(X) // 10), len(X) // 10
    B, shares = np.ascontiguousarray(result.B), np.bincount(y) / y.size
    sparse = naive.threshold(B, K, result.q)

    def classify() -> NDArray:
        B, M = naive.coefficients(X, y, naive.regparam(X))
        return naive.scores(X, naive.threshold(B, K, "inf"), M, shares).argmax(axis=1)

    yield "CRDA0", lambda: crda.CRDA0(X, X, y, K).yhat, classify
    yield (
        "CRDA_coefmat",
        lambda: crda.CRDA_coefmat(X, y).B,
        lambda: naive.coefficients(X, y, naive.regparam(X))[0],
    )
    yield "crda_regparam", lambda: crda.crda_regparam(X), lambda: naive.regparam(X)
    yield (
        "hard_threshold",
        lambda: crda.hard_threshold(B, K).B,
        lambda: naive.threshold(B, K, "inf"),
    )
    yield (
        "crda's predict",
        lambda: result.predict(X),
        lambda: naive.scores(X - result.muX[:, None], sparse, result.M, 1).argmax(axis=1),
    )
    if X.size <= 1e6:
        grid, folds = np.array([2, K, len(X)]), np.arange(y.size)
        yield (
            "crda, leave-one-out",
            lambda: crda.crda(X, y, kgrid=grid, nfolds=y.size).cverr,
            lambda: naive.cverr(X, y, folds, grid),
        )


def compare(title: str, cases: dict[str, Pairs]) -> None:
    cells: dict[str, dict[str, str]] = {}
    notes: dict[str, tuple[float, str]] = {}
    for case, pairs in cases.items():
        for name, ours, plain in pairs:
            mine, theirs = race(ours, plain)
            cells.setdefault(name, {})[case] = f"{ms(mine)}, {times(theirs / mine)}"
            difference = np.abs(ours() - plain()).max() / (np.abs(plain()).max() or 1)
            notes[name] = max(difference, notes.get(name, [0])[0]), megabytes(ours)
    table(title, "function", *cases, "results differ", "memory (last case)")
    for name, (difference, memory) in notes.items():
        row(name, *(cells[name].get(case, "") for case in cases), f"{difference:.0e}", memory)


def functions() -> None:
    X, y = gaussian(20_000, 40, 5, seed=2)
    cases = {
        "30 x 3, 2": gaussian(30, 3, 2, seed=2),
        "1,000 x 20, 30": gaussian(1_000, 20, 30, seed=2),
        "20,000 x 40, 5": (X, y),
        "the same, float32, Fortran": (np.asfortranarray(X, "float32"), y),
    }
    compare("MSVM functions at p = 1.3 (n x m, K)", {k: msvm_pairs(*v) for k, v in cases.items()})
    X, y = gaussian(200, 20_000, 5, seed=2)
    cases = {
        "50 x 12, 2": gaussian(12, 50, 2, seed=2),
        "3,000 x 120, 30": gaussian(120, 3_000, 30, seed=2),
        "20,000 x 200, 5": (X, y),
    }
    pairs = {name: crda_pairs(np.ascontiguousarray(X.T), y) for name, (X, y) in cases.items()}
    pairs["the same, float32, Fortran"] = crda_pairs(X.T.astype("float32"), y)
    compare("CRDA functions (p x n, G)", pairs)
