"""CRDA: compressive regularized discriminant analysis, in one file.

A linear classifier for data with far more features than samples, which picks its
features as it fits. With class means M and pooled covariance S, it computes

    B = (al S + (1 - al) (tr S / p) I)^-1 M,

keeps the K longest rows of B, and gives x the class g with the highest score
``x' b_g - m_g' b_g / 2 + log(prior_g)``. As in R, data are **features x samples**:
p features, n samples and G classes.

>>> X = np.random.default_rng(0).normal(size=(500, 40))
>>> X[7, 20:] += 6
>>> result = crda(X, ["healthy"] * 20 + ["ill"] * 20)
>>> int(result.features[0]), result.predict(X[:, -1]).tolist()
(7, ['ill'])

To check the code against the paper, read the section "The paper's method". The sections
after it choose K, calibrate the probabilities, and let the folds share their work.

M. N. Tabassum and E. Ollila, "Compressive Regularized Discriminant Analysis of
High-Dimensional Data with Applications to Microarray Studies", ICASSP (2018).

Part of msvm-crda. Free software under the GNU General Public License, version 3
or later, without any warranty. Needs NumPy, SciPy and Numba.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from decimal import Decimal
from functools import cached_property
from itertools import groupby, pairwise
from numbers import Real
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.sigutils import normalize_signature
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.2.0"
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

# Limits, within which a fit needs less than 16 GB
MAX_CLASSES = 1_000
MAX_ENTRIES = 200_000_000  # features x samples, and the held-out scores of a search
MAX_COEFFICIENTS = 10_000_000  # features x classes
MAX_SHORTER_SIDE = 8_000  # the lesser of features and samples, which is the Gram matrix's size
MAX_SAMPLES = 10_000_000
MAX_NK = 10_000
MAX_MAGNITUDE = 1e150  # sums of squares of larger values overflow
_NAMES_SHOWN = 5  # in one message

# The rules of the search
_CORE_START = 1 / 20  # R's grid starts at this share of the features
_HALVE_UNTIL = 256  # backward selection halves the features down to this many,
_GENTLE_STEP = math.sqrt(2)  # and from there divides their number by this
_ALIKE_MOST = 2  # alike spreads have a root mean square within this factor of their lower quartile,
_ALIKE_BEST = 5  # and within this one of the spread of the feature that best separates the classes
_CALIBRATION_CELLS = 2**16  # samples x classes that are enough to fit a temperature
_FLATTEST = 1e-3  # the least typical log odds, so that probabilities keep the scores' order

# Tolerances
_TIE = 1e-12  # numbers this close, relative to their size, differ only by rounding
_SCORE_TIE = 1e-12  # scores are log odds, which have no unit, and tie when they are this close
_LEAST_GAIN = 1e-7  # a smaller mean gain per sample may be rounding
_CANCELLED = 1e-4  # a fold left with less of the shared variance than this is fitted on its own
_NOISE = 1e-28  # variance within classes below this share of the total is rounding
_UNDERFLOW = 1e-290  # a sum of squares below this has lost digits
_NEWTON_TOLERANCE = 1e-9  # the relative step at which a temperature is final
_NEWTON_STEPS = 200

# Tuning, which decides speed and memory but not the results
_CACHE_CELLS = 2**13  # power sums of one kind to keep at a time
_FEWEST_AT_ONCE, _MOST_AT_ONCE = 16, 480  # features to gather at a time
_TRANSPOSED_AT_ONCE = 64  # features, so that both layouts stay in the cache
_SMALL_CELLS = 2**19  # numbers whose memory does not matter
_FOLD_MEMORY = 1 / 4  # the folds that share a pass over X take up about this much of its size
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

    Test data are features x samples. If they and the training data both have feature names,
    they are matched by name, and only the kept features are needed.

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
    differences : ndarray, (K, G), or None
        For each kept feature, the class means less the overall mean, in standard deviations
        of that feature. None if the model was not made from the training data.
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
    differences: Array | None = field(default=None, repr=False, kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. A field that it lacks takes its default."""
        defaults = {f.name: f.default for f in fields(self) if f.default is not MISSING}
        vars(self).update(defaults | state)

    @property
    def features(self) -> Array:
        """The positions of the features kept, best first."""
        return self.Ind[: self.K]

    def decision_function(self, Xt: ArrayLike) -> Array:
        """Return the scores of `Xt` (features x samples), as samples x classes."""
        return self._map_scores(lambda scores: scores, Xt)

    def predict(self, Xt: ArrayLike) -> Array:
        """Return the label of each column of `Xt`."""
        return self.classes[self._map_scores(lambda scores: scores.argmax(axis=1), Xt)]

    def predict_proba(self, Xt: ArrayLike) -> Array:
        """Return the model's own posterior, samples x classes: the softmax of the scores.

        No folds have calibrated it. For calibrated probabilities, use `crda` with one K.
        """
        return self._map_scores(_softmax, Xt)

    def summary(self) -> dict[str, Array]:
        """Return the columns of a table with a row per kept feature, best first.

        They are "feature" (its name or position), and for each class "difference <class>"
        (see `differences`) and "coefficient <class>". `pandas.DataFrame` takes the dict as it is.
        """
        kept = self.features
        columns = {"feature": kept if self.feature_names is None else self.feature_names[kept]}
        for title, table in ("difference", self.differences), ("coefficient", self.B[kept]):
            if table is not None:
                for label, column in zip(self.classes, table.T, strict=True):
                    columns[f"{title} {label}"] = column
        return {title: column.copy() for title, column in columns.items()}

    def locate(self, table: Any, axis: int = 0) -> Array | None:
        """Find the kept features, best first, by name in a table's rows (axis 0) or columns (-1).

        Return their positions, or None if the table or the training data has no names.
        """
        names = None if self.feature_names is None else _names(table, axis)
        return None if names is None else _locate(self.features, self.feature_names, names)

    def _prior_scores(self) -> Array:
        return np.log(self.prior)

    def _map_scores(self, keep: Callable[[Array], Array], Xt: Any) -> Array:
        """Score the samples a batch at a time, and gather what `keep` makes of the scores."""
        table, rows = _test_table(Xt, self)
        kept = self.features
        B, M, muX = self.B[kept], self.M[kept], self.muX[kept][:, None]
        template = keep(np.empty((0, self.classes.size)))
        gathered = np.empty((table.shape[1], *template.shape[1:]), template.dtype)
        for batch in _batches(table.shape[1], self.K + self.classes.size):
            x = table[rows, batch]
            x = x.toarray() if sparse.issparse(x) else x.astype(float, copy=False)
            x -= muX
            with np.errstate(all="ignore"):
                scores = _discriminants(x, B, M)
                scores += self._prior_scores()
            if not np.isfinite(scores).all():
                raise ValueError("Xt has values so large that the scores overflow; rescale it")
            _level_ties(scores)
            gathered[batch] = keep(scores)
        return gathered

    def _with_yhat(self, Xt: Any) -> Any:
        return self if Xt is None else replace(self, yhat=self.predict(Xt))


@dataclass(frozen=True, eq=False)
class CRDAResult(CRDA0Result):
    """A classifier chosen by `crda`: a `CRDA0Result` for the centred data, and its search.

    `B` and `M` are in the units of `X`, whether or not the fit standardised the features.
    After backward selection, `B` is that of the last step, and zero for the dropped features.
    What comes from the folds is None if none could be fitted.

    Attributes
    ----------
    q : str or float
        The selector chosen.
    regparam : float
        The `al` used.
    kgrid : ndarray
        The values of K tried, in rising order.
    selectors : tuple
        The selectors tried.
    cverr, cvse : ndarray or None
        The mean of the folds' error rates and its standard error, `kgrid` x `selectors`.
    cvpred : ndarray, (n,), or None
        The label that each training sample got when it was held out, at the chosen K and q.
    fold_shares : ndarray, (K,), or None
        For each kept feature, the share of the folds that kept it too.
    selection : {"threshold", "backward"}
    scale : bool
        Whether the fit standardised the features.
    temperature : float
        What `predict_proba` divides the scores by. It is 1 without folds.
    """

    q: Selector
    regparam: float
    kgrid: Array = field(repr=False)
    selectors: tuple[Selector, ...] = field(repr=False)
    cverr: Array | None = field(repr=False)
    cvse: Array | None = field(default=None, repr=False)
    cvpred: Array | None = field(default=None, repr=False)
    fold_shares: Array | None = field(default=None, repr=False)
    selection: str = field(default="threshold", repr=False)
    scale: bool = False
    temperature: float = field(default=1.0, repr=False)

    def predict_proba(self, Xt: ArrayLike) -> Array:
        """Return probabilities, samples x classes, calibrated on the held-out samples.

        They are for a population whose class shares are `prior`. If no folds could be fitted
        (`cverr` is None), they are the model's own posterior.
        """
        return self._map_scores(lambda scores: _softmax(scores / self.temperature), Xt)

    def summary(self) -> dict[str, Array]:
        """Return the columns of `CRDA0Result.summary`, and "share of folds" (`fold_shares`)."""
        columns = super().summary()
        if self.fold_shares is not None:
            columns["share of folds"] = self.fold_shares.copy()
        return columns

    def _prior_scores(self) -> Array:
        # R adds the prior to the raw scores. Backward selection adds it to the calibrated ones.
        return np.log(self.prior) * (self.temperature if self.selection == "backward" else 1)


