"""CRDA: compressive regularized discriminant analysis, in one file.

A linear classifier for data with far more features than samples, which picks its
features as it fits. With class means M and pooled covariance S, it computes

    B = (al S + (1 - al) (tr S / p) I)^-1 M,

keeps the K longest rows of B, and gives x the class g with the highest score
``x' b_g - m_g' b_g / 2 + log(prior_g)``. As in R, data are **features x samples**.

>>> X = np.random.default_rng(0).normal(size=(500, 40))
>>> X[7, 20:] += 6
>>> result = crda(X, ["healthy"] * 20 + ["ill"] * 20)
>>> int(result.features[0]), result.predict(X[:, -1]).tolist()
(7, ['ill'])

M. N. Tabassum and E. Ollila, "Compressive Regularized Discriminant Analysis of
High-Dimensional Data with Applications to Microarray Studies", ICASSP (2018).

Part of msvm-crda. Free software under the GNU General Public License, version 3
or later, without any warranty. Needs NumPy and Numba.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property, partial
from itertools import accumulate, groupby, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray

__version__ = "0.1.0"
__all__ = [
    "CRDA0",
    "CRDA0Result",
    "CRDAResult",
    "CRDA_coefmat",
    "Coefficients",
    "Thresholded",
    "crda",
    "crda_regparam",
    "hard_threshold",
]

Array = NDArray[Any]
Selector = str | float

SELECTORS: tuple[Selector, ...] = ("inf", "var", 2, 1)

# Limits
MAX_CLASSES = 1_000
MAX_MAGNITUDE = 1e150  # sums of squares of larger values overflow

# Tolerances
_TIE = 1e-12  # error rates this close are equal, and so are fitted lengths, relative to their size
_CANCELLED = 1e-4  # a fold left with less of the shared variance than this is fitted on its own
_NOISE = 1e-28  # variance within classes below this share of the total is rounding
_UNDERFLOW = 1e-290  # a sum of squares below this has lost digits

# Tuning, which decides speed and memory but not the results
_CACHE_CELLS = 2**13  # power sums of one kind to keep at a time
_SMALL_CELLS = 2**19  # numbers whose memory does not matter
_TILE = 120  # samples to score at a time; a power of two would make rows clash in the cache


# ---- Results ------------------------------------------------------------------------------------


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The coefficients `B` and class means `M` (p x G), and the `al` used, `regparam`."""

    B: Array = field(repr=False)
    M: Array = field(repr=False)
    regparam: float


@dataclass(frozen=True, eq=False)
class Thresholded:
    """`B` with all but `K` rows set to zero, and `Ind`: all row positions, longest first."""

    B: Array = field(repr=False)
    K: int
    Ind: Array = field(repr=False)


@dataclass(frozen=True, eq=False)
class CRDA0Result:
    """A classifier with a given number of features.

    Attributes
    ----------
    yhat : ndarray or None
        The labels predicted for `Xt`.
    B, M : ndarray, (p, G)
        The coefficients, not thresholded, and the class means.
    K : int
        The number of features kept.
    Ind : ndarray, (p,)
        The 0-based positions of all features, best first.
    features : ndarray, (K,)
        ``Ind[:K]``.
    muX : ndarray, (p,)
        What is subtracted from each sample: the training mean, or zeros.
    prior, classes : ndarray, (G,)
        The class probabilities, and the sorted labels.
    feature_names : ndarray or None
        The index of a training DataFrame.
    """

    yhat: Array | None = field(repr=False)
    B: Array = field(repr=False)
    M: Array = field(repr=False)
    K: int
    Ind: Array = field(repr=False)
    muX: Array = field(repr=False)
    prior: Array = field(repr=False)
    classes: Array
    feature_names: Array | None = field(repr=False)

    @property
    def features(self) -> Array:
        """The positions of the features kept, best first."""
        return self.Ind[: self.K]

    def decision_function(self, Xt: ArrayLike) -> Array:
        """Return the scores of `Xt` (features x samples), as samples x classes."""
        return self._scores(_test_table(Xt, len(self.B), self.feature_names))

    def predict(self, Xt: ArrayLike) -> Array:
        """Return the label of each column of `Xt`."""
        return self.classes[self.decision_function(Xt).argmax(axis=1)]

    def predict_proba(self, Xt: ArrayLike) -> Array:
        """Return the softmax of the scores, samples x classes. It is overconfident if p >> n."""
        scores = self.decision_function(Xt)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def _scores(self, Xt: Array) -> Array:
        kept = self.features
        B, centred = self.B[kept], Xt[kept].astype(float, copy=False)
        centred -= self.muX[kept][:, None]
        with np.errstate(all="ignore"):
            scores = centred.T @ B + (
                np.log(self.prior) - np.einsum("jg,jg->g", self.M[kept], B) / 2
            )
        if not np.isfinite(scores).all():
            raise ValueError("Xt has values so large that the scores overflow; rescale it")
        return scores

    def _with_yhat(self, Xt: Array | None) -> Any:
        if Xt is None:
            return self
        return replace(self, yhat=self.classes[self._scores(Xt).argmax(axis=1)])


@dataclass(frozen=True, eq=False)
class CRDAResult(CRDA0Result):
    """A classifier chosen by `crda`: a `CRDA0Result` for the centred data, and its search.

    Attributes
    ----------
    q : str or float
        The selector chosen.
    regparam : float
        The `al` used.
    kgrid : ndarray
        The values of K tried.
    selectors : tuple
        The selectors tried.
    cverr : ndarray or None
        The cross-validated error rates, `kgrid` x `selectors`; None if there was no choice.
    """

    q: Selector
    regparam: float
    kgrid: Array = field(repr=False)
    selectors: tuple[Selector, ...] = field(repr=False)
    cverr: Array | None = field(repr=False)


