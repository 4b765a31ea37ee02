"""CRDA beside logistic regression on three sets of blood cells, and on a simulated atlas."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import rdata
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline

from benchmarks.downloads import from_github
from benchmarks.measure import ms, once, row, size, table
from msvm_crda_extras import CRDAClassifier
from tests.memory import peak

FAST_TOPICS = "cran/fastTopics", "f7591191a36923d5afb1d49cbc067e3bcd4a1c4e"
CLUSTIFYR = "rnabioco/clustifyr", "0097813c1c36f4a8a84b0f4cc3a4449c46d070e8"
SYMPHONY = "immunogenomics/symphony", "bf7aaf9a2919f660d028f7ec3a775f040238a829"
HASHES = {
    "pbmc_facs.RData": "90ae0879b8c7ba4d456f9a0d1be964213b0dda6788a7b05b48d867b9f76f2946",
    "pbmc_matrix_small.rda": "39341670402211fe906327dc16db04cdacb8eda89fae11a9448e532d6c80eea4",
    "pbmc_meta.rda": "df238012d0de5b5ad60009cbce75ad8390899d2decf6944ecf2dfc8bca283e5b",
    "pbmcs_exprs_small.rda": "c64deb8a26e3d7c131196fc4829c62130070fdeff8a0a0a0806930014086c1de",
    "pbmcs_meta_small.rda": "5d0151004629ec2e7d05694109565b79b268b163d74e9bf378fc1ca238cf4dc3",
}
COUNTS_PER_CELL = 10_000
PANEL = 32  # genes
LEAST_PROBABILITY = 1e-15  # keeps a log loss finite

type Cells = tuple[sparse.csr_array, NDArray]


def _stored(source: tuple[str, str], file: str) -> Any:
    path = from_github(*source, f"data/{file}", HASHES[file])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # on text encodings, and on R's class for sparse matrices
        return rdata.read_rda(path)[file.partition(".")[0]]


def _matrix(stored: Any) -> sparse.csc_array:
    return sparse.csc_array((stored.x, stored.i, stored.p), tuple(stored.Dim))


def _positions(labels: Any) -> NDArray:
    return np.unique(np.asarray(labels, str), return_inverse=True)[1]


def _normalised(counts: sparse.csr_array) -> sparse.csr_array:
    factors = (COUNTS_PER_CELL / counts.sum(axis=1)).astype(counts.dtype)
    counts.data = np.log1p(counts.data * factors.repeat(np.diff(counts.indptr)))
    return counts


def sorted_cells() -> Cells:
    """Blood cells sorted into ten types (Zheng et al., 2017), from the R package fastTopics."""
    study = _stored(FAST_TOPICS, "pbmc_facs.RData")
    return _normalised(_matrix(study["counts"]).tocsr()), _positions(study["samples"]["celltype"])


def pbmc3k() -> Cells:
    """10x Genomics' 3k blood cells in nine clusters, from the R package clustifyr."""
    X = _matrix(_stored(CLUSTIFYR, "pbmc_matrix_small.rda")).T
    return X, _positions(_stored(CLUSTIFYR, "pbmc_meta.rda")["classified"])


def three_donors() -> Cells:
    """Blood cells of nine types, two of them rare, from the R package symphony."""
    X = _matrix(_stored(SYMPHONY, "pbmcs_exprs_small.rda")).T
    return X, _positions(_stored(SYMPHONY, "pbmcs_meta_small.rda")["cell_type"])


def simulated(n: int, genes: int = 20_000, types: int = 20, reads: int = 1_500) -> Cells:
    """Draw each cell's reads from its type's profile, in which one gene in fifty is changed."""
    rng = np.random.default_rng(0)
    changes = rng.normal(size=(types, genes)) * (rng.random((types, genes)) < 1 / 50)
    profiles = np.exp(1.5 * rng.normal(size=genes) + changes)
    y = np.sort(rng.choice(types, n, p=rng.dirichlet(np.full(types, 2))))
    blocks = []
    for profile, count in zip(profiles, np.bincount(y, minlength=types), strict=True):
        drawn = rng.choice(genes, count * reads, p=profile / profile.sum()).astype(np.int32)
        starts = np.arange(count + 1, dtype=np.int32) * reads
        block = sparse.csr_array((np.ones(drawn.size, np.float32), drawn, starts), (count, genes))
        block.sum_duplicates()
        blocks.append(_normalised(block))
    order = rng.permutation(n)
    return sparse.vstack(blocks, "csr")[order], y[order]


