"""MSVMClassifierCV beside GridSearchCV, over our estimator and over LinearSVC."""

from functools import partial

import numpy as np
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.svm import LinearSVC

from benchmarks.datasets import banking77, r8, real
from benchmarks.measure import mean, ms, race, row, table, times
from msvm_crda_extras import MSVMClassifier, MSVMClassifierCV, preset


def grid_search() -> None:
    names = "path", "tiny", "small"
    table("MSVMClassifierCV beside GridSearchCV(MSVMClassifier()), by preset", "data", *names)
    for name in "wine", "vehicle", "segment", "digits":
        X, y = real(name)
        ratios = []
        for grid in (preset(one, n_threads=[1]) for one in names):
            ours, theirs = MSVMClassifierCV(grid), GridSearchCV(MSVMClassifier(), grid)
            mine, plain = race(partial(ours.fit, X, y), partial(theirs.fit, X, y), budget=0.2)
            ratios.append(plain / mine)
        row(name, *map(times, ratios))


def default_search() -> None:
    columns = "our time", "ratio", "our accuracy", "its accuracy", "best lmd"
    table("The default search beside GridSearchCV(LinearSVC) over seven C", "data", *columns)
    names = "wine", "digits", "vehicle", "segment", "satimage", "spambase", "penbased"
    loaders = {name: partial(real, name) for name in names}
    for weighting in "counts", "tfidf":
        loaders[f"R8, {weighting}"] = partial(r8, weighting)
        loaders[f"BANKING77, {weighting}"] = partial(banking77, weighting)
    ratios, accuracies = [], []
    for name, load in loaders.items():
        X, y = load()
        X, Xt, y, yt = train_test_split(X, y, stratify=y, random_state=0)
        ours = MSVMClassifierCV(preset("path", n_threads=[1]))
        theirs = GridSearchCV(LinearSVC(random_state=0), {"C": np.geomspace(1e-3, 1e3, 7)})
        mine, plain = race(partial(ours.fit, X, y), partial(theirs.fit, X, y), budget=0.2)
        ratios.append(plain / mine)
        accuracies.append([ours.score(Xt, yt), theirs.score(Xt, yt)])
        percents = [f"{accuracy:.1%}" for accuracy in accuracies[-1]]
        row(name, ms(mine), times(ratios[-1]), *percents, ours.best_params_["lmd"])
    percents = [f"{accuracy:.1%}" for accuracy in np.mean(accuracies, axis=0)]
    row("**all**", "", f"**{times(mean(ratios))}**", *percents, "")
