"""GenSVM with the rbf kernel beside SVC, at lmd = 1e-5 and the matching C."""

import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import scale
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.datasets import gaussian, mnist, real
from benchmarks.measure import mean, ms, once, race, row, size, table, times
from msvm_crda_extras import MSVMClassifier, MSVMClassifierCV

TRAINING_SIZES = {
    "vehicle": 700,
    "segment": 1_800,
    "spambase": 3_500,
    "banana": 4_000,
    "phoneme": 4_000,
    "MNIST": 4_000,
    "optdigits": 4_500,
    "satimage": 5_000,
    "ring": 5_000,
    "penbased": 8_000,
    "magic": 10_000,
    "letter": 18_000,
}
LMDS = np.array([1e-6, 1e-5, 1e-4, 1e-3])
GAMMAS = np.array([0.3, 1, 3])  # over the number of features


def split(name: str, n: int) -> list[NDArray]:
    X, y = mnist() if name == "MNIST" else real(name)
    X = X if name == "MNIST" else scale(X)
    return train_test_split(X, y, train_size=n, test_size=min(2_000, y.size - n), random_state=0)


def kernels() -> None:
    columns = "our fit", "fit", "on two cores", "predict", "our accuracy", "its accuracy"
    table("MSVMClassifier(kernel='rbf') beside SVC", "data", "n x m, K", *columns)
    ratios, accuracies = [], []
    for name, n in TRAINING_SIZES.items():
        X, Xt, y, yt = split(name, n)
        models = MSVMClassifier(kernel="rbf"), SVC(C=1 / (2e-5 * n))
        fits = [partial(model.fit, X, y) for model in models]
        mine, theirs = race(*fits, budget=1)
        with threadpool_limits(2):
            (on_two,) = race(fits[0])
        predictions = race(*(partial(model.predict, Xt) for model in models))
        ratios.append([theirs / mine, theirs / on_two, predictions[1] / predictions[0]])
        accuracies.append([model.score(Xt, yt) for model in models])
        percents = (f"{accuracy:.1%}" for accuracy in accuracies[-1])
        row(name, size((X, y)), ms(mine), *map(times, ratios[-1]), *percents)
    means = (f"**{times(mean(column))}**" for column in np.transpose(ratios))
    row("**all**", "", "", *means, *(f"{x:.1%}" for x in np.mean(accuracies, axis=0)))


def kernel_search() -> None:
    columns = "our time", "ratio", "our accuracy", "its accuracy"
    table("Four lmd by three gamma, beside GridSearchCV(SVC)", "data", "n x m, K", *columns)
    ratios = []
    for name, n in ("segment", 1_800), ("phoneme", 2_000), ("optdigits", 2_000), ("MNIST", 1_000):
        X, Xt, y, yt = split(name, n)
        gammas = {"gamma": GAMMAS / X.shape[1] / X.var()}
        searches = (
            MSVMClassifierCV({"kernel": ["rbf"], "lmd": LMDS} | gammas),
            GridSearchCV(SVC(), {"C": 1 / (2 * LMDS * n)} | gammas),
        )
        mine, theirs = race(*(partial(search.fit, X, y) for search in searches), budget=0.1)
        ratios.append(theirs / mine)
        percents = (f"{search.score(Xt, yt):.1%}" for search in searches)
        row(name, size((X, y)), ms(mine), times(ratios[-1]), *percents)
    row("**all**", "", "", f"**{times(mean(ratios))}**", "", "")


def _large_fit(ours: bool) -> tuple[str, str, str]:
    X, y = gaussian(100_000, 10, 3)
    X[:, :3] += 2 * np.eye(3)[y]
    model = MSVMClassifier(kernel="rbf") if ours else SVC(C=1 / (2e-5 * y.size))
    with threadpool_limits(1):
        seconds, _ = once(partial(model.fit, X, y))
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return ms(seconds), f"{model.support_.size:,}", f"{kilobytes / 1e6:.2f} GB"


def large_kernel() -> None:
    table("Gaussian, 100,000 x 10, 3", "model", "fit", "support vectors", "the process's memory")
    for name, ours in ("MSVMClassifier", True), ("SVC", False):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            row(name, *process.submit(_large_fit, ours).result())
