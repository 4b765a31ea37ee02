"""The real data sets by kind, each split into a training part and a held-out part.

`KINDS[kind][name]()` returns X, Xt, y, yt, and `SETS[name]` is the same function. A set with no
published split takes a seed. Scales and vocabularies come from the training part alone.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler

from benchmarks import texts
from benchmarks.datasets import Data, destinations, diamonds, late_flights, mnist, one_hot, real
from benchmarks.embeddings import minilm
from benchmarks.gene_sets import gene_set

type Split = tuple[Any, Any, NDArray, NDArray]
type Loader = Callable[..., Split]

HELD_OUT = 0.25
NOISE = 0.1  # the share of the training labels that `noisy` shuffles
LATENT_FEATURES = 300
DIGITS_WHITE = 16
LARGE_TABLES = [
    *("contraceptive", "titanic", "segment", "spambase", "banana", "phoneme", "texture"),
    *("optdigits", "satimage", "marketing", "ring", "twonorm", "penbased", "magic"),
]
SMALL_TABLES = ["iris", "wine", "sonar", "heart", "ionosphere", "wdbc", "pima", "vehicle", "vowel"]


def drawn(load: Callable[..., Data], *arguments: Any) -> Loader:
    """Hold out a stratified share of a set."""
    data = cache(partial(load, *arguments))

    def split(seed: int = 0) -> Split:
        X, y = data()
        return tuple(train_test_split(X, y, test_size=HELD_OUT, stratify=y, random_state=seed))

    return split


def published(load: Callable[[texts.Part], texts.Corpus]) -> Loader:
    """Split a corpus as its authors did."""

    def split() -> Split:
        (X, y), (Xt, yt) = load("train"), load("test")
        return X, Xt, y, yt

    return split


def transformed(load: Loader, make_transformer: Callable[[], Any]) -> Loader:
    def split(*seed: int) -> Split:
        X, Xt, y, yt = load(*seed)
        transformer = make_transformer()
        return transformer.fit_transform(X), transformer.transform(Xt), y, yt

    return split


def one_topic(load: Loader, prefix: str) -> Loader:
    """Keep two classes: whether a label starts with `prefix`."""

    def split() -> Split:
        X, Xt, y, yt = load()
        return X, Xt, np.char.startswith(y, prefix), np.char.startswith(yt, prefix)

    return split


def standardised(load: Callable[..., Data], *arguments: Any) -> Loader:
    return transformed(drawn(load, *arguments), StandardScaler)


def tables(*names: str) -> dict[str, Loader]:
    return {name: standardised(partial(real, name, scaled=False)) for name in names}


def noisy(y: NDArray) -> NDArray:
    """Return the labels with a share of them shuffled among themselves."""
    rng = np.random.default_rng(0)
    chosen = rng.choice(y.size, round(NOISE * y.size), replace=False)
    shuffled = y.copy()
    shuffled[chosen] = rng.permutation(y[chosen])
    return shuffled


def _latent_semantics() -> Any:
    svd = TruncatedSVD(LATENT_FEATURES, random_state=0)
    return make_pipeline(TfidfVectorizer(), svd, Normalizer())


def _embedded_queries() -> Data:
    queries, labels = texts.banking77("train")
    return minilm("banking77-train", queries), labels


def _digits() -> Data:
    X, y = real("digits", scaled=False)
    return X / DIGITS_WHITE, y


CORPORA = {
    "R8": published(texts.r8),
    "BANKING77": published(texts.banking77),
    "Ohsumed": drawn(texts.ohsumed),
    "20 Newsgroups": published(texts.newsgroups),
}
WEIGHTINGS = {"counts": partial(CountVectorizer, dtype=np.float64), "tf-idf": TfidfVectorizer}
KINDS: dict[str, dict[str, Loader]] = {
    "Text": {
        f"{name}, {weighting}": transformed(corpus, vectorizer)
        for name, corpus in CORPORA.items()
        for weighting, vectorizer in WEIGHTINGS.items()
    },
    "Text in two classes": {
        f"{name}, {topic} or not": transformed(one_topic(CORPORA[name], topic), TfidfVectorizer)
        for name, topic in (("R8", "earn"), ("BANKING77", "card"), ("20 Newsgroups", "sci"))
    },
    "Embeddings": {
        "BANKING77, MiniLM": drawn(_embedded_queries),
        "BANKING77, LSA": transformed(CORPORA["BANKING77"], _latent_semantics),
    },
    "Images": {"MNIST": drawn(mnist), "digits": drawn(_digits)},
    "Many classes": tables("letter") | {"destinations": standardised(destinations)},
    "Tables of 1,000 rows or more": {
        **tables(*LARGE_TABLES),
        "diamonds": standardised(diamonds),
        "flights": standardised(late_flights),
    },
    "One-hot tables": {
        **{name: drawn(one_hot, name) for name in ("splice", "chess", "mushroom")},
        "flights, one-hot": drawn(partial(late_flights, categorical=True)),
    },
    "Small tables": tables(*SMALL_TABLES),
    "Genes": {name: standardised(gene_set, name) for name in ("golub", "su", "brain", "gordon")},
}
SETS = {name: load for loaders in KINDS.values() for name, load in loaders.items()}