# ---- Public functions ---------------------------------------------------------------------------


def crda(
    X: ArrayLike,
    y: ArrayLike,
    Xt: ArrayLike | None = None,
    q: Selector = "cv",
    prior: Any = "uniform",
    kgrid: ArrayLike | None = None,
    nK: int = 10,
    nfolds: int = 5,
    centerX: bool = True,
    *,
    folds: ArrayLike | None = None,
    random_state: int = 0,
    al: float | None = None,
) -> CRDAResult:
    """Fit CRDA, choosing the number of features and the selector by cross-validation.

    Parameters
    ----------
    X : array_like, (p, n)
        Training data, features x samples.
    y : array_like, (n,)
        Labels: strings, booleans or whole numbers.
    Xt : array_like, (p, n_test), optional
        Samples to classify.
    q : {"cv", "inf", "var"} or float
        The measure of a row's length (see `hard_threshold`). "cv" tries inf, var, 2 and 1.
    prior : {"uniform", "estimated"}, sequence or mapping
        Class probabilities: equal, the class shares, or positive numbers, in sorted
        class order or keyed by label.
    kgrid : int or sequence of int, optional
        The numbers of features to try. By default a grid that spans 1 to p.
    nK : int
        The number of points in the core of the default grid.
    nfolds : int
        The number of stratified folds. n or more gives leave-one-out.
    centerX : bool
        Subtract each feature's training mean from `X` and from test data.
    folds : array_like, (n,), optional
        A fold id per sample, used in place of `nfolds` and `random_state`.
    random_state : int
        Seeds the shuffle of the folds.
    al : float, optional
        The weight of the sample covariance, in [0, 1). Estimated by default.

    Returns
    -------
    CRDAResult
    """
    names, X, classes, y = _training(X, y)
    p, n = X.shape
    Xt = None if Xt is None else _test_table(Xt, p, names)
    selectors = SELECTORS if isinstance(q, str) and q == "cv" else (_selector(q, "'cv', "),)
    prior, al = _prior(prior, classes, y), _weight(al)
    nK, nfolds = _count("nK", nK, 1), _count("nfolds", nfolds, 2)
    centerX, seed = _flag("centerX", centerX), _count("random_state", random_state, 0)
    given = None if kgrid is None else _given_grid(kgrid, p)
    folds = None if folds is None else _given_folds(folds, n)
    search = given is None or given.size * len(selectors) > 1
    if search and folds is None:
        folds = _stratified_folds(y, min(nfolds, n), seed)

    data = _Data(X, y, classes.size, folds if search else None)
    Bt, regparam = data.fit(al, centerX)
    lengths = _lengths(Bt, selectors)
    grid, core = (given, 1) if given is not None else _default_grid(lengths, nK)
    cverr, row, column = None, 0, 0
    if grid.size * len(selectors) > 1:
        fits = _fit_folds(data, al, centerX)
        cverr = np.mean([_error_rates(fit, prior, grid, selectors) for fit in fits], axis=0)
        row, column = _choose(cverr, grid >= core)
    return CRDAResult(
        yhat=None, B=Bt.T, M=data.class_means(centerX), K=int(grid[row]),
        Ind=_ranking(lengths[column]), muX=data.centre.copy() if centerX else np.zeros(p),
        prior=prior, classes=classes, feature_names=names, q=selectors[column],
        regparam=regparam, kgrid=grid, selectors=selectors, cverr=cverr,
    )._with_yhat(Xt)  # fmt: skip


def CRDA0(
    Xt: ArrayLike | None,
    X: ArrayLike | None,
    y: ArrayLike,
    K: int | None = None,
    q: Selector = "inf",
    prior: Any = None,
    B: Any = None,
    M: Any = None,
    Ind: object = None,
) -> CRDA0Result:
    """Classify `Xt` with K features. Nothing is centred or cross-validated.

    Parameters
    ----------
    Xt, X, y
        As for `crda`. `Xt` may be None, and so may `X` if `B` and `M` are given.
    K, q, Ind
        As for `hard_threshold`.
    prior : optional
        As for `crda`, but the class shares by default.
    B, M : array_like, (p, G), optional
        Both or neither: the results of `CRDA_coefmat`, which then need not be computed.

    Returns
    -------
    CRDA0Result
    """
    if (B is None) != (M is None):
        raise ValueError("B and M must be given together; pass both or neither")
    if B is None and X is None:
        raise ValueError("X can be None only if B and M are given")
    if B is None:
        names, X, classes, y = _training(X, y)
        p = len(X)
    else:
        names, (classes, y) = _names(B if X is None else X), _labels(y)
        B = _matrix("B", B, len(names) if names is not None else None, classes.size)
        M, p = _matrix("M", M, *B.shape), len(B)
    Xt = None if Xt is None else _test_table(Xt, p, names)
    q, K = _selector(q), None if K is None else _count("K", K, 1)
    prior = _prior("estimated" if prior is None else prior, classes, y)
    if B is None:
        B, M, _ = _coefficients(X, y, classes.size, None)
    model = CRDA0Result(None, B, M, *_select(B, K, q, _TIE), np.zeros(p), prior, classes, names)
    return model._with_yhat(Xt)


