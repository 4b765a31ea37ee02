"""CRDA beside glmnet on twelve gene sets.

All tuning happens inside the outer folds, which are the same for every method.
Run alone, it takes the number of outer repeats: python -m benchmarks.genes 1
"""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import RepeatedStratifiedKFold
from threadpoolctl import threadpool_limits

from benchmarks import peers
from benchmarks.cells import LEAST_PROBABILITY
from benchmarks.gene_sets import GENE_SETS, gene_set
from benchmarks.measure import mean, ms, row, table, times
from msvm_crda_extras import CRDAClassifier

REPEATS = 3
OURS: dict[str, dict[str, Any]] = {
    "CRDAClassifier()": {},
    "CRDAClassifier(K=30)": {"K": 30},
    "crda": {"selection": "threshold"},
}
GLMNET = {"elastic net": 0.5, "lasso": 1.0}  # its alpha
SURE = 0.99

# Given masks of the test samples, a method returns what `peers.glmnet` does.
type Method = Callable[[NDArray, NDArray, NDArray], list[dict[str, Any]]]


class Score(NamedTuple):
    error: float
    log_loss: float
    genes: float  # the median over the splits
    seconds: float  # for one fit, likewise
    mistakes: int
    sure_mistakes: int


def ours(X: NDArray, y: NDArray, held: NDArray, **options: Any) -> list[dict[str, Any]]:
    results = []
    for out in held:
        train, labels = X[~out], y[~out]
        start = perf_counter()
        model = CRDAClassifier(**options).fit(train, labels)
        seconds = perf_counter() - start
        probabilities = model.predict_proba(X[out])
        results.append({"probabilities": probabilities, "genes": model.K_, "seconds": seconds})
    return results


def score(method: Method, X: NDArray, y: NDArray, repeats: int) -> Score:
    splits = RepeatedStratifiedKFold(n_splits=5, n_repeats=repeats, random_state=0).split(X, y)
    held = np.array([np.isin(np.arange(y.size), test) for _, test in splits])
    results = method(X, y, held)
    probabilities = np.vstack([result["probabilities"] for result in results])
    truth = np.concatenate([y[out] for out in held])
    wrong = probabilities.argmax(axis=1) != truth
    own = probabilities[np.arange(truth.size), truth]
    return Score(
        error=wrong.mean(),
        log_loss=-np.log(np.maximum(own, LEAST_PROBABILITY)).mean(),
        genes=np.median([result["genes"] for result in results]),
        seconds=np.median([result["seconds"] for result in results]),
        mistakes=wrong.sum(),
        sure_mistakes=(probabilities[wrong].max(axis=1) > SURE).sum(),
    )


def genes(repeats: int = REPEATS) -> None:
    methods: dict[str, Method] = {name: partial(ours, **options) for name, options in OURS.items()}
    if shutil.which("Rscript"):
        methods |= {name: partial(peers.glmnet, alpha=alpha) for name, alpha in GLMNET.items()}
    else:
        print("\nMissing: glmnet. Install R with its packages glmnet and jsonlite.")
    scores: dict[str, list[Score]] = {name: [] for name in methods}
    table("Gene sets: error, log loss and genes kept", "data", "p x n, G", *methods)
    for study in GENE_SETS:
        X, y = gene_set(study)
        found = [score(method, X, y, repeats) for method in methods.values()]
        for column, one in zip(scores.values(), found, strict=True):
            column.append(one)
        cells = (f"{one.error:.1%}, {one.log_loss:.2f}, {one.genes:,.0f}" for one in found)
        row(study, f"{X.shape[1]:,} x {y.size}, {y.max() + 1}", *cells)

    columns = "mean error", "mean log loss", "median genes", f"mistakes at over {SURE:.0%}"
    table("Over the gene sets", "method", *columns)
    for name, column in scores.items():
        errors, losses, kept, _, mistakes, sure = np.transpose(column)
        figures = f"{errors.mean():.1%}", f"{losses.mean():.3f}", f"{np.median(kept):.0f}"
        row(name, *figures, f"{sure.sum():.0f} of {mistakes.sum():.0f}")
    if GLMNET.keys() <= scores.keys():
        fit_times(scores["CRDAClassifier()"], *(scores[name] for name in GLMNET))


def fit_times(*columns: list[Score]) -> None:
    titles = [title for name in GLMNET for title in (name, "ratio")]
    table("One fit, beside cv.glmnet with five folds", "data", "CRDAClassifier()", *titles)
    mine, net, lasso = (np.array([one.seconds for one in column]) for column in columns)
    rows = [*zip(GENE_SETS, mine, net, lasso, strict=True)]
    for study, own, *others in [*rows, ("geometric mean", mean(mine), mean(net), mean(lasso))]:
        cells = [cell for other in others for cell in (ms(other), times(other / own))]
        row(study, ms(own), *cells)


if __name__ == "__main__":
    with threadpool_limits(1):
        genes(*map(int, sys.argv[1:]))
