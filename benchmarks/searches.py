"""`MSVMClassifierCV` beside `GridSearchCV` over `LinearSVC` and `SVC`, with like grids."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC, LinearSVC

from benchmarks.comparison import Accuracy, Speed, summarised
from benchmarks.measure import ms, race, size, table
from benchmarks.splits import SETS
from msvm_crda_extras import MSVMClassifierCV, preset

LINEAR = ["R8, tf-idf", "BANKING77, tf-idf", "digits", "vehicle", "satimage", "spambase"]
RBF = ["vehicle", "digits", "segment", "phoneme"]


def like_penalties(grid: dict[str, Any], X: NDArray) -> dict[str, NDArray]:
    return {"C": 1 / (2 * X.shape[0] * np.array(grid["lmd"]))}


def linear_peer(grid: dict[str, Any], X: NDArray) -> GridSearchCV:
    return GridSearchCV(LinearSVC(random_state=0), like_penalties(grid, X))


def rbf_peer(grid: dict[str, Any], X: NDArray) -> GridSearchCV:
    gammas = np.array(grid["gamma_factor"]) / (X.shape[1] * X.var())  # multiples of "scale"
    return GridSearchCV(SVC(), like_penalties(grid, X) | {"gamma": gammas})


def compare(grid_name: str, peer: Callable[..., GridSearchCV], name: str) -> list[object]:
    X, Xt, y, yt = SETS[name]()
    (grid,) = preset(grid_name, n_threads=[1])
    models = MSVMClassifierCV(grid), peer(grid, X)
    speed = Speed(*race(*(partial(model.fit, X, y) for model in models)))
    accuracy = Accuracy(*(model.score(Xt, yt) for model in models))
    return [name, size((X, y)), ms(speed.ours), speed, accuracy]


def searches() -> None:
    columns = "data", "n x m, K", "our time", "ratio", "accuracy, ours / its"
    table("MSVMClassifierCV() beside GridSearchCV(LinearSVC())", *columns)
    summarised("All", map(partial(compare, "path", linear_peer), LINEAR))
    table('MSVMClassifierCV("rbf") beside GridSearchCV(SVC())', *columns)
    summarised("All", map(partial(compare, "rbf", rbf_peer), RBF))