def CRDA_coefmat(
    X: ArrayLike, y: ArrayLike, al: float | None = None, M: ArrayLike | None = None
) -> Coefficients:
    """Compute the coefficients ``B = Sigma^-1 M``, without centring.

    Parameters
    ----------
    X, y, al
        As for `crda`.
    M : array_like, (p, G), optional
        Used in place of the class means, also as the centres of the residuals.

    Returns
    -------
    Coefficients
    """
    _, X, classes, y = _training(X, y)
    al = _weight(al)
    if M is None:
        return Coefficients(*_coefficients(X, y, classes.size, al))
    M = _matrix("M", M, len(X), classes.size)
    al = crda_regparam(X) if al is None else al
    data = _Data(X, y, classes.size)
    data.replace_means(M)
    return Coefficients(data.fit(al, centred=False)[0].T, M, al)


def hard_threshold(
    B: ArrayLike, K: int | None = None, q: Selector = "inf", Ind: object = None
) -> Thresholded:
    """Keep the K longest rows of `B`, and set the others to zero.

    Parameters
    ----------
    B : array_like, (p, G)
    K : int, optional
        By default, the number of rows longer than the mean length, and at least 1.
    q : {"inf", "var"} or float
        A row's length: its largest absolute value, its variance, or its q-norm (q >= 1).
        Rows of equal length keep their order.
    Ind
        Has no effect, as in R.

    Returns
    -------
    Thresholded
    """
    B, q = _matrix("B", B), _selector(q)
    if q == "var" and B.shape[1] < 2:
        raise ValueError("q='var' needs a B with at least two columns; use another q")
    K, ranking = _select(B, None if K is None else _count("K", K, 1), q, 0.0)
    kept = np.zeros(B.shape)
    _copy_rows(B, ranking[:K], kept)
    return Thresholded(kept, K, ranking)


def crda_regparam(X: ArrayLike, centerX: bool = True) -> float:
    """Estimate `al`, the weight of the sample covariance, by the Ell2-RSCM formula.

    Parameters
    ----------
    X : array_like, (p, n)
        Features x samples, with at least 4 samples.
    centerX : bool
        Subtract each feature's mean first.

    Returns
    -------
    float
        In [0, 1).
    """
    X, centerX = _table("X", X), _flag("centerX", centerX)
    data = _Data(X, np.zeros(X.shape[1], np.intp), 1, about_mean=centerX)
    if not centerX:
        data.Y[: data.n] += data.class_means(centred=False).T
    scatter = data.gram[: data.n, : data.n]
    return _ell2_weight(len(X), data.n, [scatter], scatter.trace(), data.g2[-1])


def _coefficients(X: Any, y: Array, G: int, al: float | None) -> tuple[Array, Array, float]:
    data = _Data(X, y, G)
    Bt, al = data.fit(al, centred=False)
    return Bt.T, data.class_means(centred=False), al


# ---- Ranking features ---------------------------------------------------------------------------


def _select(B: Array, K: int | None, q: Selector, tie: float) -> tuple[int, Array]:
    lengths = _lengths(np.ascontiguousarray(B.T), (q,))[0]
    return _default_K(lengths) if K is None else min(K, len(B)), _ranking(lengths, tie)


def _lengths(Bt: Array, selectors: tuple[Selector, ...]) -> Array:
    """Given B', return its rows' lengths up to a factor, for one selector or all `SELECTORS`."""
    q = selectors[0]
    if q not in SELECTORS:
        sizes = np.sort(np.abs(Bt), axis=0)  # sorted, so that the same entries give the same sum
        shares = np.divide(sizes, sizes[-1], out=np.zeros_like(sizes), where=sizes[-1] > 0)
        return sizes[-1:] * (shares**q).sum(axis=0) ** (1 / float(q))
    lengths = np.zeros((5, Bt.shape[1]))
    _row_lengths(Bt, lengths)
    return lengths[SELECTORS.index(q) :][: len(selectors)]


def _default_K(lengths: Array) -> int:
    excess = lengths - lengths.min()  # so that equal lengths do not exceed their rounded mean
    return max(1, int(np.count_nonzero(excess > excess.sum() / excess.size)))


def _ranking(lengths: Array, tie: float = _TIE) -> Array:
    """Order features from longest to shortest, with lengths that tie in their given order.

    Discrete data and duplicates give many equal lengths, which rounding must not reorder.
    """
    order = (-lengths).argsort()  # many times faster than a stable sort, but ties need mending
    ranked = lengths[order]
    drops = ranked[1:] < ranked[:-1] * (1 - tie)
    if np.count_nonzero(drops) == drops.size:
        return order
    run = np.concatenate([[0], drops.cumsum()]) * order.size
    return np.sort(run + order) - run


# ---- Cross-validation ---------------------------------------------------------------------------


def _stratified_folds(y: Array, count: int, seed: int) -> Array:
    """Shuffle each class, and deal all the samples out to the folds in turn."""
    shuffled = np.random.default_rng(seed).permutation(y.size)
    folds = np.empty_like(y)
    folds[shuffled[np.argsort(y[shuffled], kind="stable")]] = np.arange(y.size) % count
    return folds


def _default_grid(lengths: Array, nK: int) -> tuple[Array, int]:
    """Return the grid of K, and the start of its core, which is the R package's grid."""
    p = lengths.shape[1]
    core = np.geomspace(p / 20, min(map(_default_K, lengths)), nK).round().clip(1, p).astype(int)
    start = int(core.min())
    below = (2**power for power in range((start - 1).bit_length()))
    return np.array(sorted({*below, *core.tolist(), p})), start


