"""GenSVM beside LinearSVC and the authors' C library."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.svm import LinearSVC

from benchmarks import peers
from benchmarks.datasets import (
    FRESH_TABLES,
    SETTINGS,
    TABLES,
    Data,
    correlated,
    documents,
    gaussian,
    real,
)
from benchmarks.measure import mean, megabytes, ms, race, row, table, times
from msvm_numba import msvm_fit
from tests import naive


def fitter(data: Data, setting: tuple[float, float, float], **more: Any) -> partial:
    options: Any = (
        dict(zip(("p", "kappa", "lambda_"), setting, strict=True)) | {"n_threads": 1} | more
    )
    return partial(msvm_fit, *data, **options)


def gap(data: Data, setting: tuple[float, float, float], V: object = None) -> float:
    """Return how far V (by default, our fit) is above a fit with epsilon = 0, by the naive loss."""
    X, y = data

    def loss(W: np.ndarray, t: np.ndarray) -> float:
        # The mapped positions serve as the features, so that X may be sparse.
        errors = naive.loss(X @ W + t, y, 1, *setting[:2], 0, np.eye(t.size))
        return errors + setting[2] * np.sum(W**2)

    if V is None:
        ours = fitter(data, setting)()
        W, t = ours.W, ours.t
    else:
        W, t = np.array(V)[1:], np.array(V)[0]
    least = fitter(data, setting, epsilon=0)()
    return loss(W, t) / loss(least.W, least.t) - 1


def linear_svc() -> None:
    groups = {
        "tables": {name: real(name) for name in TABLES},
        "tall": {"Gaussian": gaussian(150_000, 40, 8)},
        "wide": {"khan": real("khan"), "nci60": real("nci60"), "Gaussian": gaussian(150, 8_000, 5)},
        "sparse": {"documents": documents(8_000, 30_000, 10)},
        "many classes": {name: real(name) for name in ("texture", "movement_libras", "letter")},
        "tables not tuned on": {name: real(name) for name in FRESH_TABLES},
        "other shapes not tuned on": {
            "Gaussian, two classes": gaussian(60_000, 100, 2, seed=1),
            "Gaussian, many classes": gaussian(6_000, 25, 30, seed=1),
            "Gaussian, wide": gaussian(400, 12_000, 3, seed=1),
            "Gaussian, nearly square": gaussian(700, 450, 7, seed=1),
            "correlated": correlated(1_200, 250, 9, seed=1),
            "documents": documents(20_000, 10_000, 4, seed=1),
        },
    }
    columns = "ours", "LinearSVC", "ratio", "worst setting", "loss gap", "same labels", "memory"
    table("MSVM beside LinearSVC", "data", "n x m, K", *columns)
    for group, sets in groups.items():
        ratios = []
        for name, (X, y) in sets.items():
            fits = [fitter((X, y), setting) for setting in SETTINGS]
            others = [LinearSVC(C=1 / (2 * setting[2] * y.size)) for setting in SETTINGS]
            races = [race(f, partial(o.fit, X, y)) for f, o in zip(fits, others, strict=True)]
            ours, theirs = np.transpose(races)
            ratios.append(mean(theirs / ours))
            same = [f().predict(X) == o.predict(X) for f, o in zip(fits, others, strict=True)]
            row(
                name, f"{X.shape[0]:,} x {X.shape[1]:,}, {y.max() + 1}", ms(mean(ours)),
                ms(mean(theirs)), times(ratios[-1]), times(min(theirs / ours)),
                f"{max(gap((X, y), setting) for setting in SETTINGS):.0e}", f"{np.mean(same):.0%}",
                megabytes(fits[2]),
            )  # fmt: skip
        row(f"**{group}**", "", "", "", f"**{times(mean(ratios))}**", "", "", "", "")


def gensvm() -> None:
    if not peers.has_gensvm():
        return
    columns = "ours", "gensvm", "ratio", "worst setting", "capped", "our gap", "its gap", "memory"
    table("MSVM beside gensvm, which stops at epsilon = 1e-6 or after 20 s", "data", *columns)
    ratios = []
    for name in TABLES:
        data, runs, ours = real(name), [], []
        for setting in SETTINGS:
            options = dict(zip(("p", "kappa", "lmd"), setting, strict=True))
            runs.append(peers.gensvm(*data, options=options, iterations=100, cap=20))
            ours += race(fitter(data, setting))
        theirs = np.array([run["seconds"] for run in runs])
        ratios.append(mean(theirs / ours))
        row(
            name, ms(mean(ours)), ms(mean(theirs)), times(ratios[-1]), times(min(theirs / ours)),
            f"{sum(run.get('capped', False) for run in runs)} of 4",
            f"{max(gap(data, setting) for setting in SETTINGS):.0e}",
            f"{max(gap(data, s, run['V']) for s, run in zip(SETTINGS, runs, strict=True)):.0e}",
            megabytes(fitter(data, SETTINGS[2])),
        )  # fmt: skip
    row("**all**", "", "", f"**{times(mean(ratios))}**", "", "", "", "", "")


def iteration() -> None:
    if not peers.has_gensvm():
        return
    ps = 1.0, 1.3, 1.5, 2.0
    table('One "im" iteration beside one of gensvm', "data", *(f"p = {p}" for p in ps), "memory")
    ratios = []
    for name in TABLES:
        data, cells = real(name), []
        for p in ps:
            fit = fitter(data, (p, 0.0, 2.0**-12), solver="im", epsilon=0, max_iter=100)
            options = {"p": p, "kappa": 0.0, "lmd": 2.0**-12, "epsilon": 1e-15}
            run = peers.gensvm(*data, options=options, iterations=100)
            ours = race(fit)[0] / fit().n_iter
            ratios.append(run["seconds"] / run["n_iter"] / ours)
            cells.append(f"{ms(ours)}, {times(ratios[-1])}")
        row(name, *cells, megabytes(fit))
    row("**all**", *(f"**{times(mean(ratios[k :: len(ps)]))}**" for k in range(len(ps))), "")
