"""`MSVMClassifier(kernel="rbf")` beside `SVC()`."""

from functools import partial

from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

from benchmarks.comparison import Accuracy, Speed, summarised
from benchmarks.measure import ms, race, row, size, table
from benchmarks.own_process import fit_alone
from benchmarks.splits import SETS, Split
from msvm_crda_extras import MSVMClassifier

NAMES = [
    *("vehicle", "segment", "spambase", "banana", "phoneme", "MNIST", "texture", "optdigits"),
    *("satimage", "ring", "penbased", "magic", "letter", "R8, tf-idf"),
]
BATCH = 2_000
LARGE = 100_000
LARGE_HELD_OUT = 5_000


def split(name: str, n: int, held_out: int = BATCH) -> Split:
    """Return a set with at most so many training and held-out samples."""
    X, Xt, y, yt = SETS[name]()
    return X[:n], Xt[:held_out], y[:n], yt[:held_out]


def compare(name: str) -> list[object]:
    X, Xt, y, yt = SETS[name]()
    models = MSVMClassifier(kernel="rbf", n_threads=1), SVC()
    fit = Speed(*race(*(partial(model.fit, X, y) for model in models)))
    with threadpool_limits(2):
        (on_two,) = race(partial(MSVMClassifier(kernel="rbf", n_threads=2).fit, X, y))
    batch, one_row = (
        Speed(*race(*(partial(model.predict, Xt[:rows]) for model in models)))
        for rows in (BATCH, 1)
    )
    accuracy = Accuracy(*(model.score(Xt, yt) for model in models))
    speeds = fit, Speed(on_two, fit.theirs), batch, one_row
    return [name, size((X, y)), ms(fit.ours), *speeds, accuracy]


def kernels() -> None:
    columns = "our fit", "fit", "on two cores", "predict a batch", "one row", "accuracy, ours / its"
    table('MSVMClassifier(kernel="rbf") beside SVC()', "data", "n x m, K", *columns)
    summarised("All", map(compare, NAMES))


def large_kernel() -> None:
    X, Xt, y, yt = split("flights", LARGE, LARGE_HELD_OUT)
    columns = "fit", "support vectors", "the process's peak memory", "accuracy"
    table(f"The rbf kernel on flights, {size((X, y))}", "model", *columns)
    for unfitted in MSVMClassifier(kernel="rbf", n_threads=1), SVC():
        model, seconds, peak = fit_alone(unfitted, X, y)
        cells = f"{model.support_.size:,}", f"{peak / 1e6:,.0f} MB", f"{model.score(Xt, yt):.1%}"
        row(type(model).__name__, ms(seconds), *cells)
