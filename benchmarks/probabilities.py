"""The log loss of `MSVMClassifier(probability=True)`, beside a tuned logistic regression."""

from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import accuracy_score, log_loss

from benchmarks.comparison import Accuracy, Loss, Speed, summarised
from benchmarks.measure import ms, race, size, table
from benchmarks.splits import SETS
from msvm_crda_extras import MSVMClassifier

NAMES = [
    *("R8, tf-idf", "BANKING77, MiniLM", "digits", "splice"),
    *("segment", "satimage", "spambase", "vehicle"),
]
CS = np.geomspace(1e-2, 1e3, 11)
FOLDS = 3
MOST_ITERATIONS = 1_000


def compare(name: str) -> list[object]:
    X, Xt, y, yt = SETS[name]()
    models = (
        MSVMClassifier(probability=True, n_threads=1),
        LogisticRegressionCV(Cs=CS, cv=FOLDS, scoring="neg_log_loss", max_iter=MOST_ITERATIONS),
    )
    speed = Speed(*race(*(partial(model.fit, X, y) for model in models)))
    loss = Loss(*(log_loss(yt, model.predict_proba(Xt)) for model in models))
    accuracy = Accuracy(*(accuracy_score(yt, model.predict(Xt)) for model in models))
    return [name, size((X, y)), ms(speed.ours), speed, loss, accuracy]


def probabilities() -> None:
    title = "MSVMClassifier(probability=True) beside LogisticRegressionCV"
    table(title, "data", "n x m, K", "our time", "ratio", "log loss, ours / its", "accuracy")
    summarised("All", map(compare, NAMES))