def _softmax(scores: Array) -> Array:
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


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
    scale: bool | str = "auto",
    selection: str = "threshold",
) -> CRDAResult:
    """Fit CRDA, choosing the features and calibrating the probabilities by cross-validation.

    Parameters
    ----------
    X : array_like or sparse matrix, (p, n)
        Training data, features x samples.
    y : array_like, (n,)
        Labels: strings, booleans or whole numbers.
    Xt : array_like or sparse matrix, (p, n_test), optional
        Samples to classify.
    q : {"cv", "inf", "var"} or float
        The measure of a row's length (see `hard_threshold`). "cv" tries inf, var, 2 and 1.
        With backward selection it means "var".
    prior : {"uniform", "estimated"}, sequence or mapping
        Class probabilities: equal, the class shares, or positive numbers, in sorted
        class order or keyed by label.
    kgrid : int or sequence of int, optional
        The numbers of features to try. By default a grid that spans 1 to p.
    nK : int
        The number of points in R's grid, which is the core of the default grid for "threshold".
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
    scale : {"auto", True, False}
        Whether to divide each feature by its standard deviation, which R does not do.
        "auto" lets cross-validation decide. Unless the other way is clearly better, "threshold"
        keeps R's way and "backward" standardises.
    selection : {"threshold", "backward"}
        "threshold" is the published method, which ranks the features once. "backward" drops
        them in steps and solves for B again each time, which gives better short lists.

    Returns
    -------
    CRDAResult
    """
    names, X, classes, y = _training(X, y, folds=folds)
    p, n = X.shape
    backward = _is_backward(selection)
    options = _Options(
        backward=backward,
        selectors=_selectors(q, backward),
        prior=_prior(prior, classes, y),
        kgrid=None if kgrid is None else _given_grid(kgrid, p),
        nK=_count("nK", nK, 1, MAX_NK),
        al=_weight(al),
        centred=_flag("centerX", centerX),
    )
    standardise = _scale(scale)
    nfolds = min(_count("nfolds", nfolds, 2), n)
    seed = _count("random_state", random_state, 0)
    folds = _stratified_folds(y, nfolds, seed) if folds is None else _given_folds(folds, n)

    raw = _gather(X, y, classes.size, folds)
    choice = _search_scales(raw, standardise, options)
    B, ranking = _final_model(choice, options)
    result = CRDAResult(
        yhat=None,
        B=B,
        M=raw.class_means(options.centred),
        K=choice.K,
        Ind=ranking,
        muX=raw.centre.copy() if options.centred else np.zeros(p),
        prior=options.prior,
        classes=classes,
        feature_names=names,
        differences=raw.differences(ranking[: choice.K]),
        q=choice.q,
        regparam=choice.whole.sigma.al,
        kgrid=choice.grid,
        selectors=options.selectors,
        cverr=None,
        selection=selection,
        scale=choice.whole.part.data.factors is not None,
    )
    if (found := choice.validation) is not None:
        times_kept = np.bincount(found.kept.ravel(), minlength=p)
        result = replace(
            result,
            cverr=found.cverr,
            cvse=found.cvse,
            cvpred=classes[found.labels[raw.places]],
            fold_shares=times_kept[result.features] / len(found.kept),
            temperature=found.temperature,
        )
    return result._with_yhat(Xt)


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
    """Classify `Xt` with K features. Nothing is centred, scaled or cross-validated.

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
    q = _selector(q)
    K = None if K is None else _count("K", K, 1)
    if B is None:
        names, X, classes, y = _training(X, y)
        data = _gather(X, y, classes.size)
        B = _fit_whole(data, al=None, centred=False).B.T
        M = data.class_means(centred=False)
    else:
        data = None
        names = _names(B if X is None else X, axis=0)
        classes, y = _labels(y)
        B = _matrix("B", B, len(names) if names is not None else None, classes.size)
        M = _matrix("M", M, *B.shape)
    prior = _prior("estimated" if prior is None else prior, classes, y)
    K, ranking = _select(B, K, q, _TIE)
    differences = None if data is None else data.differences(ranking[:K])
    muX = np.zeros(len(B))
    model = CRDA0Result(None, B, M, K, ranking, muX, prior, classes, names, differences=differences)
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
    if M is not None:
        M = _matrix("M", M, len(X), classes.size)
        al = crda_regparam(X) if al is None else al
    data = _gather(X, y, classes.size, M=M)
    fit = _fit_whole(data, al, centred=False)
    return Coefficients(fit.B.T, data.class_means(centred=False), fit.sigma.al)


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
    X, centred = _table("X", X), _flag("centerX", centerX)
    p, n = X.shape
    mean = None if centred else np.zeros((p, 1))
    data = _gather(X, np.zeros(n, np.intp), 1, M=mean, about_mean=centred)
    scatter = data.gram[:n, :n]
    return _ell2_weight(p, n, [scatter], scatter.trace(), data.g2[-1])


# ---- The paper's method -------------------------------------------------------------------------
#
# From here on, B and M are transposed, to classes x features, unless a docstring says otherwise.
# R holds the residuals, samples x features: each sample less its class mean. So S = R' R / n.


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


class _Sigma(NamedTuple):
    """The regularized covariance ``al S + ridge I``, written as ``ridge (I + ratio R' R)``."""

    al: float
    ridge: float
    ratio: float

    def solve(self, scatter: Array, rows: Array) -> Array:
        """Return ``rows (I + ratio scatter)^-1``."""
        system = self.ratio * scatter
        system.flat[:: len(system) + 1] += 1
        return np.linalg.solve(system, rows.T).T


def _sigma(al: float, p: int, n: int, within: float) -> _Sigma:
    """Shrink S towards the multiple of I that has the same trace, ``within / n``."""
    if 1 - al < p * math.ulp(1.0):
        raise ValueError(f"al = {al} is too near 1 for {p} features; lower it")
    ridge = (1 - al) * within / (n * p)
    return _Sigma(al, ridge, al / n / ridge)


class _Tall(NamedTuple):
    """No more features than samples, known by their scatter R' R."""

    scatter: Array

    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        """Return B, by solving a p x p system."""
        return sigma.solve(self.scatter, M) / sigma.ridge

    def keep(self, features: Array) -> "_Tall":
        return _Tall(self.scatter.take(features, axis=0).take(features, axis=1))


class _Wide(NamedTuple):
    """More features than samples, known by their residuals."""

    R: Array

    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        """Return B, by Woodbury's identity and an n x n system."""
        weights = sigma.ratio * sigma.solve(self.R @ self.R.T, M @ self.R.T)
        return (M - weights @ self.R) / sigma.ridge

    def keep(self, features: Array) -> "_Tall | _Wide":
        return _tall_or_wide(self.R.take(features, axis=1))


def _tall_or_wide(R: Array) -> _Tall | _Wide:
    n, p = R.shape
    return _Wide(R) if p > n else _Tall(R.T @ R)


def _select(B: Array, K: int | None, q: Selector, tie: float) -> tuple[int, Array]:
    """Threshold B, features x classes: return how many rows to keep, and all rows in order."""
    lengths = _lengths(B.T, (q,))[0]
    return _default_K(lengths) if K is None else min(K, len(B)), _ranking(lengths, tie)


def _discriminants(x: Array, B: Array, M: Array) -> Array:
    """Return the scores without the prior, samples x classes. x, B and M have a row per feature."""
    scores = x.T @ B
    scores -= np.einsum("jg,jg->g", M, B) / 2
    return scores


def _lengths(B: Array, selectors: tuple[Selector, ...]) -> Array:
    """Return the features' lengths up to a factor, for one selector or for all `SELECTORS`."""
    q = selectors[0]
    if q not in SELECTORS:
        sizes = np.sort(np.abs(B), axis=0)  # sorted, so that the same entries give the same sum
        shares = np.divide(sizes, sizes[-1], out=np.zeros_like(sizes), where=sizes[-1] > 0)
        return sizes[-1:] * (shares**q).sum(axis=0) ** (1 / float(q))
    lengths = np.zeros((len(SELECTORS), B.shape[1]))
    _row_lengths(np.ascontiguousarray(B), lengths, np.zeros(B.shape[1]))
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


# ---- Backward selection -------------------------------------------------------------------------


class _Step(NamedTuple):
    """The model on the features `kept`, and those features in order, best first."""

    kept: Array
    B: Array
    M: Array
    ranking: Array


def _ladder(p: int) -> list[int]:
    """Return the numbers of features at which backward selection stops, from p down to 1."""
    sizes = [p]
    while sizes[-1] > _HALVE_UNTIL:
        sizes.append(max(sizes[-1] // 2, _HALVE_UNTIL))
    while sizes[-1] > 1:
        sizes.append(round(sizes[-1] / _GENTLE_STEP))
    return sizes


def _backward_steps(fit: "_Fit", grid: Array, q: Selector) -> Iterator[_Step]:
    """Drop features in steps, down to the least K of the grid. Each solves a block of one Sigma.

    A feature's part in the distance between the classes is its coefficients times its class
    means. So its rank goes by the product of their lengths, in which its unit cancels.
    """
    B, M = fit.B, fit.means - fit.origin
    p = B.shape[1]
    is_rounding = np.abs(M) < _TIE * fit.part.data.spreads
    separations = _lengths(np.where(is_rounding, 0.0, M), (q,))[0]
    sizes = sorted(size for size in {*_ladder(p), *grid.tolist()} if size >= grid[0])
    kept = np.arange(p)
    block: _Part | _Tall | _Wide = fit.part
    while True:
        order = _ranking(_lengths(B, (q,))[0] * separations[kept])
        yield _Step(kept, B, M, kept[order])
        sizes.pop()
        if not sizes:
            return
        best = np.sort(order[: sizes[-1]])
        kept = kept[best]
        M = M.take(best, axis=1)
        block = block.keep(best)
        B = block.coefficients(fit.sigma, M)


# ---- The search ---------------------------------------------------------------------------------
#
# A cell is one K with one selector. Samples are in the order of `_Data`: sorted by fold.


class _Options(NamedTuple):
    """The checked arguments of `crda` that a search needs."""

    backward: bool
    selectors: tuple[Selector, ...]
    prior: Array
    kgrid: Array | None
    nK: int
    al: float | None
    centred: bool


class _Validation(NamedTuple):
    """What the folds found. All but `cverr` and `cvse` are for the chosen cell."""

    row: int
    column: int
    cverr: Array
    cvse: Array
    labels: Array  # each sample's held-out prediction
    kept: Array  # folds x K: the features that each fold kept
    temperature: float
    losses: Array  # see `_calibrate`


class _Choice(NamedTuple):
    """The outcome of the search at one scale, and the fit to all samples and features."""

    whole: "_Fit"
    grid: Array
    K: int
    q: Selector
    validation: _Validation | None


class _UnfitFoldError(ValueError):
    """The training part of a fold is too small or too uniform for a fit."""


def _search_scales(raw: "_Data", scale: bool | None, options: _Options) -> _Choice:
    """Search at the given scale. Given None, take the usual one unless the other is better."""

    def search(standardise: bool) -> _Choice:
        return _search(raw.standardised() if standardise else raw, options)

    if scale is not None:
        return search(scale)
    usual = search(standardise=options.backward)
    if usual.validation is None or (not options.backward and _spreads_are_alike(raw)):
        return usual
    other = search(standardise=not options.backward)
    if other.validation is None:
        return usual
    gains = usual.validation.losses - other.validation.losses
    return other if _is_clear(gains) else usual


def _spreads_are_alike(data: "_Data") -> bool:
    """Tell whether one ridge, which goes by the mean variance, suits all features as they are."""
    varies = data.spreads > 0
    spreads = data.spreads[varies]
    if not spreads.size:
        return True
    overall = math.sqrt(spreads @ spreads / spreads.size)
    lower_quartile = np.partition(spreads, spreads.size // 4)[spreads.size // 4]
    best = spreads[np.argmax(data.between[varies] / spreads**2)]
    suits_most = overall <= _ALIKE_MOST * lower_quartile
    suits_best = 1 / _ALIKE_BEST <= best / overall <= _ALIKE_BEST
    return bool(suits_most and suits_best)


def _is_clear(gains: Array) -> bool:
    """Tell whether the samples' mean gain is more than its standard error."""
    if gains.size < 2 or not gains.mean() > _LEAST_GAIN:
        return False
    standard_error = gains.std(ddof=1) / math.sqrt(gains.size)
    return bool(gains.mean() * (1 - _TIE) > standard_error)


def _search(data: "_Data", options: _Options) -> _Choice:
    """Choose a cell by cross-validation. A single cell can do without it."""
    whole = _fit_whole(data, options.al, options.centred)
    if options.kgrid is not None:
        core, grid = options.kgrid, np.unique(options.kgrid)
    elif options.backward:
        core = grid = np.unique(_ladder(data.p))
    else:
        core, grid = _default_grid(_lengths(whole.B, options.selectors), options.nK)
    try:
        if options.backward:
            found = _validate_backward(data, grid, options)
        else:
            found = _validate_threshold(data, grid, core, options)
    except _UnfitFoldError:
        if grid.size * len(options.selectors) > 1:
            raise
        return _Choice(whole, grid, int(grid[0]), options.selectors[0], None)
    return _Choice(whole, grid, int(grid[found.row]), options.selectors[found.column], found)


def _final_model(choice: _Choice, options: _Options) -> tuple[Array, Array]:
    """Return B, features x classes and in the units of X, and all features, best first."""
    whole = choice.whole
    if options.backward:
        ranking = np.empty(whole.B.shape[1], np.intp)
        for step in _backward_steps(whole, choice.grid[choice.grid >= choice.K], choice.q):
            ranking[: step.kept.size] = step.ranking
        B = np.zeros_like(whole.B)
        B[:, step.kept] = step.B
    else:
        B = whole.B
        ranking = _ranking(_lengths(B, (choice.q,))[0])
    factors = whole.part.data.factors
    return (B if factors is None else B * factors).T, ranking


def _stratified_folds(y: Array, count: int, seed: int) -> Array:
    """Shuffle each class, and deal all the samples out to the folds in turn."""
    shuffled = np.random.default_rng(seed).permutation(y.size)
    by_class = y[shuffled].astype(np.int16).argsort(kind="stable")  # short integers sort fastest
    folds = np.empty_like(y)
    folds[shuffled[by_class]] = np.arange(y.size) % count
    return folds


def _default_grid(lengths: Array, nK: int) -> tuple[Array, Array]:
    """Return R's grid of K in R's order, and the sorted grid that extends it to 1 and to p."""
    p = lengths.shape[1]
    ends = math.log(_CORE_START * p), math.log(min(map(_default_K, lengths)))
    core = np.exp(np.linspace(*ends, nK)).round().clip(1, p).astype(int)
    below = (2**power for power in range(int(core.min() - 1).bit_length()))
    return core, np.array(sorted({*below, *core.tolist(), p}))


def _validate_threshold(data: "_Data", grid: Array, core: Array, options: _Options) -> _Validation:
    """Score every cell on every fold, choose by the error rates as R does, and calibrate."""
    sampled = _calibration_samples(data)
    cells = grid.size, len(options.selectors)
    _check_scores(cells, data.n + sampled.size * data.G)
    labels = np.empty((*cells, data.n), np.int16)
    scores = np.full((*cells, sampled.size, data.G), -np.inf)
    rankings = np.empty((len(data.folds), len(options.selectors), data.p), np.uint32)
    for fold, fit in enumerate(_fit_folds(data, options.al, options.centred)):
        for column, lengths in enumerate(_lengths(fit.B, options.selectors)):
            rankings[fold, column] = _ranking(lengths)
        classes, held = fit.part.classes, data.folds[fold]
        terms = np.empty((data.p, classes.size, 2))
        _by_feature(fit.B, fit.means, fit.origin, terms)
        model = terms, np.log(options.prior[classes]), classes, rankings[fold]
        x = np.empty((data.p, min(held.stop - held.start, _TILE)))
        running = np.empty((classes.size, x.shape[1]))
        for first in range(held.start, held.stop, _TILE):
            count = fit.part.restore(first - held.start, x)
            _score_cells(x, first, count, model, grid, sampled, running, labels, scores)

    cverr, cvse = _error_rates(labels, data)
    row, column = _choose(cverr, labels, data, grid.searchsorted(core))
    no_offsets = np.zeros(data.G)
    chosen = scores[row, column][None]
    temperatures, losses = _calibrate(chosen, no_offsets, data.y[sampled], options.prior)
    kept = rankings[:, column, : grid[row]].astype(np.intp)
    predicted = labels[row, column].copy()
    return _Validation(row, column, cverr, cvse, predicted, kept, temperatures.item(), losses[0])


def _choose(cverr: Array, labels: Array, data: "_Data", core: Array) -> tuple[int, int]:
    """Make R's choice in the rows `core`, unless a cell in another row is clearly better."""
    inside = list(dict.fromkeys(core.tolist()))
    chosen = _first_best(cverr, inside)
    nearest_first = [*range(min(inside) - 1, -1, -1), *range(max(inside) + 1, len(cverr))]
    if not nearest_first:
        return chosen
    rival = _first_best(cverr, nearest_first)
    gains = (labels[chosen] != data.y).astype(float) - (labels[rival] != data.y)
    sizes = np.diff(data.bounds)
    gains *= (sizes.mean() / sizes).repeat(sizes)  # as in cverr, the folds count equally
    return rival if _is_clear(gains) else chosen


def _first_best(cverr: Array, rows: list[int]) -> tuple[int, int]:
    """Take the first of `rows` with the least error, and its selector of least mean error."""
    errors = cverr[rows]
    is_least = errors <= errors.min() + _TIE
    first = int(is_least.any(axis=1).argmax())
    means = np.where(is_least[first], errors.mean(axis=0), np.inf)
    return rows[first], int(np.argmax(means <= means.min() + _TIE))


def _validate_backward(data: "_Data", grid: Array, options: _Options) -> _Validation:
    """Score every step on every fold, calibrate each K, and choose by the log loss."""
    _check_scores((grid.size, 1), data.n * data.G)
    scores = np.full((grid.size, data.n, data.G), -np.inf)
    rankings = np.empty((len(data.folds), data.p), np.intp)
    rows = {K: row for row, K in enumerate(grid.tolist())}
    for fold, fit in enumerate(_fit_folds(data, options.al, options.centred)):
        held = data.folds[fold]
        x = np.empty((data.p, held.stop - held.start))
        fit.part.restore(0, x)
        x -= fit.origin[:, None]
        for step in _backward_steps(fit, grid, options.selectors[0]):
            rankings[fold, : step.kept.size] = step.ranking
            if step.kept.size in rows:
                found = _discriminants(x.take(step.kept, axis=0), step.B.T, step.M.T)
                scores[rows[step.kept.size], held][:, fit.part.classes] = found

    sampled = _calibration_samples(data)
    log_prior = np.log(options.prior)
    sampled_scores = scores.take(sampled, axis=1)
    temperatures, losses = _calibrate(sampled_scores, log_prior, data.y[sampled], options.prior)
    scores += temperatures[:, None, None] * log_prior
    _level_ties(scores.reshape(-1, data.G))
    labels = scores.argmax(axis=2).astype(np.int16)
    cverr, cvse = _error_rates(labels[:, None], data)
    # The most probable K under a prior in proportion to 1 / (n + K). Among lists much longer
    # than n, one twice as long must make the held-out labels twice as likely.
    costs = losses.sum(axis=1) + np.log(data.n + grid)
    if options.kgrid is None:  # neighbours on the ladder are alike, so their sum is less noisy
        costs = np.convolve(np.pad(costs, 1, "edge"), np.ones(3), "valid")
    row = int(costs.argmin())
    kept = rankings[:, : grid[row]]
    return _Validation(row, 0, cverr, cvse, labels[row], kept, temperatures.item(row), losses[row])


def _error_rates(labels: Array, data: "_Data") -> tuple[Array, Array]:
    """Return each cell's mean error rate over the folds, and the standard error of that mean."""
    rates = np.empty((len(data.folds), *labels.shape[:2]))
    _fold_rates(labels, data.y.astype(labels.dtype), data.bounds, rates)
    mean = rates.sum(axis=0) / len(rates)
    variance = ((rates - mean) ** 2).sum(axis=0) / (len(rates) - 1)
    return mean, np.sqrt(variance / len(rates))


# ---- Calibration --------------------------------------------------------------------------------


def _calibration_samples(data: "_Data") -> Array:
    """Return all samples, or of a class that has plenty, a share spread evenly over the folds."""
    enough = max(1, _CALIBRATION_CELLS // data.G**2)
    by_class = data.y.astype(np.int16).argsort(kind="stable")
    ends = [0, *data.counts.cumsum().tolist()]
    shares = [by_class[a : b : math.ceil((b - a) / enough)] for a, b in pairwise(ends)]
    return np.sort(np.concatenate(shares))


def _calibrate(scores: Array, offsets: Array, y: Array, prior: Array) -> tuple[Array, Array]:
    """Fit a temperature T to each cell of the held-out `scores`, cells x samples x classes.

    The probabilities are ``softmax(scores / T + offsets)``. Also return the log losses, cells x
    samples, weighted to a mean weight of 1 so that each class counts as much as its prior.
    A class that a training part lacks has scores of -inf there, and its samples are left out.
    """
    usable = scores[0, np.arange(y.size), y] > -np.inf
    scores, y = scores.compress(usable, axis=1), y[usable]
    temperatures = np.ones(len(scores))
    losses = np.zeros((len(scores), y.size))
    if not y.size:
        return temperatures, losses
    weights = prior[y] / np.bincount(y)[y]
    weights *= y.size / weights.sum()
    # n samples without an error leave this chance of one (Jeffreys' prior), which keeps T above 0.
    doubt = 0.5 / (y.size + 1)
    for cell, table in enumerate(scores):
        temperatures[cell] = 1 / _sharpness(table, offsets, y, weights, doubt, losses[cell])
    return temperatures, losses


# ---- All folds from one Gram matrix -------------------------------------------------------------


@dataclass(frozen=True, eq=False)
class _Data:
    """All that the fits need from X. `_gather` builds it in one pass.

    The rows of `Y` are the `residuals`, sorted by fold; the class `means` less the `centre`;
    and the centre. Kept apart, the three cannot swamp each other's digits.
    """

    X: Array
    Y: Array
    y: Array  # the class of each residual
    places: Array  # the row of Y for each column of X
    bounds: Array  # where the folds start and end
    n: int  # the residuals that the means and the Gram matrix are made from; any others follow
    counts: Array  # the sizes of the classes among those
    g2: Array  # the features' mean excess kurtosis without each fold, and last with all
    within: Array  # each feature's sum of squares within the classes,
    between: Array  # and between them
    factors: Array | None = None  # what each feature of X has been multiplied by

    @property
    def p(self) -> int:
        return self.Y.shape[1]

    @property
    def G(self) -> int:
        return self.counts.size

    @property
    def residuals(self) -> Array:
        return self.Y[: self.n]

    @property
    def means(self) -> Array:
        return self.Y[self.y.size : -1]

    @property
    def centre(self) -> Array:
        return self.Y[-1]

    @property
    def kind(self) -> type["_Part"]:
        return _WidePart if self.p > self.y.size else _TallPart

    @cached_property
    def gram(self) -> Array:
        return self.kind.gram(self)

    @cached_property
    def folds(self) -> list[slice]:
        return [slice(start, stop) for start, stop in pairwise(self.bounds.tolist())]

    @cached_property
    def spreads(self) -> Array:
        """The features' standard deviations, or zero where they are constant but for rounding."""
        variances = (self.within + self.between) / self.n
        spreads = np.sqrt(variances)
        spreads[(variances < _UNDERFLOW) | (spreads < _TIE * np.abs(self.centre))] = 0
        return spreads

    def class_means(self, centred: bool) -> Array:
        """Return M as the results hold it, features x classes."""
        return (self.means + (0.0 if centred else self.centre)).T

    def differences(self, features: Array) -> Array:
        """Return the centred class means in standard deviations, features x classes."""
        return (self.means.take(features, axis=1) * _reciprocals(self.spreads[features])).T

    def standardised(self) -> "_Data":
        """Divide by the spreads. They owe nothing to the labels, so all folds can share them."""
        return self.scaled(_reciprocals(self.spreads))

    def scaled(self, factors: Array) -> "_Data":
        within, between = self.within * factors**2, self.between * factors**2
        return replace(self, Y=self.Y * factors, within=within, between=between, factors=factors)

    def part(self, fold: int | None) -> "_Part":
        """Return the statistics of the samples outside a fold, or given None, of all `n`."""
        if fold is None:
            return self.kind(self, slice(self.n, self.y.size), self.g2[-1])
        held = self.folds[fold]
        part = self.kind(self, held, self.g2[fold])
        shared = self.within.sum()
        if part.classes.size < self.G:
            shared += self.between.sum()
        if part.within > _CANCELLED * shared:
            return part
        # The fold held nearly all the variance, so taking it out cost too many digits.
        is_held = (held.start <= self.places) & (self.places < held.stop)
        y = self.y[self.places]
        alone = _gather(self.X, y, self.G, is_held.astype(np.intp), spare_last=True)
        return (alone if self.factors is None else alone.scaled(self.factors)).part(None)


def _reciprocals(spreads: Array) -> Array:
    """Return 1 / spreads, with 0 for a constant feature."""
    return np.divide(1, spreads, out=np.zeros_like(spreads), where=spreads > 0)


def _gather(
    X: Array,
    y: Array,
    G: int,
    folds: Array | None = None,
    *,
    M: Array | None = None,
    about_mean: bool = True,
    spare_last: bool = False,
) -> _Data:
    """Read X, a few features at a time, so that each is worked on while it is in the cache.

    `M`, features x classes, replaces the class means. The kurtoses are `about_mean` or about zero.
    With `spare_last`, the last fold has no part in any statistic.
    """
    p, total = X.shape
    folds = np.zeros(total, np.intp) if folds is None else folds
    order = folds.argsort(kind="stable")
    places = np.empty_like(order)
    places[order] = np.arange(total)
    y = y[order]
    bounds = np.concatenate([[0], np.bincount(folds).cumsum()])
    fitted = bounds[:-1] if spare_last else bounds
    n = int(fitted[-1])
    counts = np.bincount(y[:n], minlength=G)

    Y = np.empty((total + G + 1, p))
    Y[total:] = 0
    within, between = np.zeros((2, p))
    step = min(p, max(_FEWEST_AT_ONCE, min(_MOST_AT_ONCE, _CACHE_CELLS // fitted.size)))
    kurtoses = np.zeros((fitted.size, step))
    for start in range(0, p, step):
        stop = min(start + step, p)
        Y[places, start:stop] = X[start:stop].T
        _add_kurtoses(Y, start, stop, fitted, about_mean, kurtoses)
        _split_means(Y, start, y, counts, within[start:stop], between[start:stop])
    if M is not None:
        residuals, means, centre = Y[:total], Y[total:-1], Y[-1]
        _add_by_class(residuals, y, means + centre - M.T)
        means[:] = M.T
        centre[:] = 0
    return _Data(X, Y, y, places, bounds, n, counts, kurtoses.sum(axis=1) / p, within, between)


class _Part(ABC):
    """The means and scatter of the samples that are not `held`, found from those of the whole.

    Residuals sum to zero in each class, so those held out tell how far its mean drifts.
    Each subclass has its own coordinates for vectors, which `to_features` converts.
    """

    means: Array  # of the classes that the part has, less the data's centre
    centre: Array  # the data's
    scatter: Array  # the smaller of the two Gram matrices of the part's residuals

    def __init__(self, data: _Data, held: slice, g2: float) -> None:
        self.data = data
        self.held = held
        self.g2 = g2
        self.removed = slice(held.start, min(held.stop, data.n))  # those held that `data` counts
        self.all_counts = data.counts - np.bincount(data.y[self.removed], minlength=data.G)
        self.classes = self.all_counts.nonzero()[0]
        self.counts = self.all_counts[self.classes]
        self.n = int(self.counts.sum())

    @staticmethod
    @abstractmethod
    def gram(data: _Data) -> Array:
        """Return the one product that all folds share."""

    @abstractmethod
    def to_features(self, vectors: Array) -> Array:
        """Convert rows from this kind's coordinates."""

    @abstractmethod
    def total_scatter(self, spread: Array) -> tuple[list[Array], float]:
        """Return the entries, in blocks, and the trace of the scatter with `spread` added."""

    @abstractmethod
    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        """Return B."""

    @abstractmethod
    def keep(self, features: Array) -> _Tall | _Wide:
        """Return the part with only these features."""

    @cached_property
    def within(self) -> float:
        return float(self.scatter.trace())

    def restore(self, skip: int, x: Array) -> int:
        """Fill the columns of x with held samples less the data's centre, and return how many."""
        first = self.held.start + skip
        y = self.data.y[first : min(self.held.stop, first + x.shape[1])]
        _restore(self.data.Y, first, y + self.data.y.size, x)
        return y.size

    def fit(self, al: float | None, centred: bool) -> "_Fit":
        """Return the fit, in this kind's coordinates."""
        if self.classes.size < 2:
            raise ValueError("its training part has only one class")
        mean = (self.counts / self.n) @ self.means
        if al is None:
            spread = (self.means - mean) * np.sqrt(self.counts)[:, None]
            al = _ell2_weight(self.data.p, self.n, *self.total_scatter(spread), self.g2)
        if not self.within > max(_UNDERFLOW, _NOISE * self.data.between.sum()):
            raise ValueError("X has no variance within classes, or too little to square")
        sigma = _sigma(al, self.data.p, self.n, self.within)
        origin = mean if centred else -self.centre
        return _Fit(self, sigma, self.coefficients(sigma, self.means - origin), self.means, origin)


class _TallPart(_Part):
    """Vectors have an entry per feature, and the Gram matrix is the residuals' scatter."""

    def __init__(self, data: _Data, held: slice, g2: float) -> None:
        super().__init__(data, held, g2)
        removed = data.residuals[self.removed]
        sums = np.zeros((data.G, data.p))
        _class_sums(removed, data.y[self.removed], sums)
        drift = -sums[self.classes] / self.counts[:, None]
        self.means = data.means[self.classes] + drift
        self.centre = data.centre
        self.scatter = data.gram - removed.T @ removed
        self.scatter -= (drift.T * self.counts) @ drift

    @staticmethod
    def gram(data: _Data) -> Array:
        return data.residuals.T @ data.residuals

    def to_features(self, vectors: Array) -> Array:
        return np.ascontiguousarray(vectors)

    def total_scatter(self, spread: Array) -> tuple[list[Array], float]:
        total = self.scatter + spread.T @ spread
        return [total], total.trace()

    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        return _Tall(self.scatter).coefficients(sigma, M)

    def keep(self, features: Array) -> _Tall:
        return _Tall(self.scatter).keep(features)


class _WidePart(_Part):
    """Vectors are weights on the rows of Y, and the Gram matrix is Y Y'."""

    def __init__(self, data: _Data, held: slice, g2: float) -> None:
        super().__init__(data, held, g2)
        removed = np.arange(self.removed.start, self.removed.stop)
        self.rows = np.concatenate([np.arange(held.start), np.arange(held.stop, data.n)])
        self.y = data.y[self.rows]
        self.drift = np.zeros((data.G, len(data.Y)))
        self.drift[data.y[removed], removed] = -1 / np.maximum(self.all_counts, 1)[data.y[removed]]
        self.means = (np.eye(data.G, len(data.Y), data.y.size) + self.drift)[self.classes]
        self.centre = np.eye(1, len(data.Y), len(data.Y) - 1)[0]
        # The part's residuals R are those rows of Y less the drift. This is R Y', and then R R'.
        self.cross = data.gram[self.rows] - (self.drift @ data.gram)[self.y]
        self.scatter = self.cross.take(self.rows, axis=1)
        self.scatter -= (self.cross @ self.drift.T).take(self.y, axis=1)

    @staticmethod
    def gram(data: _Data) -> Array:
        return data.Y @ data.Y.T

    def to_features(self, vectors: Array) -> Array:
        return vectors @ self.data.Y

    def total_scatter(self, spread: Array) -> tuple[list[Array], float]:
        between = spread @ self.data.gram @ spread.T
        both_corners = math.sqrt(2) * (self.cross @ spread.T)
        return [self.scatter, between, both_corners], self.within + between.trace()

    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        """Do as `_Wide.coefficients` does, without forming R."""
        weights = sigma.ratio * sigma.solve(self.scatter, M @ self.cross.T)
        B = M + weights @ self.drift[self.y]
        B[:, self.rows] -= weights
        return B / sigma.ridge

    def keep(self, features: Array) -> _Tall | _Wide:
        drift = self.drift[:, self.removed] @ self.data.Y[self.removed].take(features, axis=1)
        R = np.empty((self.n, features.size))
        _drifted_residuals(self.data.Y, self.rows, features.view(np.uintp), self.y, drift, R)
        return _tall_or_wide(R)


class _Fit(NamedTuple):
    """A classifier on all features. `means` and `origin` are measured from the data's centre.

    It is the paper's for the samples less `origin`, so its M is ``means - origin``.
    """

    part: _Part
    sigma: _Sigma
    B: Array
    means: Array
    origin: Array


def _fit_whole(data: _Data, al: float | None, centred: bool) -> _Fit:
    """Fit to all the samples."""
    fit = data.part(None).fit(al, centred)
    origin = np.zeros(data.p) if centred else -data.centre
    return _Fit(fit.part, fit.sigma, fit.part.to_features(fit.B), data.means, origin)


def _fit_folds(data: _Data, al: float | None, centred: bool) -> Iterator[_Fit]:
    """Fit without each fold in turn. Several folds share each pass over the data."""
    room = max(_FOLD_MEMORY * data.Y.size, _SMALL_CELLS)
    cells_per_fold = 2 * data.G * data.p + 2 * data.gram.size
    batch = 1 + int(room // cells_per_fold)
    folds = range(len(data.folds))
    for first in folds[::batch]:
        try:
            fits = [data.part(fold).fit(al, centred) for fold in folds[first : first + batch]]
        except ValueError as error:
            raise _UnfitFoldError(
                f"A cross-validation fold cannot be fitted ({error}). To fit without folds, "
                "pass one K (as kgrid) and one q."
            ) from error
        for _, group in groupby(fits, lambda fit: fit.part.data):
            yield from _in_features(list(group))


def _in_features(fits: list[_Fit]) -> Iterator[_Fit]:
    """Convert fits to the same data from their part's coordinates, all in one product."""
    stacked = np.concatenate([rows for fit in fits for rows in (fit.B, fit.means, [fit.origin])])
    rest = fits[0].part.to_features(stacked)
    for fit in fits:
        G = len(fit.B)
        yield _Fit(fit.part, fit.sigma, B=rest[:G], means=rest[G : 2 * G], origin=rest[2 * G])
        rest = rest[2 * G + 1 :]


# ---- Shared with msvm_numba.py: compiling --------------------------------------------------------


class _ForgivingCache(FunctionCache):
    """Numba's disk cache, in which whatever goes wrong only costs compiling again."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with self._emptied_on_failure():
            overload = super().load_overload(sig, target_context)
            # Two processes that compile for different types can claim the same data file.
            if overload and overload.signature.args == normalize_signature(sig)[0]:
                return overload
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with self._emptied_on_failure():
            super().save_overload(sig, data)

    @contextmanager
    def _emptied_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                self.flush()


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function, and cache it on disk where that is possible."""
    # The cache is only good for the import name that wrote it, so file it under that name.
    function.__qualname__ = f"{__name__}.{function.__name__}"
    jit = numba.njit(nogil=True, error_model="numpy", fastmath=_FASTMATH, **options)
    kernel: Any = jit(function)
    if __name__ in sys.modules:  # a module that was loaded by its path has no import name
        with suppress(RuntimeError, OSError):  # no writable folder
            kernel._cache = _ForgivingCache(function)
    return kernel


# ---- End of the shared part ----------------------------------------------------------------------


# ---- Kernels ------------------------------------------------------------------------------------

_FASTMATH = False  # the order of the sums below is what keeps their digits


@_compiled
def _row_lengths(B: Array, lengths: Array, sums: Array) -> None:
    """Add up the features' lengths by `SELECTORS`, each kind times a factor of its own.

    `lengths` and `sums` start at zero.
    """
    G, p = B.shape
    largest, variance, norm2, norm1 = lengths[0], lengths[1], lengths[2], lengths[3]
    for g in range(G):
        for j in range(p):
            largest[j] = max(largest[j], abs(B[g, j]))
    top = _UNDERFLOW
    for j in range(p):
        if largest[j] > top:
            top = largest[j]
    unit = math.ldexp(1.0, -math.frexp(top)[1])  # an exact scaling that keeps squares in range
    for g in range(G):
        for j in range(p):
            norm2[j] += (unit * B[g, j]) ** 2
            norm1[j] += abs(unit * B[g, j])
            sums[j] += unit * B[g, j]
    for g in range(G):
        for j in range(p):  # with no division, exact ties stay ties
            variance[j] += (G * (unit * B[g, j]) - sums[j]) ** 2
    for j in range(p):
        norm2[j] = math.sqrt(norm2[j])


@_compiled
def _copy_rows(B: Array, rows: Array, out: Array) -> None:
    for j in rows:
        for g in range(B.shape[1]):
            out[j, g] = B[j, g]


@_compiled
def _level_ties(scores: Array) -> None:
    """Raise the scores that tie with a sample's best to that one, so that the first class wins."""
    n, G = scores.shape
    for i in range(n):
        best = scores[i, 0]
        for g in range(1, G):
            best = max(best, scores[i, g])
        for g in range(G):
            scores[i, g] = best if best - scores[i, g] < _SCORE_TIE else scores[i, g]


@_compiled
def _class_sums(rows: Array, y: Array, sums: Array) -> None:
    for i in range(len(rows)):
        row, total = rows[i], sums[y[i]]
        for j in range(len(row)):
            total[j] += row[j]


@_compiled
def _add_by_class(rows: Array, y: Array, shifts: Array) -> None:
    for i in range(len(rows)):
        row, shift = rows[i], shifts[y[i]]
        for j in range(len(row)):
            row[j] += shift[j]


@_compiled
def _drifted_residuals(
    Y: Array, rows: Array, features: Array, y: Array, drift: Array, R: Array
) -> None:
    for i in range(len(rows)):
        residual, shift = Y[rows[i]], drift[y[i]]
        for k in range(len(features)):
            R[i, k] = residual[features[k]] - shift[k]


@_compiled
def _split_means(
    Y: Array, start: int, y: Array, counts: Array, within: Array, between: Array
) -> None:
    """Turn some columns of Y from samples into residuals, class means and centre; see `_Data`.

    Their sums of squares are added to `within` and `between`.
    """
    total, n, features = len(y), 0, range(len(within))
    for count in counts:
        n += count
    centre = Y[-1, start:]
    for j in features:  # measured from one of its values, a constant feature is exactly zero
        centre[j] = Y[0, start + j]
    for i in range(n):
        row, mean = Y[i, start:], Y[total + y[i], start:]
        for j in features:
            mean[j] += row[j] - centre[j]
    overall = np.zeros(len(within))
    for g in range(len(counts)):
        mean = Y[total + g, start:]
        for j in features:
            overall[j] += mean[j]
            mean[j] /= max(counts[g], 1)
    for i in range(total):
        row, mean = Y[i, start:], Y[total + y[i], start:]
        for j in features:
            row[j] = (row[j] - centre[j]) - mean[j]
        if i < n:
            for j in features:
                within[j] += row[j] * row[j]
    for j in features:
        overall[j] /= n
        centre[j] += overall[j]
    for g in range(len(counts)):
        mean = Y[total + g, start:]
        for j in features:
            mean[j] -= overall[j]
            between[j] += counts[g] * mean[j] * mean[j]


@_compiled
def _add(A: Array, B: Array, out: Array) -> None:
    for k in range(len(A)):
        for j in range(A.shape[1]):
            out[k, j] = A[k, j] + B[k, j]


@_compiled
def _add_kurtoses(
    Y: Array, start: int, stop: int, bounds: Array, about_mean: bool, g2: Array
) -> None:
    """Add the excess kurtoses of some features, without each fold to g2[fold], and whole to g2[-1].

    Powers are summed about a value that is not held out, and sums are only ever added to each
    other. So neither an outlier in a fold nor a constant remainder leaves rounding behind.
    """
    folds, n, size = len(bounds) - 1, bounds[-1], stop - start
    # The sums of the first four powers: in each fold, in the folds before it, and in the rest
    own = np.zeros((folds + 1, 4, size))
    before = np.zeros((folds + 1, 4, size))
    rest = np.zeros((folds + 1, 4, size))
    unit = np.zeros(size)
    reference = Y[0, start:] if about_mean else np.zeros(size)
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


@_compiled
def _by_feature(B: Array, means: Array, origin: Array, terms: Array) -> None:
    """Lay out what each feature adds to the scores, x * terms[j, g, 0] - terms[j, g, 1]."""
    for j in range(len(terms)):
        for g in range(len(B)):
            terms[j, g, 0] = B[g, j]
            terms[j, g, 1] = B[g, j] * ((means[g, j] + origin[j]) / 2)


@_compiled
def _restore(Y: Array, first: int, means: Array, x: Array) -> None:
    """Add the rows `means` of Y to the residuals from row `first` on, into the columns of x."""
    for start in range(0, len(x), _TRANSPOSED_AT_ONCE):
        stop = min(start + _TRANSPOSED_AT_ONCE, len(x))
        for i in range(len(means)):
            residual, mean = np.uintp(first + i), np.uintp(means[i])
            for j in range(np.uintp(start), np.uintp(stop)):
                x[j, i] = Y[residual, j] + Y[mean, j]


@_compiled
def _score_cells(
    x: Array,
    first: int,
    count: int,
    model: tuple[Array, ...],
    grid: Array,
    sampled: Array,
    running: Array,
    labels: Array,
    scores: Array,
) -> None:
    """Classify `count` columns of x, the samples from `first` on, for each K and ranking.

    All go into `labels`, and the `sampled` ones into `scores`. The scores are `running` sums
    down the ranking, four features at a time.
    """
    terms, log_prior, classes, rankings = model
    G, samples = len(classes), range(count)
    slots = range(np.searchsorted(sampled, first), np.searchsorted(sampled, first + count))
    top = np.zeros(count)
    for column in range(len(rankings)):
        ranking = rankings[column]
        for g in range(G):
            for i in samples:
                running[g, i] = log_prior[g]
        for row in range(len(grid)):
            if column and grid[row] == len(x):  # with every feature kept, the rankings agree
                for i in samples:
                    labels[row, column, first + i] = labels[row, 0, first + i]
                for slot in slots:
                    for g in classes:
                        scores[row, column, slot, g] = scores[row, 0, slot, g]
                break
            last = grid[row] - 1
            for k in range(grid[row - 1] if row else 0, last + 1, 4):
                # Past the last feature, it is repeated with a weight of zero.
                a, b = ranking[k], ranking[min(k + 1, last)]
                c, d = ranking[min(k + 2, last)], ranking[min(k + 3, last)]
                wb, wc, wd = k + 1 <= last, k + 2 <= last, k + 3 <= last
                for g in range(G):
                    A, B = terms[a, g, 0], wb * terms[b, g, 0]
                    C, D = wc * terms[c, g, 0], wd * terms[d, g, 0]
                    offset = terms[a, g, 1] + wb * terms[b, g, 1]
                    offset += wc * terms[c, g, 1] + wd * terms[d, g, 1]
                    for i in samples:
                        running[g, i] += (
                            A * x[a, i] + B * x[b, i] + C * x[c, i] + D * x[d, i] - offset
                        )
            _first_of_the_best(running, classes, top, labels[row, column, first:])
            for slot in slots:
                for g in range(G):
                    scores[row, column, slot, classes[g]] = running[g, sampled[slot] - first]


@_compiled
def _first_of_the_best(scores: Array, classes: Array, top: Array, labels: Array) -> None:
    """Label the first ``len(top)`` columns of `scores`. Ties go as in `_level_ties`."""
    samples = range(len(top))
    for i in samples:
        top[i] = scores[0, i]
    for g in range(1, len(classes)):
        for i in samples:
            top[i] = max(top[i], scores[g, i])
    for i in samples:
        labels[i] = classes[-1]
    for g in range(len(classes) - 1):
        label = np.int16(classes[g])
        for i in samples:  # without a branch, so that it vectorises
            candidate = label if top[i] - scores[g, i] < _SCORE_TIE else np.int16(MAX_CLASSES)
            labels[i] = min(labels[i], candidate)


@_compiled
def _fold_rates(labels: Array, y: Array, bounds: Array, rates: Array) -> None:
    """Fill `rates`, folds x values of K x selectors, with the shares of wrong `labels`."""
    for fold, row, column in np.ndindex(rates.shape):
        truth = y[bounds[fold] : bounds[fold + 1]]
        predicted = labels[row, column, bounds[fold] :]
        wrong = 0
        for i in range(len(truth)):
            wrong += predicted[i] != truth[i]
        rates[fold, row, column] = wrong / len(truth)


@_compiled
def _sharpness(
    scores: Array, offsets: Array, y: Array, weights: Array, doubt: float, losses: Array
) -> float:
    """Return the 1 / T of `_calibrate`, and fill in the `losses` there.

    It minimises the log loss against targets that give `doubt` to the wrong classes. That is
    convex in 1 / T, so Newton's method finds it, with bisection where a step goes too far.
    """
    n, G = scores.shape
    typical_lead, target_lead = 0.0, 0.0
    for i in range(n):
        rivals, leads = -1, 0.0
        for g in range(G):
            if scores[i, g] > -np.inf:
                rivals += 1
                leads += scores[i, g] - scores[i, y[i]]
                typical_lead += abs(scores[i, g] - scores[i, y[i]]) / (n * G)
        target_lead += weights[i] * doubt * leads / rivals
    if typical_lead < _SCORE_TIE:  # all classes tie, at any temperature
        _log_losses(scores, offsets, y, weights, 1.0, losses)
        return 1.0
    beta = _FLATTEST / typical_lead
    low, high = beta, np.inf
    for _ in range(_NEWTON_STEPS):
        expected_lead, curvature = _log_losses(scores, offsets, y, weights, beta, losses)
        slope = expected_lead - target_lead
        if slope > 0:
            high = beta
        else:
            low = beta
        step = -slope / curvature if curvature > 0 else np.inf
        if min(high - low, abs(step)) <= _NEWTON_TOLERANCE * beta:
            break
        if low < beta + step < high:
            beta += step
        else:
            beta = 2 * low if high == np.inf else math.sqrt(low * high)
    return beta


@_compiled
def _log_losses(
    scores: Array, offsets: Array, y: Array, weights: Array, beta: float, losses: Array
) -> tuple[float, float]:
    """Fill in the weighted log losses, and return their sum's first two derivatives in beta."""
    n, G = scores.shape
    slope, curvature = 0.0, 0.0
    for i in range(n):
        own, top = scores[i, y[i]], -np.inf
        for g in range(G):
            top = max(top, beta * (scores[i, g] - own) + offsets[g])
        total, leads, squares = 0.0, 0.0, 0.0
        for g in range(G):
            lead = scores[i, g] - own
            odds = math.exp(beta * lead + offsets[g] - top)
            if odds > 0:
                total += odds
                leads += odds * lead
                squares += odds * lead * lead
        losses[i] = weights[i] * (top + math.log(total) - offsets[y[i]])
        slope += weights[i] * leads / total
        curvature += weights[i] * (squares / total - (leads / total) ** 2)
    return slope, curvature


# ---- Shared with msvm_numba.py: input checks -----------------------------------------------------

_BATCH_CELLS = 2**20  # the numbers that prediction works on at a time
_MIN_BATCH = 256  # samples that are worth a matrix product, however long they are
_MISSING = ("None", "nan", "<NA>", "NaT")  # how Python, NumPy and pandas print a missing entry


def read_array(name: str, value: Any) -> Array:
    """Return `value` as a NumPy array of one plain type. Errors call it `name`.

    Missing entries that the conversion would hide, such as masked ones, are refused.
    """
    if type(value) is np.ndarray and value.dtype.kind not in "OT":
        return value
    if _is_a(value, "scipy.sparse", "sparray", "spmatrix"):
        raise TypeError(f"{name} is sparse, but must be a dense array; pass {name}.toarray()")
    if _is_a(value, "anndata", "AnnData", "Raw"):
        raise TypeError(f"{name} is an AnnData object; pass its .X, or its .to_df() to keep names")
    try:
        masked = np.ma.array(value, copy=False)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, with rows of one length") from error
    if np.ma.is_masked(masked):
        raise _missing(name, value, masked.shape, int(masked.mask.argmax()))
    array = np.asarray(masked)
    if array.dtype.kind in ("T" if isinstance(value, np.ndarray) else "US"):
        array = np.array(value, dtype=object)  # NumPy spells ["a", nan] as ["a", "nan"]
    if array.dtype != object or not array.size:
        return array

    kinds = set(map(type, array.flat))
    if all(issubclass(kind, Real | np.bool_ | Decimal) for kind in kinds):
        array = np.array(array.tolist())
        return array.astype(float) if array.dtype == object else array
    if any(all(issubclass(kind, text) for kind in kinds) for text in (str, bytes)):
        return array
    for index, entry in enumerate(array.flat):
        if not isinstance(entry, str) and str(entry) in _MISSING:
            raise _missing(name, value, array.shape, index)
    found = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(
        f"{name} holds entries of type {found}, but an argument must be all strings or all "
        "real numbers; convert them to one plain type"
    )


def _is_a(value: Any, library: str, *classes: str) -> bool:
    """Do `isinstance` without importing the library, which is loaded if `value` comes from it."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def _by_column_type(name: str, value: Any) -> Any:
    """Convert a table whose columns have their own types. Leave any other value as it is.

    Left to themselves, pandas mixes booleans and floats as Python objects, polars takes dates
    for numbers, and pyarrow copies slowly.
    """
    if _is_a(value, "pandas", "DataFrame"):
        dtypes = set(value.dtypes)
        if all(dtype.kind in "biuf" for dtype in dtypes):
            common = np.result_type(np.float32, *(dtype.type for dtype in dtypes))
            return value.to_numpy(common, na_value=np.nan)
    elif _is_a(value, "polars", "DataFrame"):
        if any(dtype.is_temporal() for dtype in set(value.dtypes)):
            raise TypeError(f"{name} must hold real numbers, not dates")
    elif _is_a(value, "pyarrow", "Table", "RecordBatch"):
        complete = not any(column.null_count for column in value.columns)
        if complete:
            return np.array([np.asarray(column) for column in value.columns]).T
    return value


def _real(name: str, value: Any) -> Array:
    """Convert to an array of real numbers, which may be NaN or infinite."""
    array = read_array(name, _by_column_type(name, value))
    if not array.size:
        return np.empty(array.shape)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must hold real numbers")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not text or dates")
    return array


def _numbers(name: str, value: Any) -> Array:
    """Convert to an array of real numbers whose squares can be summed."""
    array = _real(name, value)
    index = _first_missing(name, array)
    if index is not None:
        raise _missing(name, value, array.shape, index)
    return array


def _first_missing(name: str, array: Array) -> int | None:
    """Return the flat index of the first NaN or infinity, if any. Refuse values that are huge."""
    if array.dtype.kind != "f":
        return None
    axes = list(range(array.ndim))
    squares = np.einsum(array, axes, array, axes, [])  # one pass, which wakes no BLAS threads
    if float(squares) < MAX_MAGNITUDE**2:
        return None
    finite = np.isfinite(array)
    if not finite.all():
        return int(finite.argmin())
    if float(np.abs(array).max()) > MAX_MAGNITUDE:
        raise ValueError(
            f"{name} has values beyond {MAX_MAGNITUDE:g}, whose squares overflow; rescale it"
        )
    return None


def _missing(name: str, value: Any, shape: tuple[int, ...], index: int) -> ValueError:
    """Return the error for a missing entry of `value`, at a flat index."""
    places = [f"entry {index}"]
    if len(shape) == 2:
        row, column = divmod(index, shape[1])
        places = [_place("row", row, _names(value, 0)), _place("column", column, _names(value, 1))]
    return ValueError(
        f"{name} has values that are missing or not finite (NaN, inf, None or masked), "
        f"first in {', '.join(places)}; drop or impute them"
    )


def _place(word: str, position: int, names: Array | None) -> str:
    return f"{word} {position}" if names is None else f"{word} {position} ({names[position]!r})"


def _names(table: Any, axis: int) -> Array | None:
    """Return the names along an axis of a table or a pandas Series, or None if it has none."""
    if _is_a(table, "pandas", "DataFrame", "Series"):
        names = table.axes[axis]
    elif _is_a(table, "xarray", "DataArray") and table.ndim:
        names = table.indexes.get(table.dims[axis])
    elif axis == 0:
        names = None
    elif _is_a(table, "pyarrow", "Table", "RecordBatch"):
        names = table.column_names
    else:
        names = getattr(table, "columns", None)  # polars, and the libraries that follow pandas
    return None if names is None else np.fromiter(names, object)


def _check_features(name: str, found: Array | None, expected: Array | None) -> None:
    """Refuse feature names that differ from the training data's, if both have names."""
    if found is None or expected is None:
        return
    for given, wanted in zip(found, expected, strict=False):
        if str(given) != str(wanted):  # as text, since a missing name equals nothing
            raise ValueError(
                f"{name} has feature {given!r} where the training data had {wanted!r}; pass the "
                f"same {len(expected)} features in the same order (or {name}.T if it is the "
                "other way round)"
            )


def _check_order(name: str, table: Any, axis: int, **vectors: Any) -> None:
    """Refuse a pandas vector that has the ids of the samples along `axis` in another order.

    Numbers are no ids: such an index is often left over from a shuffle or a subset.
    """
    for label, vector in vectors.items():
        if not _is_a(vector, "pandas", "Series", "DataFrame") or vector.empty:
            continue
        along = int(np.argmax(vector.shape))
        if isinstance(vector.axes[along][0], Real):
            continue
        ours, theirs = _names(table, axis), _names(vector, along)
        if ours is None or theirs is None or ours.size != theirs.size:
            continue
        pairs = zip(map(str, ours), map(str, theirs), strict=True)
        clashes = [(our, their) for our, their in pairs if our != their]
        if {our for our, _ in clashes} & {their for _, their in clashes}:
            our, their = clashes[0]
            raise ValueError(
                f"{name} and {label} have the same sample ids in different orders: {name} has "
                f"{our!r} where {label} has {their!r}. Reorder {label} with {label}.loc[ids], "
                f"or pass {label}.to_numpy() to pair them by position"
            )


def _flat(name: str, array: Array, size: int | None = None) -> Array:
    """Return a row, a column or a vector as a vector."""
    if array.ndim > 1 and array.size not in (0, max(array.shape)):
        hint = " (for one-hot labels, take the argmax over the classes)" if name == "y" else ""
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


def _count(name: str, value: Any, least: int, most: float = math.inf) -> int:
    rule = f"a whole number from {least} " + (f"to {most}" if most < math.inf else "up")
    return int(_scalar(name, value, lambda x: least <= x <= most and x.is_integer(), rule))


def _labels(y: Any) -> tuple[Array, Array]:
    """Return the sorted classes, and each label's position among them."""
    y = _flat("y", read_array("y", y))
    if y.size == 0:
        raise ValueError("y is empty; there are no samples")
    if y.dtype.kind not in "biuOUS" and (_numbers("y", y) % 1).any():
        raise ValueError("y has fractions, like a regression target; pass class labels")
    classes = np.unique(y)
    if classes.size > MAX_CLASSES:
        raise ValueError(
            f"y has {classes.size} classes, but the limit is {MAX_CLASSES}; are they sample ids?"
        )
    return classes, classes.searchsorted(y)


def _batches(n: int, cells_per_sample: int) -> list[slice]:
    """Cut n samples into batches whose working memory does not grow with n."""
    size = max(_MIN_BATCH, _BATCH_CELLS // cells_per_sample)
    return [slice(start, start + size) for start in range(0, n, size)]


# ---- End of the shared part ----------------------------------------------------------------------


# ---- CRDA's own input checks --------------------------------------------------------------------


def _flag(name: str, value: Any) -> bool:
    return bool(_scalar(name, value, lambda x: x in (0, 1), "True or False"))


def _weight(al: Any) -> float | None:
    return None if al is None else _scalar("al", al, lambda x: 0 <= x < 1, "in [0, 1)")


def _scale(scale: Any) -> bool | None:
    """Return None for "auto"."""
    rule = "'auto', True or False"
    if not isinstance(scale, str):
        return bool(_scalar("scale", scale, lambda x: x in (0, 1), rule))
    if scale != "auto":
        raise ValueError(f"scale must be {rule}, not {scale!r}")
    return None


def _is_backward(selection: Any) -> bool:
    if not isinstance(selection, str) or selection not in ("threshold", "backward"):
        raise ValueError(f"selection must be 'threshold' or 'backward', not {selection!r}")
    return selection == "backward"


def _selectors(q: Any, backward: bool) -> tuple[Selector, ...]:
    if isinstance(q, str) and q == "cv":
        return ("var",) if backward else SELECTORS
    return (_selector(q, "'cv', "),)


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
        given = dict(prior.items())  # it may have more labels, which these samples happen to lack
        if any(label not in given for label in classes.tolist()):
            raise ValueError(f"{rule}, with a key for each of the {classes.size} labels {classes}")
        prior = [given[label] for label in classes.tolist()]
    prior = _vector("prior", prior, classes.size)
    if not (prior.min() > 0 and (shares := prior / prior.sum()).all()):
        raise ValueError(f"{rule}, but holds {prior.min()}")
    return shares


def _given_grid(kgrid: Any, p: int) -> Array:
    grid = _vector("kgrid", kgrid)
    if not grid.size or grid.min() < 1 or (grid % 1).any():
        raise ValueError("kgrid, the values of K, must hold one or more whole numbers from 1 up")
    return grid.clip(1, p).astype(int)


def _given_folds(folds: Any, n: int) -> Array:
    folds = _flat("folds", read_array("folds", folds), n)
    ids = folds if folds.dtype.kind in "OUS" else _numbers("folds", folds)
    ids, folds = np.unique(ids, return_inverse=True)
    if ids.size < 2:
        raise ValueError("folds must hold at least two different fold ids")
    return folds


def _check_limit(what: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, but the limit is {limit:,}; {remedy}")


def _check_scores(cells: tuple[int, int], per_cell: int) -> None:
    remedy = "try fewer values of K or fewer samples, or selection='threshold' with one q"
    _check_limit("The number of held-out scores", math.prod(cells) * per_cell, MAX_ENTRIES, remedy)


def _sparse(name: str, X: Any) -> Any:
    """Convert to a float CSC array of finite entries, with repeated ones added up."""
    entries = X.tocoo()
    values = _real(name, entries.data).astype(float)
    entry = _first_missing(name, values)
    if entry is not None:
        index = int(entries.row[entry]) * X.shape[1] + int(entries.col[entry])
        raise _missing(name, X, X.shape, index)
    return sparse.csc_array((values, (entries.row, entries.col)), X.shape)


def _table(name: str, X: Any) -> Array:
    """Convert training data to a dense array, if they are within the limits."""
    if not hasattr(X, "shape"):
        X = _real(name, X)
    if len(X.shape) != 2 or 0 in X.shape:
        raise ValueError(
            f"{name} must be 2-D, features x samples, and not empty, but has shape {X.shape}"
        )
    p, n = X.shape
    remedy = "keep fewer features, such as those that vary most, or fewer samples"
    _check_limit(f"{name}'s number of features x samples", p * n, MAX_ENTRIES, remedy)
    _check_limit(f"The shorter side of {name}", min(p, n), MAX_SHORTER_SIDE, remedy)
    _check_limit(f"{name}'s number of samples", n, MAX_SAMPLES, "fit to a part of them")
    return _sparse(name, X).toarray() if sparse.issparse(X) else _numbers(name, X)


def _training(X: Any, y: Any, **per_sample: Any) -> tuple[Array | None, Array, Array, Array]:
    """Return the feature names, X, the classes and the labels' positions among them."""
    _check_order("X", X, axis=-1, y=y, **per_sample)
    names = _names(X, axis=0)
    X = _table("X", X)
    classes, y = _labels(y)
    if X.shape[1] != y.size:
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}; X must be features x samples, "
            "with a column per label (pass X.T if it is the other way round)"
        )
    size = len(X) * classes.size
    _check_limit("X's number of features x classes", size, MAX_COEFFICIENTS, "keep fewer features")
    return names, X, classes, y


def _test_table(Xt: Any, model: CRDA0Result) -> tuple[Any, Array]:
    """Return Xt as features x samples, and the rows in it of the model's features."""
    positions = model.locate(Xt)
    if positions is None:
        rows, p = model.features, len(model.B)
    else:
        Xt = Xt.iloc[positions]  # before any check, since the other rows are not needed
        rows, p = np.arange(model.K), model.K
    if not sparse.issparse(Xt):
        Xt = _numbers("Xt", Xt)
    if Xt.ndim < 2:
        Xt = Xt.reshape((p, 0) if Xt.shape == (0,) else (-1, 1))
    if Xt.shape[:-1] != (p,):
        raise ValueError(
            f"Xt has shape {Xt.shape}, but the model has {p} features; "
            "Xt must be features x samples (pass Xt.T if it is the other way round)"
        )
    return (_sparse("Xt", Xt) if sparse.issparse(Xt) else Xt), rows


def _locate(features: Array, trained: Any, given: Array) -> Array:
    """Find some of the `trained` names among those `given`. Names are compared as text."""
    ours, theirs = list(map(str, trained)), list(map(str, given))
    if ours == theirs:
        return features
    turn = "(or transpose it, if it is the other way round)"
    only_counts = all(name == str(position) for position, name in enumerate(theirs))
    if only_counts and len(theirs) not in (len(ours), features.size):
        raise ValueError(
            f"The test table has {len(theirs)} features that are only numbered, but the model has "
            f"{len(ours)}; pass them all, or name them {turn}"
        )
    wanted = [ours[j] for j in features]
    positions = {name: position for position, name in enumerate(theirs)}
    absent = [name for name in wanted if name not in positions]
    if absent:
        raise ValueError(
            f"The test table lacks {len(absent)} of the {len(wanted)} kept features, such as "
            f"{', '.join(map(repr, absent[:_NAMES_SHOWN]))}; add them {turn}"
        )
    occurrences = Counter(ours) | Counter(theirs)
    for name in wanted:
        if occurrences[name] > 1:
            raise ValueError(
                f"Several features are named {name!r}, so the kept one cannot be found by name; "
                "make the names unique, or pass all features in their training order"
            )
    return np.array([positions[name] for name in wanted])


def _matrix(name: str, B: Any, p: int | None = None, G: int | None = None) -> Array:
    """Return a copy of a features x classes matrix."""
    B = _numbers(name, B)
    if B.ndim != 2 or not B.size or B.shape != (p or len(B), G or B.shape[1]):
        raise ValueError(
            f"{name} has shape {B.shape}, but must be features x classes, ({p or 'p'}, {G or 'G'})"
        )
    return np.array(B, float, order="C")