def t_test_ranks(X: sparse.csr_array, y: NDArray) -> NDArray:
    """Score the genes by Welch's test of each type against the rest, with the types in turn."""

    def mean_and_its_variance(part: sparse.csr_array) -> tuple[NDArray, NDArray]:
        mean = part.mean(axis=0)
        return mean, (part.power(2).mean(axis=0) - mean**2) / part.shape[0]

    ranks = []
    for turn, label in enumerate(labels := np.unique(y)):
        (own, a), (rest, b) = (mean_and_its_variance(X[rows]) for rows in (y == label, y != label))
        t = np.divide(own - rest, np.sqrt(a + b), out=np.zeros_like(a), where=a + b > 0)
        ranks.append((-t).argsort().argsort() * labels.size + turn)
    return -np.min(ranks, axis=0)


LOGISTIC = partial(LogisticRegression, C=0.1)
METHODS: dict[str, Callable[[], Any]] = {
    "CRDAClassifier()": CRDAClassifier,
    "LogisticRegression(C=0.1)": LOGISTIC,
    f"CRDAClassifier(K={PANEL})": partial(CRDAClassifier, K=PANEL),
    f"The same regression on {PANEL} genes by t-tests": lambda: make_pipeline(
        SelectKBest(t_test_ranks, k=PANEL), LOGISTIC()
    ),
}
COLUMNS = "error", "balanced error", "log loss", "confidence less accuracy", "fit"


class Score(NamedTuple):
    error: float
    balanced_error: float
    log_loss: float
    overconfidence: float
    seconds: float  # the median over the splits

    def cells(self) -> list[str]:
        errors = f"{self.error:.1%}", f"{self.balanced_error:.1%}"
        return [*errors, f"{self.log_loss:.3f}", f"{self.overconfidence:+.1%}", ms(self.seconds)]


def score(make: Callable[[], Any], X: Any, y: NDArray, splits: list[Any]) -> Score:
    seconds, tables = [], []
    for train, test in splits:
        taken, model = once(partial(make().fit, X[train], y[train]))
        seconds.append(taken)
        tables.append(model.predict_proba(X[test]))
    probabilities, truth = np.vstack(tables), np.concatenate([y[test] for _, test in splits])
    wrong = probabilities.argmax(axis=1) != truth
    own = probabilities[np.arange(truth.size), truth]
    return Score(
        error=wrong.mean(),
        balanced_error=(np.bincount(truth, wrong) / np.bincount(truth)).mean(),
        log_loss=-np.log(np.maximum(own, LEAST_PROBABILITY)).mean(),
        overconfidence=probabilities.max(axis=1).mean() - (1 - wrong.mean()),
        seconds=float(np.median(seconds)),
    )


def cells() -> None:
    table("Single cells, in five outer folds", "data", "method", *COLUMNS)
    scores: dict[str, list[Score]] = {name: [] for name in METHODS}
    for load in sorted_cells, pbmc3k, three_donors:
        X, y = load()
        splits = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y))
        for name, make in METHODS.items():
            scores[name].append(score(make, X, y, splits))
            row(f"{load.__name__} ({size((X, y))})", name, *scores[name][-1].cells())
    for name, found in scores.items():
        row("**mean**", name, *Score(*np.mean(found, axis=0)).cells())


def atlas(n: int = 100_000, held_out: int = 10_000) -> None:
    X, y = simulated(n + held_out)
    title = f"A simulated atlas: {size((X[:n], y[:n]))}, with {X[:n].nnz:,} stored values"
    table(title, "method", *COLUMNS, "memory besides X")
    CRDAClassifier().fit(X[-held_out:], y[-held_out:])  # compiles
    for name, make in list(METHODS.items())[:2]:
        found = score(make, X, y, [(slice(n), slice(n, None))])
        row(name, *found.cells(), f"{peak(partial(make().fit, X[:n], y[:n])) / 1e9:.2f} GB")