def _fit_folds(data: "_Data", al: float | None, centred: bool) -> Iterator["_Fit"]:
    """Fit without each fold in turn. Several folds share each pass over the data."""
    room = max(data.n // 4, _SMALL_CELLS // len(data.X))  # for rows of results, beside X's n
    count, batch = len(data.bounds) - 1, 1 + room // (2 * data.counts.size)
    for first in range(0, count, batch):
        try:
            fits = [data.part(f).fit(al, centred) for f in range(first, min(first + batch, count))]
        except ValueError as error:
            raise ValueError(
                f"A cross-validation fold cannot be fitted ({error}). To skip cross-validation, "
                "pass one K (as kgrid) and one q."
            ) from error
        for source, group in groupby(fits, lambda fit: fit.data):
            alike = list(group)
            tables = source.to_features([part for fit in alike for part in (fit.B, fit.midpoints)])
            for fit in alike:
                yield fit._replace(B=next(tables), midpoints=next(tables))


def _error_rates(fit: "_Fit", prior: Array, grid: Array, selectors: tuple[Selector, ...]) -> Array:
    """Return the error rates on the samples that a fit held out, grid x selectors."""
    (G, p), start, stop = fit.B.shape, fit.held.start, fit.held.stop
    batch = min(stop - start, _TILE)
    terms, x, tables = np.empty((p, G, 2)), np.empty((p, batch)), np.empty((2, G, batch))
    _by_feature(fit.B, fit.midpoints, terms)
    rankings = np.array([_ranking(row) for row in _lengths(fit.B, selectors)]).view(np.uintp)
    model = terms, np.log(prior[fit.classes]), fit.classes, rankings
    errors = np.zeros((len(selectors), grid.size))
    for first in range(start, stop, batch):
        y = fit.data.y[first : min(stop, first + batch)]
        _restore(fit.data.Y, first, y + len(fit.data.y), x)
        _count_errors(x, y, model, grid, tables, errors)
    return errors.T / (stop - start)


def _choose(cverr: Array, in_core: Array) -> tuple[int, int]:
    """Pick the cell of least error: the smallest K from the core up, then the best selector."""
    best = cverr <= cverr.min() + _TIE
    rows = np.flatnonzero(best.any(axis=1))
    row = next((row for row in rows if in_core[row]), rows[-1])
    means = np.where(best[row], cverr.mean(axis=0), np.inf)
    return int(row), int(np.argmax(means <= means.min() + _TIE))


# ---- Fitting, from one Gram matrix --------------------------------------------------------------


class _Fit(NamedTuple):
    """A classifier whose score for class g is ``(x - centre - midpoint_g)' b_g + log(prior_g)``."""

    B: Array
    midpoints: Array
    al: float
    classes: Array
    data: "_Data"
    held: slice


class _Data:
    """All that the fits need from X, gathered in one pass and one matrix product.

    The rows of `Y` are the samples less their class means, sorted by fold; the class `means`
    less the `centre`; and the centre. Kept apart, the three cannot swamp each other's digits.
    With `spare_last`, the last fold has no part in the means or the Gram matrix.
    """

    def __init__(
        self, X: Array, y: Array, G: int, folds: Array | None = None, *,
        about_mean: bool = True, spare_last: bool = False,
    ) -> None:  # fmt: skip
        p, n = X.shape
        folds = np.zeros(n, np.intp) if folds is None else folds
        self.X, self.order = X, folds.argsort(kind="stable")
        self.y, self.bounds = y[self.order], np.concatenate([[0], np.bincount(folds).cumsum()])
        fitted = self.bounds[: -1 if spare_last else None]
        self.n, self.wide = int(fitted[-1]), p > n
        self.counts = np.bincount(self.y[: self.n], minlength=G)
        self.Y = np.empty((n + G + 1, p))
        self.means, self.centre = self.Y[n:-1], self.Y[-1]
        self.means[:] = 0
        places = np.empty_like(self.order)
        places[self.order] = np.arange(n)
        step = min(p, max(16, min(4 * _TILE, _CACHE_CELLS // fitted.size)))
        g2 = np.zeros((fitted.size, step))
        for start in range(0, p, step):  # a few features at a time, while they are in the cache
            stop = min(start + step, p)
            self.Y[places, start:stop] = X[start:stop].T
            work = np.zeros((3, fitted.size, 4, stop - start))
            _add_kurtoses(self.Y, start, fitted, about_mean, work, g2)
            _split_means(self.Y, start, stop, self.y, self.counts, self.n)
        self.g2 = g2.sum(axis=1) / p  # the mean kurtosis without each fold, and last with all
        self.between = float(self.counts @ np.einsum("gj,gj->g", self.means, self.means))

    def class_means(self, centred: bool) -> Array:
        return (self.means + (0.0 if centred else self.centre)).T

    def replace_means(self, M: Array) -> None:
        self.Y[: self.n] += (self.class_means(centred=False) - M).T[self.y]
        self.means[:], self.centre[:] = M.T, 0

    @cached_property
    def gram(self) -> Array:
        """Y Y' for wide data; for tall data, the residuals' p x p scatter."""
        factor = self.Y if self.wide else self.Y[: self.n].T
        return factor @ factor.T

    @cached_property
    def columns(self) -> Array:
        """The rows of Y as vectors in the fits' coordinates: for wide data, weights on Y."""
        return np.eye(len(self.Y)) if self.wide else self.Y.T

    def to_features(self, matrices: list[Array]) -> Iterator[Array]:
        """Convert matrices from the fits' coordinates, and transpose them: classes x features."""
        rows = np.concatenate(matrices, axis=1).T
        rows = rows @ self.Y if self.wide else np.ascontiguousarray(rows)
        ends = accumulate((matrix.shape[1] for matrix in matrices), initial=0)
        return (rows[start:stop] for start, stop in pairwise(ends))

    def fit(self, al: float | None, centred: bool) -> tuple[Array, float]:
        """Return B' and al for all the samples."""
        fit = self.part(None).fit(al, centred)
        Bt = next(self.to_features([fit.B]))
        first: dict[bytes, int] = {}  # classes with the same mean must tie, whatever the rounding
        return Bt[[first.setdefault(m.tobytes(), g) for g, m in enumerate(self.means)]], fit.al

    def part(self, fold: int | None) -> "_Part":
        """Return the statistics of the samples outside a fold (None: of all)."""
        if fold is None:
            return _Part(self, slice(0, 0), self.g2[-1])
        held = slice(self.bounds[fold], self.bounds[fold + 1])
        part = _Part(self, held, self.g2[fold])
        loses_class = part.classes.size < self.counts.size
        shared = self.gram.diagonal()[: self.n].sum() + loses_class * self.between
        if part.within > _CANCELLED * shared:
            return part
        # The fold held nearly all the variance, so taking it out cost too many digits.
        y, is_held = np.empty_like(self.y), np.zeros_like(self.y)
        y[self.order], is_held[self.order[held]] = self.y, 1
        part = _Data(self.X, y, self.counts.size, is_held, spare_last=True).part(None)
        part.held = slice(part.data.n, y.size)
        return part


class _Part:
    """The means and scatter of the samples that are not `held`, from those of the whole.

    `scatter` is the smaller of the two Gram matrices of the residuals, and `within` its trace.
    """

    def __init__(self, data: _Data, held: slice, g2: float) -> None:
        self.data, self.held, self.g2 = data, held, g2
        member = data.y[held, None] == np.arange(data.counts.size)
        counts = data.counts - member.sum(axis=0)
        self.classes = counts.nonzero()[0]
        self.counts, self.n = counts[self.classes], int(counts.sum())
        # Residuals sum to zero in each class, so those held out tell how far its mean drifts.
        out = data.columns[:, held]
        drift = out @ (member / -np.maximum(counts, 1))
        self.means = (data.columns[:, data.y.size : -1] + drift)[:, self.classes]
        self.mean = self.means @ (self.counts[:, None] / self.n)
        if data.wide:
            kept = np.concatenate([np.arange(held.start), np.arange(held.stop, data.n)])
            self.residuals = kept, data.y[kept], drift
            self.cross = data.gram[kept] - (drift.T @ data.gram)[data.y[kept]]  # residuals' Y
            self.scatter = self.cross.take(kept, 1) - (self.cross @ drift).take(data.y[kept], 1)
        else:
            self.scatter = data.gram - out @ out.T - (drift * counts) @ drift.T
        self.within = float(self.scatter.trace())

    def regparam(self) -> float:
        """Estimate al from the total scatter: that within classes plus that between them."""
        spread = (self.means - self.mean) * np.sqrt(self.counts)
        if self.data.wide:
            cross = self.cross @ spread
            blocks = [self.scatter, spread.T @ self.data.gram @ spread, cross * math.sqrt(2)]
            trace = self.within + blocks[1].trace()
        else:
            blocks = [self.scatter + spread @ spread.T]
            trace = blocks[0].trace()
        return _ell2_weight(len(self.data.X), self.n, blocks, trace, self.g2)

    def fit(self, al: float | None, centred: bool) -> _Fit:
        data, p, G = self.data, len(self.data.X), self.classes.size
        if G < 2:
            raise ValueError("its training part has only one class")
        al = self.regparam() if al is None else al
        if not self.within > max(_UNDERFLOW, _NOISE * data.between):
            raise ValueError("X has no variance within classes, or too little to square")
        if 1 - al < p * math.ulp(1.0):
            raise ValueError(f"al = {al} is too near 1 for {p} features; lower it")
        eta = (1 - al) * self.within / (self.n * p)
        origin = self.mean if centred else -data.columns[:, -1:]
        M = self.means - origin
        Sigma = self.scatter * (al / self.n / eta)  # over eta
        Sigma.flat[:: len(Sigma) + 1] += 1
        if data.wide:  # Woodbury: eta B = M - residuals z, where z solves an n x n system
            kept, y, drift = self.residuals
            z = np.linalg.solve(Sigma, self.cross @ M * (al / self.n / eta))
            B = M + drift.take(y, 1) @ z
            B[kept] -= z
        else:
            B = np.linalg.solve(Sigma, M)
        return _Fit(B / eta, origin + M / 2, al, self.classes, data, self.held)


def _ell2_weight(p: int, n: int, blocks: list[Array], trace: float, g2: float) -> float:
    """Return al, given the scatter's entries in blocks, its trace and the mean excess kurtosis."""
    if n < 4:
        raise ValueError(f"X has {n} samples, but estimating al needs at least 4; pass al")
    if not trace > _UNDERFLOW:
        raise ValueError("X has no variance, or too little to square; check or rescale it")
    concentration = float(sum(np.vdot(unit, unit) for unit in (block / trace for block in blocks)))
    kurtosis = (n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * float(g2) + 6)
    kappa = max(kurtosis / 3, -2 / (p + 2) * 39 / 40)  # just inside the elliptical lower bound
    tau2 = kappa / n
    tau1 = 1 / (n - 1) + tau2
    a = tau1 / (1 + tau2)
    b = (1 + tau2) / (1 + tau1 * (1 - 2 * tau1) + tau2 * (2 + tau1 + tau2))
    sphericity = b * p * (concentration - a)
    excess = min(p - 1, sphericity - 1)
    return excess / (excess + (sphericity + p) * tau1 + sphericity * tau2) if excess > 0 else 0.0


# ---- Kernels ------------------------------------------------------------------------------------


def _kernel(function: Callable[..., Any]) -> Any:
    """Compile a function, and cache it on disk where that is possible."""
    # The cache is only good for the import name that wrote it, so file it under that name.
    function.__qualname__ = f"{__name__}.{function.__name__}"
    jit = partial(numba.njit, nogil=True, error_model="numpy")
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # no writable folder
        return jit()(function)


@_kernel
def _row_lengths(Bt: Array, lengths: Array) -> None:
    """Add up the lengths of B's rows by `SELECTORS`, each kind times a factor of its own.

    `lengths` starts at zero and has a fifth row, for the scaled rows' sums.
    """
    (G, p), largest = Bt.shape, _UNDERFLOW
    for g in range(G):
        for j in range(p):
            lengths[0, j] = max(lengths[0, j], abs(Bt[g, j]))
    for j in range(p):
        if lengths[0, j] > largest:
            largest = lengths[0, j]
    unit = math.ldexp(1.0, -math.frexp(largest)[1])  # an exact scaling that keeps squares in range
    for g in range(G):
        for j in range(p):
            lengths[2, j] += (unit * Bt[g, j]) ** 2
            lengths[3, j] += abs(unit * Bt[g, j])
            lengths[4, j] += unit * Bt[g, j]
    for g in range(G):
        for j in range(p):  # with no division, exact ties stay ties
            lengths[1, j] += (G * (unit * Bt[g, j]) - lengths[4, j]) ** 2
    for j in range(p):
        lengths[2, j] = math.sqrt(lengths[2, j])


@_kernel
def _copy_rows(B: Array, rows: Array, out: Array) -> None:
    for j in rows:
        for g in range(B.shape[1]):
            out[j, g] = B[j, g]


@_kernel
def _split_means(Y: Array, start: int, stop: int, y: Array, counts: Array, fitted: int) -> None:
    """Turn the samples in Y[:, start:stop] into residuals, class means and centre; see `_Data`."""
    n, features, centre = len(y), range(stop - start), Y[-1, start:]
    for j in features:  # measured from one of its values, a constant feature is exactly zero
        centre[j] = Y[0, start + j]
    for i in range(fitted):
        row, mean = Y[i, start:], Y[n + y[i], start:]
        for j in features:
            mean[j] += row[j] - centre[j]
    for g in range(len(counts)):
        mean = Y[n + g, start:]
        for j in features:
            mean[j] /= max(counts[g], 1)
    for i in range(n):
        row, mean = Y[i, start:], Y[n + y[i], start:]
        for j in features:
            row[j] = (row[j] - centre[j]) - mean[j]
    for j in range(start, stop):
        overall = 0.0
        for g in range(len(counts)):
            overall += counts[g] * Y[n + g, j]
        for g in range(len(counts)):
            Y[n + g, j] -= overall / fitted
        Y[-1, j] += overall / fitted


@_kernel
def _add(A: Array, B: Array, out: Array) -> None:
    for k in range(len(A)):
        for j in range(A.shape[1]):
            out[k, j] = A[k, j] + B[k, j]


@_kernel
def _add_kurtoses(
    Y: Array, start: int, bounds: Array, about_mean: bool, work: Array, g2: Array
) -> None:
    """Add the excess kurtoses of some features, without each fold to g2[fold], and whole to g2[-1].

    Powers are summed about a value that is not held out, and sums are only ever added to each
    other. So neither an outlier in a fold nor a constant remainder leaves rounding behind.
    `work` is zero, and 3 x (folds + 1) x 4 x features.
    """
    folds, n, size = len(bounds) - 1, bounds[-1], work.shape[3]
    own, before, rest = work[0], work[1], work[2]
    origin, unit = own[folds, 0], own[folds, 1]
    reference = Y[0, start:] if about_mean else origin
    for i in range(n):
        row = Y[i, start:]
        for j in range(size):
            unit[j] = max(unit[j], abs(row[j] - reference[j]))
    for j in range(size):
        unit[j] = 1 / (unit[j] + _UNDERFLOW)  # keeps fourth powers in range
    for f in range(folds + 1):
        if f < folds:
            sums, first, last = own[f], bounds[f], bounds[f + 1]
        else:  # the reference lies in the first fold, so the rest of that one needs another
            sums, first, last, reference = rest[0], bounds[1], n, Y[n - 1, start:]
        for i in range(first, last):
            row = Y[i, start:]
            for j in range(size):
                d = (row[j] - reference[j]) * unit[j]
                sums[0, j] += d
                sums[1, j] += d * d
                sums[2, j] += d * d * d
                sums[3, j] += (d * d) * (d * d)
    for f in range(folds):
        _add(before[f], own[f], before[f + 1])
    for f in range(folds - 2, 0, -1):
        _add(rest[f + 1], own[f + 1], rest[f])
    for f in range(0 if folds > 1 else 1, folds + 1):
        count = n - (bounds[f + 1] - bounds[f] if f < folds else 0)
        for j in range(size):
            s1, s2 = before[f, 0, j] + rest[f, 0, j], before[f, 1, j] + rest[f, 1, j]
            s3, s4 = before[f, 2, j] + rest[f, 2, j], before[f, 3, j] + rest[f, 3, j]
            mean = s1 * (about_mean / count)
            squared = (s2 - mean * s1) ** 2
            fourth = s4 - mean * (4 * s3 - mean * (6 * s2 - 3 * mean * s1))
            g2[f, j] += count * fourth / squared - 3 if squared > 0 else 0.0


@_kernel
def _by_feature(Bt: Array, midpoints: Array, terms: Array) -> None:
    """Lay out what each feature adds to the scores, x * terms[j, g, 0] - terms[j, g, 1]."""
    for j in range(len(terms)):
        for g in range(len(Bt)):
            terms[j, g, 0], terms[j, g, 1] = Bt[g, j], Bt[g, j] * midpoints[g, j]


@_kernel
def _restore(Y: Array, first: int, means: Array, x: Array) -> None:
    """Add the rows `means` of Y to the residuals from row `first` on, into the columns of x."""
    for start in range(0, len(x), 64):  # so that both layouts stay in the cache
        for i in range(len(means)):
            residual, mean = np.uintp(first + i), np.uintp(means[i])
            for j in range(np.uintp(start), np.uintp(min(start + 64, len(x)))):
                x[j, i] = Y[residual, j] + Y[mean, j]


@_kernel
def _count_errors(
    x: Array, y: Array, model: tuple[Array, ...], grid: Array, tables: Array, errors: Array
) -> None:
    """Count the columns of x that the first K features misclassify, for each ranking and K.

    The scores are running sums down the ranking, four features at a time.
    """
    (terms, log_prior, classes, rankings), samples = model, range(len(y))
    scores, top, best = tables[0], tables[1, 0], tables[1, 1]
    for r in range(len(rankings)):
        for g in range(len(scores)):
            for i in samples:
                scores[g, i] = log_prior[g]
        for row in range(len(grid)):
            last = grid[row] - 1
            if r and grid[row] == len(x):  # with every feature kept, the rankings agree
                errors[r, row] = errors[0, row]
                break
            for k in range(grid[row - 1] if row else 0, last + 1, 4):
                # Past the last feature, it is repeated with a weight of zero.
                a, b = rankings[r, k], rankings[r, min(k + 1, last)]
                c, d = rankings[r, min(k + 2, last)], rankings[r, min(k + 3, last)]
                wb, wc, wd = k + 1 <= last, k + 2 <= last, k + 3 <= last
                for g in range(len(scores)):
                    A, B = terms[a, g, 0], wb * terms[b, g, 0]
                    C, D = wc * terms[c, g, 0], wd * terms[d, g, 0]
                    offset = terms[a, g, 1] + wb * terms[b, g, 1]
                    offset += wc * terms[c, g, 1] + wd * terms[d, g, 1]
                    for i in samples:
                        scores[g, i] += (
                            A * x[a, i] + B * x[b, i] + C * x[c, i] + D * x[d, i] - offset
                        )
            for i in samples:
                top[i], best[i] = scores[0, i], classes[0]
            for g in range(1, len(scores)):
                label = float(classes[g])
                for i in samples:
                    # Labels rise, so this takes the new leader's without a branch, and vectorises.
                    best[i] = max(best[i], label * (scores[g, i] > top[i]))
                    top[i] = max(top[i], scores[g, i])
            wrong = 0
            for i in samples:
                wrong += best[i] != y[i]
            errors[r, row] += wrong


# ---- Input checks -------------------------------------------------------------------------------


def _array(name: str, value: Any) -> Array:
    """Convert to an array, refusing missing entries that the conversion would hide."""
    if type(value) is np.ndarray and value.dtype.kind not in "OT":
        return value
    if hasattr(value, "toarray"):
        raise TypeError(f"{name} is sparse, but must be a dense array; pass {name}.toarray()")
    try:
        masked = np.ma.array(value, copy=False)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, with rows of one length") from error
    array = np.asarray(masked)
    if array.dtype.kind in ("T" if isinstance(value, np.ndarray) else "US"):
        array = np.array(value, dtype=object)  # NumPy spells ["a", nan] as ["a", "nan"]
    kinds = set(map(type, array.flat)) if array.dtype == object else set()
    if np.ma.is_masked(masked) or {k.__name__ for k in kinds} & {"NoneType", "NAType", "NaTType"}:
        raise ValueError(f"{name} has missing values; drop or impute them")
    if kinds and all(issubclass(kind, Real | np.bool_ | Decimal) for kind in kinds):
        array = np.array(array.tolist())
        return array.astype(float) if array.dtype == object else array
    if kinds and not any(all(issubclass(kind, text) for kind in kinds) for text in (str, bytes)):
        if any(isinstance(entry, Real) and entry != entry for entry in array.flat):
            raise ValueError(f"{name} has missing values (NaN); drop or impute them")
        found = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"{name} holds entries of type {found}; convert them to one plain type")
    return array


def _real(name: str, value: Any) -> Array:
    array = _array(name, value)
    if array.dtype.kind not in "biuf" and array.size:
        raise TypeError(f"{name} must hold real numbers, not text, dates or complex numbers")
    return array if array.size else np.empty(array.shape)


def _numbers(name: str, value: Any) -> Array:
    """Convert to an array of real numbers whose squares can be summed."""
    array = _real(name, value)
    if array.dtype.kind != "f" or (array.size <= 10_000 and float(np.vdot(array, array)) < 1e300):
        return array  # the quickest check, up to the size at which it would wake BLAS's threads
    if not -MAX_MAGNITUDE <= float(array.min()) <= float(array.max()) <= MAX_MAGNITUDE:
        if np.isfinite(array).all():
            raise ValueError(
                f"{name} has values beyond {MAX_MAGNITUDE:g}, whose squares overflow; rescale it"
            )
        raise ValueError(f"{name} has values that are missing or not finite; drop or impute them")
    return array


def _flat(name: str, array: Array, size: int | None = None) -> Array:
    if array.ndim > 1 and array.size not in (0, max(array.shape)):
        hint = " (for one-hot labels, take the argmax over the classes)" * (name == "y")
        raise ValueError(f"{name} must be a vector, but has shape {array.shape}{hint}")
    if size is not None and array.size != size:
        raise ValueError(f"{name} has {array.size} entries, but {size} are needed")
    return array.ravel()


def _vector(name: str, value: Any, size: int | None = None) -> Array:
    return _flat(name, _numbers(name, value), size).astype(float)


def _scalar(name: str, value: Any, allowed: Callable[[float], bool], rule: str) -> float:
    if value is None:
        raise TypeError(f"{name} must be {rule}, not None")
    number = value if isinstance(value, float | int) else _flat(name, _real(name, value), 1).item()
    if not (abs(number) <= MAX_MAGNITUDE and allowed(float(number))):
        raise ValueError(f"{name} must be {rule}, not {number}")
    return float(number)


def _count(name: str, value: Any, least: int) -> int:
    rule = f"a whole number from {least} up"
    return int(_scalar(name, value, lambda x: x >= least and x.is_integer(), rule))


def _labels(y: Any) -> tuple[Array, Array]:
    """Return the sorted classes, and each label's position among them."""
    y = _flat("y", _array("y", y))
    if y.size == 0:
        raise ValueError("y is empty; there are no samples")
    if y.dtype.kind not in "biuOUS" and (_numbers("y", y) % 1).any():
        raise ValueError("y has fractions, like a regression target; pass class labels")
    classes = np.unique(y)
    if classes.size > MAX_CLASSES:
        raise ValueError(
            f"y has {classes.size} classes, but the limit is {MAX_CLASSES}; are they sample ids?"
        )
    if classes.size < 2:
        raise ValueError(f"y has only one class ({classes[0]}); at least two are needed")
    return classes, classes.searchsorted(y)


def _flag(name: str, value: Any) -> bool:
    return bool(_scalar(name, value, lambda x: x in (0, 1), "True or False"))


def _weight(al: Any) -> float | None:
    return None if al is None else _scalar("al", al, lambda x: 0 <= x < 1, "in [0, 1)")


def _selector(q: Any, more: str = "") -> Selector:
    rule = f"{more}'inf', 'var' or a number >= 1"
    if isinstance(q, str):
        if q not in SELECTORS:
            raise ValueError(f"q must be {rule}, not {q!r}")
        return q
    if q is not None and _flat("q", _real("q", q), 1)[0] == math.inf:
        return "inf"
    q = _scalar("q", q, lambda x: x >= 1, rule)
    return int(q) if q in SELECTORS else q


def _prior(prior: Any, classes: Array, y: Array) -> Array:
    rule = "prior must be 'uniform', 'estimated', or one positive number per class"
    if isinstance(prior, str) or prior is None:
        if prior not in ("uniform", "estimated"):
            raise ValueError(f"{rule}, not {prior!r}")
        prior = np.ones(classes.size) if prior == "uniform" else np.bincount(y)
    elif hasattr(prior, "items"):
        given = dict(prior.items())
        prior = [given.pop(label, 0) for label in classes.tolist()]
        if any(given.values()) or not all(_vector("prior", prior)):  # unused levels may count 0
            raise ValueError(f"{rule}, keyed by exactly the {classes.size} labels {classes}")
    prior = _vector("prior", prior, classes.size)
    if not (prior.min() > 0 and (shares := prior / prior.sum()).all()):
        raise ValueError(f"{rule}, but holds {prior.min()}")
    return shares


def _given_grid(kgrid: Any, p: int) -> Array:
    grid = _vector("kgrid", kgrid)
    if not grid.size or grid.min() < 1 or (grid % 1).any():
        raise ValueError("kgrid, the values of K, must hold one or more whole numbers from 1 up")
    return np.unique(grid.clip(1, p)).astype(int)


def _given_folds(folds: Any, n: int) -> Array:
    folds = _flat("folds", _array("folds", folds), n)
    ids = folds if folds.dtype.kind in "OUS" else _numbers("folds", folds)
    ids, folds = np.unique(ids, return_inverse=True)
    if ids.size < 2:
        raise ValueError("folds must hold at least two different fold ids")
    return folds


def _names(X: Any) -> Array | None:
    """Return the index of a DataFrame or Series."""
    return np.fromiter(X.index, object) if hasattr(X, "axes") else None


def _table(name: str, X: Any) -> Array:
    X = _numbers(name, X)
    if X.ndim != 2 or not X.size:
        raise ValueError(
            f"{name} must be 2-D, features x samples, and not empty, but has shape {X.shape}"
        )
    return X


def _training(X: Any, y: Any) -> tuple[Array | None, Array, Array, Array]:
    """Return the feature names, X, the classes and the labels' positions among them."""
    names, X, (classes, y) = _names(X), _table("X", X), _labels(y)
    if X.shape[1] != y.size:
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}; X must be features x samples, "
            "with a column per label (pass X.T if it is the other way round)"
        )
    return names, X, classes, y


def _test_table(Xt: Any, p: int, expected: Any) -> Array:
    names, Xt = None if expected is None else _names(Xt), _numbers("Xt", Xt)
    Xt = Xt.reshape((-1, 1) if Xt.size else (p, 0)) if Xt.ndim < 2 else Xt
    if Xt.shape[:-1] != (p,):
        raise ValueError(
            f"Xt has shape {Xt.shape}, but the model has {p} features; "
            "Xt must be features x samples (pass Xt.T if it is the other way round)"
        )
    for found, wanted in zip(names, expected, strict=True) if names is not None else ():
        if str(found) != str(wanted):  # as text, since a missing name equals nothing
            raise ValueError(
                f"Xt has feature {found!r} where the training data had {wanted!r}; "
                "pass the same features in the same order"
            )
    return Xt


def _matrix(name: str, B: Any, p: int | None = None, G: int | None = None) -> Array:
    """Return a copy of a features x classes matrix."""
    B = _numbers(name, B)
    if B.ndim != 2 or not B.size or B.shape != (p or len(B), G or B.shape[1]):
        raise ValueError(
            f"{name} has shape {B.shape}, but must be features x classes, ({p or 'p'}, {G or 'G'})"
        )
    return np.array(B, float, order="C")
