"""GenSVM (MSVMMaj): a multiclass support vector machine, in one file.

Each of K classes is a vertex of a simplex. An object x is mapped to ``x @ W + t``
and takes the class of the nearest vertex. With ``V = [t; W]`` and ``q_ij`` the
margin of object i against class j, fitting minimises

    L(V) = (1/n) sum_i rho_i (sum_{j != y_i} h(q_ij)^p)^(1/p) + lambda_ |W|^2

where h is the Huber hinge.

>>> X = [[0, 0], [0, 1], [4, 0], [4, 1], [2, 4], [2, 5]]
>>> fit = msvm_fit(X, ["a", "a", "b", "b", "c", "c"], lambda_=0.01)
>>> fit.predict([[0, 0.5], [2, 6]]).tolist()
['a', 'c']

G. J. J. van den Burg and P. J. F. Groenen, "GenSVM: A Generalized Multiclass
Support Vector Machine", Journal of Machine Learning Research 17 (2016).

Part of msvm-crda. Free software under the GNU General Public License, version 3
or later, without any warranty. Needs NumPy, SciPy and Numba.
"""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache, partial, reduce
from itertools import count, islice, product, repeat
from numbers import Real
from operator import imul
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.sigutils import normalize_signature
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, sparse
from scipy.linalg import blas, lapack

__version__ = "0.1.0"
__all__ = [
    "MSVMFit",
    "SimplexGen",
    "categorymat",
    "fix_labels",
    "getLoss",
    "getUpdate",
    "group_weights",
    "huber_hinge",
    "majorization_coefficients",
    "majorizer",
    "msvm_fit",
    "msvm_path",
    "msvm_predict",
    "msvmmaj",
    "read_array",
    "read_table",
]

Array = NDArray[Any]
Arrays = tuple[Array, ...]
Matrix = Any  # dense (anything that NumPy reads as a table) or SciPy sparse
Map = Callable[..., Iterable[Any]]
Solver = Callable[[Array], Array]
Iterations = Iterator[tuple[float, bool]]
Probe = tuple[float, float, float, float]

# Limits
MAX_CLASSES = 1_000
MAX_CELLS = 1_000_000_000  # classes x objects, and classes x features
MAX_IM_FEATURES = 5_000
MAX_MAGNITUDE = 1e150  # sums of squares of larger values overflow
MAX_ITER = {"auto": 10_000, "im": 1_000_000}

# The cores that this process may use. joblib's workers lower it through NUMBA_NUM_THREADS.
_CORES = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

# Tolerances
_ROUNDING = 1e-14  # a relative change below this is noise
_BREAKDOWN = 1e-6  # a majorization step that raises the loss by this share was not solved
_RESOLVED = 1e-12  # errors below this share of L come from margins that float64 hardly resolves
_STIFF = 1e11  # curvature over lambda_, beyond which Woodbury's identity loses too many digits
_TINY = 1e-300  # keeps a base or a divisor positive

# Tuning, which decides speed and memory but not the optimum
_BLOCK_CELLS = 2**19  # the fewest numbers in a block of objects, the unit of work for a thread
_MIN_TILE, _MAX_TILE = 32, 256  # rows per call to BLAS: worth the call, and within the cache
_BLAS_SERIAL = 2**18  # OpenBLAS runs products of up to this many multiplications on one thread
_PYTHON_COST = 1e6  # Python's part of an iteration, in multiplications
_MAX_FACTOR = 5_000  # the order of the largest matrix that "auto" factors
_MAX_DENSIFIED = 5e7  # numbers in the dense copy of sparse data on which dual ascent stalls
_SMALL_FACTOR = 700  # the order up to which factoring takes no time beside many blocks' work
_SHORT = 0.2  # a step below this share of Newton's shows that the Hessian misleads
_WIDEN, _NARROW = 10, 4  # the factors by which the hinge's width, kappa + 1, changes
_SAMPLE = 50  # curved margins per unknown that estimate the Hessian well
_THINNING = 16  # objects for each one in the sample that gives tall data its start
_TRIVIAL = 1 / 3  # a factorization's cost in iterations, below which dual ascent cannot gain
_PATIENCE = 20  # the most sweeps in which dual ascent must halve its changes
_OVERRELAXATION = 1.4  # of dual ascent; anything below 2 converges


# ---- Results ------------------------------------------------------------------------------------


@dataclass(frozen=True, eq=False)
class MSVMFit:
    """A fitted model.

    Attributes
    ----------
    W : ndarray, (m, K-1)
        Weights.
    t : ndarray, (K-1,)
        Intercept.
    classes : ndarray, (K,)
        The sorted labels. Class k sits at row k of ``SimplexGen(K)``.
    loss : float
        L at `W` and `t`.
    n_iter : int
        Iterations made.
    converged : bool
        Whether the solver's stopping rule was met.
    history : ndarray, (n_iter + 1,)
        The loss at the start and after each iteration. It never rises.
    support : ndarray of bool, (n,)
        Marks the objects with a positive weight and a margin below 1.
    feature_names : ndarray or None
        The columns of a training DataFrame.
    """

    W: Array = field(repr=False)
    t: Array = field(repr=False)
    classes: Array
    loss: float
    n_iter: int
    converged: bool
    history: Array = field(repr=False)
    support: Array = field(repr=False)
    feature_names: Array | None = field(repr=False)

    def decision_function(self, X: Matrix) -> Array:
        """Return the class scores ``(X W + t) U'``, objects x classes."""
        _check_features("X", _names(X, axis=-1), self.feature_names)
        return _map_scores(lambda scores: scores, X, self.W, self.t)

    def predict(self, X: Matrix) -> Array:
        """Return the label of each row of `X`."""
        _check_features("X", _names(X, axis=-1), self.feature_names)
        return self.classes[_nearest_vertices(X, self.W, self.t)]


# ---- Fitting and predicting ---------------------------------------------------------------------


def msvm_fit(
    X: Matrix,
    y: ArrayLike,
    *,
    rho: ArrayLike | None = None,
    p: float = 1.0,
    kappa: float = 0.5,
    lambda_: float = 2**-3,
    epsilon: float = 3e-10,
    seedV: ArrayLike | None = None,
    solver: str = "auto",
    max_iter: int | None = None,
    n_threads: int | None = None,
    verbose: bool = False,
) -> MSVMFit:
    """Fit a multiclass SVM.

    Parameters
    ----------
    X : array_like or sparse matrix, (n, m)
        Objects x features.
    y : array_like, (n,)
        Labels: strings, booleans or whole numbers.
    rho : array_like, (n,), optional
        Weights of the objects, at least 0. All 1 by default.
    p : float
        From 1 to 2. The norm that combines an object's errors.
    kappa : float
        Above -1. The hinge is quadratic for margins from ``-kappa`` to 1.
    lambda_ : float
        Above 0. The penalty on ``|W|^2``.
    epsilon : float
        With "auto", the loss ends within ``30 * epsilon`` (relative) of the least.
        "im" stops when an iteration lowers the loss by less than this fraction.
    seedV : array_like, (m+1, K-1), optional
        The start ``[t; W]``. Zero by default.
    solver : {"auto", "im"}
        Newton's method, or the paper's far slower iterative majorization.
    max_iter : int, optional
        Stop with a RuntimeWarning after this many iterations (see `MAX_ITER`).
    n_threads : int, optional
        The most threads to use besides BLAS's own. By default, one per core.
    verbose : bool
        Print each iteration's index, loss, previous loss and relative drop.

    Returns
    -------
    MSVMFit
    """
    options = _options(p, kappa, epsilon, solver, max_iter, n_threads, verbose)
    return _fit(X, y, rho, [lambda_], seedV, options)[0]


def msvm_path(X: Matrix, y: ArrayLike, lambdas: ArrayLike, **options: Any) -> list[MSVMFit]:
    """Fit one model per penalty, each starting from the fit with the next larger one.

    Parameters
    ----------
    X, y, **options
        As for `msvm_fit`, without `lambda_`.
    lambdas : array_like
        The penalties, in any order.

    Returns
    -------
    list of MSVMFit
        In the order of `lambdas`.
    """
    defaults = dict(msvm_fit.__kwdefaults__ or {})
    del defaults["lambda_"]
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"msvm_path has no option {min(unknown)!r}; it takes {', '.join(defaults)}")
    options = defaults | options
    rho, seedV = options.pop("rho"), options.pop("seedV")
    return _fit(X, y, rho, _vector("lambdas", lambdas).tolist(), seedV, _options(**options))


def msvmmaj(
    X: Matrix,
    y: ArrayLike,
    rho: ArrayLike | None = None,
    p: float = 1.0,
    kappa: float = 0.5,
    lambda_: float = 2**-3,
    epsilon: float = 3e-10,
    mode: str = "show",
    debug: int = 0,
    seedV: ArrayLike | None = None,
    *,
    solver: str = "auto",
    max_iter: int | None = None,
    n_threads: int | None = None,
) -> tuple[Array, Array]:
    """Fit a multiclass SVM, with the MATLAB function's arguments.

    Parameters
    ----------
    mode : str
        "show" prints a line per iteration; anything else prints nothing.
    debug : int
        If not 0, "im" checks at each iteration that the majorizer touches the loss.
    X, y, rho, p, kappa, lambda_, epsilon, seedV, solver, max_iter, n_threads
        As for `msvm_fit`.

    Returns
    -------
    W : ndarray, (m, K-1)
    t : ndarray, (K-1,)
    """
    options = _options(p, kappa, epsilon, solver, max_iter, n_threads, mode == "show", debug)
    fit = _fit(X, y, rho, [lambda_], seedV, options)[0]
    return fit.W, fit.t


def msvm_predict(X: Matrix, W: ArrayLike, t: ArrayLike, classes: ArrayLike | None = None) -> Array:
    """Give each object the class of the simplex vertex nearest to ``x @ W + t``.

    Parameters
    ----------
    X : array_like or sparse matrix, (n, m)
    W, t : array_like
        As `msvmmaj` returns them.
    classes : array_like, (K,), optional
        The sorted training labels. 1..K by default.

    Returns
    -------
    ndarray, (n,)
    """
    t = _vector("t", t)
    W = _coefficients("W", W, columns=t.size)
    nearest = _nearest_vertices(X, W, t)
    if classes is None:
        return nearest + 1
    return _flat("classes", read_array("classes", classes), t.size + 1)[nearest]


