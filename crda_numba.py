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
after it add backward selection, choose K, calibrate the probabilities, and read the data.

M. N. Tabassum and E. Ollila, "Compressive Regularized Discriminant Analysis of
High-Dimensional Data with Applications to Microarray Studies", ICASSP (2018).

Part of msvm-crda. Free software under the GNU General Public License, version 3
or later, without any warranty. Needs NumPy, SciPy and Numba.
"""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from itertools import pairwise
from numbers import Number, Real
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

__version__ = "0.4.0"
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

type Array = NDArray[Any]
type Selector = str | float

SELECTORS: tuple[Selector, ...] = ("inf", "var", 2, 1)
_FLOATS = np.float32, np.float64  # the types of data that are read without a copy

# Limits, within which a fit needs less than 16 GB besides X
MAX_CLASSES = 1_000
MAX_ENTRIES = 200_000_000  # features x samples, unless backward selection screens them
MAX_SHORTER_SIDE = 8_000  # the lesser of the two, which is the Gram matrix's size
MAX_COEFFICIENTS = 10_000_000  # features x classes
MAX_SCORES = 500_000_000  # the held-out scores of a search
MAX_COPIED = 1_000_000_000  # dense values that are not floats laid out sample by sample
MAX_SAMPLES = 10_000_000
MAX_NK = 10_000
MAX_MAGNITUDE = 1e150  # sums of squares of larger values overflow
_NAMES_SHOWN = 5  # in one message

# The rules of threshold selection
_CORE_START = 1 / 20  # R's grid starts at this share of the features
_ALIKE_MOST = 2  # alike spreads have a root mean square within this factor of their lower quartile,
_ALIKE_BEST = 5  # and within this one of the spread of the feature that best separates the classes

# The rules of backward selection
_HALVE_UNTIL = 256  # the features are halved down to this many, and from there divided by root 2
_LONGEST = 1024  # neither the default list nor the default screen has more features
_LARGE = 512  # data with more samples are screened, to at least this many features
_SAMPLES_PER_FEATURE = 3  # between those two sizes, a screen has a feature for this many samples
_LEAST_AL = 0.3  # genes that are nearly all zero would drive the estimate of al to 0

# The rules of calibration
_CALIBRATION_CELLS = 2**16  # samples x classes that are enough to fit a temperature
_FLATTEST = 1e-3  # the least typical log odds, so that probabilities keep the scores' order
_NEWTON_STEPS = 200  # far more than a temperature needs; a compiled loop cannot be interrupted

# Tolerances
_TIE = 1e-12  # numbers this close (relative to their size, or log odds) differ only by rounding
_PRECISION = 1e-9  # temperatures are found to this relative error, so a smaller gain is none
_CANCELLED = 1e-4  # a difference below this share of its terms has lost too many digits
_UNDERFLOW = 1e-290  # a sum of squares below this has lost digits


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
    means : ndarray, (K,), or None
        The kept features' overall means. None likewise.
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
    means: Array | None = field(default=None, repr=False, kw_only=True)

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
        """Return probabilities, samples x classes, for a population whose shares are `prior`.

        `crda` calibrates them on its folds. Without folds they are the model's own posterior.
        """
        return self._map_scores(lambda scores: _softmax(self._log_odds(scores)), Xt)

    def summary(self) -> dict[str, Array]:
        """Return the columns of a table with a row per kept feature, best first.

        They are "feature" (its name or position), and for each class "difference <class>"
        (see `differences`) and "coefficient <class>". `pandas.DataFrame` takes the dict as it is.
        """
        columns = {"feature": self._kept_names()}
        if self.differences is not None:
            columns |= self._by_class("difference", self.differences)
        return columns | self._by_class("coefficient", self.B[self.features])

    def scoring_table(self) -> dict[str, Array]:
        """Return the whole model as columns: "feature", "mean" and each class's "weight <class>".

        The first row, "(intercept)", has the value 1 in every sample. The softmax of a sample's
        weighted sums is `predict_proba`. "mean" can stand in for a feature that was not measured.
        """
        kept = self.features
        B, M, muX = self.B[kept], self.M[kept], self.muX[kept]
        intercepts = _discriminants(-muX[:, None], B, M) + self._prior_scores()
        means = self.means
        if means is None:
            means = muX if self.muX.any() else M @ self.prior
        names = np.array(["(intercept)", *self._kept_names().tolist()], object)
        weights = self._by_class("weight", self._log_odds(np.vstack([intercepts, B])))
        return {"feature": names, "mean": np.append(1, means)} | weights

    def locate(self, table: Any, axis: int = 0) -> Array | None:
        """Find the kept features, best first, by name in a table's rows (axis 0) or columns (-1).

        Return their positions, or None if the table or the training data has no names.
        """
        names = None if self.feature_names is None else _feature_names(table, axis)
        return None if names is None else _locate(self.features, self.feature_names, names)

    def _kept_names(self) -> Array:
        kept = self.features.copy()
        return kept if self.feature_names is None else self.feature_names[kept]

    def _by_class(self, title: str, table: Array) -> dict[str, Array]:
        return {f"{title} {label}": table[:, g].copy() for g, label in enumerate(self.classes)}

    def _prior_scores(self) -> Array:
        return np.log(self.prior)

    def _log_odds(self, scores: Array) -> Array:
        return scores

    def _map_scores(self, keep: Callable[[Array], Array], Xt: Any) -> Array:
        """Score the samples a batch at a time, and gather what `keep` makes of the scores."""
        table, rows = _test_table(Xt, self)
        kept = self.features
        B, M, muX = self.B[kept], self.M[kept], self.muX[kept][:, None]
        template = keep(np.empty((0, self.classes.size)))
        gathered = np.empty((table.shape[1], *template.shape[1:]), template.dtype)
        for batch in _batches(table.shape[1], self.K + self.classes.size):
            x = table[rows, batch]
            x = (x.toarray() if sparse.issparse(x) else x) - muX
            with np.errstate(all="ignore"):
                scores = _discriminants(x.astype(float, copy=False), B, M) + self._prior_scores()
            if not np.isfinite(scores).all():
                raise ValueError("Xt has values so large that the scores overflow; rescale it")
            best = scores.max(axis=1, keepdims=True)
            gathered[batch] = keep(np.where(best - scores < _TIE, best, scores))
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
        The selector chosen. Backward selection uses none.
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
    marks : ndarray, (K,), or None
        For each kept feature, the class whose turn kept it. None if classes took no turns.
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
    marks: Array | None = field(default=None, repr=False)

    def summary(self) -> dict[str, Array]:
        """Return the columns of `CRDA0Result.summary`, "marks" and "share of folds".

        Where the classes took no turns, a feature marks the class in which it is highest.
        """
        highest = self.classes[self.M[self.features].argmax(axis=1)]
        marks = highest if self.marks is None else self.marks.copy()
        columns = {"feature": self._kept_names(), "marks": marks} | super().summary()
        if self.fold_shares is not None:
            columns["share of folds"] = self.fold_shares.copy()
        return columns

    def _prior_scores(self) -> Array:
        # R adds the prior to the raw scores. Backward selection adds it to the calibrated ones.
        return np.log(self.prior) * (self.temperature if self.selection == "backward" else 1)

    def _log_odds(self, scores: Array) -> Array:
        return scores / self.temperature


def _softmax(scores: Array) -> Array:
    with np.errstate(under="ignore"):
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
        Backward selection needs none.
    prior : {"uniform", "estimated"}, sequence or mapping
        Class probabilities: equal, the class shares, or positive numbers, in sorted
        class order or keyed by label.
    kgrid : int or sequence of int, optional
        The numbers of features to try. By default 1 to p, or to at most 1,024 for "backward".
    nK : int
        The number of points in R's grid, which is the core of the default grid for "threshold".
    nfolds : int
        The number of stratified folds. n or more gives leave-one-out.
    centerX : bool
        Subtract each feature's training mean from `X` and from test data. "backward" always does.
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
        them in steps, in which the classes take turns to keep one, and solves for B again each
        time. It gives better short lists, and screens large data first, so it takes any size.
    """
    names, X, classes, y = _training(X, y, folds=folds)
    p, n = np.shape(X)
    backward = _is_backward(selection)
    kgrid = None if kgrid is None else _given_grid(kgrid, p)
    rules = _Rules(_weight(al), _flag("centerX", centerX))
    if backward:
        rules = _Rules(rules.al, True, _LEAST_AL, _screen_size(p, n, kgrid))
    selectors, nK = _selectors(q, backward), _count("nK", nK, 1, MAX_NK)
    options = _Options(backward, rules, selectors, _prior(prior, classes, y), kgrid, nK)
    standardise = _scale(scale)
    nfolds = min(_count("nfolds", nfolds, 2), n)
    seed = _count("random_state", random_state, 0)
    folds = _stratified_folds(y, nfolds, seed) if folds is None else _ids("folds", folds, n)
    _check_search(p, y, options)

    data = _read(_table(X, rules.screen), y)
    choice = _search_scales(data, _share_out(folds, y) if backward else folds, standardise, options)
    fit = _fit(choice.data, rules) if choice.fit is None else choice.fit
    B, ranking, turns = _final_model(fit, choice, backward)
    kept = ranking[: choice.K]
    result = CRDAResult(
        yhat=None,
        B=(B * choice.data.factors).T,
        M=data.whole.class_means(rules.centred).T,
        K=choice.K,
        Ind=ranking,
        muX=fit.origin,
        prior=options.prior,
        classes=classes,
        feature_names=names,
        differences=data.whole.differences(kept),
        means=data.whole.centre[kept],
        q=choice.q,
        regparam=fit.sigma.al,
        kgrid=choice.grid,
        selectors=selectors,
        cverr=None,
        selection=selection,
        scale=choice.data is not data,
        marks=None if turns is None else classes[turns],
    )
    if (found := choice.validation) is not None:
        times_kept = np.bincount(found.kept.ravel(), minlength=p)
        result = replace(
            result,
            cverr=found.cverr,
            cvse=found.cvse,
            cvpred=classes[found.labels],
            fold_shares=times_kept[kept] / len(found.kept),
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
    """
    if (B is None) != (M is None):
        raise ValueError("B and M must be given together; pass both or neither")
    if B is None and X is None:
        raise ValueError("X can be None only if B and M are given")
    q = _selector(q)
    K = None if K is None else _count("K", K, 1)
    if B is None:
        names, X, classes, y = _training(X, y)
        data = _read(_table(X), y)
        whole, fit = data.whole, _fit(data, _Rules(al=None, centred=False))
        B, M = fit.B.T, fit.M.T
    else:
        whole = None
        names = _names(B if X is None else X, axis=0)
        classes, y = _labels(y)
        B = _matrix("B", B, len(names) if names is not None else None, classes.size)
        M = _matrix("M", M, *B.shape)
    prior = _prior("estimated" if prior is None else prior, classes, y)
    K, ranking = _select(B, K, q, _TIE)
    model = CRDA0Result(None, B, M, K, ranking, np.zeros(len(B)), prior, classes, names)
    if whole is not None:
        kept = model.features
        model = replace(model, differences=whole.differences(kept), means=whole.centre[kept])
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
    """
    _, X, classes, y = _training(X, y)
    table = _table(X)
    al, data = _weight(al), _read(table, y)
    if M is None:
        fit = _fit(data, _Rules(al, centred=False))
        return Coefficients(fit.B.T, fit.M.T, fit.sigma.al)
    M = _matrix("M", M, table.p, classes.size)
    al = _regparam(table, centred=True) if al is None else al
    scatter = data.scatter(np.arange(table.n), np.arange(table.p), y, M.T)
    return Coefficients(scatter.coefficients(_sigma(al, y.size, scatter, M.T), M.T).T, M, al)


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
    """
    B, q = _matrix("B", B), _selector(q)
    if q == "var" and B.shape[1] < 2:
        raise ValueError("q='var' needs a B with at least two columns; use another q")
    K, ranking = _select(B, None if K is None else _count("K", K, 1), q, 0.0)
    kept = np.zeros(B.shape)
    kept[ranking[:K]] = B[ranking[:K]]
    return Thresholded(kept, K, ranking)


def crda_regparam(X: ArrayLike, centerX: bool = True) -> float:
    """Estimate `al`, the weight of the sample covariance in [0, 1), by the Ell2-RSCM formula.

    Parameters
    ----------
    X : array_like, (p, n)
        Features x samples, with at least 4 samples.
    centerX : bool
        Subtract each feature's mean first.
    """
    return _regparam(_table(_shaped(X)), _flag("centerX", centerX))


# ---- The paper's method -------------------------------------------------------------------------
#
# From here on, B and M are transposed, to classes x features, unless a docstring says otherwise.
# R holds the residuals, samples x features: each sample less its class mean. So S = R' R / n.


class _Sigma(NamedTuple):
    """The regularized covariance ``al S + ridge I``, written as ``ridge (I + ratio R' R)``."""

    al: float
    ridge: float
    ratio: float

    def solve(self, gram: Array, rows: Array) -> Array:
        """Return ``rows (I + ratio gram)^-1``."""
        system = self.ratio * gram
        system.flat[:: len(system) + 1] += 1
        return np.linalg.solve(system, rows.T).T


class _Tall(NamedTuple):
    """The scatter of no more features than samples. `gram` is R' R."""

    gram: Array

    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        """Return B, by solving a p x p system."""
        return sigma.solve(self.gram, M) / sigma.ridge

    def blocks(self, D: Array) -> list[Array]:
        """Return matrices whose squares add up to those of R' R + D' D."""
        return [self.gram + D.T @ D]

    def keep(self, features: Array) -> _Tall:
        return _Tall(self.gram.take(features, axis=0).take(features, axis=1))


class _Wide(NamedTuple):
    """The scatter of more features than samples. `gram` is R R'."""

    gram: Array
    R: Array

    def coefficients(self, sigma: _Sigma, M: Array) -> Array:
        """Return B, by Woodbury's identity and an n x n system."""
        weights = sigma.ratio * sigma.solve(self.gram, M @ self.R.T)
        return (M - weights @ self.R) / sigma.ridge

    def blocks(self, D: Array) -> list[Array]:
        return [self.gram, D @ D.T, math.sqrt(2) * (D @ self.R.T)]

    def keep(self, features: Array) -> _Tall | _Wide:
        R = self.R.take(features, axis=1)
        return _Wide(R @ R.T, R) if features.size > len(R) else _Tall(R.T @ R)


class _Rules(NamedTuple):
    """How to fit. The defaults are the paper's."""

    al: float | None
    centred: bool
    least_al: float = 0.0  # for its estimate
    screen: int | None = None  # how many features to fit


class _Fit(NamedTuple):
    """The paper's classifier on some `features`, for the samples less `origin`."""

    classes: Array  # those that its samples have
    features: Array
    others: Array  # the features that were screened out, best first
    origin: Array
    scatter: _Tall | _Wide
    sigma: _Sigma
    M: Array
    B: Array


def _fit(data: _Data, rules: _Rules, rows: Array | None = None) -> _Fit:
    """Fit to some rows of the data, or by default to all."""
    rows, classes, y, moments = data.part(rows)
    if classes.size < 2:
        raise ValueError("its training part has only one class")
    features, others = _screen(moments, data.factors, rules.screen or data.X.p)
    origin = moments.centre if rules.centred else np.zeros(data.X.p)
    moments, factors = moments.keep(features), data.factors[features]
    scatter = data.class_scatter(rows, features, y, moments.class_means(centred=False))
    between = moments.means * factors * np.sqrt(moments.counts)[:, None]
    al = rules.al
    if al is None:
        al = max(_ell2_weight(y.size, scatter, between, moments.kurtoses), rules.least_al)
    sigma = _sigma(al, y.size, scatter, between)
    M = moments.class_means(rules.centred) * factors
    B = scatter.coefficients(sigma, M)
    return _Fit(classes, features, others, origin, scatter, sigma, M, B)


def _sigma(al: float, n: int, scatter: _Tall | _Wide, means: Array) -> _Sigma:
    """Shrink S towards the multiple of I that has the same trace."""
    p, within = means.shape[1], float(scatter.gram.trace())
    if not within > max(_UNDERFLOW, _TIE**2 * np.vdot(means, means)):
        raise ValueError("X has no variance within classes, or too little to square")
    if 1 - al < p * math.ulp(1.0):
        raise ValueError(f"al = {al} is too near 1 for {p} features; lower it")
    ridge = (1 - al) * within / (n * p)
    return _Sigma(al, ridge, al / n / ridge)


def _ell2_weight(n: int, scatter: _Tall | _Wide, D: Array, kurtoses: Array) -> float:
    """Estimate al from the total scatter, R' R + D' D, and the features' excess kurtoses."""
    if n < 4:
        raise ValueError(f"X has {n} samples, but estimating al needs at least 4; pass al")
    p, trace = kurtoses.size, scatter.gram.trace() + np.vdot(D, D)
    if not trace > _UNDERFLOW:
        raise ValueError("X has no variance, or too little to square; check or rescale it")
    shares = (block / trace for block in scatter.blocks(D))
    concentration = float(sum(np.vdot(share, share) for share in shares))
    kurtosis = (n - 1) / ((n - 2) * (n - 3)) * ((n + 1) * float(kurtoses.mean()) + 6)
    kappa = max(kurtosis / 3, -2 / (p + 2) * 39 / 40)  # just inside the elliptical lower bound
    tau2 = kappa / n
    tau1 = 1 / (n - 1) + tau2
    a = tau1 / (1 + tau2)
    b = (1 + tau2) / (1 + tau1 * (1 - 2 * tau1) + tau2 * (2 + tau1 + tau2))
    sphericity = b * p * (concentration - a)
    excess = min(p - 1, sphericity - 1)
    return excess / (excess + (sphericity + p) * tau1 + sphericity * tau2) if excess > 0 else 0.0


def _regparam(X: _Table, centred: bool) -> float:
    """Estimate al without labels."""
    data = _read(X, np.zeros(X.n, np.intp), centred)
    scatter = data.scatter(np.arange(X.n), np.arange(X.p), data.y, data.whole.centre[None])
    return _ell2_weight(X.n, scatter, np.zeros((1, X.p)), data.whole.kurtoses)


def _select(B: Array, K: int | None, q: Selector, tie: float) -> tuple[int, Array]:
    """Threshold B, features x classes: return how many rows to keep, and all rows in order."""
    lengths = _lengths(np.ascontiguousarray(B.T), q)
    return _default_K(lengths) if K is None else min(K, len(B)), _ranking(lengths, tie)


def _discriminants(x: Array, B: Array, M: Array) -> Array:
    """Return the scores without the prior, samples x classes. x, B and M have a row per feature."""
    scores = x.T @ B
    scores -= np.einsum("jg,jg->g", M, B) / 2
    return scores


def _lengths(B: Array, q: Selector) -> Array:
    """Return the features' lengths, up to a common factor."""
    sizes = np.abs(B)
    if q == "inf":
        return sizes.max(axis=0)
    if q == 1:
        return sizes.sum(axis=0)
    if q in ("var", 2):
        exponent = math.frexp(max(sizes.max(), _UNDERFLOW))[1]
        B = B * 2.0**-exponent  # an exact scaling that keeps the squares in range
        if q == "var":
            B = len(B) * B - B.sum(axis=0)  # with no division, exact ties stay ties
        squares = np.einsum("gj,gj->j", B, B)
        return squares if q == "var" else np.sqrt(squares)
    sizes.sort(axis=0)  # so that the same entries give the same sum
    shares = np.divide(sizes, sizes[-1], out=np.zeros_like(sizes), where=sizes[-1] > 0)
    return sizes[-1] * (shares**q).sum(axis=0) ** (1 / float(q))


def _default_K(lengths: Array) -> int:
    excess = lengths - lengths.min()  # so that equal lengths do not exceed their rounded mean
    return max(1, int(np.count_nonzero(excess > excess.sum() / excess.size)))


def _ranking(values: Array, tie: float = _TIE) -> Array:
    """Order the last axis from largest to least, with values that tie in their given order.

    Discrete data and duplicates give many equal values, which rounding must not reorder.
    """
    order = (-values).argsort()  # many times faster than a stable sort, but ties need mending
    _mend_ties(np.atleast_2d(values), tie, np.atleast_2d(order))
    return order


# ---- Backward selection -------------------------------------------------------------------------


class _Step(NamedTuple):
    """The model on the features `kept`; those in order, best first; and whose turn each was."""

    kept: Array
    B: Array
    M: Array
    ranking: Array
    turns: Array


def _take_turns(worth: Array, M: Array) -> tuple[Array, Array]:
    """Let each class in turn take the feature left that is worth most to it, the keenest first.

    Return the features in that order, and the class that took each.
    """
    worth = np.where(M == 0, -MAX_MAGNITUDE, worth)  # constant features come last
    ranking, turns = np.empty((2, M.shape[1]), np.intp)
    _deal(_ranking(worth), _ranking(worth.max(axis=1)), ranking, turns)
    return ranking, turns


def _screen_size(p: int, n: int, kgrid: Array | None) -> int:
    """Return how many features backward selection starts from. A bulk study stays whole."""
    if n <= _LARGE and p * n <= MAX_ENTRIES:
        return p
    size = min(max(n // _SAMPLES_PER_FEATURE, _LARGE), _LONGEST)
    return min(p, size if kgrid is None else max(size, int(kgrid.max())))


def _screen(moments: _Moments, factors: Array, size: int) -> tuple[Array, Array]:
    """Judge each feature on its own. Return the `size` best, sorted, and the rest, best first.

    Its worth to a class is that of the model without correlations, at an al of 2 / 3.
    """
    if size == factors.size:
        return np.arange(size), np.arange(0)
    M = moments.means * factors
    between = moments.counts @ M**2 / moments.counts.sum()
    within = np.maximum((moments.spreads * factors) ** 2 - between, 0)
    ranking, _ = _take_turns(M**2 * _reciprocals(within + within.mean() / 2), M)
    return np.sort(ranking[:size]), ranking[size:]


def _ladder(p: int) -> list[int]:
    """Return the numbers of features at which backward selection stops, from p down to 1."""
    sizes = [p]
    while sizes[-1] > _HALVE_UNTIL:
        sizes.append(max(sizes[-1] // 2, _HALVE_UNTIL))
    while sizes[-1] > 1:
        sizes.append(round(sizes[-1] / math.sqrt(2)))
    return sizes


def _backward_steps(fit: _Fit, grid: Array) -> Iterator[_Step]:
    """Drop features in steps, down to the least K of the grid. Each solves a block of one Sigma.

    A feature's worth to a class is its coefficient times its centred class mean. That is its
    part in the class's squared distance from the centre, and has no unit.
    """
    kept, B, M, scatter = fit.features, fit.B, fit.M, fit.scatter
    sizes = sorted(size for size in {*_ladder(kept.size), *grid.tolist()} if size >= grid[0])
    while True:
        order, turns = _take_turns(B * M, M)
        yield _Step(kept, B, M, kept[order], turns)
        sizes.pop()
        if not sizes:
            return
        best = np.sort(order[: sizes[-1]])
        kept = kept[best]
        M = M.take(best, axis=1)
        scatter = scatter.keep(best)
        B = scatter.coefficients(fit.sigma, M)


# ---- The search ---------------------------------------------------------------------------------
#
# A cell is one K with one selector. `folds` holds each sample's fold, from 0 up.


class _Options(NamedTuple):
    """The checked arguments of `crda` that a search needs."""

    backward: bool
    rules: _Rules
    selectors: tuple[Selector, ...]
    prior: Array
    kgrid: Array | None
    nK: int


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
    """The outcome of the search at one scale."""

    data: _Data
    fit: _Fit | None  # to all samples, if the search needed it
    grid: Array
    K: int
    q: Selector
    validation: _Validation | None


class _UnfitFoldError(ValueError):
    """The training part of a fold is too small or too uniform for a fit."""


def _search_scales(raw: _Data, folds: Array, scale: bool | None, options: _Options) -> _Choice:
    """Search at the given scale. Given None, take the usual one unless the other is better."""

    def search(standardise: bool) -> _Choice:
        return _search(raw.standardised() if standardise else raw, folds, options)

    if scale is not None:
        return search(scale)
    usual = search(standardise=options.backward)
    if usual.validation is None or (not options.backward and _spreads_are_alike(raw.whole)):
        return usual
    other = search(standardise=not options.backward)
    if other.validation is None:
        return usual
    gains = usual.validation.losses - other.validation.losses
    return other if _is_clear(gains) else usual


def _spreads_are_alike(whole: _Moments) -> bool:
    """Tell whether one ridge, which goes by the mean variance, suits all features as they are."""
    varies = whole.spreads > 0
    spreads = whole.spreads[varies]
    if not spreads.size:
        return True
    overall = math.sqrt(spreads @ spreads / spreads.size)
    lower_quartile = np.partition(spreads, spreads.size // 4)[spreads.size // 4]
    between = whole.counts @ whole.means**2
    best = spreads[np.argmax(between[varies] / spreads**2)]
    suits_most = overall <= _ALIKE_MOST * lower_quartile
    suits_best = 1 / _ALIKE_BEST <= best / overall <= _ALIKE_BEST
    return bool(suits_most and suits_best)


def _is_clear(gains: Array) -> bool:
    """Tell whether the samples' mean gain is more than its standard error."""
    if gains.size < 2 or not gains.mean() > _PRECISION:
        return False
    standard_error = gains.std(ddof=1) / math.sqrt(gains.size)
    return bool(gains.mean() * (1 - _TIE) > standard_error)


def _search(data: _Data, folds: Array, options: _Options) -> _Choice:
    """Choose a cell by cross-validation. A single cell can do without it."""
    fit = None
    if options.kgrid is not None or options.backward:
        core = _listed_grid(options)
        grid = np.unique(core)
    else:
        fit = _fit(data, options.rules)
        core, grid = _default_grid(fit.B, options)
    try:
        if options.backward:
            found = _validate_backward(data, folds, grid, options)
        else:
            found = _validate_threshold(data, folds, grid, core, options)
    except _UnfitFoldError:
        fit = _fit(data, options.rules)  # if this fails too, its cause is the one to tell
        if grid.size * len(options.selectors) > 1:
            raise
        return _Choice(data, fit, grid, int(grid[0]), options.selectors[0], None)
    return _Choice(data, fit, grid, int(grid[found.row]), options.selectors[found.column], found)


def _final_model(fit: _Fit, choice: _Choice, backward: bool) -> tuple[Array, Array, Array | None]:
    """Return B; all features, best first; and the class whose turn kept each of the first K."""
    if not backward:
        return fit.B, _ranking(_lengths(fit.B, choice.q)), None
    ranking = np.append(fit.features, fit.others)
    for step in _backward_steps(fit, choice.grid[choice.grid >= choice.K]):
        ranking[: step.kept.size] = step.ranking
    B = np.zeros((fit.classes.size, ranking.size))
    B[:, step.kept] = step.B
    return B, ranking, step.turns if len(B) > 2 else None  # two classes rank all features alike


def _fit_folds(data: _Data, folds: Array, options: _Options) -> Iterator[tuple[Array, _Fit]]:
    """Yield each fold's samples, and the fit to the others."""
    for fold in range(folds.max() + 1):
        try:
            fit = _fit(data, options.rules, np.flatnonzero(folds != fold))
        except ValueError as error:
            raise _UnfitFoldError(
                f"A cross-validation fold cannot be fitted ({error}). To fit without folds, "
                "pass one K (as kgrid) and one q."
            ) from error
        yield np.flatnonzero(folds == fold), fit


def _stratified_folds(y: Array, count: int, seed: int) -> Array:
    """Shuffle each class, and deal all the samples out to the folds in turn."""
    shuffled = np.random.default_rng(seed).permutation(y.size)
    by_class = y[shuffled].astype(np.int16).argsort(kind="stable")  # short integers sort fastest
    folds = np.empty_like(y)
    folds[shuffled[by_class]] = np.arange(y.size) % count
    return folds


def _share_out(folds: Array, y: Array) -> Array:
    """Deal out to all folds each class that lies in a single one, such as that of one donor.

    Or else no fold would test that class, and K would be chosen without regard to it. Two other
    classes must span folds, so that some contrast is tested as the folds were meant to.
    """
    count = folds.max() + 1
    spans = np.bincount(np.unique(y * count + folds) // count)
    if np.count_nonzero(spans > 1) < 2:
        return folds
    folds = folds.copy()
    for g in np.flatnonzero(spans == 1):
        folds[y == g] += np.arange(np.count_nonzero(y == g))
    return folds % count


def _listed_grid(options: _Options) -> Array:
    """Return the values of K that were given, or else those of backward selection."""
    if options.kgrid is not None:
        return options.kgrid
    return np.array([K for K in _ladder(options.rules.screen or 1) if K <= _LONGEST])


def _default_grid(B: Array, options: _Options) -> tuple[Array, Array]:
    """Return R's grid of K in R's order, and the sorted grid that extends it to 1 and to p."""
    p = B.shape[1]
    top = min(_default_K(_lengths(B, q)) for q in options.selectors)
    ends = math.log(_CORE_START * p), math.log(top)
    core = np.exp(np.linspace(*ends, options.nK)).round().clip(1, p).astype(int)
    below = (2**power for power in range(int(core.min() - 1).bit_length()))
    return core, np.array(sorted({*below, *core.tolist(), p}))


def _validate_threshold(
    data: _Data, folds: Array, grid: Array, core: Array, options: _Options
) -> _Validation:
    """Score every cell on every fold, choose by the error rates as R does, and calibrate."""
    y, G = data.y, options.prior.size
    sampled = _calibration_samples(y, folds)
    slots = np.full(y.size, -1)
    slots[sampled] = np.arange(sampled.size)
    cells = grid.size, len(options.selectors)
    labels = np.empty((*cells, y.size), np.int16)
    scores = np.full((*cells, sampled.size, G), -np.inf)
    rankings = []
    for held, fit in _fit_folds(data, folds, options):
        ranking = _ranking(np.array([_lengths(fit.B, q) for q in options.selectors]))
        rankings.append(ranking.astype(np.uint32))
        model = fit.B, fit.M, np.log(options.prior[fit.classes]), fit.classes
        for rows, x in data.held_out(held, fit.features, fit.origin):
            _score_cells(x, rows, slots, model, ranking, grid, labels, scores)

    wrong = labels != y.astype(labels.dtype)
    cverr, cvse = _error_rates(wrong, folds)
    row, column = _choose(cverr, wrong, folds, grid.searchsorted(core))
    chosen = scores[row, column][None]
    temperatures, losses = _calibrate(chosen, y[sampled], options.prior)
    kept = np.array([ranking[column, : grid[row]] for ranking in rankings], np.intp)
    predicted = labels[row, column].copy()
    return _Validation(row, column, cverr, cvse, predicted, kept, temperatures.item(), losses[0])


def _choose(cverr: Array, wrong: Array, folds: Array, core: Array) -> tuple[int, int]:
    """Make R's choice in the rows `core`, unless a cell in another row is clearly better."""
    inside = list(dict.fromkeys(core.tolist()))
    chosen = _first_best(cverr, inside)
    nearest_first = [*range(min(inside) - 1, -1, -1), *range(max(inside) + 1, len(cverr))]
    if not nearest_first:
        return chosen
    rival = _first_best(cverr, nearest_first)
    gains = wrong[chosen].astype(float) - wrong[rival]
    sizes = np.bincount(folds)
    gains *= sizes.mean() / sizes[folds]  # as in cverr, the folds count equally
    return rival if _is_clear(gains) else chosen


def _first_best(cverr: Array, rows: list[int]) -> tuple[int, int]:
    """Take the first of `rows` with the least error, and its selector of least mean error."""
    errors = cverr[rows]
    is_least = errors <= errors.min() + _TIE
    first = int(is_least.any(axis=1).argmax())
    means = np.where(is_least[first], errors.mean(axis=0), np.inf)
    return rows[first], int(np.argmax(means <= means.min() + _TIE))


def _validate_backward(data: _Data, folds: Array, grid: Array, options: _Options) -> _Validation:
    """Score every step on every fold, calibrate each K, and choose by the log loss."""
    y, G = data.y, options.prior.size
    scores = np.full((grid.size, y.size, G), -np.inf)
    lists = []
    for held, fit in _fit_folds(data, folds, options):
        steps = [step for step in _backward_steps(fit, grid) if step.kept.size in grid]
        lists.append([step.kept for step in reversed(steps)])
        for rows, x in data.held_out(held, steps[0].kept, fit.origin):
            for table, step in zip(scores, reversed(steps), strict=True):
                kept = steps[0].kept.searchsorted(step.kept)
                table[rows[:, None], fit.classes] = _discriminants(x[kept], step.B.T, step.M.T)

    sampled = _calibration_samples(y, folds)
    log_prior = np.log(options.prior)
    temperatures, losses = _calibrate(scores.take(sampled, axis=1), y[sampled], np.bincount(y))
    labels = np.empty((grid.size, y.size), np.int16)
    for table, temperature, found in zip(scores, temperatures, labels, strict=True):
        _first_of_the_best(np.ascontiguousarray((table + temperature * log_prior).T), found)
    cverr, cvse = _error_rates(labels[:, None] != y, folds)
    costs = losses.sum(axis=1) / sampled.size
    if options.kgrid is None:  # neighbours on the ladder are alike, so their sum is less noisy
        costs = np.convolve(np.pad(costs, 1, "edge"), np.ones(3), "valid")
    row = int(np.argmax(costs <= costs.min() + _PRECISION))
    kept = np.array([features[row] for features in lists])
    return _Validation(row, 0, cverr, cvse, labels[row], kept, temperatures.item(row), losses[row])


def _error_rates(wrong: Array, folds: Array) -> tuple[Array, Array]:
    """Return each cell's mean error rate over the folds, and the standard error of that mean."""
    count = folds.max() + 1
    rates = np.array([wrong.compress(folds == fold, axis=2).mean(axis=2) for fold in range(count)])
    return rates.mean(axis=0), rates.std(axis=0, ddof=1) / math.sqrt(count)


# ---- Calibration --------------------------------------------------------------------------------


def _calibration_samples(y: Array, folds: Array) -> Array:
    """Return all samples, or of a class that has plenty, a share spread evenly over the folds."""
    counts = np.bincount(y)
    enough = max(1, _CALIBRATION_CELLS // counts.size**2)
    by_class = np.lexsort((folds, y.astype(np.int16)))
    ends = [0, *counts.cumsum().tolist()]
    shares = [by_class[a : b : math.ceil((b - a) / enough)] for a, b in pairwise(ends)]
    return np.sort(np.concatenate(shares))


def _calibrate(scores: Array, y: Array, shares: Array) -> tuple[Array, Array]:
    """Fit a temperature T to each cell of the held-out `scores`, cells x samples x classes.

    The probabilities are ``softmax(scores / T)``. Also return the log losses, cells x samples,
    weighted to a mean weight of 1 so that the classes count in proportion to their `shares`.
    A class that a training part lacks has scores of -inf there, and its samples are left out.
    """
    usable = scores[0, np.arange(y.size), y] > -np.inf
    scores, y = scores.compress(usable, axis=1), y[usable]
    temperatures = np.ones(len(scores))
    losses = np.zeros((len(scores), y.size))
    if not y.size:
        return temperatures, losses
    weights = shares[y] / np.bincount(y)[y]
    weights *= y.size / weights.sum()
    # n samples without an error leave this chance of one (Jeffreys' prior), which keeps T above 0.
    doubt = 0.5 / (y.size + 1)
    for cell, table in enumerate(scores):
        temperatures[cell] = 1 / _sharpness(table, y, weights, doubt, losses[cell])
    return temperatures, losses


# ---- Reading the data ---------------------------------------------------------------------------


class _Table(NamedTuple):
    """Dense or sparse data, n samples x p features, in one form for the compiled loops.

    Sample i is ``values[starts[i]:starts[i + 1]]``. `columns` tells which feature each value
    belongs to, or is None if all are stored.
    """

    values: Array
    starts: Array
    columns: Array | None
    n: int
    p: int


class _Moments(NamedTuple):
    """What some samples tell about each feature on its own."""

    counts: Array  # the classes' sizes
    centre: Array  # the overall mean
    means: Array  # the class means less the centre
    spreads: Array  # standard deviations, which are zero for a constant but for rounding
    kurtoses: Array  # in excess of the Gaussian's

    def class_means(self, centred: bool) -> Array:
        return self.means if centred else self.means + self.centre

    def keep(self, features: Array) -> _Moments:
        return _Moments(self.counts, *(moment.take(features, axis=-1) for moment in self[1:]))

    def differences(self, features: Array) -> Array:
        """Return the centred class means in standard deviations, features x classes."""
        return (self.means[:, features] * _reciprocals(self.spreads[features])).T


def _moments(X: _Table, rows: Array, y: Array, centred: bool = True) -> _Moments:
    """Pass twice over some rows of X, whose labels are y. If not `centred`, the centre is zero."""
    n, counts = rows.size, np.bincount(y)
    first, sizes, squares, fourths = np.zeros((4, X.p))
    means = np.zeros((counts.size, X.p))
    stored = np.zeros((counts.size, 0 if X.columns is None else X.p))
    if centred:  # measured from one of its values, a constant feature is exactly zero
        first = _block(X, rows[:1], np.arange(X.p), y[:1] * 0, first[None], np.ones(X.p))[0]
    _add_by_class(X.values, X.starts, X.columns, rows, y, first, means, sizes, stored)
    if X.columns is not None:  # add what the zeros of sparse data give, here and below
        means -= (counts[:, None] - stored) * first
        sizes += np.abs(first)
    shift = means.sum(axis=0) / n if centred else 0.0
    means /= counts[:, None]
    means -= shift
    centre = first + shift

    units = 1 / (sizes + _UNDERFLOW)  # which keep the fourth powers in range
    _add_powers(X.values, X.starts, X.columns, rows, centre, units, squares, fourths)
    if X.columns is not None:
        zeros, square = n - stored.sum(axis=0), (centre * units) ** 2
        squares += zeros * square
        fourths += zeros * square**2
    kurtoses = np.where(squares > 0, n * fourths * _reciprocals(squares**2) - 3, 0)
    spreads = np.sqrt(squares / n) / units
    spreads[(spreads**2 < _UNDERFLOW) | (spreads < _TIE * np.abs(centre))] = 0
    means[np.abs(means) < _TIE * spreads] = 0
    return _Moments(counts, centre, means, spreads, kurtoses)


def _reciprocals(values: Array) -> Array:
    """Return 1 / values, with 0 for 0."""
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)


def _block(
    X: _Table, rows: Array, features: Array, y: Array, centres: Array, factors: Array
) -> Array:
    """Return ``(X[rows, features] - centres[y]) * factors`` as a dense array."""
    block = np.empty((rows.size, features.size))
    spare = np.zeros(X.p, X.values.dtype)
    how = features.astype(np.uintp), y, np.ascontiguousarray(centres), factors
    _gather(X.values, X.starts, X.columns, rows, how, spare, block)
    return block


@dataclass(frozen=True, eq=False)
class _Data:
    """The training data at one scale: each feature of X counts as multiplied by its factor."""

    X: _Table
    y: Array
    whole: _Moments  # of all samples, in the units of X
    factors: Array

    def standardised(self) -> _Data:
        """Divide by the spreads. They owe nothing to the labels, so all folds can share them."""
        return replace(self, factors=_reciprocals(self.whole.spreads))

    def part(self, rows: Array | None) -> tuple[Array, Array, Array, _Moments]:
        """Return the rows, the classes they have, their labels among those, and their moments."""
        if rows is None:
            return np.arange(self.X.n), np.arange(self.whole.counts.size), self.y, self.whole
        is_present = np.bincount(self.y[rows]) > 0
        y = (is_present.cumsum() - 1)[self.y[rows]]
        return rows, np.flatnonzero(is_present), y, _moments(self.X, rows, y)

    def held_out(self, held: Array, features: Array, origin: Array) -> Iterator[tuple[Array, ...]]:
        """Yield batches of the rows `held`, each with its data less `origin`, features x rows."""
        centre, factors = origin[None, features], self.factors[features]
        for batch in _batches(held.size, features.size + self.whole.counts.size):
            rows = held[batch]
            x = _block(self.X, rows, features, np.zeros_like(rows), centre, factors)
            yield rows, np.ascontiguousarray(x.T)

    def scatter(self, rows: Array, features: Array, y: Array, centres: Array) -> _Tall | _Wide:
        """Return the scatter of some rows and features about ``centres[y]``."""
        factors = self.factors[features]
        if features.size > rows.size:
            R = _block(self.X, rows, features, y, centres, factors)
            return _Wide(R @ R.T, R)
        gram = np.zeros((features.size, features.size))
        for batch in _batches(rows.size, features.size):
            R = _block(self.X, rows[batch], features, y[batch], centres, factors)
            gram += R.T @ R
        return _Tall(gram)

    def class_scatter(self, rows: Array, features: Array, y: Array, means: Array) -> _Tall | _Wide:
        """Return the scatter about the class `means` of these rows.

        With all features of wide data, R R' is a block of `gram`, centred by class on both sides.
        """
        if features.size == self.X.p > self.X.n:
            shared = self.gram.take(rows, axis=0).take(rows, axis=1)
            averages = np.eye(len(means))[y] / np.bincount(y)
            gram = shared - (averages.T @ shared)[y]
            gram -= (gram @ averages)[:, y]
            if gram.trace() > _CANCELLED * shared.trace():  # or else an outlier is held out
                return _Wide(gram, _block(self.X, rows, features, y, means, self.factors))
        return self.scatter(rows, features, y, means)

    @cached_property
    def gram(self) -> Array:
        means = self.whole.class_means(centred=False)
        return self.scatter(np.arange(self.X.n), np.arange(self.X.p), self.y, means).gram


def _read(X: _Table, y: Array, centred: bool = True) -> _Data:
    return _Data(X, y, _moments(X, np.arange(X.n), y, centred), np.ones(X.p))


# ---- Shared with msvm_numba.py: compiling --------------------------------------------------------


def _compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function, and cache it on disk where that is possible."""
    # The cache is only good for the import name that wrote it, so file it under that name.
    function.__qualname__ = f"{__name__}.{function.__name__}"
    jit = numba.njit(nogil=True, error_model="numpy", fastmath=_FASTMATH, **options)
    loop: Any = jit(function)
    if __name__ in sys.modules:  # a module that was loaded by its path has no import name
        with suppress(RuntimeError, OSError, AttributeError):  # no folder, or a changed Numba
            loop.enable_caching()
            cache = loop._cache
            cache.load_overload = _forgiving(cache.load_overload, cache.flush)
            cache.save_overload = _forgiving(cache.save_overload, cache.flush)
    return loop


def _forgiving(access: Callable[..., Any], empty: Callable[[], None]) -> Callable[..., Any]:
    """Make a read or write of the cache that fails cost no more than compiling again."""

    def attempt(types: Any, *arguments: Any) -> Any:
        try:
            code = access(types, *arguments)
            # Two processes that compile for different types can claim the same file.
            return code if code and code.signature.args == types else None
        except Exception:  # unpickling a damaged file can raise anything
            with suppress(OSError):
                empty()
            return None

    return attempt


# ---- End of the shared part ----------------------------------------------------------------------


# ---- Compiled loops -----------------------------------------------------------------------------
#
# The first three read a `_Table`. Its fields come one by one, so that Numba drops the branches on
# `columns` when it compiles for dense data.

_FASTMATH = False  # scores of -inf must keep their meaning


@_compiled
def _add_by_class(
    values: Array,
    starts: Array,
    columns: Array | None,
    rows: Array,
    y: Array,
    origin: Array,
    sums: Array,
    sizes: Array,
    stored: Array,
) -> None:
    """Add up the stored values less `origin` by class, and their sizes. Count the sparse ones."""
    for i in range(len(rows)):
        start, g = starts[rows[i]], y[i]
        row = values[start : starts[rows[i] + 1]]
        for k in range(len(row)):
            j = np.uintp(k if columns is None else columns[start + k])
            difference = row[k] - origin[j]
            sums[g, j] += difference
            sizes[j] += abs(difference)
            if columns is not None:
                stored[g, j] += 1


@_compiled
def _add_powers(
    values: Array,
    starts: Array,
    columns: Array | None,
    rows: Array,
    centre: Array,
    units: Array,
    squares: Array,
    fourths: Array,
) -> None:
    """Add up the second and fourth powers of the stored values less `centre`, times `units`."""
    for i in rows:
        start = starts[i]
        row = values[start : starts[i + 1]]
        for k in range(len(row)):
            j = np.uintp(k if columns is None else columns[start + k])
            square = ((row[k] - centre[j]) * units[j]) ** 2
            squares[j] += square
            fourths[j] += square * square


@_compiled
def _gather(
    values: Array,
    starts: Array,
    columns: Array | None,
    rows: Array,
    how: tuple[Array, ...],
    spare: Array,
    block: Array,
) -> None:
    """Fill the result of `_block`. A sparse row is laid out in `spare`, which is left at zero."""
    features, y, centres, factors = how
    for i in range(len(rows)):
        start, stop = starts[rows[i]], starts[rows[i] + 1]
        row = values[start:stop] if columns is None else spare
        if columns is not None:
            for k in range(start, stop):
                spare[columns[k]] = values[k]
        centre, out = centres[y[i]], block[i]
        for k in range(len(features)):
            out[k] = (row[features[k]] - centre[k]) * factors[k]
        if columns is not None:
            for k in range(start, stop):
                spare[columns[k]] = 0


@_compiled
def _mend_ties(values: Array, tie: float, orders: Array) -> None:
    """In each row of `orders`, sort the runs whose `values` tie with their neighbours'."""
    p = orders.shape[1]
    for g in range(len(orders)):
        order, start = orders[g], 0
        for k in range(1, p + 1):
            last = values[g, order[k - 1]]
            if k == p or last - values[g, order[k]] > tie * abs(last):
                if k - start > 1:
                    order[start:k].sort()
                start = k


@_compiled
def _deal(wishes: Array, classes: Array, ranking: Array, turns: Array) -> None:
    """Fill the results of `_take_turns`, given each class's order of the features."""
    is_taken = np.zeros(len(ranking), np.bool_)
    places = np.zeros(len(classes), np.intp)
    for k in range(len(ranking)):
        g = classes[k % len(classes)]
        while is_taken[wishes[g, places[g]]]:
            places[g] += 1
        ranking[k], turns[k] = wishes[g, places[g]], g
        is_taken[ranking[k]] = True


@_compiled
def _score_cells(
    x: Array,
    rows: Array,
    slots: Array,
    model: tuple[Array, ...],
    rankings: Array,
    grid: Array,
    labels: Array,
    scores: Array,
) -> None:
    """Classify the samples `rows`, the columns of x, for each K and ranking, into `labels`.

    The scores are running sums down a ranking. A sample with a slot also gets them stored.
    """
    B, M, log_prior, classes = model
    G, count = len(classes), len(rows)
    running, best = np.empty((G, count)), np.empty(count, np.int16)
    for column in range(len(rankings)):
        for g in range(G):
            for i in range(count):
                running[g, i] = log_prior[g]
        for row in range(len(grid)):
            has_all = grid[row] == len(x)  # then the rankings agree, so the first does for all
            if has_all and column:
                break
            for j in rankings[column, grid[row - 1] if row else 0 : grid[row]]:
                for g in range(G):
                    weight, middle = B[g, j], M[g, j] / 2
                    for i in range(count):
                        running[g, i] += weight * (x[j, i] - middle)
            _first_of_the_best(running, best)
            for same in range(column, len(rankings) if has_all else column + 1):
                for i in range(count):
                    labels[row, same, rows[i]] = classes[best[i]]
                    if slots[rows[i]] >= 0:
                        for g in range(G):
                            scores[row, same, slots[rows[i]], classes[g]] = running[g, i]


@_compiled
def _first_of_the_best(scores: Array, labels: Array) -> None:
    """Label each column of `scores`, classes x samples. A tie goes to the first class."""
    G, n = scores.shape
    top = scores[0].copy()
    labels[:] = 0  # for scores that overflowed
    for g in range(1, G):
        for i in range(n):
            top[i] = max(top[i], scores[g, i])
    for g in range(G - 1, -1, -1):
        for i in range(n):
            labels[i] = g if top[i] - scores[g, i] < _TIE else labels[i]


@_compiled
def _sharpness(scores: Array, y: Array, weights: Array, doubt: float, losses: Array) -> float:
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
    if not _TIE < typical_lead < np.inf:  # all classes tie at any temperature, or scores overflow
        _log_losses(scores, y, weights, 1.0, losses)
        return 1.0
    beta = _FLATTEST / typical_lead
    low, high = beta, np.inf
    for _ in range(_NEWTON_STEPS):
        expected_lead, curvature = _log_losses(scores, y, weights, beta, losses)
        slope = expected_lead - target_lead
        if slope > 0:
            high = beta
        else:
            low = beta
        step = -slope / curvature if curvature > 0 else np.inf
        if min(high - low, abs(step)) <= _PRECISION * beta:
            break
        if low < beta + step < high:
            beta += step
        else:
            beta = 2 * low if high == np.inf else math.sqrt(low) * math.sqrt(high)
    return beta


@_compiled
def _log_losses(
    scores: Array, y: Array, weights: Array, beta: float, losses: Array
) -> tuple[float, float]:
    """Fill in the weighted log losses, and return their sum's first two derivatives in beta."""
    n, G = scores.shape
    slope, curvature = 0.0, 0.0
    for i in range(n):
        own, top = scores[i, y[i]], -np.inf
        for g in range(G):
            top = max(top, beta * (scores[i, g] - own))
        total, leads, squares = 0.0, 0.0, 0.0
        for g in range(G):
            lead = scores[i, g] - own
            odds = math.exp(beta * lead - top)
            if odds > 0:
                total += odds
                leads += odds * lead
                squares += odds * lead * lead
        losses[i] = weights[i] * (top + math.log(total))
        slope += weights[i] * leads / total
        curvature += weights[i] * (squares / total - (leads / total) ** 2)
    return slope, curvature


# ---- Shared with msvm_numba.py: input checks -----------------------------------------------------

_BATCH_CELLS = 2**20  # the numbers that prediction works on at a time
_MIN_BATCH = 256  # samples that are worth a matrix product, however long they are


def _array(name: str, value: Any) -> Array:
    """Convert to an array of numbers or of text. Errors call it `name`."""
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise _missing(name, value, value.shape, int(value.mask.argmax()))
    if hasattr(type(value), "obs_names"):  # NumPy would descend into its rows without end
        raise TypeError(f"{name} is an AnnData object; pass its .X, or its .to_df() to keep names")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, with rows of one length") from error
    if array.dtype.kind not in ("OT" if array is value else "OTUS"):
        return array
    entries = np.asarray(value, object)  # as text, NumPy would spell ["a", nan] ["a", "nan"]
    kinds = set(map(type, entries.flat))
    if all(issubclass(kind, str | bytes) for kind in kinds):
        return array if array.dtype.kind in "US" else entries
    if all(issubclass(kind, Number | np.bool_ | None) for kind in kinds):
        array = np.array(entries.tolist())
        return array.astype(float) if array.dtype == object else array
    raise TypeError(
        f"{name} must be a dense array of real numbers or of strings, with none missing, but "
        f"holds the types {', '.join(sorted(kind.__name__ for kind in kinds))}"
    )


def _real(name: str, value: Any) -> Array:
    """Convert to an array of real numbers, which may be NaN or infinite."""
    types = set(value.dtypes) if hasattr(type(value), "iloc") and value.ndim == 2 else set()
    if types and all(dtype.kind in "biuf" for dtype in types):
        # Left to itself, pandas would make Python objects of booleans beside floats.
        common = np.result_type(np.float32, *(dtype.type for dtype in types))
        return value.to_numpy(common, na_value=np.nan)
    array = _array(name, value)
    if array.size and array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not text, dates or complex numbers")
    return array if array.size else np.empty(array.shape)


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
    place = f"entry {index}"
    if len(shape) == 2:
        row, column = divmod(index, shape[1])
        rows, columns = _names(value, 0), _names(value, 1)
        place = f"row {row}" + ("" if rows is None else f" ({rows[row]!r})")
        place += f", column {column}" + ("" if columns is None else f" ({columns[column]!r})")
    return ValueError(
        f"{name} has values that are missing or not finite (NaN, inf, None or masked), "
        f"first in {place}; drop or impute them"
    )


def _names(table: Any, axis: int) -> Array | None:
    """Return the names along an axis of a table or a vector, or None if it has none."""
    kind, names = type(table), None  # a table's own attributes include its columns
    if hasattr(kind, "axes"):  # pandas
        names = table.axes[axis]
    elif hasattr(kind, "indexes") and table.dims:  # xarray
        names = table.indexes.get(table.dims[axis])
    elif axis != 0:  # pyarrow, and polars
        names = getattr(table, "column_names", None) or getattr(table, "columns", None)
    return None if names is None else np.array(names, object)


def _check_order(name: str, table: Any, axis: int, **vectors: Any) -> None:
    """Refuse a vector that has the ids of the samples along `axis` in another order.

    Numbers are no ids: such an index is often left over from a shuffle or a subset.
    """
    for label, vector in vectors.items():
        shape = getattr(vector, "shape", ())
        theirs = _names(vector, shape.index(max(shape))) if shape and all(shape) else None
        ours = None if theirs is None or isinstance(theirs[0], Real) else _names(table, axis)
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
    return classes, classes.searchsorted(y)


def _batches(n: int, cells_per_sample: int) -> list[slice]:
    """Cut n samples into batches whose working memory does not grow with n."""
    return _cuts(n, max(_MIN_BATCH, _BATCH_CELLS // cells_per_sample))


def _cuts(n: int, most: int) -> list[slice]:
    return [slice(start, min(start + most, n)) for start in range(0, n, most)]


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


def _ids(name: str, ids: Any, n: int) -> Array:
    """Number the samples' folds or groups from 0 up."""
    ids = _flat(name, _array(name, ids), n)
    ids = ids if ids.dtype.kind in "OUS" else _numbers(name, ids)
    different, numbers = np.unique(ids, return_inverse=True)
    if different.size < 2:
        raise ValueError(f"{name} must hold at least two different ids")
    return numbers


def _check_limit(what: str, size: int, limit: int, remedy: str) -> None:
    if size > limit:
        raise ValueError(f"{what} is {size:,}, but the limit is {limit:,}; {remedy}")


def _check_search(p: int, y: Array, options: _Options) -> None:
    """Refuse a search whose held-out scores would not fit in memory."""
    G = options.prior.size
    if options.kgrid is not None or options.backward:
        rows = np.unique(_listed_grid(options)).size
    else:
        rows = min(p, options.nK + p.bit_length() + 1)
    sampled = min(y.size, max(G, _CALIBRATION_CELLS // G))
    size = rows * (y.size * G if options.backward else y.size + sampled * G)
    remedy = "try fewer values of K or fewer samples, or selection='threshold' with one q"
    _check_limit("The number of held-out scores", size * len(options.selectors), MAX_SCORES, remedy)


def _sparse(name: str, X: Any) -> Any:
    """Convert to a CSC array of finite entries, with repeated ones added up. Copy only if due."""
    if X.format != "csc":
        X = X.tocoo()
        X = sparse.csc_array((_real(name, X.data).astype(float), (X.row, X.col)), X.shape)
    X = sparse.csc_array(X)  # shares the data, but not what SciPy remembers of their order
    if X.dtype not in _FLOATS or not X.has_canonical_format:
        values = _real(name, X.data).astype(float)
        X = sparse.csc_array((values, X.indices.copy(), X.indptr.copy()), X.shape)
        X.sum_duplicates()
    entry = _first_missing(name, X.data)
    if entry is not None:
        column = int(X.indptr.searchsorted(entry, "right")) - 1
        raise _missing(name, X, X.shape, int(X.indices[entry]) * X.shape[1] + column)
    return X


def _shaped(X: Any) -> Any:
    """Check that X is a matrix. If it has a shape, leave it unread until the limits are checked."""
    X = X if hasattr(X, "shape") else _real("X", X)
    if len(X.shape) != 2 or 0 in X.shape:
        raise ValueError(
            f"X must be 2-D, features x samples, and not empty, but has shape {X.shape}"
        )
    _check_limit("X's number of samples", X.shape[1], MAX_SAMPLES, "fit to a part of them")
    return X


def _table(X: Any, screen: int | None = None) -> _Table:
    """Convert training data, features x samples, if a fit to `screen` of the features can run."""
    p, n = X.shape
    fitted = screen or p
    remedy = "use a smaller K" if screen else "keep fewer, or use crda with selection='backward'"
    if screen is None or screen > n:  # a screened scatter is added up in batches
        _check_limit("The number of features x samples", fitted * n, MAX_ENTRIES, remedy)
    _check_limit("The shorter side of the data to fit", min(fitted, n), MAX_SHORTER_SIDE, remedy)
    if sparse.issparse(X):
        X = _sparse("X", X)
        return _Table(X.data, X.indptr, X.indices, n, p)
    if not (isinstance(X, np.ndarray) and X.dtype in _FLOATS and X.flags.f_contiguous):
        _check_limit(
            "The size of a dense X that must be copied", p * n, MAX_COPIED, "make it sparse"
        )
    X = _numbers("X", X)
    values = np.ascontiguousarray(X.T, X.dtype if X.dtype in _FLOATS else float).ravel()
    return _Table(values, np.arange(n + 1) * p, None, n, p)


def _training(X: Any, y: Any, **per_sample: Any) -> tuple[Array | None, Any, Array, Array]:
    """Return the feature names, X with a shape, the classes and each label's place among them."""
    _check_order("X", X, axis=-1, y=y, **per_sample)
    names, X = _names(X, axis=0), _shaped(X)
    classes, y = _labels(y)
    if X.shape[1] != y.size:
        raise ValueError(
            f"X has shape {X.shape} and y has shape {y.shape}; X must be features x samples, "
            "with a column per label (pass X.T if it is the other way round)"
        )
    size = X.shape[0] * classes.size
    _check_limit("X's number of features x classes", size, MAX_COEFFICIENTS, "keep fewer features")
    return names, X, classes, y


def _feature_names(table: Any, axis: int) -> Array | None:
    """Return the names along an axis. Those of an AnnData's columns are its `var_names`."""
    if axis and hasattr(type(table), "var_names"):
        return np.array(table.var_names, object)
    return _names(table, axis)


def _test_table(Xt: Any, model: CRDA0Result) -> tuple[Any, Array]:
    """Return Xt as features x samples, and the rows in it of the model's features."""
    positions = model.locate(Xt)
    if positions is None:
        rows, p = model.features, len(model.B)
    else:
        Xt = getattr(Xt, "iloc", Xt)[positions]  # before any check: other rows are not needed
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
    wanted = [ours[j] for j in features]
    # Numbers that count up may be no names at all, or be off by a label column that was dropped.
    is_shifted = len(theirs) == len(ours) and _count_up(ours) and _count_up(theirs)
    is_unnamed = theirs[:1] == ["0"] and _count_up(theirs) and set(theirs) != set(wanted)
    if is_unnamed or (is_shifted and set(theirs) & set(ours)):
        raise ValueError(
            f"The test table's features are only numbered, {theirs[0]} to {theirs[-1]}, but the "
            f"model's run from {ours[0]} to {ours[-1]}; give both the same names, or pass an "
            f"array of all {len(ours)} features in their training order {turn}"
        )
    positions = {name: position for position, name in enumerate(theirs)}
    absent = [name for name in wanted if name not in positions]
    if absent:
        raise ValueError(
            f"The test table lacks {len(absent)} of the {len(wanted)} kept features, such as "
            f"{', '.join(map(repr, absent[:_NAMES_SHOWN]))}; add them {turn}. For one that was "
            "not measured, fill in its 'mean' from scoring_table()"
        )
    occurrences = Counter(ours) | Counter(theirs)
    for name in wanted:
        if occurrences[name] > 1:
            raise ValueError(
                f"Several features are named {name!r}, so the kept one cannot be found by name; "
                "make the names unique, or pass all features in their training order"
            )
    return np.array([positions[name] for name in wanted])


def _count_up(names: list[str]) -> bool:
    """Tell whether the names end in numbers that rise by one, as 0, 1, 2 or V2, V3, V4 do."""
    numbers = (name[len(name.rstrip("0123456789")) :] for name in names)
    return all(a and b and int(b) == int(a) + 1 for a, b in pairwise(numbers))


def _matrix(name: str, B: Any, p: int | None = None, G: int | None = None) -> Array:
    """Return a copy of a features x classes matrix."""
    B = _numbers(name, B)
    if B.ndim != 2 or not B.size or B.shape != (p or len(B), G or B.shape[1]):
        raise ValueError(
            f"{name} has shape {B.shape}, but must be features x classes, ({p or 'p'}, {G or 'G'})"
        )
    return np.array(B, float, order="C")
