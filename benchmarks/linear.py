"""`MSVMClassifier()` beside `LinearSVC()`, with clean and with noisy training labels."""

from functools import partial
from math import ceil

import numpy as np
from sklearn.svm import LinearSVC

from benchmarks.comparison import Accuracy, Speed, summarised
from benchmarks.measure import ms, race, size, table
from benchmarks.splits import KINDS, SETS, noisy
from msvm_crda_extras import MSVMClassifier

LEAST_HELD_OUT = 800  # a set that holds out fewer samples is split again,
MOST_SPLITS = 10  # up to this many times


def compare(name: str) -> list[object]:
    X, Xt, y, yt = SETS[name]()
    shape = size((X, y))
    models = MSVMClassifier(n_threads=1), LinearSVC(random_state=0)
    speed = Speed(*race(*(partial(model.fit, X, y) for model in models)))
    clean, dirty = [], []
    for seed in range(min(ceil(LEAST_HELD_OUT / yt.size), MOST_SPLITS)):
        if seed > 0:
            X, Xt, y, yt = SETS[name](seed)
            for model in models:
                model.fit(X, y)
        clean.append([model.score(Xt, yt) for model in models])
        dirty.append([model.fit(X, noisy(y)).score(Xt, yt) for model in models])
    accuracies = (Accuracy(*np.mean(scores, axis=0)) for scores in (clean, dirty))
    return [name, shape, ms(speed.ours), speed, *accuracies]


def linear() -> None:
    columns = "our time", "ratio", "accuracy, ours / its", "with noisy labels"
    table("MSVMClassifier() beside LinearSVC()", "data", "n x m, K", *columns)
    for kind, names in KINDS.items():
        summarised(kind, map(compare, names))