def group_weights(y: ArrayLike) -> Array:
    """Return the weights ``n / (K n_k)``, under which all classes count equally."""
    classes, codes = _labels(y)
    return (codes.size / (classes.size * np.bincount(codes)))[codes]


def _nearest_vertices(X: Matrix, W: Array, t: Array) -> Array:
    """Return the position of each object's class."""
    return _map_scores(lambda scores: scores.argmax(axis=1), X, W, t)


def _map_scores(keep: Callable[[Array], Array], X: Matrix, W: Array, t: Array) -> Array:
    """Score the objects a batch at a time, and gather what `keep` makes of each batch's scores."""
    objects = _test_objects(X, len(W))
    n, m = objects.shape
    vertices = _simplex(t.size + 1)
    W = np.ascontiguousarray(W)  # or else a sparse product would copy it for each batch

    def scores(batch: Matrix) -> Array:
        with np.errstate(all="ignore"):
            found = (batch @ W + t) @ vertices.T
        if not math.isfinite(np.vdot(found, found)):  # any bad value in X shows here, at less cost
            _table("X", X)
            raise ValueError("X has values so large that the scores overflow; rescale it")
        return found

    converted_per_object = 0 if objects.dtype == float else m
    batches = _batches(n, len(vertices) + converted_per_object)
    if len(batches) <= 1:
        return keep(scores(objects))
    template = keep(np.empty((0, len(vertices))))
    kept = np.empty((n, *template.shape[1:]), template.dtype)
    for rows in batches:
        kept[rows] = keep(scores(objects[rows]))
    return kept


def _test_objects(X: Matrix, m: int) -> Matrix:
    """Return X as objects x features. A vector is one object, or none if it is empty."""
    if not sparse.issparse(X):
        X = _real("X", X)
    if X.ndim < 2:
        X = X.reshape((0, m) if X.shape == (0,) else (1, -1))
    if X.shape[1:] != (m,):
        raise ValueError(
            f"X has shape {X.shape}, but the model has {m} features; "
            "X must be objects x features (pass X.T if it is the other way round)"
        )
    return _table("X", X) if sparse.issparse(X) else X


# ---- The pieces of the method -------------------------------------------------------------------


def fix_labels(y: ArrayLike) -> tuple[Array, int]:
    """Return the labels renumbered 1..K in sorted order, and K."""
    classes, codes = _labels(y)
    return codes + 1, classes.size


def categorymat(y: ArrayLike, K: int) -> Array:
    """Return the n x K mask that is False at each object's own class (`y` is in 1..K)."""
    K = _count("K", K, 1, MAX_CLASSES)
    return _positions(y, K)[:, None] != np.arange(K)


def SimplexGen(K: int) -> Array:
    """Return the K x (K-1) vertices of a centred regular simplex with edges of length 1."""
    return _simplex(_count("K", K, 1, MAX_CLASSES)).copy()


@lru_cache(maxsize=4)
def _simplex(K: int) -> Array:
    vertex, axis = np.arange(K)[:, None], np.arange(1.0, K)
    return (axis * (vertex == axis) - (vertex < axis)) / np.sqrt(2 * axis * (axis + 1))


def huber_hinge(q: ArrayLike, kappa: float) -> Any:
    """Return h(q), for a number or an array of margins.

    The hinge is 0 above 1, ``(1 - q)^2 / (2 (kappa + 1))`` from ``-kappa`` to 1,
    and ``1 - q - (kappa + 1) / 2`` below.
    """
    q = _numbers("q", q)
    h = np.empty(q.shape)
    _fill_hinge(q.astype(float).ravel(), _shape(1.0, kappa)[1], h.reshape(-1))
    return h[()]


def majorization_coefficients(q: ArrayLike, p: float, kappa: float) -> tuple[Any, Any, Any]:
    """Return a, b, c with ``h(x)^p <= a x^2 - 2 b x + c`` for all x, and equality at x = q.

    Each has the shape of `q`, a number or an array.
    """
    q = _numbers("q", q)
    abc = np.empty((3, *q.shape))
    _fill_coefficients(q.astype(float).ravel(), *_shape(p, kappa), abc.reshape(3, -1))
    return abc[0], abc[1], abc[2]


def getLoss(
    Z: Matrix,
    y: ArrayLike,
    rho: ArrayLike | None,
    p: float,
    kappa: float,
    lambda_: float,
    UU: object,
    R: object,
    V: ArrayLike,
) -> float:
    """Return the loss L(V).

    Parameters
    ----------
    Z : array_like or sparse matrix, (n, m+1)
        ``[1 X]``.
    y : array_like, (n,)
        Labels in 1..K, as from `fix_labels`.
    rho, p, kappa, lambda_
        As for `msvm_fit`.
    UU, R
        Not used, since they follow from `y`. They may be None.
    V : array_like, (m+1, K-1)
        ``[t; W]``.
    """
    Z, y, weight, V = _step_data(Z, y, rho, V)
    (p, kappa), lambda_, K = _shape(p, kappa), _penalty(lambda_), V.shape[1] + 1
    block = (
        _SparseBlock(Z[:, 1:], y, weight, K)
        if sparse.issparse(Z)
        else _Block(np.require(Z, float, ("C", "A", "W")), y, weight, K)
    )
    return _total(block.place(V @ _simplex(K).T, p, kappa)[0], lambda_, V)


def getUpdate(
    Z: Matrix,
    y: ArrayLike,
    rho: ArrayLike | None,
    p: float,
    kappa: float,
    lambda_: float,
    UU: object,
    R: object,
    V: ArrayLike,
    debug: int = 0,
) -> tuple[Array, float]:
    """Make one step of iterative majorization.

    Parameters
    ----------
    Z, y, rho, p, kappa, lambda_, UU, R, V
        As for `getLoss`.
    debug : int
        If not 0, warn unless the majorizer touches the loss at `V`.

    Returns
    -------
    newV : ndarray, (m+1, K-1)
        The minimiser of ``majorizer(..., Vbar=V)``.
    oldL : float
        With `debug`, the majorizer's value at `V`; otherwise 0.0.
    """
    Z, y, weight, V = _step_data(Z, y, rho, V)
    _check_im_size(len(V) - 1)
    loss = _placed(Z, y, weight, V, *_shape(p, kappa), _penalty(lambda_))
    oldL = _total(loss.errors, loss.lambda_, V)
    if debug:
        loss.check_touching()
    newV = loss.design.to_V(loss.theta + loss.majorization_step())
    _total(0.0, loss.lambda_, newV)  # refuses a step that overflowed
    return newV, oldL if debug else 0.0


def majorizer(
    Z: Matrix,
    y: ArrayLike,
    rho: ArrayLike | None,
    p: float,
    kappa: float,
    lambda_: float,
    V: ArrayLike,
    Vbar: ArrayLike,
) -> float:
    """Return g(V, Vbar), the quadratic in `V` that lies above L and touches it at `Vbar`.

    The arguments are as for `getLoss`; `Vbar` has the shape of `V`.
    """
    Z, y, weight, Vbar = _step_data(Z, y, rho, Vbar, name="Vbar")
    V = _coefficients("V", V, *Vbar.shape)
    loss = _placed(Z, y, weight, Vbar, *_shape(p, kappa), _penalty(lambda_))
    step = loss.design.to_theta(V - Vbar)

    def rise(block: _Block) -> float:
        """The paper's quadratic, expanded about Vbar, where its terms do not cancel."""
        A, move = block.majorizer_weights(loss.p, loss.kappa), block.Z @ step
        return _dot(block.G.T + 2 * A[:, None] * move, move)

    return _total(loss.errors + loss.sum(rise), loss.lambda_, V)


def _placed(Z: Matrix, y: Array, weight: Array, V: Array, *model: float) -> "_Loss":
    """Evaluate the loss at V, for the model (p, kappa, lambda_).

    The majorizer jumps at the hinge's knots, so all who use it must round the margins alike.
    """
    loss = _Loss(_Design(Z[:, 1:], y, weight, V.shape[1] + 1), *model)
    loss.place(loss.design.to_theta(V))
    return loss


# ---- The driver ---------------------------------------------------------------------------------
#
# From here on the unknown is theta = V U', the (m+1) x K coefficients of the class scores. A margin
# is then the difference of two scores, and |W|^2 = 2 |theta[1:]|^2.


class _Options(NamedTuple):
    p: float
    kappa: float
    epsilon: float
    solver: str
    max_iter: int
    n_threads: int
    verbose: bool
    debug: bool


def _fit(
    X: Matrix, y: Any, rho: Any, lambdas: list[float], seedV: Any, options: _Options
) -> list[MSVMFit]:
    """Check the data, prepare it once, and solve from the largest penalty to the smallest."""
    lambdas = [_penalty(lambda_) for lambda_ in lambdas]
    X, names = read_table(X, y=y, rho=rho)
    classes, y = _labels(y)
    weight = _weights("X", X, y, rho)
    K = classes.size
    if K < 2:
        raise ValueError(f"y has only one class ({classes[0]}); at least two are needed")
    if options.solver == "im":
        _check_im_size(X.shape[1])
    if max(X.shape) * K > MAX_CELLS:
        raise ValueError(
            f"X has shape {X.shape} and y has {K} classes, but the limit for classes times the "
            f"longer side of X is {MAX_CELLS:,}; use fewer of either"
        )
    shape = (X.shape[1] + 1, K - 1)
    V = np.zeros(shape) if _absent(seedV) else _coefficients("seedV", seedV, *shape)

    # Our threads would only get in the way of BLAS's, which start when a tile is large.
    serial_blas = _MIN_TILE * X.shape[1] * K <= _BLAS_SERIAL
    threaded = options.n_threads > 1 and serial_blas and _block_count(X, K) > 2
    fits = {}
    with ThreadPoolExecutor(options.n_threads) if threaded else nullcontext() as pool:
        design = _Design(X, y, weight, K, pool.map if pool else map)
        for lambda_ in sorted(set(lambdas), reverse=True):
            loss = _Loss(design, options.p, options.kappa, lambda_)
            V, history, converged = _solve(loss, V, options)
            design, n_iter = loss.design, len(history) - 1
            outcome = history[-1], n_iter, converged, np.array(history)
            fits[lambda_] = MSVMFit(V[1:], V[0], classes, *outcome, design.support(), names)
    return [fits[lambda_] for lambda_ in lambdas]


