"""The estimators beside the calls that they wrap, and beside their peers."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.svm import SVC, LinearSVC

from benchmarks import peers
from benchmarks.datasets import banking77, gaussian, r8, real
from benchmarks.measure import mean, megabytes, ms, race, row, table, times
from crda_numba import crda
from msvm_crda_extras import PRESETS, CRDAClassifier, MSVMClassifier, MSVMClassifierCV, preset
from msvm_numba import msvm_fit


def overhead() -> None:
    X, y = gaussian(5_000, 40, 5)
    table(
        "Estimators on 5,000 x 40, 5",
        "estimator",
        "its fit",
        "the module",
        "added",
        "same labels",
        "memory",
    )
    cases: list[tuple[Any, Any, Any]] = [
        (MSVMClassifier(n_threads=1), partial(msvm_fit, X, y, lambda_=1e-5, n_threads=1), X),
        (CRDAClassifier(), partial(crda, X.T, y, selection="backward"), X.T),
    ]
    for model, call, layout in cases:
        fit = partial(model.fit, X, y)
        wrapped, bare = race(fit, call, budget=2)
        same = np.mean(model.predict(X) == call().predict(layout))
        cells = ms(wrapped), ms(bare), f"{wrapped / bare - 1:.0%}", f"{same:.0%}", megabytes(fit)
        row(type(model).__name__, *cells)


def grid_search() -> None:
    with_gensvm = peers.has_gensvm()
    columns = (
        "ours",
        "GridSearchCV",
        "ratio",
        "scores differ",
        "best",
        "gensvm",
        "ratio",
        "its best",
    )
    table('The "small" grid, five folds', "data", *columns, "memory")
    for name, kernel in (
        ("iris", ""),
        ("wine", ""),
        ("vehicle", ""),
        ("segment", ""),
        ("wine", "rbf"),
    ):
        X, y = real(name)
        grid = PRESETS["small"] | {"n_threads": [1], "kernel": [kernel or "linear"]}
        ours, theirs = MSVMClassifierCV(grid), GridSearchCV(MSVMClassifier(), grid)
        mine, plain = race(partial(ours.fit, X, y), partial(theirs.fit, X, y))
        differ = np.abs(ours.cv_results_["mean_test_score"] - theirs.cv_results_["mean_test_score"])
        cells = ["", "", ""]
        if with_gensvm and name == "iris":  # on the others it runs for minutes
            same = {key: grid[key] for key in ("p", "kappa", "lmd")} | {
                "weights": ["unit", "group"]
            }
            run = peers.gensvm(X, y, grid=same)
            cells = [ms(run["seconds"]), times(run["seconds"] / mine), f"{run['score']:.1%}"]
        row(
            f"{name} {kernel}", ms(mine), ms(plain), times(plain / mine), f"{differ.max():.0e}",
            f"{ours.best_score_:.1%}", *cells, megabytes(partial(ours.fit, X, y)),
        )  # fmt: skip


def default_search() -> None:
    columns = "ours", "LinearSVC", "share of its time", "our accuracy", "its accuracy", "best lmd"
    table("The default search beside GridSearchCV(LinearSVC) over seven C", "data", *columns)
    names = "wine", "digits", "vehicle", "segment", "satimage", "spambase", "penbased"
    loaders = {name: partial(real, name) for name in names}
    for weighting in "counts", "tfidf":
        loaders[f"R8, {weighting}"] = partial(r8, weighting)
        loaders[f"BANKING77, {weighting}"] = partial(banking77, weighting)
    shares, accuracies = [], []
    for name, load in loaders.items():
        X, y = load()
        X, Xt, y, yt = train_test_split(X, y, stratify=y, random_state=0)
        ours = MSVMClassifierCV(preset("path", n_threads=[1]))
        theirs = GridSearchCV(LinearSVC(random_state=0), {"C": np.geomspace(1e-3, 1e3, 7)})
        mine, plain = race(partial(ours.fit, X, y), partial(theirs.fit, X, y))
        shares.append(mine / plain)
        accuracies.append([ours.score(Xt, yt), theirs.score(Xt, yt)])
        percents = [f"{accuracy:.1%}" for accuracy in accuracies[-1]]
        row(name, ms(mine), ms(plain), f"{shares[-1]:.2f}", *percents, ours.best_params_["lmd"])
    percents = [f"{accuracy:.1%}" for accuracy in np.mean(accuracies, axis=0)]
    row("mean", "", "", f"{mean(shares):.2f}", *percents, "")


def kernels() -> None:
    columns = "ours", "SVC", "ratio", "our accuracy", "its accuracy", "memory"
    table("The rbf kernel at lmd = 1e-5 and C = 1 / (2 lmd n)", "data", *columns)
    for name, n in (
        ("satimage", 1_000),
        ("satimage", 5_000),
        ("penbased", 1_000),
        ("penbased", 5_000),
    ):
        X, Xt, y, yt = train_test_split(*real(name), train_size=n, random_state=0)
        models = MSVMClassifier(kernel="rbf", n_threads=1), SVC(C=1 / (2e-5 * n))
        fits = [partial(model.fit, X, y) for model in models]
        mine, theirs = race(*fits)
        accuracies = (f"{model.score(Xt, yt):.1%}" for model in models)
        row(
            f"{name}, {n:,}",
            ms(mine),
            ms(theirs),
            times(theirs / mine),
            *accuracies,
            megabytes(fits[0]),
        )
