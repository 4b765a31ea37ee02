"""Linear GenSVM beside LinearSVC and the authors' C library."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.preprocessing import scale
from sklearn.svm import LinearSVC

from benchmarks import peers
from benchmarks.datasets import (
    FRESH_TABLES,
    SETTINGS,
    TABLES,
    Data,
    banking77,
    categories,
    documents,
    embedded,
    gaussian,
    mnist,
    one_hot,
    r8,
    real,
)
from benchmarks.gene_sets import gene_set
from benchmarks.measure import mean, megabytes, ms, once, race, row, size, table, times
from msvm_crda_extras import MSVMClassifier
from msvm_numba import msvm_fit
from tests import naive

DEFAULT = 1.0, 0.5, 1e-5  # MSVMClassifier's p, kappa and lmd
VARIANTS: dict[str, dict[str, float]] = {
    "defaults": {},
    "p = 1.5": {"p": 1.5},
    "p = 2": {"p": 2.0},
    "lmd = 1e-3": {"lmd": 1e-3},
}


def standardised(load: Callable[[str], Data], name: str) -> Data:
    X, y = load(name)
    return scale(X), y


KINDS: dict[str, dict[str, Callable[[], Data]]] = {
    "Text": {
        "R8, counts": partial(r8, "counts"),
        "R8, tf-idf": partial(r8, "tfidf"),
        "BANKING77, counts": partial(banking77, "counts"),
        "BANKING77, tf-idf": partial(banking77, "tfidf"),
    },
    "Dense, many unknowns": {
        "BANKING77, embedded": lambda: embedded(banking77("tfidf")),
        "MNIST": mnist,
        "Gaussian, 100 classes": partial(gaussian, 5_000, 64, 100),
    },
    "One-hot": {
        **{name: partial(one_hot, name) for name in ("mushroom", "splice", "chess")},
        "synthetic categories": partial(categories, 200_000, 10, 20, 2),
    },
    "Tables": {name: partial(standardised, real, name) for name in [*TABLES, "letter"]},
    "Tables, not tuned on": {name: partial(standardised, real, name) for name in FRESH_TABLES},
    "Genes, not tuned on": {
        name: partial(standardised, gene_set, name) for name in ("golub", "su", "brain", "gordon")
    },
}


def fitter(data: Data, setting: tuple[float, float, float], **more: Any) -> partial:
    options: Any = (
        dict(zip(("p", "kappa", "lambda_"), setting, strict=True)) | {"n_threads": 1} | more
    )
    return partial(msvm_fit, *data, **options)


def gap(data: Data, V: object = None) -> float:
    """Return how far V (by default, our fit) is above a fit with epsilon = 0, by the naive loss."""
    X, y = data

    def loss(W: np.ndarray, t: np.ndarray) -> float:
        # The mapped positions serve as the features, so that X may be sparse.
        errors = naive.loss(X @ W + t, y, 1, *DEFAULT[:2], 0, np.eye(t.size))
        return errors + DEFAULT[2] * np.sum(W**2)

    if V is None:
        ours = fitter(data, DEFAULT)()
        W, t = ours.W, ours.t
    else:
        W, t = np.array(V)[1:], np.array(V)[0]
    least = fitter(data, DEFAULT, epsilon=0)()
    return loss(W, t) / loss(least.W, least.t) - 1


def peer(data: Data, lmd: float) -> partial:
    """Return LinearSVC's fit at the matching C."""
    return partial(LinearSVC(C=1 / (2 * lmd * data[1].size), random_state=0).fit, *data)


def linear_svc() -> None:
    columns = "data", "n x m, K", "our time", *VARIANTS, "loss gap", "memory"
    table("MSVMClassifier beside LinearSVC", *columns)
    for kind, loaders in KINDS.items():
        ratios = []
        for name, load in loaders.items():
            data = load()
            models = [MSVMClassifier(n_threads=1).set_params(**v) for v in VARIANTS.values()]
            fits = [partial(model.fit, *data) for model in models]
            for fit in fits:
                fit()  # compiles
            penalties = sorted({model.lmd for model in models})
            seconds = race(*fits, *(peer(data, lmd) for lmd in penalties))
            theirs = dict(zip(penalties, seconds[len(fits) :], strict=True))
            ratios.append([theirs[m.lmd] / s for m, s in zip(models, seconds, strict=False)])
            cells = *map(times, ratios[-1]), f"{gap(data):.0e}", megabytes(fits[0])
            row(name, size(data), ms(seconds[0]), *cells)
        means = (f"**{times(mean(column))}**" for column in np.transpose(ratios))
        row(f"**{kind}**", "", "", *means, "", "")


def extremes() -> None:
    settings = {"lmd = 1e-8": (1.0, 0.5, 1e-8), "kappa = -0.9": (1.0, -0.9, 1e-5)}
    table("The slowest fit at extreme settings", "kind of data", *settings, "converged")
    for kind, loaders in KINDS.items():
        sets = [load() for load in loaders.values()]
        runs = [[once(fitter(data, setting)) for data in sets] for setting in settings.values()]
        slowest = (ms(max(seconds for seconds, _ in column)) for column in runs)
        converged = [fit.converged for column in runs for _, fit in column]
        row(kind, *slowest, f"{sum(converged)} of {len(converged)}")


def other_settings() -> None:
    groups = {
        "Tables": [real(name) for name in TABLES],
        "Tall: Gaussian, 150,000 x 40, 8": [gaussian(150_000, 40, 8)],
        "Wide: Khan, NCI60 and Gaussian": [real("khan"), real("nci60"), gaussian(150, 8_000, 5)],
        "Sparse: synthetic documents": [documents(8_000, 30_000, 10)],
    }
    table("msvm_fit beside LinearSVC, at (p, kappa, lambda)", "data", *map(label, SETTINGS), "all")
    for group, sets in groups.items():
        seconds = np.array([[race(fitter(d, s), peer(d, s[2])) for d in sets] for s in SETTINGS])
        ratios = [mean(of_setting[:, 1] / of_setting[:, 0]) for of_setting in seconds]
        row(group, *map(times, ratios), f"**{times(mean(ratios))}**")


def label(setting: tuple[float, float, float]) -> str:
    return f"{setting[0]:g}, {setting[1]:g}, 2^{np.log2(setting[2]):g}"


def gensvm() -> None:
    if not peers.has_gensvm():
        return
    columns = "ours", "gensvm", "ratio", "it was cut off", "our gap", "its gap"
    table("msvm_fit beside gensvm, which stops at epsilon = 1e-6 or after 10 s", "data", *columns)
    options = dict(zip(("p", "kappa", "lmd"), DEFAULT, strict=True))
    ratios = []
    for name in TABLES:
        data = standardised(real, name)
        run = peers.gensvm(*data, options=options, iterations=100, cap=10)
        (ours,) = race(fitter(data, DEFAULT))
        ratios.append(run["seconds"] / ours)
        cells = ms(ours), ms(run["seconds"]), times(ratios[-1])
        gaps = f"{gap(data):.0e}", f"{gap(data, run['V']):.0e}"
        row(name, *cells, "yes" if run.get("capped") else "no", *gaps)
    row("**all**", "", "", f"**{times(mean(ratios))}**", "", "", "")