def _solve(loss: "_Loss", V: Array, options: _Options) -> tuple[Array, list[float], bool]:
    """Run a solver from V. Return the best point it met, the history, and whether it converged."""
    design, best = loss.design, loss.design.to_theta(V)
    loss.place(start := best)
    history, converged = [_total(loss.errors, loss.lambda_, V)], False
    iterations = (_majorization if options.solver == "im" else _auto)(loss, options)
    for index, (value, converged) in zip(range(options.max_iter), iterations, strict=False):
        previous = history[-1]
        if value <= previous * (1 + _ROUNDING):  # a gain lost in rounding still sharpens W
            design, best = loss.design, loss.theta
        history.append(min(previous, value))
        if options.verbose:
            drop = (previous - history[-1]) / (history[-1] + _TINY)
            print(f"{index} {history[-1]:.16f} {previous:.16f} {drop:.16f}")
        if converged:
            break
    else:
        remedy = "scale the features, or raise lambda_ or kappa"
        if len(history) > options.max_iter:
            remedy = f"it reached max_iter={options.max_iter}. Raise max_iter, {remedy}"
        message = f"The fit did not converge at lambda_={loss.lambda_:g}; {remedy}."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    if best is not loss.theta:
        loss.design = design
        loss.place(best)
    return V if best is start else design.to_V(best), history, bool(converged)


# ---- The solvers --------------------------------------------------------------------------------
#
# Each moves a `_Loss`, and yields after every iteration the value of L and whether it is done.


def _majorization(loss: "_Loss", options: _Options) -> Iterations:
    """Iterative majorization, with the paper's step doubling after 51 plain steps."""
    for index in count():
        if options.debug:
            loss.check_touching()
        previous = loss.value
        loss.place(loss.theta + (2 if index > 50 else 1) * loss.majorization_step())
        if not loss.value <= previous * (1 + _BREAKDOWN):
            return
        yield loss.value, previous - loss.value <= options.epsilon * loss.value


def _auto(loss: "_Loss", options: _Options) -> Iterations:
    """The fast way to the optimum."""
    tolerance = max(30 * options.epsilon, _ROUNDING)
    blocks, zero = loss.design.blocks, np.zeros(loss.theta.shape)
    if not any(np.count_nonzero(block.y - blocks[0].y[0]) for block in blocks):
        zero[0, blocks[0].y[0]] = 2  # one class has all the weight, so an intercept makes L zero
        yield loss.place(zero), True
    start, value = loss.theta, loss.value
    if start.any() and loss.place(zero) > value:  # a start may be worse than none
        loss.place(start)
    yield from _descend(loss, tolerance)
    if loss.kappa != options.kappa or not loss.resolved():
        yield _hard_margin(loss, options.kappa, tolerance)


def _descend(loss: "_Loss", tolerance: float) -> Iterations:
    """Newton's method, led by dual ascent on sparse or wide data, and by a sample on tall data."""
    design, start, value = loss.design, loss.theta, loss.value
    suits = _suits_ascent(design.n, len(start) - 1, design.dense)
    if suits and loss.factor_costs(1.0)[0] > _TRIVIAL:
        yield from _dual_ascent(loss, tolerance)
        # An ascent that stopped far from the optimum is a worse start than none.
        far = loss.factorable() and loss.value > 1e-5 * value
        if not loss.value <= value or (far and loss.excess(loss.gradient(), 1) > 1):
            loss.place(start)
        if not design.dense and not loss.factorable() and (dense := design.densified()):
            loss.design = dense  # where Newton's method has a smaller system, or a better estimate
            loss.place(dense.to_theta(design.to_V(loss.theta)))
    elif design.threadable and design.n > 100 * start.size and not start.any():
        loss.place(_rough_start(loss))
        if not loss.value <= value:
            loss.place(start)
    yield from _newton(loss, tolerance)


def _hard_margin(loss: "_Loss", kappa: float, tolerance: float) -> tuple[float, bool]:
    """Finish a fit whose margins fall short of 1 by less than float64 can tell.

    A wider hinge lies below the true one, so its least loss is a lower bound. Once it is just
    wide enough to resolve, stretching its minimiser until no error is left all but meets that.
    """
    before, done = loss.value_with(kappa), False
    # Where a margin's pull balances the penalty, it falls short by about this much per unit width.
    shortfall = loss.penalty / loss.design.blocks[0].weight.mean() / (loss.curved + 1) + _TINY
    width = max(kappa + 1, _RESOLVED / shortfall)
    for _ in range(8):
        width *= _WIDEN
        loss.smooth(width - 1)
        done = _converges(_descend(loss, max(tolerance / 4, 1e-10)), 1000)
        if done and loss.errors > 10 * _RESOLVED * loss.value:
            break
    bound, loss.kappa = loss.value, kappa
    value = loss.place(loss.theta / max(0.5, min(block.Q.min() for block in loss.design.blocks)))
    limit = 4e3 * _RESOLVED  # what stretching costs, if the deepest margin is 20 times the mean
    return value, done and min(value, before) <= bound * (1 + max(tolerance / 2, limit))


def _dual_ascent(loss: "_Loss", tolerance: float) -> Iterations:
    """Sweep over the objects, solving for one at a time, for as long as that goes well.

    At the optimum, theta[1:] = -X' G / (4 lambda) and the columns of G sum to zero, where G holds
    the derivatives of the errors in the scores. Sweeps keep the first condition true, and the
    method of multipliers brings about the second, with the intercept as the multiplier.
    """
    (block,), (M, K), n = loss.design.blocks, loss.theta.shape, loss.design.n
    Z, rate = block.rows, 1 / (4 * loss.lambda_)
    rows: tuple[Any, Any]
    # Each layout of W makes the kernel's inner loop a long one. Unsigned indices are faster.
    if block.dense:
        rows, W = (Z, None), np.zeros((K, M))
    else:
        csr = Z.indptr.astype(np.uint64), Z.indices.view(f"u{Z.indices.itemsize}"), Z.data
        rows, W = (None, csr), np.zeros((M, K))
    # The intercept gets 1 / sqrt(n) of a typical object's response: enough to settle in a few
    # sweeps, too little to slow the rest.
    response = rate * loss.design.spread + (loss.kappa + 1) / float(block.weight.mean())
    model = loss.p, loss.kappa, rate, 1.5 * response / math.sqrt(n)
    t, state = np.zeros(K), np.zeros((n, 3, K))
    sweep = partial(_sweep, *rows, block.y, block.weight, model, (t, W, state, np.empty((4, K))))
    shuffle = np.random.default_rng(0).permutation
    target, record, idle = tolerance * loss.value / 4, math.inf, 0
    patience = _patience(loss, 0)
    while idle < patience:
        change = sweep(shuffle(n))
        record, idle = (change, 0) if change < record / 2 else (record, idle + 1)
        if not change < math.inf:
            return
        if idle and block.dense:
            patience = _patience(loss, int(np.count_nonzero(state[:, 1])))
        if change > target and idle < patience:
            support = np.flatnonzero(state[np.arange(n), 0, block.y])
            for _ in range(3 if support.size < 0.7 * n else 0):  # the others will hardly move
                sweep(shuffle(support))
        else:
            theta = (W.T if block.dense else W).copy()
            theta[0] = t
            loss.place(theta)
            loss.refit_intercept(tolerance / 4)
            excess = loss.excess(loss.gradient(), tolerance)
            yield loss.value, excess <= 1
            target = change / (2 * excess)  # the excess falls in step with the changes


def _converges(iterations: Iterations, most: int) -> bool:
    """Run a solver for at most so many iterations, and tell whether it finished."""
    return any(done for _, done in islice(iterations, most))


def _rough_start(loss: "_Loss") -> Array:
    """Return a point near the optimum for a sample of the objects."""
    rough = _Loss(loss.design.thinned(), loss.p, loss.kappa, loss.lambda_)
    rough.place(loss.theta)
    _converges(_newton(rough, 0.01), 8)
    return rough.theta


def _suits_ascent(n: int, m: int, dense: bool) -> bool:
    """Tell whether there are enough features, or zeros, for dual ascent to gain."""
    return not dense or 4 * (m + 1) >= n


def _patience(loss: "_Loss", curved: int) -> float:
    """Say in how many sweeps dual ascent must halve its changes, or give way to Newton's method.

    Sweeps crawl if the features are much correlated. Newton's method does not, but unless the
    curved margins outnumber the coefficients, it needs many factorizations.
    """
    M, K = loss.theta.shape
    sweeps_per_factor = (M * (K - 1)) ** 3 / (28 * K * loss.design.cells + 1)
    return min(_PATIENCE, 1.5 + (curved <= M * K) * sweeps_per_factor / 20)


def _newton(loss: "_Loss", tolerance: float) -> Iterations:
    """Descend along Newton directions, on a hinge that is first widened and then narrowed.

    A sharp hinge, like a tiny penalty, leaves few margins on the curved part, so the Hessian
    foresees little and steps are short. A wider hinge is easier, and its minimiser is a good
    start for a narrower one. A width is done with when the predicted gain is a tenth of what the
    widening itself hides.

    `idle` counts the iterations since the last progress. A few call for the true Hessian or the
    next width, and many end the search: far more without the true Hessian, as progress is slower.
    """
    kappa, narrowed, idle, record = loss.kappa, False, 0, math.inf
    if not loss.theta.any() and kappa <= 0:
        loss.smooth(0.01)  # margins start at 0, which must lie on the curved part
    inverse, gradient = _InverseHessian(loss), loss.gradient()
    while idle < (8 if inverse.exact else 200):
        previous, curved = loss.value, loss.curved
        width, final = loss.kappa + 1, loss.kappa == kappa
        direction = inverse.times(-gradient)
        gain = -_dot(gradient, direction)
        step = loss.line_search(direction, gain) if 0 < gain < math.inf else 0.0
        value = loss.value if final else loss.value_with(kappa)
        # A step that only brings another margin onto the curved part is not idle.
        idle = 0 if loss.value < previous * (1 - _ROUNDING) else idle + int(loss.curved <= curved)

        if not narrowed and inverse.exact and 0 < step < _SHORT and gain > loss.errors / 100:
            loss.smooth(min(_WIDEN * width, MAX_MAGNITUDE) - 1)
        elif not final and (idle > 3 or gain <= min(loss.errors, value - loss.value) / 10):
            if 0 < loss.errors < 2 * _NARROW * _RESOLVED * loss.value:
                return  # a narrower hinge could not be resolved
            loss.smooth(max(kappa, width / _NARROW - 1))
            narrowed, idle = True, 0
        before, gradient = gradient, loss.gradient()
        if loss.kappa + 1 == width:
            inverse.learn(step, direction, gradient - before, idle)
        else:
            inverse.pairs.clear()
        excess = loss.excess(gradient, tolerance) if final else math.inf
        if excess < record / 2:  # the gradient can still fall when the loss no longer shows it
            record, idle = excess, 0
        yield value, excess <= 1

    # Rounding in the gradient can keep its bound from ever being met. Then trust Newton's step.
    yield value, inverse.exact and loss.resolved() and abs(gain) <= tolerance * value


class _InverseHessian:
    """An estimate of the inverse Hessian: a factored matrix, corrected by L-BFGS.

    The first matrix treats all classes alike and is cheap. The true Hessian replaces it, and is
    renewed, whenever the iterations made since have cost as much as factoring it does: whole, or
    by its curved margins if that is cheaper. On tall data it is built from a share of the objects,
    which doubles each time.
    """

    def __init__(self, loss: "_Loss") -> None:
        self.loss = loss
        self.solve: Solver | None = None
        self.pairs: deque[tuple[Array, Array, float]] = deque(maxlen=6)
        self.sample = _SAMPLE  # curved margins per unknown in the next Hessian
        self.exact = False  # whether the last product was with the true Hessian's inverse
        self.paid = 0.0  # the share of a factorization's cost

    def learn(self, step: float, direction: Array, change: Array, idle: int) -> None:
        """Take in how the gradient changed. Steps that are short or idle hasten a renewal."""
        self.paid += 0.4 * (step < _SHORT) + (idle > 2)
        if (curvature := step * _dot(direction, change)) > 0:
            self.pairs.append((step * direction, change, curvature))

    def times(self, vector: Array) -> Array:
        """Multiply by `vector`, which is overwritten."""
        loss = self.loss
        share = min(1.0, self.sample * vector.size / (loss.curved + 1))
        whole, margins = loss.factor_costs(share)
        self.paid += 1 / min(whole, margins)
        renew = self.paid >= 1 and min(whole, margins) < math.inf
        self.exact = renew and (share == 1 or margins < whole)
        if renew or self.solve is None:
            ridge = np.full(len(vector), 4 * loss.lambda_)
            # The intercept may meet no curvature at all. This bounds its step, and fades out.
            ridge[0] = math.sqrt(_dot(vector[0], vector[0])) / 100 + 1e-10 * loss.value + _TINY
            self.paid, self.solve = 0.0, None  # frees the old factor
            self.pairs.clear()
            if renew and whole <= margins:
                self.solve = loss.factor_hessian(ridge, share)
                self.sample *= 2 if share < 1 else 1
                return self.solve(vector)
            self.solve = loss.factor_margins(ridge) if renew else loss.factor_average(ridge)
        weights = []
        for step, change, curvature in reversed(self.pairs):
            weights.append(_dot(step, vector) / curvature)
            _add(vector, -weights[-1], change)
        vector = self.solve(vector)
        for step, change, curvature in self.pairs:
            _add(vector, weights.pop() - _dot(change, vector) / curvature, step)
        # Each row of theta sums to zero, and no later step would undo a drift from that.
        vector -= vector.sum(axis=1, keepdims=True) / vector.shape[1]
        return vector


# ---- The loss and its derivatives ---------------------------------------------------------------


class _Loss:
    """L at a current point `theta`, summed over the blocks of a design.

    Its `value` is `errors` plus `penalty`; `curved` counts the margins that have curvature.
    """

    def __init__(self, design: "_Design", p: float, kappa: float, lambda_: float) -> None:
        self.design, self.p, self.kappa, self.lambda_ = design, p, kappa, lambda_
        self.peak = 0.0  # the largest penalty from which steps have carried the margins here

    def sum(self, task: Callable[..., Any], *arguments: Any) -> Any:
        """Add up a task's results in block order, so that threads cannot change the sum."""
        blocks = self.design.blocks
        if len(blocks) == 1:
            return task(blocks[0], *arguments)
        return reduce(np.add, self.design.each(task, blocks, *map(repeat, arguments)))

    def resolved(self) -> bool:
        """Tell whether the errors are more than rounding beside the penalty."""
        return self.errors > _RESOLVED * self.value

    def factorable(self) -> bool:
        return self.theta.size - len(self.theta) <= _MAX_FACTOR

    def record(self, theta: Array, probed: Probe) -> float:
        self.theta, self.errors, self.curved = theta, float(probed[0]), probed[3]
        self.shrinkage = 4 * self.lambda_ * theta  # the penalty's gradient
        self.shrinkage[0] = 0
        self.penalty = _dot(self.shrinkage, theta) / 2
        self.value = self.errors + self.penalty
        return self.value

    def place(self, theta: Array) -> float:
        """Go to `theta`, and return the loss there."""
        self.peak = 0.0
        return self.record(theta, self.sum(_Block.place, theta, self.p, self.kappa))

    def smooth(self, kappa: float) -> None:
        """Change the hinge, staying at the same point."""
        self.kappa = kappa
        if self.errors < 1e-6 * self.value:  # such errors feel the rounding that steps add to Q
            self.place(self.theta)
        else:
            self.record(self.theta, self.sum(_Block.probe, 0.0, self.p, kappa))

    def value_with(self, kappa: float) -> float:
        """Return the loss at this point for another hinge."""
        return self.penalty + float(self.sum(_Block.probe, 0.0, self.p, kappa, False)[0])

    def gradient(self) -> Array:
        return self.sum(lambda block: block.gradient()) + self.shrinkage

    def excess(self, gradient: Array, tolerance: float) -> float:
        """Overestimate the relative distance to the least loss, in units of `tolerance`.

        The penalty makes L strongly convex in W, which gives a true bound. The intercept has no
        penalty, but can only move as far as W's scores do, unless the errors are flat in it. For
        that case its slope must not matter over a few widths of the hinge; above 1 this is
        squared, to fall in step with the rest.
        """
        size, of_t = self.value + _TINY, _dot(gradient[0], gradient[0])
        slope = math.sqrt(_dot(gradient[1:], gradient[1:])) + math.sqrt(self.design.spread * of_t)
        flat = math.sqrt(of_t) / size * (4 + self.kappa) / min(tolerance, 1e-6)
        flat *= min(1, 1e4 * self.errors / size)  # the smaller the errors, the noisier their slope
        return slope * slope / (8 * self.lambda_) / size / tolerance + flat * max(1, flat)

    def refit_intercept(self, tolerance: float) -> None:
        """Make a few Newton steps in the intercept alone, which need no product with X."""
        inner = _Loss(self.design.without_features(), self.p, self.kappa, self.lambda_)
        inner.record(self.theta[:1], (self.errors, 0.0, 0.0, self.curved))
        _converges(_newton(inner, tolerance), 5)
        self.theta[0] = inner.theta[0]
        self.smooth(self.kappa)

    def line_search(self, direction: Array, gain: float) -> float:
        """Move roughly to the least loss along `direction`, on which L starts at slope `-gain`."""
        cross = _dot(self.shrinkage, direction)
        square = 4 * self.lambda_ * _dot(direction[1:], direction[1:])
        low, step, high = 0.0, 1.0, math.inf
        probed = self.sum(_Block.aim, direction, self.p, self.kappa)
        for _ in range(60):
            errors, slope, bend, _ = map(float, probed)
            value = errors + self.penalty + step * (cross + step * square / 2)
            slope, bend = slope + cross + step * square, bend + square
            flat = abs(slope) <= 0.3 * gain and value <= self.value * (1 + _ROUNDING)
            low, high = (step, high) if slope < 0 else (low, step)
            if flat or high - low < _ROUNDING * low:
                break
            step = step - slope / bend if bend > 0 else math.inf
            if not low < step < min(high, 10 * low or 1):  # Newton's guess left the bracket
                step = 4 * low if high == math.inf else math.sqrt(low * high) or high / 8
            probed = self.sum(_Block.probe, step, self.p, self.kappa)
        list(self.design.each(_Block.advance, self.design.blocks, repeat(step)))
        self.peak = max(self.peak, self.penalty)
        self.record(self.theta + step * direction, probed)
        if self.penalty < 1e-4 * self.peak:  # the margins still hold a far larger point's rounding
            self.place(self.theta)
        return step

    def factor_costs(self, share: float) -> tuple[float, float]:
        """Estimate the costs of `factor_hessian` and `factor_margins`, in iterations.

        Work is counted in multiplications by BLAS, with the rest converted by measurement.
        """
        (M, K), design, curved = self.theta.shape, self.design, float(self.curved)
        n, order = design.n, M * (K - 1)
        solving = 2 * min(order**2, 2 * curved**2) * self.factorable()
        iteration = _PYTHON_COST + K * (2 * design.cells + 80 * n) + solving
        pairs = share * curved * (1 if self.p == 1 else 1 + curved / n / 2)
        scans = 20 * n + 4 * K * K * min(share * n, curved)
        whole = order**3 / 7 + pairs * M * (M + 20) + scans if self.factorable() else math.inf
        margins = _PYTHON_COST + 30 * n * K + curved**2 * (curved / 7 + M / 2 + 2 * K + 30)
        if not (
            margins < whole
            and curved <= _MAX_FACTOR
            and design.dense
            and 0 < K * design.spread * self.sum(lambda b: b.work[2].sum()) < _STIFF * self.lambda_
        ):
            margins = math.inf
        return whole / iteration, margins / iteration

    def factor(self, build: Callable[[], Array], ridge: Array | float | None = None) -> Solver:
        """Return a solver for `build() + diag(ridge)`, of which the upper triangle is read."""
        # LAPACK would wake BLAS's threads, which then spin on the cores that ours need.
        quiet = self.design.threadable
        for lift in 0.0, 1e-14, 1e-12, 1e-9, 1e-5, 1.0:  # rounding can make the matrix indefinite
            matrix = build()
            diagonal = matrix.ravel()[:: len(matrix) + 1]
            if ridge is not None:
                diagonal += ridge
            if lift:
                diagonal *= 1 + lift
            if quiet and len(matrix) <= _SMALL_FACTOR:
                L, failed = matrix.T, _cholesky(matrix)
            else:
                L, failed = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
            if not failed:
                break

        def solve_one(b: Array) -> Array:  # several times faster than dpotrs
            return blas.dtrsv(L, blas.dtrsv(L, b, lower=True), lower=True, trans=1)

        def solve(b: Array) -> Array:
            x = np.transpose([*map(solve_one, b.T)]) if quiet else lapack.dpotrs(L, b, True)[0]
            return np.ascontiguousarray(x)

        return lambda b: solve_one(b) if b.ndim == 1 else solve(b)

    def factor_hessian(self, ridge: Array, share: float) -> Solver:
        """Return a solver for the Hessian. Scores matter up to a shift, so the last is held."""
        M, K = self.theta.shape
        # The penalty falls on the scores less their mean, and thus evenly on the pairs of classes.
        each = ridge / (K * len(self.design.blocks))
        solve = self.factor(partial(self.sum, _Block.hessian, share, self.p, self.kappa, each))
        return lambda b: solve(b.T[:-1].ravel()).reshape(K - 1, M).T.dot(_centring(K))

    def factor_margins(self, ridge: Array) -> Solver:
        """Return a solver for the Hessian by Woodbury's identity: one unknown per curved margin."""
        roots = (block.hessian_root(self.p, self.kappa) for block in self.design.blocks)
        X, E = map(np.concatenate, zip(*roots, strict=True))
        gram = partial(blas.dsyrk, 1.0, trans=True, lower=True)
        solve = self.factor(lambda: imul(gram(X.T), gram(E.T)).T, ridge[1])
        # The intercept has next to no ridge, so it is eliminated on its own.
        response = ridge[1] * solve(E)
        schur = blas.dgemm(1.0, E, response, trans_a=True)
        solve_t = self.factor(lambda: np.add(schur, schur.trace(), order="C"), ridge[0])

        def solver(b: Array) -> Array:
            w = solve(np.einsum("ck,ck->c", blas.dgemm(1.0, X.T, b[1:], trans_a=True), E))
            t = solve_t(b[0] - np.einsum("c,ck->k", w, E))
            w += np.einsum("ck,k->c", response, t)
            return np.vstack([t, (b[1:] - blas.dgemm(1.0, X.T, w[:, None] * E)) / ridge[1]]).copy()

        return solver

    def factor_average(self, ridge: Array) -> Solver:
        """Return a solver for the Hessian's mean over classes, or if too large, its diagonal."""
        M = len(self.theta)
        if self.design.dense and M <= _MAX_FACTOR:
            share = min(1.0, _SAMPLE * M / self.design.n)
            return self.factor(partial(self.sum, _Block.mean_hessian, share), ridge)
        diagonal = self.sum(lambda b: (b.Z * b.Z).T @ b.work[2])
        return partial(np.multiply, 1 / (diagonal + ridge)[:, None])

    def majorization_step(self) -> Array:
        """Return the step to the minimum of the majorizer, which shares the loss's gradient."""
        ridge = np.full(len(self.theta), self.lambda_)
        ridge[0] = 0

        def ZAZ(block: _Block) -> Array:
            return block.gram(np.arange(block.y.size), block.majorizer_weights(self.p, self.kappa))

        return self.factor(partial(self.sum, ZAZ), ridge)(self.gradient() / -4)

    def check_touching(self) -> None:
        """Warn unless the quadratic of each margin touches its error, as the majorizer needs."""
        for block, p in product(self.design.blocks, {1.0, self.p}):
            a, b, c = majorization_coefficients(block.Q, p, self.kappa)
            terms = a * block.Q**2, -2 * b * block.Q, c, -(huber_hinge(block.Q, self.kappa) ** p)
            if (np.abs(np.sum(terms, axis=0)) > 1e-12 * np.abs(terms).sum(axis=0)).any():
                warnings.warn("The majorizer does not touch the loss", RuntimeWarning, stacklevel=3)


def _dot(a: Array, b: Array) -> float:
    return blas.ddot(a.ravel(), b.ravel()) if a.size else 0.0


@lru_cache(maxsize=4)
def _centring(K: int) -> Array:
    """Return the matrix that appends a last score of 0 and subtracts the mean."""
    return np.eye(K - 1, K) - 1 / K


def _total(errors: float, lambda_: float, V: Array) -> float:
    """Add the penalty on V to a sum of errors."""
    loss = float(errors) + lambda_ * _dot(V[1:], V[1:])
    if not math.isfinite(loss):
        raise ValueError("The loss overflows at this V or seedV; rescale it, X, rho or lambda_")
    return loss


# ---- The data, in blocks ------------------------------------------------------------------------


class _Block:
    """Some objects (rows of Z = [1 X], class positions y, weights rho / n) and their state.

    The state is 3 K + 3 rows, so that kernels run along the objects. `Q` holds the margins (1 at
    an object's own class, which thus adds no error) and `dQ` their rates along a search direction.
    `_probe` fills in `G` and `work`, and must follow `margins`, which overwrites `work`.
    """

    dense = True

    def __init__(self, rows: Matrix, y: Array, weight: Array, K: int, state: Any = None) -> None:
        self.rows, self.y, self.weight, self.K = rows, y, weight, K
        self.M = rows.shape[1] + (not self.dense)
        self.state = state = np.zeros((3 * K + 3, y.size)) if state is None else state
        self.Q, self.G, self.work = state[:K], state[K : 2 * K], state[2 * K : -K]
        self.dQ, self.tile = state[-K:], np.empty((K, _tile(self.M * K, y.size)))

    @property
    def Z(self) -> Matrix:
        return self.rows

    def squares(self) -> float:
        """Return the sum of the features' squares, without waking BLAS's threads."""
        return max(0.0, float(np.einsum("ij,ij->", self.rows, self.rows)) - self.y.size)

    def margins(self, theta: Array, own: float, out: Array) -> None:
        _dense_margins(self.rows, theta, self.y, own, out, self.tile, self.work)

    def probe(self, step: float, p: float, kappa: float, keep: bool = True) -> Probe:
        G, work = (
            (self.G, self.work) if keep else (np.empty(self.G.shape), np.empty(self.work.shape))
        )
        out, norm = (G, work, np.zeros((5, self.y.size))), None if p == 1 else p
        return _probe(self.Q, self.dQ, step, self.y, self.weight, norm, kappa, out)

    def place(self, theta: Array, p: float, kappa: float) -> Probe:
        self.margins(theta, 1.0, self.Q)
        return self.probe(0.0, p, kappa)

    def aim(self, direction: Array, p: float, kappa: float) -> Probe:
        self.margins(direction, 0.0, self.dQ)
        return self.probe(1.0, p, kappa)

    def advance(self, step: float) -> None:
        _add(self.Q, step, self.dQ)

    def gradient(self) -> Array:
        total = np.zeros((self.M, self.K))
        _dense_gradient(self.rows, self.G, total, np.empty(total.shape), self.tile)
        return total

    def gram(self, picked: Array, weight: Array) -> Array:
        """Return the sum of weight * z z' over some objects."""
        return _gram(self.rows, picked, weight, self.gram_space())

    def gram_space(self) -> Arrays:
        M = self.M
        return np.empty((2, M, M)), np.empty((2, _tile(M * M, self.y.size), M))

    def dense_parts(self, picked: Array) -> Iterable[Arrays]:
        """Give some objects in parts: dense rows, and the objects' positions there and here."""
        return [(self.rows, picked, picked)]

    def hessian(self, share: float, p: float, kappa: float, ridge: Array) -> Array:
        """Return the Hessian for all classes but the last, with `ridge` added for each pair."""
        H = np.zeros((self.K - 1, self.M) * 2)
        for Z, there, here in self.dense_parts(self.curved(share)):
            state, work = self.state[: -self.K].take(here, 1), (here.copy(), self.gram_space())
            _add_hessian(Z, there, self.y[here], state, (p, kappa, share), ridge, H, *work)
            ridge = np.zeros(self.M)
        return H.reshape((self.K - 1) * self.M, -1)

    def hessian_root(self, p: float, kappa: float) -> tuple[Array, Array]:
        """Return rows x and e, a pair per curved margin, such that H sums kron([1 x], e)^2."""
        state = self.state[: 2 * self.K].copy()
        _bend(state, self.K, p, kappa)
        k, i = state[: self.K].nonzero()
        root, c, margins = np.sqrt(state[k, i]), self.work[1, i], np.arange(i.size)
        # An object's Hessian is root (I - c u u') root, whose middle has a square root like it.
        u = self.G[k, i] / root
        rest = np.sqrt(np.maximum(0, 1 - np.bincount(i, c * u * u)[i]))
        E = self.G.T[i] * (-c * u / (1 + rest))[:, None]
        E[margins, k] += root
        E[margins, self.y[i]] -= root
        return self.rows[i, 1:], E

    def mean_hessian(self, share: float) -> Array:
        picked = self.curved(share)
        return self.gram(picked, self.work[2, picked] / share)

    def curved(self, share: float) -> Array:
        """Return the positions of a share of the objects that have curvature."""
        chosen = self.work[2] > 0
        if share < 1:
            chosen &= _sample(chosen.size, share)
        return chosen.nonzero()[0]

    def majorizer_weights(self, p: float, kappa: float) -> Array:
        """Return the paper's A: the majorizer's curvature in each object's mapped position."""
        A = np.zeros((4, self.y.size))
        _majorizer_weights(self.Q, self.y, self.weight, self.work[0], p, kappa, A)
        return A[0]


class _SparseBlock(_Block):
    """A block whose `rows` are a sparse X. `Z` costs a copy, which dual ascent does without."""

    dense = False

    @cached_property
    def Z(self) -> Matrix:
        return sparse.hstack([sparse.csr_array(np.ones((self.y.size, 1))), self.rows], "csr")

    def squares(self) -> float:
        return _dot(self.rows.data, self.rows.data)

    def margins(self, theta: Array, own: float, out: Array) -> None:
        scores = self.rows @ theta[1:]
        scores += theta[0]
        _margins(scores.T, self.y, own, out, 0, self.work)

    def gradient(self) -> Array:
        return np.vstack([self.G.sum(axis=1), self.rows.T @ self.G.T])

    def gram(self, picked: Array, weight: Array) -> Array:
        Z = self.Z[picked]
        return (Z.T @ Z.multiply(weight[:, None])).toarray(order="C")

    def dense_parts(self, picked: Array) -> Iterable[Arrays]:
        for part in np.array_split(picked, 1 + picked.size * self.M // _BLOCK_CELLS):
            yield self.Z[part].toarray(), np.arange(part.size), part


class _Design:
    """The objects that have weight, as blocks, in coordinates that suit the solvers.

    Features are centred, which only moves t. Directions in which no objects differ are dropped,
    since W is zero there; the product of the matrices in `basis` maps the rest to features.
    """

    def __init__(self, X: Matrix, y: Array, weight: Array, K: int, each: Map = map) -> None:
        self.U, self.each, self.weighted = _simplex(K), each, weight > 0
        if not self.weighted.all():
            X, y, weight = X[self.weighted], y[self.weighted], weight[self.weighted]
        X, shift, self.centre, self.basis = (_sparse_space if sparse.issparse(X) else _space)(X)
        n, parts = y.size, _block_count(X, K)

        def block(index: int) -> _Block:
            if sparse.issparse(X):
                return _SparseBlock(X, y, weight, K)
            rows = slice(index * n // parts, (index + 1) * n // parts)
            Z = np.empty((rows.stop - rows.start, X.shape[1] + 1))
            Z[:, 0] = 1
            np.subtract(X[rows], shift, out=Z[:, 1:])
            return _Block(Z, y[rows], weight[rows], K)

        self.blocks = list(each(block, range(parts)))
        self.n, self.dense, self.threadable = n, self.blocks[0].dense, parts > 2
        self.cells = sum(block.rows.size for block in self.blocks)

    @cached_property
    def spread(self) -> float:
        """An object's mean |x|^2."""
        return sum(self.each(lambda block: block.squares(), self.blocks)) / self.n

    def densified(self) -> "_Design | None":
        """Return this sparse design as a dense one, if that is small enough."""
        (block,), X = self.blocks, self.blocks[0].rows
        used = np.unique(X.indices)
        if self.n * used.size > _MAX_DENSIFIED:
            return None
        dense = _Design(X[:, used].toarray(), block.y, block.weight, block.K)
        basis = [*self.basis, sparse.identity(X.shape[1], format="csc")[:, used]]
        dense.centre = self.centre + _through(basis, dense.centre)
        dense.basis, dense.weighted = basis + dense.basis, self.weighted
        return dense

    def without_features(self) -> "_Design":
        """Return a design with the intercept alone, whose one block shares this one's state."""
        (block,), bare = self.blocks, copy(self)
        bare.blocks = [_Block(np.ones((self.n, 1)), block.y, block.weight, block.K, block.state)]
        bare.dense, bare.cells, bare.spread = True, self.n, 0.0
        return bare

    def thinned(self) -> "_Design":
        """Return a dense design in which a sample of the objects stands in for all."""

        def thinned(block: _Block) -> _Block:
            i = _sample(block.y.size, 1 / _THINNING).nonzero()[0]
            return _Block(block.rows[i], block.y[i], _THINNING * block.weight[i], block.K)

        thin = copy(self)
        thin.blocks, thin.each = list(map(thinned, self.blocks)), map  # too small for threads
        thin.n, thin.cells = self.n // _THINNING, self.cells // _THINNING
        return thin

    def to_theta(self, V: Array) -> Array:
        if not np.count_nonzero(V):
            return np.zeros((self.blocks[0].M, len(self.U)))
        W = _through([factor.T for factor in self.basis[::-1]], V[1:])
        return np.concatenate([V[:1] + self.centre @ V[1:], W]) @ self.U.T

    def to_V(self, theta: Array) -> Array:
        V = theta @ (2 * self.U)
        V[0, abs(V[0]) < _ROUNDING] = 0  # so that classes that tie still do
        W = _through(self.basis, V[1:])
        return np.concatenate([V[:1] - self.centre @ W, W])

    def support(self) -> Array:
        support = self.weighted.copy()
        support[self.weighted] = np.concatenate([b.Q.min(axis=0) < 1 for b in self.blocks])
        return support


def _sample(n: int, share: float) -> Array:
    """Mark a share of n objects: evenly, by the golden ratio, yet in no pattern of the data's."""
    return np.arange(n).astype(np.uint16) * 40503 <= int(share * 0xFFFF)


def _through(factors: list[Matrix], W: Array) -> Array:
    return reduce(lambda W, factor: factor @ W, factors[::-1], W)


def _space(X: Array) -> tuple[Array, Any, Array, list[Matrix]]:
    """Return a dense X's coordinates, what is still to be subtracted, its centre and the basis."""
    n, m = X.shape
    centre = np.einsum("ij->j", X, dtype=float, casting="same_kind") / n
    # A constant feature must become exactly zero, however its mean was rounded.
    np.copyto(centre, X[0], where=abs(centre - X[0]) < _ROUNDING * abs(centre))
    if m <= n:
        return X, centre, centre, []
    X = np.subtract(X, centre, dtype=float, order="C")
    rows = X[:-1]  # centred rows sum to zero, so the last adds no direction
    with suppress(np.linalg.LinAlgError):
        L = np.linalg.cholesky(rows @ rows.T)
        inverse = np.linalg.inv(L)
        # With a worse condition number, X X' has lost too many digits.
        if 0 < float(np.vdot(L, L)) * float(np.vdot(inverse, inverse)) < 1e6 * n:
            return np.vstack([L, -L.sum(axis=0)]), 0.0, centre, [rows.T, inverse.T]
    basis, triangle = linalg.qr(X.T, mode="economic", overwrite_a=True, check_finite=False)
    return triangle.T, 0.0, centre, [basis]


def _sparse_space(X: Matrix) -> tuple[Matrix, Any, Array, list[Matrix]]:
    """Do as `_space` does while keeping the zeros: centre full columns, drop empty ones."""
    n, m = X.shape
    counts = np.bincount(X.indices, minlength=m)
    centre, basis = np.zeros(m), []
    if counts.max(initial=0) == n:  # any other lies within sqrt(n) deviations of zero
        centre = np.where(counts == n, np.ones(n) @ X / n, 0.0)
        X = sparse.csr_array((X.data - centre[X.indices], X.indices, X.indptr), X.shape)
    if 2 * (used := np.flatnonzero(counts)).size < m:
        X, basis = X[:, used], [sparse.identity(m, format="csc")[:, used]]
    return X, 0.0, centre, basis


def _block_count(X: Matrix, K: int) -> int:
    """Say how many blocks to make, each large beside the gradient or Hessian that it returns."""
    n, m = X.shape
    if _suits_ascent(n, m, not sparse.issparse(X)):  # which needs one
        return 1
    order = (m + 1) * (K - 1 if (m + 1) * (K - 1) <= _MAX_FACTOR else 1)
    most = 1 + n * (m + 4 * K) // max(_BLOCK_CELLS, 4 * order**2, 4 * m * K)
    return min(most, 2 * math.isqrt(most))  # each costs threads a turn at Python's lock


def _tile(cost: int, n: int) -> int:
    """Say how many of n rows, at `cost` multiplications each, to give BLAS at once."""
    serial = _BLAS_SERIAL // cost
    most = min(_MAX_TILE, serial if serial >= _MIN_TILE else n)
    return math.ceil(n / math.ceil(n / most))  # equal parts


# ---- Shared with crda_numba.py: compiling --------------------------------------------------------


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


def _kernel(function: Callable[..., Any], **options: Any) -> Any:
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


# ---- Kernels -------------------------------------------------------------------------------------

_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}  # lets loops vectorise; NaN keeps its meaning
_inlined = partial(_kernel, inline="always")  # spares a call, and compiling the function twice


@_kernel
def _hinge(depth: float, kappa: float) -> tuple[float, float, float]:
    """Return h(q), -h'(q) and h''(q), given the depth 1 - q, which keeps its digits near 0."""
    width = kappa + 1
    inside = 0.0 if depth < 0 else depth if depth < width else width
    slope = inside / width
    return slope * (depth - inside / 2), slope, 1 / width if 0 < depth < width else 0.0


@_kernel
def _raise(x: Array, exponent: float) -> None:
    """Overwrite x with x^exponent, for |exponent| <= 1 and normal positive x.

    The C library's pow takes one number at a time. These series compile to vector instructions.
    """
    if exponent == 0.5:
        for i in range(len(x)):
            x[i] = math.sqrt(x[i])
    elif exponent == 0:
        for i in range(len(x)):
            x[i] = 1.0
    elif exponent != 1:
        for i in range(len(x)):
            # x = 2^octave * mantissa, with the mantissa within a factor sqrt(2) of 1
            bits = np.float64(x[i]).view(np.int64)
            octave = (bits - 0x3FE6A09E667F3BCD) >> 52
            mantissa = np.int64(bits - (octave << 52)).view(np.float64)
            s, log = (mantissa - 1) / (mantissa + 1), 0.0
            for k in range(10):  # log(mantissa) = 2 atanh(s)
                log = log * (s * s) + 2 / (19 - 2 * k)
            whole = np.floor(exponent * octave + 0.5)
            rest, exp = (exponent * octave - whole) * math.log(2) + exponent * s * log, 1.0
            for k in range(16):
                exp = 1 + exp * (rest * (1 / (16 - k)))
            x[i] = exp * np.int64((np.int64(whole) + 1023) << 52).view(np.float64)


@_kernel
def _error(depth: float, power: float, p: float, kappa: float) -> tuple[float, float, float]:
    """Return h^p and its first two derivatives in the depth, over p, given `power` = h^(p-1)."""
    h, slope, bend = _hinge(depth, kappa)
    return power * h, power * slope, power * (bend + (p - 1) * slope * slope / (h + _TINY))


@_kernel
def _curvature(q: float, p: float, kappa: float) -> tuple[float, float]:
    """Return the majorization coefficient a as (factor, base): a = factor * base^(p-2)."""
    linear = (1 - kappa) / 2 - q
    if q * (2 - p) <= 1 - p - kappa:
        return p * p / 4, linear
    if q <= 1 or p == 2:
        return p * (2 * p - 1) / 4, (kappa + 1) / 2
    return p * p / 4, p * linear / (p - 2)


@_kernel
def _fill_hinge(q: Array, kappa: float, h: Array) -> None:
    for i in range(len(q)):
        h[i] = _hinge(1 - q[i], kappa)[0]


@_kernel
def _fill_coefficients(q: Array, p: float, kappa: float, abc: Array) -> None:
    a, b, c = abc[0], abc[1], abc[2]
    for i in range(len(q)):
        a[i], b[i] = _curvature(q[i], p, kappa)[1], _hinge(1 - q[i], kappa)[0] + _TINY
    _raise(a, p - 2)
    _raise(b, p - 1)
    for i in range(len(q)):
        # b and c give the quadratic the slope and the value of h^p at q.
        error, slope, _ = _error(1 - q[i], b[i], p, kappa)
        a[i] *= _curvature(q[i], p, kappa)[0]
        b[i] = a[i] * q[i] + p * slope / 2
        c[i] = error + q[i] * (a[i] * q[i] + p * slope)


@_kernel
def _majorizer_weights(
    Q: Array, y: Array, weight: Array, scale: Array, p: float, kappa: float, out: Array
) -> None:
    """Sum each object's a into out[0], with p = 1 for an object that has at most one error."""
    K, n = Q.shape
    total, total_at_1, errors, power = out[0], out[1], out[2], out[3]
    for k in range(K):
        for i in range(n):
            factor, base = _curvature(Q[k, i], 1.0, kappa)
            total_at_1[i] += (y[i] != k) * factor / base
        if p > 1:
            for i in range(n):
                power[i] = _curvature(Q[k, i], p, kappa)[1]
            _raise(power, p - 2)
            for i in range(n):
                total[i] += (y[i] != k) * _curvature(Q[k, i], p, kappa)[0] * power[i]
                errors[i] += Q[k, i] < 1 - _RESOLVED  # rounding at the knot is no error
    for i in range(n):
        total[i] = scale[i] / p * total[i] if errors[i] > 1 else weight[i] * total_at_1[i]


@_kernel
def _probe(
    Q: Array, dQ: Array, step: float, y: Array, weight: Array, norm: float | None, kappa: float,
    out: Arrays,
) -> Probe:  # fmt: skip
    """Evaluate the weighted errors at the margins Q + step dQ.

    `norm` is p, or None for 1: then Numba neither runs nor compiles the powers.

    Returns their sum, its two derivatives in `step`, and the number of curved margins. `out` is
    (G, work, five rows of zeros). G receives the derivatives in the scores. Object i's Hessian in
    its margins is a diagonal less c[i] G[:, i] G[:, i]'. The rows of `work` receive
    weight * |h|^(1-p), c, and that diagonal's mean effect on a score.
    """
    (K, n), (G, work, sums) = Q.shape, out
    scale, power, p = work[0], work[1], 1.0 if norm is None else norm
    value = first = second = curved = 0.0
    for k in range(K):
        if norm is not None:
            for i in range(n):
                power[i] = _hinge(1 - (Q[k, i] + step * dQ[k, i]), kappa)[0] + _TINY
            _raise(power, p - 1)
        for i in range(n):
            rate, raised = dQ[k, i], 1.0 if norm is None else power[i]
            error, slope, bend = _error(1 - (Q[k, i] + step * rate), raised, p, kappa)
            G[k, i] = slope
            sums[0, i] += error
            sums[1, i] += slope
            sums[2, i] += bend
            sums[3, i] += slope * rate
            sums[4, i] += bend * rate * rate
            curved += bend > 0
    if norm is not None:
        for i in range(n):
            scale[i] = 1 / sums[0, i] if sums[0, i] > 0 else 1.0
        _raise(scale, 1 - 1 / p)
    for i in range(n):
        factor = weight[i] if norm is None else scale[i] * weight[i]
        error, slope = factor * sums[0, i], factor * sums[3, i]
        coupling = (p - 1) / (error + _TINY) if sums[0, i] > 0 else 0.0
        value, first = value + error, first - slope
        second += factor * sums[4, i] - coupling * slope * slope
        work[0, i], work[1, i], work[2, i] = factor, coupling, factor * sums[2, i] * 2 / (K - 1)
    for k in range(K):
        for i in range(n):
            G[k, i] *= scale[i]
    for i in range(n):
        G[y[i], i] = -scale[i] * sums[1, i]
    return value, first, second, curved


@_inlined
def _margins(scores: Array, y: Array, own: float, Q: Array, start: int, work: Array) -> None:
    """Turn the scores of the objects from `start` on into margins, `own` at their own class."""
    (K, n), first = scores.shape, np.uintp(start)  # unsigned spares the test for a negative index
    for i in range(np.uintp(n)):
        work[0, i] = scores[y[first + i], i]
    for k in range(K):
        for i in range(np.uintp(n)):
            Q[k, first + i] = own if y[first + i] == k else work[0, i] - scores[k, i]


@_kernel
def _dense_margins(
    Z: Array, theta: Array, y: Array, own: float, Q: Array, tile: Array, work: Array
) -> None:
    size = tile.shape[1]
    for done in range(0, len(Z), size):
        start = min(done, len(Z) - size)  # the last tile overlaps the one before
        _margins(np.dot(theta.T, Z[start : start + size].T, tile), y, own, Q, start, work)


@_kernel
def _add(A: Array, factor: float, B: Array) -> None:
    for i in range(len(A)):
        for j in range(A.shape[1]):
            A[i, j] += factor * B[i, j]


@_kernel
def _dense_gradient(Z: Array, G: Array, total: Array, part: Array, tile: Array) -> None:
    K, size = tile.shape
    for done in range(0, len(Z), size):
        start = min(done, len(Z) - size)
        for k in range(K):
            for i in range(size):
                tile[k, i] = G[k, np.uintp(start + i)] if start + i >= done else 0.0
        _add(total, 1.0, np.dot(Z[start : start + size].T, tile.T, part))


@_inlined
def _gram(Z: Array, picked: Array, weight: Array, space: Arrays) -> Array:
    """Return the sum of weight[r] z z' over the rows z = Z[picked[r]], kept in `space`."""
    (sums, tiles), M = space, Z.shape[1]
    for a in range(M):
        for b in range(M):
            sums[0, a, b] = 0.0
    for start in range(0, len(picked), tiles.shape[1]):
        size = min(tiles.shape[1], len(picked) - start)
        for r in range(size):
            i, factor = np.uintp(picked[start + r]), weight[start + r]
            for a in range(M):
                tiles[0, r, a] = Z[i, a]
                tiles[1, r, a] = factor * Z[i, a]
        _add(sums[0], 1.0, np.dot(tiles[0, :size].T, tiles[1, :size], sums[1]))
    return sums[0]


@_inlined
def _bend(state: Array, K: int, p: float, kappa: float) -> None:
    """Overwrite the margins in a block's state with their curvatures, which are in step with G."""
    for k in range(K):
        for i in range(state.shape[1]):
            _, slope, bend = _error(1 - state[k, i], 1.0, p, kappa)
            state[k, i] = state[K + k, i] * (bend / slope) if slope > 0 else 0.0


@_kernel
def _add_hessian(
    Z: Array, rows: Array, y: Array, state: Array, model: tuple[float, ...], ridge: Array,
    H: Array, picked: Array, space: Arrays,
) -> None:  # fmt: skip
    """Add the objects Z[rows] to H's upper blocks: one Gram matrix per pair of classes.

    `state` is a copy of their Q, G and work. It is overwritten, like `picked`.
    """
    (p, kappa, share), K, n, M = model, len(H) + 1, len(rows), Z.shape[1]
    weight, c = state[2 * K], state[2 * K + 1]
    _bend(state, K, p, kappa)
    for j in range(K - 1):
        for k in range(j + 1, K):
            for i in range(n):
                own = state[k, i] * (y[i] == j) + state[j, i] * (y[i] == k)
                weight[i] = (own + c[i] * state[K + j, i] * state[K + k, i]) / share
            size = 0
            for i in range(n):  # drops the zeros in place; a branch would be mispredicted
                picked[np.uintp(size)], weight[np.uintp(size)] = rows[i], weight[i]
                size += weight[i] != 0
            gram = _gram(Z, picked[:size], weight, space)
            for a in range(M):
                gram[a, a] += ridge[a]
                for b in range(M):
                    H[j, a, j, b] += gram[a, b]
                for b in range(M if k < K - 1 else 0):
                    H[k, a, k, b] += gram[a, b]
                    H[j, a, k, b] -= gram[a, b]


@_kernel
def _cholesky(A: Array) -> bool:
    """Overwrite A's upper triangle with R, where R' R = A; return whether that failed."""
    for i in range(len(A)):
        for k in range(i):
            above = A[k, i]
            for j in range(np.uintp(i), np.uintp(len(A))):
                A[i, j] -= above * A[k, j]
        if not A[i, i] > 0:
            return True
        root = math.sqrt(A[i, i])
        for j in range(i, len(A)):
            A[i, j] /= root
    return False


@_kernel
def _sweep(
    Z: Array | None, csr: Arrays | None, y: Array, weight: Array, model: tuple[float, ...],
    solution: Arrays, order: Array,
) -> float:  # fmt: skip
    """Settle some objects in turn, moving t and W with them; return the size of the changes.

    The objects are the rows of a dense Z, with W as K x (m+1), or of `csr`, with W as (m+1) x K.
    """
    (p, kappa, rate, rate_t), (t, W, state, work) = model, solution
    K, change, scores, move = len(t), 0.0, work[0], work[1]
    for i in order:
        squares = 0.0
        for k in range(K):
            scores[k], move[k] = t[k], state[i, 0, k]
        if Z is not None:
            for k in range(K):
                score = squares = 0.0
                for j in range(1, Z.shape[1]):
                    score, squares = score + Z[i, j] * W[k, j], squares + Z[i, j] * Z[i, j]
                scores[k] += score
        if csr is not None:
            for entry in range(csr[0][i], csr[0][i + 1]):
                j, x = csr[1][entry] + np.uint64(1), csr[2][entry]
                squares += x * x
                for k in range(K):
                    scores[k] += x * W[j, k]
        reach = rate_t + rate * squares  # how far this object's G moves its own scores
        _settle(state[i], y[i], weight[i], reach / _OVERRELAXATION, p, kappa, work)
        size = 0.0
        for k in range(K):
            move[k] -= state[i, 0, k]
            size += move[k] * move[k]
            t[k] += rate_t * move[k]
        change += rate * squares * size
        if size == 0:
            continue
        if Z is not None:
            for k in range(K):
                step = rate * move[k]
                for j in range(1, Z.shape[1] if step else 1):
                    W[k, j] += step * Z[i, j]
        if csr is not None:
            for entry in range(csr[0][i], csr[0][i + 1]):
                j, x = csr[1][entry] + np.uint64(1), rate * csr[2][entry]
                for k in range(K):
                    W[j, k] += x * move[k]
    for i in range(len(state)):  # the step of the method of multipliers
        for k in range(K):
            t[k] -= rate_t * state[i, 0, k]
    return change


@_inlined
def _settle(
    state: Array, own: int, weight: float, reach: float, p: float, kappa: float, work: Array
) -> None:
    """Make one object's derivatives g agree with the scores that they bring about.

    `state` holds g, the curvatures d and the depths 1 - q at which they were taken, with
    `_probe`'s c in d[own]. work[0] holds the current scores. Newton's method solves

        depth = free - reach * (g(depth) + sum(g)).
    """
    K, width = state.shape[1], kappa + 1
    g, d, depth = state[0], state[1], state[2]
    free, miss, power = work[0], work[2], work[3]
    top, bound = free[own] + reach * g[own], 0.0
    for k in range(K):
        free[k] = (k != own) * (1 - top + free[k] + reach * g[k])
        bound = max(bound, free[k] / (reach * weight))
    deepest = width * bound if bound < 1 else math.inf  # no solution lies deeper
    c, pull, enough = reach * d[own], -g[own], -1.0
    g[own] = d[own] = 0.0
    for _ in range(30):
        # The Jacobian is diagonal but for two rank-one terms, which take a 2 x 2 system in u, v.
        size = d1 = dm = g1 = gg = gm = 0.0
        for k in range(K):
            miss[k] = (k != own) * (free[k] - reach * (g[k] + pull) - depth[k])
            power[k] = 1 / (1 + reach * d[k])
            size += miss[k] * miss[k]
            d1 += power[k] * reach * d[k]
            dm += power[k] * reach * d[k] * miss[k]
            g1 += power[k] * g[k]
            gg += power[k] * g[k] * g[k]
            gm += power[k] * g[k] * miss[k]
        if size <= enough:
            break
        enough = size / 100 if enough < 0 else enough
        determinant = (1 + d1) * (1 - c * gg) - c * g1 * g1
        u = (dm * (1 - c * gg) - c * g1 * gm) / determinant
        v = ((1 + d1) * gm - g1 * dm) / determinant
        for k in range(K):
            moved = depth[k] + (k != own) * power[k] * (miss[k] - u + c * v * g[k])
            # A step that jumps the whole curved part of the hinge would only be undone.
            jumps = (min(moved, depth[k]) <= 0) & (max(moved, depth[k]) >= width)
            depth[k] = min(deepest, width / 2 if jumps else moved)
            power[k] = _hinge(depth[k], kappa)[0] + _TINY
        _raise(power, p - 1)
        total = pull = 0.0
        for k in range(K):
            error, g[k], d[k] = _error(depth[k], power[k], p, kappa)
            total, pull = total + error, pull + g[k]
        scale = weight * total ** (1 / p - 1) if p > 1 and total > 0 else weight
        for k in range(K):
            g[k], d[k] = scale * g[k], scale * d[k]
        c, pull = reach * (p - 1) / (scale * total) if total > 0 else 0.0, scale * pull
    g[own], d[own] = -pull, c / reach


# ---- Shared with crda_numba.py: input checks -----------------------------------------------------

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


# ---- GenSVM's own input checks -------------------------------------------------------------------


def read_table(
    X: Matrix, feature_names: Array | None = None, **per_object: Any
) -> tuple[Matrix, Array | None]:
    """Check and convert a table as `msvm_fit` does, for code that builds on this module.

    Parameters
    ----------
    X : array_like, table or sparse matrix, (n, m)
    feature_names : ndarray, optional
        The names that the columns must have, if they have any.
    **per_object
        Vectors such as `y`. If they and `X` have text ids, those must be in the same order.

    Returns
    -------
    X : ndarray or csr_array
        Finite real numbers. It may share memory with the input.
    feature_names : ndarray or None
    """
    names = _names(X, axis=-1)
    _check_features("X", names, feature_names)
    _check_order("X", X, axis=0, **per_object)
    return _table("X", X), names


def _table(name: str, X: Any) -> Matrix:
    """Convert to a 2-D array, or to a float CSR array with sorted, distinct entries."""
    if not sparse.issparse(X):
        X = _numbers(name, X)
    if X.ndim != 2:
        raise ValueError(
            f"{name} must be objects x features, but has shape {X.shape}. Reshape your data to 2-D"
        )
    if not sparse.issparse(X):
        return X
    _real(name, np.zeros(1, X.dtype))
    if not (X.format == "csr" and X.dtype == float and sparse.csr_array(X).has_canonical_format):
        X = X.tocoo()  # repeated entries are added in the next line, after the cast
        X = sparse.csr_array((X.data.astype(float), (X.row, X.col)), X.shape)
    X = sparse.csr_array(X)
    entry = _first_missing(name, X.data)
    if entry is not None:
        row = int(X.indptr.searchsorted(entry, side="right")) - 1
        raise _missing(name, X, X.shape, row * X.shape[1] + int(X.indices[entry]))
    return X


def _absent(value: Any) -> bool:
    """Tell whether an optional array is None or MATLAB's []."""
    return value is None or (
        len(value) == 0 if isinstance(value, list | tuple) else 0 in np.shape(value)
    )


def _weights(name: str, X: Matrix, y: Array, rho: Any) -> Array:
    """Check that X, y and rho agree, and return rho / n."""
    n = y.size
    if not X.shape[1]:
        raise ValueError(f"{name} has no features")
    if X.shape[0] != n:
        raise ValueError(
            f"{name} has shape {X.shape} and y has shape {y.shape}; {name} must be objects x "
            f"features, with a row per label (pass {name}.T if it is the other way round)"
        )
    if _absent(rho):
        return np.full(n, 1 / n)
    rho = _vector("rho", rho, n)
    if rho.min() < 0 or not (rho / n).any():
        raise ValueError("rho must be non-negative (>= 0), and not all zero")
    return rho / n


def _coefficients(name: str, V: Any, rows: int | None = None, columns: int | None = None) -> Array:
    V = _numbers(name, V).astype(float)
    V = V[:, None] if V.ndim == 1 and columns in (None, 1) else V
    if (
        V.ndim != 2
        or V.shape != (rows or len(V), columns or V.shape[1])
        or not 0 < V.shape[1] < MAX_CLASSES
    ):
        raise ValueError(
            f"{name} has shape {V.shape}, but must have shape ({rows or 'm'}, {columns or 'K-1'}), "
            f"for 2 to {MAX_CLASSES} classes"
        )
    return V


def _positions(y: Any, K: int) -> Array:
    y = _vector("y", y)
    if y.size == 0:
        raise ValueError("y is empty; there are no samples")
    positions = y.clip(1, K).astype(np.intp)
    if (positions != y).any():
        raise ValueError(f"y must hold whole numbers from 1 to {K}; use fix_labels(y)")
    return positions - 1


def _step_data(
    Z: Any, y: Any, rho: Any, V: Any, name: str = "V"
) -> tuple[Matrix, Array, Array, Array]:
    _check_order("Z", Z, axis=0, y=y, rho=rho)
    Z, y = _table("Z", Z), _positions(y, MAX_CLASSES)
    weight, V = _weights("Z", Z, y, rho), _coefficients(name, V, Z.shape[1])
    if y.max() > V.shape[1]:
        raise ValueError(
            f"y holds {y.max() + 1}, but V is for {V.shape[1] + 1} classes; use fix_labels(y)"
        )
    if ((Z[:, [0]].toarray() if sparse.issparse(Z) else Z[:, 0]) != 1).any():
        raise ValueError("Z must be [1 X]; put a column of ones before the features")
    return Z, y, weight, V


def _shape(p: Any, kappa: Any) -> tuple[float, float]:
    return (
        _scalar("p", p, lambda x: 1 <= x <= 2, "from 1 to 2"),
        _scalar("kappa", kappa, lambda x: x > -1, "finite and greater than -1"),
    )


def _penalty(lambda_: Any) -> float:
    return _scalar("lambda_", lambda_, lambda x: x > 0, "positive (> 0) and at most 1e150")


def _options(
    p: Any,
    kappa: Any,
    epsilon: Any,
    solver: Any,
    max_iter: Any,
    n_threads: Any,
    verbose: Any,
    debug: Any = 0,
) -> _Options:
    if not isinstance(solver, str) or solver not in MAX_ITER:
        raise ValueError(f"solver must be 'auto' or 'im', not {solver!r}")
    return _Options(
        *_shape(p, kappa),
        _scalar("epsilon", epsilon, lambda x: x >= 0, "finite and at least 0"),
        solver,
        MAX_ITER[solver] if max_iter is None else _count("max_iter", max_iter, 0),
        _CORES if n_threads is None else _count("n_threads", n_threads, 1),
        bool(verbose),
        bool(debug),
    )


def _check_im_size(m: int) -> None:
    if m > MAX_IM_FEATURES:
        raise ValueError(
            f"X has {m} features, but the limit for iterative majorization is "
            f"{MAX_IM_FEATURES}; use solver='auto'"
        )
