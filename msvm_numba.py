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

You can stop reading after the section "The paper's method". The next two run it, on centred data.
The rest reaches the same minimum faster, by Newton's method where its system is small, and by
dual ascent elsewhere. Nothing but `msvm_kernel_path` needs the section "SVM kernels". To change the
penalty, see `_penalty`.

    In the paper   Here      Shape        Meaning
    Z              Z         n x (m+1)    [1 X]
    U              U         K x (K-1)    the simplex's vertices
    V              V         (m+1) x (K-1)
    V U'           theta     (m+1) x K    coefficients of the class scores Z theta
    rho / n        weight    n
    q              Q         K x n        margins: an object's own score less another class's
    1 - q          depth
    kappa + 1      width                  the length of the hinge's curved part
                   G         K x n        the errors' derivatives in the scores
    A, B           A, B      n; n x (K-1) the majorizer's coefficients
    epsilon_i      simple    n            whether an object has at most one error

The fast solvers have a few words of their own.

    curved     a margin at which the loss has curvature; for p = 1, one between -kappa and 1
    rate       1 / (4 lambda_): at the optimum, theta[1:] = -rate X' G'
    reach      rate |x|^2: how far a change of 1 in an object's G moves its own scores
    softness   width / weight: how far a curved margin must deepen to raise its G by 1
    worth      an object's part in the dual objective

G. J. J. van den Burg and P. J. F. Groenen, "GenSVM: A Generalized Multiclass
Support Vector Machine", Journal of Machine Learning Research 17 (2016).

Part of msvm-crda. Free software under the GNU General Public License, version 3
or later, without any warranty. Needs NumPy, SciPy and Numba.
"""

import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial, reduce
from itertools import count, islice
from numbers import Number, Real
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import linalg, sparse
from scipy.linalg import blas, lapack

__version__ = "0.4.0"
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
    "msvm_kernel_path",
    "msvm_path",
    "msvm_predict",
    "msvmmaj",
]

type Array = NDArray[Any]
type Arrays = tuple[Array, ...]
type Matrix = Any  # dense (anything that NumPy reads as a table) or SciPy sparse
type Kernel = Callable[[Array, Array], ArrayLike]
type Solve = Callable[[Array], Array]

# Limits
MAX_CLASSES = 1_000
MAX_CELLS = 100_000_000  # classes x objects, and classes x features
MAX_IM_FEATURES = 5_000
MAX_INDEFINITE_OBJECTS = 10_000  # for a kernel that has negative eigenvalues
MAX_MAGNITUDE = 1e150  # sums of squares of larger values overflow
MAX_ITER = {"auto": 10_000, "im": 1_000_000}

# Each section below opens with its own tuning numbers. These serve them all.
_ROUNDING = 1e-14  # a relative change below this is noise
_RESOLVED = 1e-12  # float64 hardly tells a margin this close to 1 from 1
_TINY = 1e-300  # keeps a base or a divisor positive
_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}  # lets loops vectorise; NaN keeps its meaning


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
        Marks the objects that the fit rests on: they have weight, and a margin below 1 or, if
        there are next to no errors, at 1.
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
    lambda_: float | str = "auto",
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
    lambda_ : float or "auto"
        Above 0. The penalty on ``|W|^2``. "auto" is 1 / (2 n), which other SVMs call C = 1.
    epsilon : float
        With "auto", the loss ends within ``30 * epsilon`` (relative) of the least. Rounding sets
        a floor to that: 1e-12, or 4e-9 with a kernel or if there are next to no errors.
        "im" stops when an iteration lowers the loss by less than this fraction.
    seedV : array_like, (m+1, K-1), optional
        The start ``[t; W]``. Zero by default.
    solver : {"auto", "im"}
        Newton's method or dual ascent, or else the paper's far slower iterative majorization.
        If several intercepts are best, "auto" takes the one that maps the weighted mean object
        nearest to the simplex's centre. "im" ends where the original does.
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
    # The paths take these keywords too, and `_path_options` must know each of them.
    options = _options(p, kappa, epsilon, solver, max_iter, n_threads, verbose)
    if isinstance(lambda_, str) and lambda_ == "auto":
        lambda_ = 1 / (2 * _labels(y)[1].size)
    return _warned(_fit(*_read_fit(X, y, rho, [lambda_], seedV, options), options))[0]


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
    return _warned(_linear_path(X, y, lambdas, **options))


def _linear_path(X: Matrix, y: ArrayLike, lambdas: ArrayLike, **options: Any) -> list[_Outcome]:
    rho, seedV, settings = _path_options("msvm_path", options)
    lambdas = _vector("lambdas", lambdas).tolist()
    return _fit(*_read_fit(X, y, rho, lambdas, seedV, settings), settings)


def msvm_kernel_path(
    kernel: Kernel,
    y: ArrayLike,
    lambdas: ArrayLike,
    *,
    cache_size: float = 1000,
    definite: bool = False,
    **options: Any,
) -> list[MSVMFit]:
    """Fit one kernel model per penalty, computing only the blocks of the kernel that it needs.

    Parameters
    ----------
    kernel : callable
        ``kernel(rows, columns)`` returns that block of the n x n kernel matrix, for two arrays
        of positions. `columns` is sorted. It is asked for a value several times, and from up to
        `n_threads` threads at once, so look up values that are dear. It may return float32.
    y, lambdas, **options
        As for `msvm_path`, with the solver "auto".
    cache_size : float
        The most megabytes for kernel values. It changes the time taken, not the optimum.
    definite : bool
        Promise that the matrix has no negative eigenvalue. Otherwise a sample of it is checked,
        and if it has any once it is centred, the fit is to the matrix's positive part. All objects
        are then in `support`, and there may be at most `MAX_INDEFINITE_OBJECTS`.

    Returns
    -------
    list of MSVMFit
        An object's features are its kernel values with the n training objects. So `W` has a row
        for each of those, which is zero outside `support`.

    Examples
    --------
    >>> X = np.array([[0, 0], [1, 1], [0, 1], [1, 0]])
    >>> def kernel(rows, columns):
    ...     return (1 + X[rows] @ X[columns].T) ** 2
    >>> (fit,) = msvm_kernel_path(kernel, ["same", "same", "other", "other"], [1e-3])
    >>> fit.predict((1 + X @ [0.9, 0.1]) ** 2).tolist()
    ['other']
    """
    return _warned(_kernel_path(kernel, y, lambdas, cache_size, definite, **options))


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
        If not 0, check the majorizer at each iterate, as `getUpdate` does.
    X, y, rho, p, kappa, lambda_, epsilon, seedV, solver, max_iter, n_threads
        As for `msvm_fit`.

    Returns
    -------
    W : ndarray, (m, K-1)
    t : ndarray, (K-1,)
    """
    options = _options(p, kappa, epsilon, solver, max_iter, n_threads, mode == "show", debug)
    (fit,) = _warned(_fit(*_read_fit(X, y, rho, [lambda_], seedV, options), options))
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
    return _flat("classes", _array("classes", classes), t.size + 1)[nearest]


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


# ---- Shared with crda_numba.py: compiling --------------------------------------------------------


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


# For inner loops that make no arrays. They run a third faster if they count no references.
_inlined = partial(_compiled, forceinline=True, _nrt=False)


# ---- The paper's method --------------------------------------------------------------------------

_PLAIN_STEPS = 51  # after these, the paper doubles each step
_BREAKDOWN = 1e-6  # a step that raises the loss by this share was not solved
_LIFT = 1e-15  # Z'AZ may be singular, so its diagonal grows by this share; g still lies above L
_TOUCHING = 1e-11  # the rounding in the majorizer's value, as a share of the size of its terms


class _Model(NamedTuple):
    """The loss's parameters."""

    p: float
    kappa: float
    lambda_: float

    @property
    def hinge(self) -> tuple[float | None, float]:
        """p and kappa for compiled code. A p of None means 1, and then no powers are compiled."""
        return None if self.p == 1 else self.p, self.kappa

    @property
    def width(self) -> float:
        return self.kappa + 1

    def errors(self, Q: Array, y: Array, weight: Array) -> tuple[Array, Array]:
        """Return G and each object's error, given the margins."""
        G = np.empty(Q.shape)
        return G, _errors(Q, y, weight, *self.hinge, G)


class _Problem(NamedTuple):
    """All that L depends on, but for V. `y` holds positions from 0 to K-1."""

    Z: Matrix
    y: Array
    weight: Array
    model: _Model


class _Iterate(NamedTuple):
    """A V with its margins and errors."""

    V: Array
    Q: Array
    G: Array
    errors: Array
    value: float  # L(V)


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
    vertex = np.arange(K)[:, None]
    axis = np.arange(1.0, K)
    return (axis * (vertex == axis) - (vertex < axis)) / np.sqrt(2 * axis * (axis + 1))


def huber_hinge(q: ArrayLike, kappa: float) -> Any:
    """Return h(q), for a number or an array of margins.

    The hinge is 0 above 1, ``(1 - q)^2 / (2 (kappa + 1))`` from ``-kappa`` to 1,
    and ``1 - q - (kappa + 1) / 2`` below.
    """
    q = _numbers("q", q)
    return _hinges(q.astype(float).ravel(), _read_p_kappa(1.0, kappa)[1]).reshape(q.shape)[()]


@_compiled
def _hinge(depth: float, kappa: float) -> tuple[float, float]:
    """Return h(q) and -h'(q), given the depth 1 - q, which keeps its digits near 0."""
    width = kappa + 1
    inside = min(max(depth, 0.0), width)
    slope = inside / width
    return slope * (depth - inside / 2), slope


@_compiled
def _hinges(q: Array, kappa: float) -> Array:
    h = np.empty(len(q))
    for i in range(len(q)):
        h[i] = _hinge(1 - q[i], kappa)[0]
    return h


@_compiled
def _raise(x: Array, exponent: float) -> None:
    """Overwrite x, which is at least 0, with x^exponent. A zero stays."""
    if exponent == 0.5:
        for i in range(len(x)):
            x[i] = math.sqrt(x[i])
    elif exponent == -0.5:
        for i in range(len(x)):
            x[i] = 1 / math.sqrt(x[i]) if x[i] > 0 else 0.0
    elif exponent != 1:
        for i in range(len(x)):
            x[i] = x[i] ** exponent if x[i] > 0 else 0.0


def majorization_coefficients(q: ArrayLike, p: float, kappa: float) -> tuple[Any, Any, Any]:
    """Return a, b, c with ``h(x)^p <= a x^2 - 2 b x + c`` for all x, and equality at x = q.

    Each has the shape of `q`, a number or an array.
    """
    q = _numbers("q", q)
    a, b, c = _quadratics(q.astype(float).ravel(), *_read_p_kappa(p, kappa)).reshape(3, *q.shape)
    return a, b, c


@_compiled
def _a(q: float, p: float, kappa: float) -> tuple[float, float]:
    """Return the coefficient a in two parts: a = factor * base^(p-2)."""
    linear = (1 - kappa) / 2 - q
    if q * (2 - p) <= 1 - p - kappa:
        return p * p / 4, linear
    if q <= 1 or p == 2:
        return p * (2 * p - 1) / 4, (kappa + 1) / 2
    return p * p / 4, p * linear / (p - 2)


@_compiled
def _quadratics(q: Array, p: float, kappa: float) -> Array:
    abc = np.empty((3, len(q)))
    for i in range(len(q)):
        factor, base = _a(q[i], p, kappa)
        a = factor * base ** (p - 2)
        # b and c give the quadratic the slope and the value of h^p at q.
        h, slope = _hinge(1 - q[i], kappa)
        descent = p * h ** (p - 1) * slope
        abc[0, i] = a
        abc[1, i] = a * q[i] + descent / 2
        abc[2, i] = h**p + q[i] * (a * q[i] + descent)
    return abc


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
        As for `msvm_fit`, except that `lambda_` may be 0.
    UU, R
        Not used, since they follow from `y`. They may be None.
    V : array_like, (m+1, K-1)
        ``[t; W]``.
    """
    problem, V = _read_problem(Z, y, rho, p, kappa, lambda_, "V", V)
    return _finite(_iterate(problem, V).value)


def _iterate(problem: _Problem, V: Array) -> _Iterate:
    """Evaluate the loss at V."""
    theta = V @ _simplex(V.shape[1] + 1).T
    Q = np.ascontiguousarray(theta.T @ problem.Z.T, float)
    _to_margins(Q, problem.y)
    G, errors = problem.model.errors(Q, problem.y, problem.weight)
    return _Iterate(V, Q, G, errors, float(errors.sum()) + _penalty(problem.model, V))


def _penalty(model: _Model, V: Array) -> float:
    """Return lambda_ |W|^2. The solvers and their coordinates all rely on this form.

    So to penalise feature j by c_j, leave it as it is. In `_read_fit`, divide column j of X by
    sqrt(c_j) and multiply the start's row by it. Then divide the fit's row of W by it.
    """
    return model.lambda_ * float(np.einsum("jk,jk->", V[1:], V[1:]))


@_compiled
def _to_margins(scores: Array, y: Array) -> None:
    """Overwrite K x n scores with margins. An object's own class gets 1, and so adds no error."""
    K, n = scores.shape
    own = np.empty(n)
    for i in range(n):
        own[i] = scores[y[i], i]
    for k in range(K):
        for i in range(n):
            scores[k, i] = 1.0 if y[i] == k else own[i] - scores[k, i]


@_compiled
def _errors(Q: Array, y: Array, weight: Array, p: float | None, kappa: float, G: Array) -> Array:
    """Fill in G, and return each object's error: its weight times the p-norm of its hinges."""
    K, n = Q.shape
    scale = np.empty(n)
    power = np.empty(n)
    errors = np.zeros(n)
    slopes = np.zeros(n)
    for k in range(K):
        if p is not None:
            for i in range(n):
                power[i] = _hinge(1 - Q[k, i], kappa)[0]
            _raise(power, p - 1)
        for i in range(n):
            h, slope = _hinge(1 - Q[k, i], kappa)
            raised = 1.0 if p is None else power[i]
            G[k, i] = raised * slope
            slopes[i] += raised * slope
            errors[i] += raised * h
    if p is not None:
        for i in range(n):
            power[i] = errors[i]
        _raise(power, 1 / p - 1)
    for i in range(n):
        scale[i] = weight[i] if p is None else weight[i] * power[i]
        errors[i] *= scale[i]
        G[y[i], i] = -slopes[i]
    for k in range(K):
        for i in range(n):
            G[k, i] *= scale[i]
    return errors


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
    problem, Vbar = _read_problem(Z, y, rho, p, kappa, lambda_, "Vbar", Vbar)
    V = _coefficients("V", V, *Vbar.shape)
    problem, space = _reduced(problem)  # as `getUpdate` does: g jumps where margins cross a knot
    g = _Majorizer(problem, _iterate(problem, space.reduce(Vbar)))
    return _finite(g.errors_at(space.reduce(V)) + _penalty(problem.model, V))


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
        If not 0, warn unless the majorizer touches the loss at `V`, and lies above it at `newV`.

    Returns
    -------
    newV : ndarray, (m+1, K-1)
        The minimiser of ``majorizer(..., Vbar=V)``.
    oldL : float
        With `debug`, the majorizer's value at `V`; otherwise 0.0.
    """
    problem, V = _read_problem(Z, y, rho, p, kappa, lambda_, "V", V)
    _check_im_size(len(V) - 1)
    problem, space = _reduced(problem)
    g = _Majorizer(problem, _iterate(problem, space.reduce(V)))
    _finite(g.bar.value)
    newV = g.minimiser()
    _finite(_penalty(problem.model, newV))
    if not debug:
        return space.restore(newV), 0.0
    g.check(newV)
    return space.restore(newV), g.errors_at(g.bar.V) + _penalty(problem.model, V)


class _Majorizer:
    """The paper's quadratic about `bar`. With S = Z (V - Vbar), it is

    g(V) = g(Vbar) + sum_i (A_i |S_i|^2 - 2 B_i . S_i) + the change in the penalty.
    """

    def __init__(self, problem: _Problem, bar: _Iterate) -> None:
        self.problem = problem
        self.bar = bar
        _, y, weight, model = problem
        self.simple = (bar.Q < 1 - _RESOLVED).sum(axis=0) <= 1  # then its p may be taken as 1
        self.p = np.where(self.simple, 1.0, model.p)
        self.omega = weight * (bar.errors / weight) ** (1 - self.p) / self.p  # weighted
        self.A = self.omega * _sum_of_a(bar.Q, y, self.simple, *model.hinge)
        self.B = bar.G.T @ (_simplex(len(bar.Q)) / -2)  # g has the slope of L

    def minimiser(self) -> Array:
        Z = self.problem.Z
        ridge = np.full(Z.shape[1], self.problem.model.lambda_)  # the diagonal of lambda_ J
        ridge[0] = 0
        system = _dense(Z.T @ (Z * self.A[:, None]))
        np.fill_diagonal(system, system.diagonal() * (1 + _LIFT) + ridge + _TINY)
        return self.bar.V + np.linalg.solve(system, Z.T @ self.B - ridge[:, None] * self.bar.V)

    def errors_at(self, V: Array) -> float:
        """Return g(V) without the penalty."""
        S = self.problem.Z @ (V - self.bar.V)
        return self.bar.errors.sum() + self.misfit + np.vdot(self.A[:, None] * S - 2 * self.B, S)

    @cached_property
    def misfit(self) -> float:
        """g(Vbar) - L(Vbar), from A, B and the paper's constant Gamma; 0 if it is only rounding."""
        Z, y, _, model = self.problem
        S = Z @ self.bar.V
        squares = (S * S).sum(axis=1)
        terms = [-self.A * squares, -2 * self.B * S]
        terms.append(-self.bar.errors / self.p)  # Gamma holds 1 - 1/p of them, and L all
        for members, p in (self.simple, 1.0), (~self.simple, model.p):
            q = self.bar.Q[:, members]
            a, _, c = majorization_coefficients(q, p, model.kappa)
            omega = self.omega[members] * (np.arange(len(q))[:, None] != y[members])
            terms += [omega * a * squares[members], -omega * a * q * q, omega * c]
        misfit = sum(term.sum() for term in terms)
        return misfit if abs(misfit) > _TOUCHING * sum(abs(term).sum() for term in terms) else 0.0

    def check(self, V: Array) -> None:
        """Warn unless g touches L at Vbar, and lies above it at V."""
        if self.misfit:
            warnings.warn("The majorizer does not touch the loss", RuntimeWarning, stacklevel=3)
        shortfall = _iterate(self.problem, V).errors.sum() - self.errors_at(V)
        if shortfall > _BREAKDOWN * self.bar.value + _RESOLVED**2:
            warnings.warn("The majorizer lies below the loss", RuntimeWarning, stacklevel=3)


@_compiled
def _sum_of_a(Q: Array, y: Array, simple: Array, p: float | None, kappa: float) -> Array:
    """Add up each object's coefficients a, which are those of p = 1 if it is simple."""
    K, n = Q.shape
    sum_at_1 = np.zeros(n)
    sum_at_p = np.zeros(n)
    power = np.empty(n)
    for k in range(K):
        for i in range(n):
            factor, base = _a(Q[k, i], 1.0, kappa)
            sum_at_1[i] += 0.0 if y[i] == k else factor / base
        if p is not None:
            for i in range(n):
                power[i] = _a(Q[k, i], p, kappa)[1] if p < 2 else 1.0
            _raise(power, p - 2 if p < 2 else 1.0)
            for i in range(n):
                sum_at_p[i] += 0.0 if y[i] == k else _a(Q[k, i], p, kappa)[0] * power[i]
    return sum_at_1 if p is None else np.where(simple, sum_at_1, sum_at_p)


def _majorize(problem: _Problem, now: _Iterate, epsilon: float) -> _Steps:
    """Iterative majorization. Yield each iterate, and whether it is the last."""
    for index in count():
        V = _Majorizer(problem, now).minimiser()
        previous = now.value
        now = _iterate(problem, V if index < _PLAIN_STEPS else 2 * V - now.V)
        if not now.value <= previous * (1 + _BREAKDOWN):
            return
        yield now, previous - now.value <= epsilon * now.value


def _checked(steps: _Steps, problem: _Problem, V: Array) -> _Steps:
    """Pass on a solver's steps from V, and check the majorizer about each iterate at the next."""
    for point, converged in steps:
        _Majorizer(problem, _iterate(problem, V)).check(point.V)
        V = point.V
        yield point, converged


# ---- The driver ----------------------------------------------------------------------------------

_GAP_PER_EPSILON = 30  # "auto" ends within this many times epsilon of the least loss
_LAST_SLACK = 4e-9  # rounding may lift a solver's last point above its best by this share

type _Steps = Iterator[tuple[Any, bool]]  # a solver's points, each with whether it has converged


class _Options(NamedTuple):
    p: float
    kappa: float
    epsilon: float
    solver: str
    max_iter: int
    n_threads: int
    verbose: bool
    debug: bool


class _Task(NamedTuple):
    """The checked arguments of a fit, but for the features."""

    classes: Array
    y: Array
    weight: Array
    lambdas: list[float]
    V: Array  # the start
    feature_names: Array | None = None


class _Outcome(NamedTuple):
    fit: MSVMFit
    lambda_: float
    advice: str  # what to do if the fit did not converge


def _warned(outcomes: list[_Outcome]) -> list[MSVMFit]:
    """Return the fits, and warn a public function's caller of those that did not converge."""
    for fit, lambda_, advice in outcomes:
        if not fit.converged:
            message = f"The fit did not converge at lambda_={lambda_:g}. {advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
    return [outcome.fit for outcome in outcomes]


def _fit(task: _Task, objects: _Objects, options: _Options) -> list[_Outcome]:
    """Solve from the largest penalty to the smallest, each from the solution before."""
    K = task.classes.size
    p = options.p if K > 2 else 1.0  # every norm of a single error is the same
    V = task.V
    reduced = objects.space.reduce(V)
    duals = None
    outcomes = {}
    with _threads(options.n_threads if objects.data.suits_threads(K) else 1) as each:
        for lambda_ in sorted(set(task.lambdas), reverse=True):
            model = _Model(p, options.kappa, lambda_)
            loss = objects.loss(model, each)
            start, steps = _solver(objects, loss, reduced, duals, options)
            first = _finite(start.value + objects.unseen_penalty(model, V))
            best, history, converged = _follow(steps, start, first, options)
            if options.solver == "auto":
                duals = best.duals
            if options.solver == "auto" and converged:
                best = _with_central_intercept(loss, best)
                history[-1] = min(history[-1], best.value)
            if best is not start or first > history[-1]:  # or else keep the start, unrounded
                reduced = best.V
                V = objects.space.restore(reduced)
            fit = MSVMFit(
                W=V[1:],
                t=V[0],
                classes=task.classes,
                loss=history[-1],
                n_iter=len(history) - 1,
                converged=converged,
                history=np.array(history),
                support=objects.support(best, V),
                feature_names=task.feature_names,
            )
            advice = "" if converged else objects.advice(task.feature_names)
            if fit.n_iter == options.max_iter:
                advice = f"It reached max_iter={options.max_iter}. Raise max_iter. {advice}"
            outcomes[lambda_] = _Outcome(fit, lambda_, advice)
    return [outcomes[lambda_] for lambda_ in task.lambdas]


def _solver(
    objects: _Objects, loss: _Loss, V: Array, duals: _Duals | None, options: _Options
) -> tuple[Any, _Steps]:
    """Return the chosen solver's point at V, and its steps from there."""
    start: Any
    if options.solver == "im":
        start = _iterate(loss.problem, V)
        steps = _majorize(loss.problem, start, options.epsilon)
    else:
        U = _simplex(V.shape[1] + 1)
        theta = V @ U.T if V.any() else np.zeros((len(V), len(U)))  # or BLAS would wake its threads
        start = loss.at(theta)._replace(duals=duals)
        steps = _auto(objects, loss, start, max(_GAP_PER_EPSILON * options.epsilon, _ROUNDING))
    return start, _checked(steps, loss.problem, V) if options.debug else steps


def _auto(objects: _Objects, loss: _Loss, start: _Point, tolerance: float) -> _Steps:
    """The fast way to the optimum."""
    K = len(start.Q)
    zero = np.zeros(start.theta.shape)
    if (loss.y == loss.y[0]).all():  # one class has all the weight, so an intercept makes L zero
        zero[0] = np.eye(K)[loss.y[0]] - 1 / K
        yield loss.at(2 * zero), True
        return
    if start.theta.any():
        start = min(start, loss.at(zero), key=lambda point: point.value)
    yield from objects.minimise(loss, start, tolerance)


def _follow(
    steps: _Steps, best: Any, first: float, options: _Options
) -> tuple[Any, list[float], bool]:
    """Run a solver. Return the best point that it met, the history, and whether it converged."""
    history = [first]
    for index, (point, converged) in enumerate(islice(steps, options.max_iter)):
        previous = history[-1]
        slack = _LAST_SLACK if converged else _ROUNDING  # a gain lost in rounding still sharpens W
        if point.value <= previous * (1 + slack):
            best = point
        history.append(min(previous, point.value))
        if options.verbose:
            drop = (previous - history[-1]) / (history[-1] + _TINY)
            print(f"{index} {history[-1]:.16f} {previous:.16f} {drop:.16f}", flush=True)
        if converged:
            return best, history, True
    return best, history, False


@contextmanager
def _threads(n_threads: int) -> Iterator[Any]:
    """Give a `map` that runs on some threads."""

    def each(task: Callable[[Any], Any], parts: list[Any]) -> Iterable[Any]:
        with suppress(RuntimeError):  # Python starts no tasks once the main thread has ended
            return pool.map(task, parts) if pool and len(parts) > 1 else map(task, parts)
        return map(task, parts)

    with ThreadPoolExecutor(n_threads) if n_threads > 1 else nullcontext() as pool:
        yield each


# ---- The data ------------------------------------------------------------------------------------
#
# The solvers see the objects as dense or sparse rows, and in coordinates of their own. This rests
# on `_penalty` being the same in every direction.

_CONDITION = 1e6  # X X' has too few digits if its condition number passes this times n
_LARGE_MEAN = 300  # taking off a larger mean would cost a feature's small values too many digits
_HUGE = 1e6  # values beyond this can defeat the solver, and a warning then names their features
_NAMED = 3  # and it names at most this many
_SPAN_SIDE = 200  # finding the span of n rows with m features pays while n^2 is below this times m
_SPARSE_SHARE = 0.15  # with a smaller share of nonzero entries, X is faster to fit as sparse
_DENSE_SHARE = 0.5  # and with a larger share than this, as dense
_GLANCE = 100  # the rows of a dense X in which that share is counted
_USED_SHARE = 0.5  # empty columns are dropped if the others are fewer than this share
_HARD_MARGIN = 1e-7  # if the errors are below this share of L, a margin this near 1 counts as 1
_BLOCK_CELLS = 2**19  # a thread takes a block of objects that holds at least this many numbers
_BLOCK_RATIO = 4  # and at least this many times as many as the Hessian that it returns
_MARGIN_CELLS = 4  # in that count, a margin stands for this many numbers
_THREADED_BLOCKS = 3  # the fewest blocks that are worth threads
_MIN_TILE, _MAX_TILE = 32, 500  # BLAS gets enough rows to be worth a call, but what stays in cache
_BLAS_SERIAL = 2**18  # OpenBLAS runs products of up to this many multiplications on one thread
_SPARSE_COST = 8  # a multiplication by a sparse entry, in multiplications by BLAS
_GATHER_COST = 20  # copying an entry of a dense row, in the same unit
_FEW_CLASSES = 3  # up to here a sparse row is read once per class
_CORES = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]  # joblib's workers lower it


class _Space(NamedTuple):
    """The solvers' coordinates. An object's are ``(x - centre) @ basis[0] @ basis[1] ...``."""

    centre: Array
    basis: list[Matrix]

    def reduce(self, V: Array) -> Array:
        """Return the V in these coordinates that maps the training objects alike."""
        W = reduce(lambda W, factor: factor.T @ W, self.basis, V[1:])
        return np.concatenate([V[:1] + self.centre @ V[1:], W])

    def restore(self, V: Array) -> Array:
        W = reduce(lambda W, factor: factor @ W, self.basis[::-1], V[1:])
        t = np.where(abs(V[:1]) < _ROUNDING, 0.0, V[:1])  # so that classes that tie still do
        return np.concatenate([t - self.centre @ W, W])


@dataclass
class _Objects:
    """The objects that have weight, and all that the driver needs to know of their kind."""

    data: Any
    y: Array
    weight: Array
    space: _Space
    X: Matrix = None  # as the caller gave it
    source: Any = None  # the caller's object i is number source[i] here, or -1

    def loss(self, model: _Model, each: Any) -> _Loss:
        return _Loss(self.data, self.y, self.weight, model, each)

    def minimise(self, loss: _Loss, start: _Point, tolerance: float) -> _Steps:
        return _minimise(loss, start, tolerance)

    def unseen_penalty(self, model: _Model, V: Array) -> float:
        """Return the penalty on the part of W that maps no training object anywhere."""
        if not (self.space.basis and V.any()):
            return 0.0
        return _penalty(model, V - self.space.restore(self.space.reduce(V)))

    def support(self, point: Any, V: Array) -> Array:
        """Mark the caller's objects that the solution rests on."""
        return np.append(_holders(point), False)[self.source]

    def advice(self, names: Array | None) -> str:
        """Say what may keep a fit from converging."""
        X = self.X[self.source >= 0]
        ranges = _dense(X.max(axis=0)).ravel().astype(float) - _dense(X.min(axis=0)).ravel()
        huge = [j for j in np.argsort(-ranges)[:_NAMED] if ranges[j] > _HUGE]
        if not huge:
            return "Scale the features, or raise the penalty or kappa."
        labels = range(ranges.size) if names is None else names
        found = ", ".join(f"column {labels[j]!r} spans {ranges[j]:.0e}" for j in huge)
        return f"In X, {found}. Replace any fill values, and scale the features."


def _holders(point: Any) -> Array:
    """Mark the objects that have a margin below 1, or that hold a hard margin at 1."""
    if np.sum(point.errors) >= _HARD_MARGIN * point.value:
        return point.Q.min(axis=0) < 1
    return (point.Q < 1 + _HARD_MARGIN).sum(axis=0) > 1  # an object's own class has 1 too


def _linear_objects(given: Matrix, task: _Task, options: _Options) -> _Objects:
    if options.solver == "im":
        _check_im_size(given.shape[1])
        X, span_side = given, math.inf  # each of its steps costs as much as finding the span
    else:
        X, span_side = _in_faster_form(given), _SPAN_SIDE
    kept = np.flatnonzero(task.weight)
    source = np.full(task.y.size, -1)
    source[kept] = np.arange(kept.size)
    if not _suits_newton(X.shape[0], X.shape[1], task.classes.size):
        # Repeated objects may share their duals in any way, which ascent is slow to settle.
        firsts, source[kept] = np.unique(_first_copies(X, task.y, kept), return_inverse=True)
        kept = firsts
    weight = np.bincount(source + 1, task.weight)[1:]
    data, space = _features(X, kept, span_side)
    return _Objects(data, task.y[kept], weight, space, given, source)


def _in_faster_form(X: Matrix) -> Matrix:
    """Return X sparse or dense, as its zeros suggest. A few dense rows are left to `_span`."""
    n, m = X.shape
    if sparse.issparse(X):
        return X.toarray() if X.nnz > _DENSE_SHARE * n * m else X
    if n <= _SPAN_SIDE or (X[:: 1 + n // _GLANCE] != 0).mean() >= _SPARSE_SHARE:
        return X
    rows, columns = np.divmod(np.flatnonzero(X != 0), m)
    return sparse.csr_array((X[rows, columns].astype(float), (rows, columns)), X.shape)


def _first_copies(X: Matrix, y: Array, rows: Array) -> Array:
    """For each of some objects, find the first of them with the same features and class."""
    direction = np.sin(np.arange(1.0, X.shape[1] + 1) ** 2)  # in no pattern of the data's
    keys = X @ direction if sparse.issparse(X) else np.einsum("ij,j->i", X, direction)
    keys = keys[rows] + 1j * y[rows]
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    copies = rows[firsts[groups]]
    suspects = np.flatnonzero(copies != rows)
    for batch in _batches(suspects.size, 1 + X.size // X.shape[0]):
        some = suspects[batch]
        others = some[(X[rows[some]] != X[copies[some]]).sum(axis=1) > 0]
        copies[others] = rows[others]
    return copies


def _reduced(problem: _Problem) -> tuple[_Problem, _Space]:
    """Return the same problem in the solvers' coordinates."""
    kept = np.flatnonzero(problem.weight)
    data, space = _features(problem.Z[:, 1:], kept)
    return _Problem(data.Z, problem.y[kept], problem.weight[kept], problem.model), space


def _features(X: Matrix, kept: Array, span_side: float = math.inf) -> tuple[_Features, _Space]:
    """Centre some rows of X, which only moves t, and drop directions in which W must be zero."""
    m = X.shape[1]
    if sparse.issparse(X):
        X = X if kept.size == X.shape[0] else X[kept]
        counts = np.bincount(X.indices, minlength=m)
        full = counts == kept.size  # any other column lies within sqrt(n) deviations of zero
        centre = np.zeros(m)
        if full.any():
            centre[full] = _centre(X[:, full].toarray())
            X = sparse.csr_array((X.data - centre[X.indices], X.indices, X.indptr), X.shape)
        if basis := _principal_axes(X, centre):
            X = (X @ basis[0]).sorted_indices()
        if (used := np.flatnonzero(counts)).size < _USED_SHARE * m:
            basis.append(_selection(m, used))
            X = X[:, used]
        return _Sparse(X), _Space(centre, basis)

    Z = np.ones((kept.size, m + 1))
    for batch in _batches(kept.size, m):
        Z[batch, 1:] = X[batch] if kept.size == len(X) else X[kept[batch]]
    centre = _centre(Z[:, 1:])
    Z -= np.append(0, centre)
    if kept.size < m and kept.size**2 < span_side * m:
        coordinates, basis = _span(Z[:, 1:])
        return _with_intercept(coordinates), _Space(centre, basis)
    if basis := _principal_axes(Z[:, 1:], centre):
        for batch in _batches(kept.size, m):
            Z[batch, 1:] = Z[batch, 1:] @ basis[0]
    return _Dense(Z), _Space(centre, basis)


def _principal_axes(X: Matrix, centre: Array) -> list[Matrix]:
    """If a few columns are large, return the rotation that takes them to their principal axes.

    Large columns that are nearly equal, such as a start and an end time, would stall the solvers.
    """
    columns = np.flatnonzero(abs(centre) > _LARGE_MEAN)
    if not 1 < columns.size <= _HEAVY:
        return []
    block = _dense(X[:, columns])
    change = sparse.csr_array(np.linalg.eigh(block.T @ block)[1] - np.eye(columns.size))
    chosen = _selection(X.shape[1], columns)
    return [sparse.csr_array(sparse.eye_array(X.shape[1]) + chosen @ change @ chosen.T)]


def _with_intercept(X: Array) -> _Dense:
    return _Dense(np.ascontiguousarray(np.c_[np.ones(len(X)), X]))


def _centre(X: Array) -> Array:
    """Return each column's mean or, as outliers can make that large, its entry nearest to zero."""
    centre = np.einsum("ij->j", X) / len(X)
    large = np.flatnonzero(abs(centre) > _LARGE_MEAN)
    centre[large] = X[abs(X[:, large]).argmin(axis=0), large]
    return centre


def _span(X: Array) -> tuple[Array, list[Array]]:
    """Return wide rows in an orthonormal basis of their span, and that basis's factors."""
    centred = linalg.norm(X.sum(axis=0)) < _RESOLVED * linalg.norm(X[0]) * math.sqrt(len(X))
    rows = X[:-1] if centred else X  # if they sum to zero, the last adds no direction
    with suppress(np.linalg.LinAlgError):
        L = np.linalg.cholesky(rows @ rows.T)
        inverse = np.linalg.inv(L)
        if 0 < float(np.vdot(L, L)) * float(np.vdot(inverse, inverse)) < _CONDITION * len(X):
            return np.vstack([L, -L.sum(axis=0)])[: len(X)], [rows.T, inverse.T]
    # With the largest features first, and with pivoting, the small ones keep their digits.
    features = np.argsort(-abs(X).max(axis=0))
    basis, triangle, objects = linalg.qr(X.T[features], mode="economic", pivoting=True)
    return triangle.T[np.argsort(objects)], [basis[np.argsort(features)]]


def _selection(size: int, kept: Array) -> Matrix:
    """Return some columns of an identity matrix."""
    return sparse.csc_array((np.ones(kept.size), kept, np.arange(kept.size + 1)), (size, kept.size))


def _dense(matrix: Matrix) -> Array:
    return matrix.toarray() if sparse.issparse(matrix) else matrix


class _Features:
    """The rows z = [1 x] of n objects, of length M. Compiled code takes `dense` or `csr`."""

    n: int
    M: int
    Z: Matrix
    dense: Array | None = None
    csr: Arrays | None = None
    row_cost: float  # of a product with one row, in multiplications by BLAS
    gram_cost: float  # and of its product with itself
    column_squares: Any  # the mean square of each feature
    layout: Any  # the order in memory of a theta that is read along a row

    @cached_property
    def spread(self) -> float:
        """An object's mean |x|^2."""
        return float(self.column_squares.sum())

    def tile(self, cost: int) -> int:
        """Say how many rows, at `cost` multiplications each, to give BLAS at once."""
        serial = _BLAS_SERIAL // cost
        return serial if _MIN_TILE <= serial < _MAX_TILE else _MAX_TILE

    def blocks(self, K: int) -> list[tuple[int, int]]:
        """Cut the objects into ranges, each large beside the gradient or Hessian that it gives."""
        cells = int(self.n * (self.row_cost + _MARGIN_CELLS * K))
        if cells < _BLOCK_CELLS:
            return [(0, self.n)]
        order = self.M * (K - 1)
        returned = order**2 if order <= _MAX_FACTOR else max(order, self.M**2)
        most = 1 + cells // max(_BLOCK_CELLS, _BLOCK_RATIO * returned)
        parts = min(most, 2 * math.isqrt(most))  # each costs threads a turn at Python's lock
        return [(part * self.n // parts, (part + 1) * self.n // parts) for part in range(parts)]

    def suits_threads(self, K: int) -> bool:
        """Tell whether there is work for threads that would not get in the way of BLAS's."""
        serial_blas = _MIN_TILE * self.row_cost * K <= _BLAS_SERIAL
        return serial_blas and len(self.blocks(K)) >= _THREADED_BLOCKS


class _Dense(_Features):
    layout = "F"

    def __init__(self, Z: Array) -> None:
        self.Z = self.dense = Z
        self.X = Z[:, 1:]
        self.n, self.M = Z.shape
        self.row_cost = self.M
        self.gram_cost = self.M * (self.M + _GATHER_COST)

    def take(self, rows: Array) -> _Dense:
        return _Dense(self.Z[rows])

    @cached_property
    def column_squares(self) -> Array:
        return np.einsum("ij,ij->j", self.X, self.X) / self.n

    def row_squares(self, factors: Array) -> Array:
        return np.einsum("ij,ij,j->i", self.Z, self.Z, factors)

    def inner_products(self) -> Array:
        """Return X X', of which only the upper triangle counts."""
        return blas.dsyrk(1.0, self.X.T, trans=True, lower=True).T


class _Sparse(_Features):
    layout = "C"

    def __init__(self, X: Matrix) -> None:
        self.X = X
        self.n = X.shape[0]
        self.M = X.shape[1] + 1
        # Unsigned indices spare compiled code a test for negative ones.
        self.csr = X.indptr.astype(np.uint64), X.indices.view(f"u{X.indices.itemsize}"), X.data
        self.row_cost = _SPARSE_COST * (X.nnz / self.n + 1)
        self.gram_cost = self.row_cost**2 / _SPARSE_COST

    @cached_property
    def Z(self) -> Matrix:
        return sparse.hstack([sparse.csr_array(np.ones((self.n, 1))), self.X], "csr")

    def take(self, rows: Array) -> _Sparse:
        return _Sparse(self.X[rows])

    def _squared(self) -> Matrix:
        return sparse.csr_array((self.X.data**2, self.X.indices, self.X.indptr), self.X.shape)

    @cached_property
    def column_squares(self) -> Array:
        return np.ones(self.n) @ self._squared() / self.n

    def row_squares(self, factors: Array) -> Array:
        return factors[0] + self._squared() @ factors[1:]

    def inner_products(self) -> Array:
        return (self.X @ self.X.T).toarray(order="C")


@_compiled
def _scores(dense: Array | None, csr: Arrays | None, start: int, stop: int, theta: Array) -> Array:
    """Return the K x n scores of a range of objects.

    The rows of theta sum to zero. So with two classes, the second mirrors the first.
    """
    K = theta.shape[1]
    scores = np.empty((K, stop - start))
    if dense is not None:
        if K == 2:
            np.dot(dense[start:stop], theta[:, 0].copy(), scores[0])
        else:
            np.dot(theta.T, dense[start:stop].T, scores)
    if csr is not None:
        starts, columns, values = csr
        W = theta[1:]
        sums = np.empty(K)
        for i in range(start, stop):
            if K <= _FEW_CLASSES:
                for k in range(1 if K == 2 else K):
                    total = theta[0, k]
                    for entry in range(starts[i], starts[i + 1]):
                        total += values[entry] * W[columns[entry], k]
                    scores[k, i - start] = total
                continue
            for k in range(K):
                sums[k] = theta[0, k]
            for entry in range(starts[i], starts[i + 1]):
                j, x = columns[entry], values[entry]
                for k in range(K):
                    sums[k] += x * W[j, k]
            for k in range(K):
                scores[k, i - start] = sums[k]
    if K == 2:
        for i in range(stop - start):
            scores[1, i] = -scores[0, i]
    return scores


@_compiled
def _add_product(
    dense: Array | None, csr: Arrays | None, start: int, G: Array, total: Array
) -> None:
    """Add Z' G' to `total`, for the objects from `start` on. Two classes mirror each other."""
    K, n = G.shape
    computed = 1 if K == 2 else K
    if dense is not None:
        product = np.zeros((computed, len(total)))
        _add_rows(dense[start : start + n], G.T, product)
        for j in range(len(total)):
            for k in range(computed):
                total[j, k] += product[k, j]
    if csr is not None:
        starts, columns, values = csr
        W = total[1:]
        for i in range(n):
            for k in range(computed):
                if G[k, i] != 0:
                    total[0, k] += G[k, i]
                    for entry in range(starts[start + i], starts[start + i + 1]):
                        W[columns[entry], k] += G[k, i] * values[entry]
    if K == 2:
        for j in range(len(total)):
            total[j, 1] = -total[j, 0]


@_compiled
def _add_rows(values: Array, C: Array, total: Array) -> None:
    """Add C' values to `total`. Most entries of C are zero, and the others go four at a time."""
    rows = np.zeros(len(C) + 3, np.uintp)
    factors = np.zeros(len(C) + 3)
    for k in range(len(total)):
        size = 0
        for r in range(len(C)):
            rows[size], factors[size] = r, C[r, k]
            size += C[r, k] != 0
        factors[size] = factors[size + 1] = factors[size + 2] = 0
        for r in range(0, size, 4):
            r0, r1, r2, r3 = rows[r], rows[r + 1], rows[r + 2], rows[r + 3]
            f0, f1, f2, f3 = factors[r], factors[r + 1], factors[r + 2], factors[r + 3]
            for j in range(values.shape[1]):
                first_two = f0 * values[r0, j] + f1 * values[r1, j]
                total[k, j] += first_two + f2 * values[r2, j] + f3 * values[r3, j]


@_compiled
def _gram(
    dense: Array | None, csr: Arrays | None, M: int, rows: Array, weight: Array, tile: int
) -> Array:
    """Return the sum of weight z z' over some objects."""
    gram = np.zeros((M, M))
    if dense is not None:
        plain = np.empty((min(tile, len(rows)), M))
        weighted = np.empty(plain.shape)
        for start in range(0, len(rows), tile):
            size = min(tile, len(rows) - start)
            for r in range(size):
                i, factor = np.uintp(rows[start + r]), weight[start + r]
                for a in range(M):
                    plain[r, a] = dense[i, a]
                    weighted[r, a] = factor * dense[i, a]
            _add(gram.ravel(), 1.0, np.dot(plain[:size].T, weighted[:size]).ravel())
    if csr is not None:
        starts, columns, values = csr
        for r in range(len(rows)):
            first, last = starts[rows[r]], starts[rows[r] + 1]
            gram[0, 0] += weight[r]
            for entry in range(first, last):
                row = gram[np.intp(columns[entry]) + 1]
                factor = weight[r] * values[entry]
                row[0] += factor
                for other in range(first, entry + np.uint64(1)):
                    row[columns[other] + np.uint64(1)] += factor * values[other]
        for a in range(M):
            for b in range(a):
                gram[b, a] = gram[a, b]
    return gram


# ---- The loss at a point -------------------------------------------------------------------------
#
# From here on the unknown is theta = V U'. Its rows sum to zero, and |W|^2 = 2 |theta[1:]|^2.

_PENALTY_SHARE = 0.01  # a penalty below this share of L tightens the tolerance, so that W is sharp
_LEAST_GAP = 1e-12  # the share of L down to which a duality gap can be told
_FLAT_WIDTHS = 4  # where L is flat in the intercept, the best is taken to be within this plus kappa
_FLAT_TOLERANCE = 1e-6  # since that is an estimate, it is held to at least this
_FIRM = 0.01  # a margin pins the intercept if it lies this share of the width inside the curve
_PROJECTION_STEPS = 10**7  # the most pairs of classes to visit in seeking the central intercept


class _Point(NamedTuple):
    """A theta, and what the loss is there. Nothing changes a point once it is made."""

    theta: Array
    Q: Array
    errors: float
    penalty: float
    curved: int  # the number of margins that have curvature
    gradient: Any = None
    duals: _Duals | None = None  # those from which dual ascent made theta

    @property
    def value(self) -> float:
        return self.errors + self.penalty

    @property
    def V(self) -> Array:
        return self.theta @ (2 * _simplex(len(self.Q)))


class _Loss:
    """L as a function of theta, for some objects and a model."""

    def __init__(self, data: Any, y: Array, weight: Array, model: _Model, each: Any = map) -> None:
        self.data = data
        self.y = y
        self.weight = weight
        self.model = model
        self.each = each  # `map`, perhaps over threads
        self.rate = 1 / (4 * model.lambda_)  # at the optimum, theta[1:] = -rate X' G'

    @property
    def problem(self) -> _Problem:
        return _Problem(self.data.Z, self.y, self.weight, self.model)

    def with_width(self, width: float) -> _Loss:
        model = self.model._replace(kappa=width - 1)
        return _Loss(self.data, self.y, self.weight, model, self.each)

    @cached_property
    def softness(self) -> float:
        """How far a typical curved margin must deepen to raise its derivative by 1."""
        return self.model.width * self.y.size / float(self.weight.sum())

    def sum(self, task: Callable[[int, int], tuple[Any, ...]], K: int) -> Any:
        """Add up a task's results over the blocks, in order, so that threads change nothing."""
        blocks = self.data.blocks(K)
        if len(blocks) == 1:
            return task(*blocks[0])
        results = self.each(lambda block: task(*block), blocks)
        return reduce(lambda total, more: tuple(map(np.add, total, more, strict=True)), results)

    def at(self, theta: Array, slope: bool = False) -> _Point:
        """Evaluate the loss, and with `slope` its gradient."""
        data, K = self.data, theta.shape[1]
        Q = np.empty((K, data.n))
        objects = data.dense, data.csr, self.y, self.weight, data.tile(theta.size)

        def block(start: int, stop: int) -> tuple[float, int, Array]:
            gradient = np.zeros((data.M if slope else 0, K))
            arguments = *objects, *self.model.hinge, theta, start, stop, Q, gradient
            errors, curved = _evaluate(*arguments)
            return errors, curved, gradient

        errors, curved, gradient = self.sum(block, K)
        if slope:
            gradient[1:] += theta[1:] / self.rate
        penalty = _dot(theta[1:], theta[1:]) / (2 * self.rate)
        return _Point(theta, Q, float(errors), penalty, int(curved), gradient if slope else None)

    def between(self, here: _Point, there: _Point, step: float) -> tuple[float, float, float]:
        """Return the errors and their two derivatives, at `step` on the line from here to there."""
        task = partial(_probe, here.Q, there.Q, step, self.y, self.weight, *self.model.hinge)
        errors, slope, bend = self.sum(task, len(here.Q))
        return float(errors), float(slope), float(bend)

    def rescored(self, point: _Point) -> _Point:
        """Evaluate a point that was made with another hinge."""
        return _Point(point.theta, point.Q, self.between(point, point, 0.0)[0], point.penalty, 0)

    def intercept_curvature(self, point: _Point) -> Array:
        """Return a K x K matrix that the errors' curvature in the intercept stays above.

        It links each object's class to its nearest rival, the more firmly the further that margin
        lies inside the curved part.
        """
        links = _links(point.Q, self.y, self.weight, self.model.width)
        links = links + links.T
        return np.diag(links.sum(axis=1)) - links

    def is_near_least(self, point: _Point, gap: float, imbalance: Array, tolerance: float) -> bool:
        """Tell whether a duality gap puts L within `tolerance` (relative) of the least.

        The gap is a bound only if G sums to zero over the objects, and `imbalance` is that sum.
        Taking it up moves W, by an object's mean reach, and the curved margins. Where there are
        none the errors may be flat in t, and then that slope must not matter over a few widths.
        """
        allowed = math.sqrt(_allowed(point, tolerance))
        slope = blas.dnrm2(imbalance)
        allowed -= math.sqrt(abs(gap)) + slope * math.sqrt(self.rate * self.data.spread / 2)
        if not (allowed >= 0 and slope):
            return allowed >= 0
        distance = (_FLAT_WIDTHS + self.model.kappa) * max(1, tolerance / _FLAT_TOLERANCE)
        bends, directions = np.linalg.eigh(self.intercept_curvature(point))
        slopes = (imbalance - imbalance.mean()) @ directions
        return math.sqrt(slopes @ (slopes / (2 * abs(bends) + slope / distance + _TINY))) <= allowed


@_compiled
def _links(Q: Array, y: Array, weight: Array, width: float) -> Array:
    """Add up how firmly the objects of class j are held by their nearest rival k, at [j, k]."""
    K, n = Q.shape
    links = np.zeros((K, K))
    for i in range(n):
        rival, depth = 0, 0.0
        for k in range(K):
            rival = k if 1 - Q[k, i] > depth else rival
            depth = max(depth, 1 - Q[k, i])
        links[y[i], rival] += max(0.0, min(depth, width - depth)) * weight[i] / width**2
    return links


def _allowed(point: _Point, tolerance: float) -> float:
    """Return the duality gap at which to stop."""
    size = min(point.value, point.penalty / _PENALTY_SHARE)
    return max(tolerance / (1 + tolerance) * size, _LEAST_GAP * point.value, _TINY)


def _beyond_rounding(sums: Array, sizes: Array | float) -> Array:
    """Shrink some sums towards zero, by the rounding in terms whose sizes add up to `sizes`."""
    return sums - np.clip(sums, -_ROUNDING * sizes, _ROUNDING * sizes)


def _dot(a: Array, b: Array) -> float:
    return blas.ddot(a.ravel(), b.ravel()) if a.size else 0.0


@_compiled
def _evaluate(
    dense: Array | None, csr: Arrays | None, y: Array, weight: Array, tile: int,
    p: float | None, kappa: float, theta: Array, start: int, stop: int,
    margins: Array, gradient: Array,
) -> tuple[float, int]:  # fmt: skip
    """Fill in a block's margins, and any gradient. Return its errors and its curved margins."""
    deepest_curved = kappa + 1 if p is None else math.inf
    total = 0.0
    curved = 0
    for first in range(start, stop, tile):
        last = min(stop, first + tile)
        Q = _scores(dense, csr, first, last, theta)
        _to_margins(Q, y[first:last])
        G = np.empty(Q.shape)
        errors = _errors(Q, y[first:last], weight[first:last], p, kappa, G)
        for i in range(len(errors)):
            total += errors[i]
        for k in range(len(Q)):
            kept = margins[k, first:last]
            for i in range(len(kept)):
                kept[i] = Q[k, i]
                curved += 0 < 1 - Q[k, i] < deepest_curved
        if len(gradient):
            _add_product(dense, csr, first, G, gradient)
    return total, curved


@_compiled
def _bend(depth: float, derivative: float, p: float | None, kappa: float) -> float:
    """Return a margin's own curvature, given the error's derivative in its depth.

    An object's Hessian in its margins is the diagonal of these, less (p - 1) G G' / error.
    """
    width = kappa + 1
    if p is None:
        return derivative / depth if 0 < depth < width else 0.0
    factor = 2 * p - 1 if depth < width else p - 1
    return derivative * factor / (depth if depth < width else depth - width / 2) if depth > 0 else 0


@_compiled
def _probe(
    here: Array, there: Array, step: float, y: Array, weight: Array, p: float | None, kappa: float,
    start: int, stop: int,
) -> tuple[float, float, float]:  # fmt: skip
    """Do `_Loss.between` for a block."""
    K = len(here)
    total = slope = bend = 0.0
    for first in range(start, stop, _MAX_TILE):
        last = min(stop, first + _MAX_TILE)
        n = last - first
        Q = np.empty((K, n))
        change = np.empty((K, n))
        for k in range(K):
            old, new = here[k, first:last], there[k, first:last]
            for i in range(n):
                change[k, i] = new[i] - old[i]
                Q[k, i] = old[i] + step * change[k, i]
        G = np.empty(Q.shape)
        errors = _errors(Q, y[first:last], weight[first:last], p, kappa, G)
        slopes = np.zeros(n)
        for k in range(K):
            for i in range(n):
                slopes[i] -= G[k, i] * change[k, i]
                bend += _bend(1 - Q[k, i], G[k, i], p, kappa) * change[k, i] ** 2
        for i in range(n):
            total += errors[i]
            slope += slopes[i]
            if p is not None:
                bend -= (p - 1) * slopes[i] ** 2 / (errors[i] + _TINY)
    return total, slope, bend


def _with_central_intercept(loss: _Loss, point: _Point) -> _Point:
    """Of the best intercepts, take the one that maps the mean object nearest to the centre."""
    if np.linalg.eigvalsh(loss.intercept_curvature(point))[1] > _FIRM / loss.softness:
        return point  # there is only one
    room = _room(point.Q, loss.y, loss.model.p, loss.model.width)
    # Up to a shift, the scores are minus the margins, with 0 for the 1 at an object's own class.
    own = np.bincount(loss.y, loss.weight, len(room))
    mean = (own - point.Q @ loss.weight) / loss.weight.sum()
    theta = point.theta.copy()
    theta[0] += _nearest_shift(mean.mean() - mean, room)
    moved = loss.at(theta)
    return moved if moved.value <= point.value * (1 + _RESOLVED) else point


@_compiled
def _room(Q: Array, y: Array, p: float, width: float) -> Array:
    """Return how far t_k may rise against t_j, at [j, k], while the errors stay linear in t."""
    K, n = Q.shape
    room = np.full((K, K), math.inf)
    for i in range(n):
        n_errors = 0
        for k in range(K):
            n_errors += 1 - Q[k, i] > _FIRM * width
        for k in range(K):
            depth = 1 - Q[k, i]
            if depth < (1 - _FIRM) * width or (p > 1 and n_errors > 1):
                room[y[i], k] = min(room[y[i], k], max(0.0, -depth))
            if depth > _FIRM * width:
                spare = max(0.0, depth - width) if p == 1 or n_errors == 1 else 0.0
                room[k, y[i]] = min(room[k, y[i]], spare)
    return room


@_compiled
def _nearest_shift(wanted: Array, room: Array) -> Array:
    """Project onto the shifts with shift[k] - shift[j] <= room[j, k], by Hildreth's method."""
    shift = wanted.copy()
    pushes = np.zeros(room.shape)
    for _ in range(_PROJECTION_STEPS // room.size):
        largest = 0.0
        for j in range(len(room)):
            for k in range(len(room)):
                push = max((shift[k] - shift[j] - room[j, k]) / 2, -pushes[j, k])
                pushes[j, k] += push
                shift[k] -= push
                shift[j] += push
                largest = max(largest, abs(push))
        if largest < _ROUNDING / len(room):
            break
    return shift


# ---- Newton's method -----------------------------------------------------------------------------

_MAX_FACTOR = 10_000  # the order of the largest matrix that is factored
_FEW_OBJECTS = 500  # up to here the last digits cost almost nothing, so any tolerance gets them
_MAX_SERIAL = 600  # the order of the largest that is factored without LAPACK, beside threads
_SAMPLE = 50  # this many curved margins per unknown estimate the Hessian well
_LEAST_SAMPLE = 4000  # but drawing fewer margins than this costs more than it saves
_PROBES = 4  # random directions that measure leverage; `_scores` would take two for a mirrored pair
_MEMORY = 6  # the steps that L-BFGS remembers
_SHORT = 0.2  # a step below this share of Newton's shows that the Hessian misleads
_SHORT_PRICE = 0.4  # each such step pays this share of the price of a new Hessian
_INTERCEPT_STEP = 100  # the longest step for an intercept that meets no curvature
_INTERCEPT_RIDGE = 1e-10  # the intercept gets this share of L as curvature, to keep steps finite
# If rounding makes a matrix indefinite, its diagonal grows by each of these shares in turn.
_LIFTS = 0.0, 1e-14, 1e-12, 1e-9, 1e-5, 1.0
_STIFF = 1e12  # Woodbury's identity has no digits left if errors curve this much more than penalty
# It also needs a finite rate for the intercept: this many reaches, plus this many times softness.
_INTERCEPT_REACHES, _INTERCEPT_STIFFNESS = 100, 1e7
_FULL_SLOPE = 0.5  # Newton's full step is taken if the slope falls to this share
_FLAT_SLOPE = 0.1  # or else a line search runs until the slope has fallen to this share
_MAX_PROBES = 60  # or after this many trials
_MAX_STEP = 100  # a step of more times Newton's would magnify the rounding in the margins
_LONGER, _SHORTER = 4, 8  # the factors by which a line search looks for a bracket
_FIRST_WIDTH = 1.01  # margins start at 0, which must lie on the curved part
_WIDEN, _NARROW = 10, 4  # the factors by which the hinge's width changes
_FAR = 0.01  # a gain above this share of the errors shows that the optimum is far
_PROGRESS = 0.5  # an iteration is not idle if the gradient's square falls to this share
_IDLE_HESSIAN, _IDLE_WIDTH = 2, 3  # more idle iterations renew the Hessian, and narrow the hinge
_IDLE_EXACT, _IDLE_ESTIMATED = 8, 200  # this many end the search, with a true or estimated Hessian
_NEARLY_HARD = 1e-5  # a fit that stalls with errors below this share of L has a hard margin
_HARD_WIDTHS = 8  # for a hard margin, the hinge is widened at most this many times
_HARD_TOLERANCE = 1e-10  # float64 cannot solve those problems more closely than this
_HARD_SHARE = 0.25  # they get this share of the tolerance, and stretching gets the rest
_LEAST_MARGIN = 0.5  # stretching does not bring a smaller margin up to 1
_STRETCH_COST = 4e-9  # stretching may always raise L by this share

type _Descent = Generator[tuple[_Point, bool], None, _Point]  # `_Steps` that return the last point


def _newton(loss: _Loss, start: _Point, tolerance: float) -> _Steps:
    """Newton's method, to the end."""
    few = loss.data.n <= _FEW_OBJECTS
    point = yield from _descend(loss, start, 0.0 if few else tolerance)
    if few and _is_resolved(point, 2 * _NARROW):  # rounding has kept it from the last digits
        again = yield from _descend(loss, point, tolerance)
        point = min(point, again, key=lambda point: point.value)
    if point.errors <= _NEARLY_HARD * point.value:
        yield from _hard_margin(loss, point, tolerance)


def _is_resolved(point: _Point, times: float = 1) -> bool:
    """Tell whether the errors are more than rounding beside the penalty."""
    return point.errors > times * _RESOLVED * point.value


def _descend(loss: _Loss, start: _Point, tolerance: float) -> _Descent:
    """Descend along Newton directions, on a hinge that is first widened and then narrowed.

    A sharp hinge, like a tiny penalty, leaves few margins on the curved part, so the Hessian
    foresees little and steps are short. A wider hinge is easier, and its minimiser is a good
    start for a narrower one.
    """
    wide = loss
    if loss.model.width < _FIRST_WIDTH and not start.theta.any():
        wide = loss.with_width(_FIRST_WIDTH)
    point = wide.at(start.theta, slope=True)
    inverse = _InverseHessian()
    narrowed = False
    idle = 0  # iterations since the last progress
    least = point.value
    record = math.inf  # the gradient can still fall when the loss no longer shows it
    while idle < (_IDLE_EXACT if inverse.exact else _IDLE_ESTIMATED):
        inverse.renew(wide, point)
        direction = inverse.times(-point.gradient)
        gain = -_dot(point.gradient, direction)
        step, reached = _line_search(wide, point, direction, gain)
        gap = loss.rate * _dot(reached.gradient[1:], reached.gradient[1:]) / 2
        done = wide is loss and loss.is_near_least(reached, gap, reached.gradient[0], tolerance)
        close = inverse.exact and gain <= _allowed(point, tolerance)
        if close and idle and wide is loss and not done:  # rounding may be in the way
            trials = direction, 0 * direction  # a step on mere rounding can overshoot a knot
            done = any(_is_near_least_by_step(loss, point, trial, tolerance) for trial in trials)
        if done and not tolerance and not close:  # one more exact step gives W its last digits
            done, inverse.paid = False, 1.0
        steepness = _dot(reached.gradient, reached.gradient)
        if reached.value < least * (1 - _ROUNDING) or steepness < _PROGRESS * record:
            idle = 0
        elif reached.curved <= point.curved:  # bringing a margin onto the curve is progress too
            idle += 1
        least = min(least, reached.value)
        record = steepness if steepness < _PROGRESS * record else record
        inverse.learn(step, direction, reached.gradient - point.gradient, idle)
        point = reached

        true = point if wide is loss else loss.rescored(point)
        yield true, done

        width = wide.model.width
        hidden = min(point.errors, true.errors - point.errors)  # by the widening
        if not narrowed and inverse.exact and 0 < step < _SHORT and gain > _FAR * point.errors:
            width = min(_WIDEN * width, MAX_MAGNITUDE)
        elif wide is not loss and (idle > _IDLE_WIDTH or gain <= hidden):
            if point.errors > 0 and not _is_resolved(point, 2 * _NARROW):
                return point  # a narrower hinge could not be resolved
            width /= _NARROW
            narrowed = True
        else:
            continue
        wide = loss.with_width(width) if width > loss.model.width else loss
        point = wide.at(point.theta, slope=True)
        inverse.steps.clear()
        idle = 0
        least = point.value
        record = math.inf
    return point


def _is_near_least_by_step(loss: _Loss, point: _Point, step: Array, tolerance: float) -> bool:
    """Try the duality gap with the duals that Newton's step foresees.

    Large features magnify the margins' rounding in the gradient, and the step takes that out.
    What rounding is left is forgiven, so the gap must meet half of the tolerance.
    """
    empty = np.bincount(loss.y, minlength=len(point.Q)) == 0  # the classes without weight

    def block(start: int, stop: int) -> tuple[float, Array, Array]:
        rows = np.arange(start, stop)
        Z, y, weight = loss.data.take(rows).Z, loss.y[rows], loss.weight[rows]
        moves = np.ascontiguousarray((Z @ step).T)
        moves = moves[y, rows - start] - moves
        Q = point.Q[:, start:stop] + moves
        Q[empty] = 2  # their intercepts can fall for free, so their best duals are zero
        G, errors = loss.model.errors(Q, y, weight)
        # A margin's rounding shows in its dual, but a huge object at 1 must not excuse any slope.
        steepness = weight / loss.model.width
        ordinary = abs(Z).sum(axis=1) < _HUGE
        noisy = np.where(ordinary, Q < 1 + _RESOLVED, abs(G) > _RESOLVED * steepness)
        sizes = abs(G) + steepness * noisy
        return errors.sum() + _dot(G, moves), Z.T @ G.T, abs(Z).T @ sizes.T

    bound, gradient, sizes = loss.sum(block, len(point.Q))
    gradient[1:] += point.theta[1:] / loss.rate
    slopes = _beyond_rounding(gradient, sizes)
    gap = point.errors - bound + loss.rate * _dot(slopes[1:], slopes[1:]) / 2
    return _is_resolved(point) and loss.is_near_least(point, gap, slopes[0], tolerance / 2)


def _hard_margin(loss: _Loss, point: _Point, tolerance: float) -> _Steps:
    """Finish a fit whose margins fall short of 1 by too little for float64 to work with.

    A wider hinge lies below the true one, so its least loss is a lower bound. Once it is just
    wide enough to resolve, stretching its minimiser until no error is left all but meets that.
    The least loss is convex in the width, so the line through two widths' is a closer bound.
    """
    least = loss.rescored(point)
    last_width = last_value = 0.0
    # Where a margin's pull balances the penalty, it falls short by about this much per unit width.
    shortfall = point.penalty / loss.weight.mean() / (point.curved + 1) + _TINY
    width = max(loss.model.width, _RESOLVED / shortfall)
    for _ in range(_HARD_WIDTHS):
        width *= _WIDEN
        done = False
        steps = _descend(
            loss.with_width(width), point, max(_HARD_SHARE * tolerance, _HARD_TOLERANCE)
        )
        for point, done in steps:
            shortest = point.Q.min() - _RESOLVED  # or rounding would leave some errors
            stretched = loss.at(point.theta / np.clip(shortest, _LEAST_MARGIN, 1))
            least = min(least, stretched, key=lambda point: point.value)
            yield least, False
            if done:
                break
        if done and _is_resolved(point, _WIDEN):
            bound = point.value
            if last_width:
                slope = (point.value - last_value) / (width - last_width)
                bound = last_value + slope * (loss.model.width - last_width)
            yield least, least.value <= bound * (1 + max(tolerance / 2, _STRETCH_COST))
            last_width, last_value = width, point.value


def _line_search(loss: _Loss, point: _Point, direction: Array, gain: float) -> tuple[float, _Point]:
    """Go roughly to the least loss along `direction`, on which L starts at the slope `-gain`."""
    if not 0 < gain < math.inf:
        return 0.0, point

    def is_good(value: float, slope: float, share: float) -> bool:
        return abs(slope) <= share * gain and value <= point.value * (1 + _ROUNDING)

    full = loss.at(point.theta + direction, slope=True)
    slope = _dot(full.gradient, direction)
    if is_good(full.value, slope, _FULL_SLOPE):
        return 1.0, full
    penalty_slope = _dot(point.theta[1:], direction[1:]) / loss.rate
    penalty_bend = _dot(direction[1:], direction[1:]) / loss.rate
    low, step, high = 0.0, 1.0, math.inf
    bend = slope + gain
    for _ in range(_MAX_PROBES):
        low, high = (step, high) if slope < 0 else (low, step)
        if high - low < _ROUNDING * low or low == _MAX_STEP:
            break
        step = step - slope / bend if bend > 0 else math.inf
        if low == 0 and not 0 < step < high:  # Newton's guess has left the bracket
            step = high / _SHORTER
        elif low > 0 and not low < step < min(high, _LONGER * low):
            step = _LONGER * low if high == math.inf else math.sqrt(low * high)
        step = min(step, _MAX_STEP)
        errors, slope, bend = loss.between(point, full, step)
        value = errors + point.penalty + step * (penalty_slope + step * penalty_bend / 2)
        slope += penalty_slope + step * penalty_bend
        bend += penalty_bend
        if is_good(value, slope, _FLAT_SLOPE):
            break
    if step < _RESOLVED:  # a margin at 1 blocks the way, so push it in until the Hessian sees it
        depth = math.sqrt(_ROUNDING * point.value * loss.softness)
        step = min(max(step, depth / (point.Q - full.Q).max(initial=_TINY)), _SHORT)
    del full  # its margins need not be held beside the next point's
    return step, loss.at(point.theta + step * direction, slope=True)


class _InverseHessian:
    """An estimate of the inverse Hessian: a factored matrix, corrected by L-BFGS.

    The first matrix treats all classes alike and is cheap. The true Hessian replaces it whenever
    the iterations since the last renewal have cost as much as factoring that does. On tall data
    a sample of the objects stands in for all, and it doubles each time.
    """

    def __init__(self) -> None:
        self.solve: Any = None
        self.steps: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
        self.exact = False  # whether it is the true Hessian's inverse at this point
        self.paid = 0.0  # the share of the true Hessian's cost
        self.samples = 0  # how often a sample has stood in for it
        self.leverage: Array | None = None

    def renew(self, loss: _Loss, point: _Point) -> None:
        """Factor the Hessian at `point`, if that is due."""
        sample = max(_LEAST_SAMPLE, _SAMPLE * point.theta.size) * 2**self.samples
        thinning = max(1, point.curved // sample)
        costs = _newton_costs(loss, len(point.Q), point.curved // thinning)
        least = min(costs.whole, costs.margins)
        self.paid += costs.iteration / least
        due = self.paid >= 1 and least < math.inf
        self.exact = due and thinning == 1
        if due:
            self.paid = 0.0
            self.samples += thinning > 1
            factor: Any = _factor_whole if costs.whole <= costs.margins else _factor_margins
        elif self.solve is None:
            smaller = min(point.curved, _MAX_FACTOR) >= loss.data.M or costs.whole < costs.margins
            factor = _factor_average if smaller else _factor_margins
        else:
            return
        if thinning > 1 and factor is not _factor_margins:
            self.leverage = _leverage(loss) if self.leverage is None else self.leverage
            factor = partial(factor, chances=np.minimum(1, self.leverage / thinning))
        self.solve = None  # frees the old factor
        self.solve = factor(loss, point, _ridge(loss, point))
        self.steps.clear()

    def learn(self, step: float, direction: Array, change: Array, idle: int) -> None:
        """Take in how the gradient changed. Steps that are short or idle hasten a renewal."""
        self.paid += _SHORT_PRICE if step < _SHORT else 0
        self.paid += 1 if idle > _IDLE_HESSIAN else 0
        curvature = step * _dot(direction, change)
        if curvature > 0:
            self.steps.append((step * direction.ravel(), change.ravel(), curvature))

    def times(self, vector: Array) -> Array:
        """Multiply by `vector`, which is overwritten, in L-BFGS's two loops."""
        flat = vector.ravel()
        shares = []
        for step, change, curvature in reversed(self.steps):
            shares.append(blas.ddot(step, flat) / curvature)
            flat = blas.daxpy(change, flat, a=-shares[-1])
        flat = self.solve(flat.reshape(vector.shape)).ravel()
        for step, change, curvature in self.steps:
            flat = blas.daxpy(step, flat, a=shares.pop() - blas.ddot(change, flat) / curvature)
        # Each row of theta sums to zero, and no later step would undo a drift from that.
        product = flat.reshape(vector.shape)
        return product - product.sum(axis=1, keepdims=True) / product.shape[1]


def _ridge(loss: _Loss, point: _Point) -> Array:
    """Return the penalty's curvature, and for the intercept enough to keep its step in bounds."""
    ridge = np.full(len(point.theta), 1 / loss.rate)
    slope = blas.dnrm2(point.gradient[0])
    size = 1 + blas.dnrm2(point.theta[0])  # large if outliers pull the centre away
    ridge[0] = (slope / _INTERCEPT_STEP + _INTERCEPT_RIDGE * point.value / size) / size + _TINY
    return ridge


def _leverage(loss: _Loss) -> Array:
    """Estimate each object's hat value times its weight, in units of the mean.

    A sample for the Hessian must not miss outliers or rare categories, and these mark them.
    """
    data, M, random = loss.data, loss.data.M, np.random.default_rng(0)
    rows = random.integers(data.n, size=_SAMPLE * M)
    gram = _gram(data.dense, data.csr, M, rows, np.ones(rows.size), data.tile(M * M))
    L = _cholesky(lambda: gram + np.diag(np.append(0, data.column_squares) + _TINY), serial=True)
    directions = random.normal(size=(_PROBES, M))
    probes = np.column_stack([blas.dtrsv(L, row, lower=True, trans=1) for row in directions])
    leverage = loss.weight.copy()
    for part in _cuts(data.n, max(_MIN_TILE, _BLAS_SERIAL // probes.size)):
        scores = _scores(data.dense, data.csr, part.start, part.stop, probes)
        leverage[part] *= np.einsum("ki,ki->i", scores, scores)
    return leverage / leverage[rows].mean()


class _Curvature(NamedTuple):
    """Some objects' Hessians in their margins: diag(bends) - coupling G G'."""

    rows: Array
    y: Array
    G: Array
    bends: Array
    coupling: Array


def _curvature(loss: _Loss, point: _Point, start: int, stop: int, chances: Any) -> _Curvature:
    """Return the curvature of a block's objects, or of a sample that is drawn with some chances.

    One whose error is only rounding is left out. If it had a huge value, it would pin that feature.
    """
    rows = start + (point.Q[:, start:stop].min(axis=0) < 1 - _ROUNDING).nonzero()[0]
    if chances is not None:
        rows = rows[np.diff(chances[rows].cumsum().astype(np.intp), prepend=0) > 0]
    weight = loss.weight[rows] if chances is None else loss.weight[rows] / chances[rows]
    Q = point.Q.take(rows, axis=1)
    y = loss.y[rows]
    G, errors = loss.model.errors(Q, y, weight)
    _to_bends(Q, G, *loss.model.hinge)
    return _Curvature(rows, y, G, Q, (loss.model.p - 1) / (errors + _TINY))


@_compiled
def _to_bends(Q: Array, G: Array, p: float | None, kappa: float) -> None:
    for k in range(len(Q)):
        for i in range(Q.shape[1]):
            Q[k, i] = _bend(1 - Q[k, i], G[k, i], p, kappa)


def _cholesky(build: Callable[[], Array], serial: bool = False) -> Array:
    """Return the lower Cholesky factor of a matrix, of which the upper triangle is read.

    Only a matrix that has overflowed fails at every lift. The line search refuses its direction.
    """
    for lift in _LIFTS:
        matrix = build()
        if lift:
            np.fill_diagonal(matrix, matrix.diagonal() * (1 + lift))
        if serial and len(matrix) <= _MAX_SERIAL:
            L, failed = matrix.T, _cholesky_on_one_thread(matrix)
        else:
            L, failed = lapack.dpotrf(matrix.T, lower=True, clean=False, overwrite_a=True)
        if not failed:
            break
    return L


@_compiled
def _cholesky_on_one_thread(matrix: Array) -> bool:
    """Overwrite the upper triangle with L', or return True on failure.

    LAPACK would wake BLAS's threads, which then spin on the cores that the blocks need.
    """
    for i in range(len(matrix)):
        row = matrix[i, i:]
        for above in range(i):
            _add(row, -matrix[above, i], matrix[above, i:])
        if not row[0] > 0:
            return True
        root = math.sqrt(row[0])
        for j in range(len(row)):
            row[j] /= root
    return False


def _solve(L: Array, b: Array) -> Array:
    """Solve L L' x = b for a vector, several times faster than LAPACK's dpotrs does."""
    return blas.dtrsv(L, blas.dtrsv(L, b, lower=True), lower=True, trans=1)


def _factor_whole(loss: _Loss, point: _Point, ridge: Array, chances: Any = None) -> Solve:
    """Factor the Hessian. Scores matter only up to a shift, so the last class's is held still."""
    data = loss.data
    M, K = point.theta.shape

    def block_hessian(start: int, stop: int) -> tuple[Array]:
        curvature = _curvature(loss, point, start, stop, chances)
        # The penalty falls on the scores less their mean, and thus evenly on the pairs of classes.
        pair_ridge = ridge * ((stop - start) / (data.n * K))
        return (_hessian(data.dense, data.csr, data.tile(M * M), *curvature, pair_ridge),)

    L = _cholesky(lambda: loss.sum(block_hessian, K)[0], data.suits_threads(K))

    def solve(b: Array) -> Array:
        x = np.zeros((M, K))
        x[:, :-1] = _solve(L, b.T[:-1].ravel()).reshape(K - 1, M).T
        return x

    return solve


@_compiled
def _hessian(
    dense: Array | None, csr: Arrays | None, tile: int,
    rows: Array, y: Array, G: Array, bends: Array, coupling: Array, ridge: Array,
) -> Array:  # fmt: skip
    """Return the upper blocks of the Hessian, from one Gram matrix for each pair of classes."""
    K, n = G.shape
    M = len(ridge)
    H = np.zeros(((K - 1) * M, (K - 1) * M))
    linked = np.empty(n, np.uintp)
    picked = np.empty(n, np.intp)
    weight = np.empty(n)
    for j in range(K - 1):
        n_linked = 0
        for i in range(n):  # writes all and counts some, since a branch would be mispredicted
            linked[np.uintp(n_linked)] = i
            n_linked += G[j, i] != 0
        for k in range(j + 1, K):
            size = 0
            for i in linked[:n_linked]:
                own = bends[k, i] * (y[i] == j) + bends[j, i] * (y[i] == k)
                picked[np.uintp(size)] = rows[i]
                weight[np.uintp(size)] = own + coupling[i] * G[j, i] * G[k, i]
                size += weight[np.uintp(size)] != 0
            gram = _gram(dense, csr, M, picked[:size], weight, tile)
            for a in range(M):
                gram[a, a] += ridge[a]
                _add(H[j * M + a, j * M :], 1.0, gram[a])
                if k < K - 1:
                    _add(H[k * M + a, k * M :], 1.0, gram[a])
                    _add(H[j * M + a, k * M :], -1.0, gram[a])
    return H


@_inlined
def _add(total: Array, factor: float, more: Array) -> None:
    for j in range(len(more)):
        total[j] += factor * more[j]


def _factor_average(loss: _Loss, point: _Point, ridge: Array, chances: Any = None) -> Solve:
    """Factor the Hessian's mean over the classes, which has one unknown per feature."""
    data = loss.data
    M, K = point.theta.shape

    def block_gram(start: int, stop: int) -> tuple[Array]:
        curvature = _curvature(loss, point, start, stop, chances)
        weight = curvature.bends.sum(axis=0) * 2 / (K - 1)
        return (_gram(data.dense, data.csr, M, curvature.rows, weight, data.tile(M * M)),)

    L = _cholesky(lambda: loss.sum(block_gram, K)[0] + np.diag(ridge))
    return lambda b: lapack.dpotrs(L, b, lower=True)[0]


def _factor_margins(loss: _Loss, point: _Point, ridge: Array) -> Solve:
    """Factor the Hessian by Woodbury's identity, with one unknown for each curved margin.

    The errors' Hessian is a sum of squares of kron(z, e), with a row e of E for each of those.
    """
    rows, y, G, bends, coupling = _curvature(loss, point, 0, loss.data.n, None)
    k, i = bends.nonzero()
    root = np.sqrt(bends[k, i])
    # An object's Hessian is root (I - coupling u u') root, whose middle has a square root like it.
    u = G[k, i] / root
    rest = np.sqrt(np.maximum(0, 1 - np.bincount(i, coupling[i] * u * u)[i]))
    kept = np.argsort(-G[k, i], kind="stable")[:_MAX_FACTOR]
    k, i, root, u, rest = k[kept], i[kept], root[kept], u[kept], rest[kept]
    E = G.T[i] * (-coupling[i] * u / (1 + rest))[:, None]
    E[np.arange(i.size), k] += root
    E[np.arange(i.size), y[i]] -= root
    rates = 1 / ridge[:, None]
    most = _INTERCEPT_REACHES * loss.rate * loss.data.spread + _INTERCEPT_STIFFNESS * loss.softness
    rates[0] = min(rates[0, 0], most)
    if not i.size:
        return lambda b: rates * b
    data = loss.data.take(rows[i])

    def build() -> Array:
        matrix = data.inner_products()
        matrix *= loss.rate
        matrix += rates[0]
        matrix *= blas.dsyrk(1.0, E.T, trans=True, lower=True).T
        np.fill_diagonal(matrix, matrix.diagonal() + 1)
        return matrix

    L = _cholesky(build)

    def solve(b: Array) -> Array:
        moves = np.einsum("ki,ik->i", _scores(data.dense, data.csr, 0, data.n, rates * b), E)
        resisted = np.zeros(b.shape)
        _add_product(
            data.dense, data.csr, 0, np.ascontiguousarray(E.T * _solve(L, moves)), resisted
        )
        return rates * (b - resisted)

    return solve


# ---- Dual ascent ---------------------------------------------------------------------------------
#
# Each margin has a dual a, which at the optimum is the error's derivative in the margin's depth.
# They are the entries of G, whose own class holds minus their sum, and theta[1:] = -rate X' G'.
# Ascent maximises the sum of the objects' `worth`, less the penalty, one object at a time. Most
# duals are zero, so it visits only a working set of margins, which is chosen anew in each round.

_JOINING = 3  # how many of an object's margins may join in a round, besides as many as it has
_MAX_PAIRS = 10  # a round has at most this many pairs of sweeps
_EXHAUSTED = 1e-3  # a round ends when the sweeps' changes have fallen to this share
_HEAVY = 10  # the most features whose rates are lowered
# A direction that all n objects share, such as the intercept's, slows sweeps if it is steep. So its
# part in an object's reach is held to this number, divided by the root of n.
_COMMON_REACH = 2
_SETTLE_STEPS = 30  # an object is settled in at most this many Newton steps
_SETTLE_SHARE = 0.01  # and fewer if its squared residual has fallen to this share


class _Duals(NamedTuple):
    """The entries of G in a working set, in the layout of a sparse matrix with a row per object.

    Object i has the entries from starts[i] to starts[i + 1], the first of which is its own class.
    """

    starts: Array
    classes: Array
    G: Array
    previous: Array  # G before the last pair of sweeps
    depths: Array  # those at which G holds the derivatives, for p > 1

    @property
    def sizes(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    @property
    def owners(self) -> Array:
        """Each entry's object."""
        return np.repeat(np.arange(self.starts.size - 1), self.sizes)


class _Work(NamedTuple):
    """Room for one object's entries, while it is settled."""

    classes: Array
    scores: Array
    changes: Array  # of G
    G: Array
    depths: Array
    free: Array  # the depths without the object's own pull: depth = free - reach (a + sum(a))
    bends: Array
    moves: Array


class _Ascent:
    """What dual ascent keeps from round to round. A subclass sweeps one kind of data.

    The intercept has no penalty, so its rate would be infinite. It gets a lower rate, which is a
    penalty, but about an `anchor` that follows it: the method of multipliers.
    """

    def __init__(self, loss: _Loss, K: int, typical_reach: float) -> None:
        self.loss = loss
        self.K = K
        typical_reach += _TINY
        self.stiffness = 2 * typical_reach / loss.softness  # below 1, momentum only overshoots
        self.hardness = 1 + math.log10(1 + self.stiffness) / 2  # Newton's steps shorten with it
        self.common_rate = _COMMON_REACH * (typical_reach + loss.softness)  # times root n
        # An object that can hardly move its own scores will end with all its margins in error.
        self.joining = _JOINING + int(min(self.K, loss.softness / typical_reach))
        starts = np.zeros(loss.y.size + 1, np.intp)
        self.duals = _Duals(starts, np.zeros(0, np.uint32), *np.zeros((3, 0)))
        self.worth = np.zeros(loss.y.size)
        self.work = _Work(np.zeros(K + 3, np.uint32), *np.zeros((7, K + 3)))  # read in fours
        self.random = np.random.default_rng(0)

    def square(self, duals: _Duals) -> float:
        """Return sum_j |theta_j|^2 / rate_j for the theta that some duals make."""
        raise NotImplementedError

    def climb(self, point: _Point, pairs: int, wanted: float) -> _Point:
        """Choose a working set at `point`, and sweep it. The gap must still fall by `wanted`."""
        raise NotImplementedError

    def start_from(self, start: _Point) -> None:
        """Take the duals that made `start`, or its derivatives, scaled down if that is better."""
        loss = self.loss
        if start.duals:
            starts, classes, G, _, depths = start.duals
        elif start.theta[1:].any():
            derivatives = loss.model.errors(start.Q, loss.y, loss.weight)[0].T
            rows, columns = derivatives.nonzero()
            own_first = np.lexsort((columns != loss.y[rows], rows))
            starts = rows.searchsorted(np.arange(loss.y.size + 1))
            classes = columns[own_first].astype(np.uint32)
            G = derivatives[rows, classes]
            depths = 1 - start.Q[classes, rows]
        else:
            return
        duals = _Duals(starts, classes, G, G, depths)
        a = np.maximum(G, 0)
        square = self.square(duals) + loss.model.width * _dot(a, a / loss.weight[duals.owners])
        scale = min(1, a.sum() / (square + _TINY))
        self.duals = _Duals(starts, classes, scale * G, scale * G, scale * depths)

    def choose(self, point: _Point, admitted: Array) -> Array:
        """Renew the working set, and return its objects."""
        K, n = point.Q.shape
        most = min(n * K, 2 * self.duals.G.size + (self.joining + 1) * n) + 1
        new = _Duals(np.zeros(n + 1, np.intp), np.empty(most, np.uint32), *np.zeros((3, most)))
        _choose(point.Q, self.loss.y, admitted, self.joining, self.duals, new)
        self.duals = _Duals(new.starts, *(entries[: new.starts[n]] for entries in new[1:]))
        self.worth[self.duals.sizes == 0] = 0
        return self.duals.sizes.nonzero()[0]

    def lower_bounds(self, point: _Point) -> Array:
        """Return the bound that each object's duals put on its error at `point`."""
        duals, owners = self.duals, self.duals.owners
        pulls = np.maximum(duals.G, 0) * point.Q[duals.classes, owners]
        return self.worth - np.bincount(owners, pulls, self.worth.size)

    def lower_bound(self, point: _Point) -> tuple[float, Array]:
        """Return the dual objective, given the last point, and the sum of G over the objects."""
        G = self.duals.G
        imbalance = _beyond_rounding(np.bincount(self.duals.classes, G, self.K), abs(G).sum())
        return float(self.lower_bounds(point).sum()) + point.penalty, imbalance


class _FeatureAscent(_Ascent):
    """Ascent on dense or sparse rows. It keeps theta up to date, and has Nesterov's momentum.

    A heavy feature, in a far larger unit than the rest, is treated as the intercept is.
    """

    def __init__(self, loss: _Loss, start: _Point) -> None:
        squares = loss.data.column_squares
        light = np.sort(np.append(squares, 0))[::-1][min(_HEAVY, squares.size // 2) :]
        share = _COMMON_REACH / math.sqrt(loss.y.size)
        most = max(light[0], share * (light.sum() + loss.softness / loss.rate))
        rates = loss.rate * (most / np.maximum(squares, most))
        super().__init__(loss, len(start.Q), float(rates @ squares))
        self.rates = np.append(self.common_rate / math.sqrt(loss.y.size), rates)
        self.reach = loss.data.row_squares(self.rates)
        self.lowered = np.append(0, 1 + np.flatnonzero(rates < loss.rate))
        self.heavy = _dense(loss.data.X[:, self.lowered[1:] - 1])
        self.added_share = 1 - self.rates[self.lowered, None] / loss.rate  # of their penalty
        self.added_share[0] = 1
        self.anchor = self.added_share * start.theta[self.lowered]
        self.momentum = 1  # Nesterov's count
        self.sweeps = 0

    def _theta(self, duals: _Duals, G: Array) -> Array:
        """Return the theta that goes with some values of the duals, but for the anchor."""
        data = self.loss.data
        theta = np.zeros((data.M, self.K), order=data.layout)
        _add_duals(data.dense, data.csr, duals, G, self.rates, theta, self.work)
        return theta

    def square(self, duals: _Duals) -> float:
        theta = self._theta(duals, duals.G)
        return _square_change(theta, 0 * theta, self.rates)

    def climb(self, point: _Point, pairs: int, wanted: float) -> _Point:
        objects = self.choose(point, np.ones(self.worth.size, bool))
        duals = self.duals
        theta = self._theta(duals, duals.G)
        before = self._theta(duals, duals.previous)
        theta[self.lowered] += self.anchor
        before[self.lowered] += self.anchor
        for pair in range(pairs):
            worth = self.worth.copy()
            stride = min((self.momentum - 1) / (self.momentum + 2), self.stiffness)
            _extrapolate(duals.G, duals.previous, stride)
            _extrapolate(theta.ravel("K"), before.ravel("K"), stride)
            change = self._sweep(objects, theta) + self._sweep(objects, theta)
            gain = (self.worth - worth).sum() - _square_change(theta, before, self.rates) / 2
            self.momentum = self.momentum + 1 if gain > 0 else 1
            settled = theta[self.lowered]
            lag = self.added_share * settled - self.anchor
            self.anchor += lag
            theta[self.lowered] += lag
            before[self.lowered] += lag
            if pair == 0:
                target = max(_EXHAUSTED, wanted / 2) * change
            if change <= target:
                break
        theta[self.lowered] = settled
        return self.loss.at(np.ascontiguousarray(theta))._replace(duals=duals)

    def _sweep(self, objects: Array, theta: Array) -> float:
        loss = self.loss
        self.sweeps += 1
        problem = loss.data.dense, loss.data.csr, *loss.model.hinge
        steps = self.random.permutation(objects), loss.weight, self.reach, self.rates
        return _sweep(*problem, *steps, self.duals, self.worth, theta, self.work)

    def sweep_cost(self) -> float:
        entries, objects = self.duals.G.size, np.count_nonzero(self.duals.sizes)
        passes = _SWEEP_COST * entries + _FETCH_COST * objects
        return float(passes * self.loss.data.row_cost + _ENTRY_COST * entries)

    def lower_bound(self, point: _Point) -> tuple[float, Array]:
        bound, imbalance = super().lower_bound(point)
        if not self.heavy.size:
            return bound, imbalance
        # L still slopes along the heavy features, and only the penalty limits what that can gain.
        starts, classes, values, *_ = self.duals
        G = sparse.csc_array((values, classes, starts), point.Q.shape, copy=True)
        slopes = G @ self.heavy + point.theta[self.lowered[1:]].T / self.loss.rate
        slopes = _beyond_rounding(slopes, abs(G) @ abs(self.heavy))
        return bound - self.loss.rate * _dot(slopes, slopes) / 2, imbalance


def _ascend(ascent: _Ascent, point: _Point, tolerance: float) -> _Steps:
    """Run rounds of dual ascent, until the best point is near the lower bound."""
    best = point
    wanted = 0.0
    ascent.start_from(point)
    for index in count(1):
        point = ascent.climb(point, min(index, _MAX_PAIRS), wanted)
        best = point if point.value <= best.value else best
        bound, imbalance = ascent.lower_bound(point)
        gap = best.value - bound
        done = ascent.loss.is_near_least(best, gap, imbalance, tolerance)
        yield best if done else point, done
        # The gap falls in step with the sweeps' changes.
        wanted = min(1, _allowed(best, tolerance) / (abs(gap) + _TINY))


@_compiled
def _choose(Q: Array, y: Array, admitted: Array, joining: int, old: _Duals, new: _Duals) -> None:
    """Fill in the `new` working set: the margins whose duals are in use, and the deepest others."""
    K, n = Q.shape
    starts, classes, G, previous, depths = new
    margins = np.empty(K)
    rivals = np.empty(K, np.intp)
    for i in range(n):
        own = starts[i]
        end = own + 1
        for k in range(K):
            margins[k] = Q[k, i]
        margins[y[i]] = math.inf
        for entry in range(old.starts[i] + 1, old.starts[i + 1]):
            if old.G[entry] != 0 or old.previous[entry] != 0:
                classes[end] = old.classes[entry]
                G[end] = old.G[entry]
                previous[end] = old.previous[entry]
                depths[end] = old.depths[entry]
                G[own] -= G[end]
                previous[own] -= previous[end]
                margins[classes[end]] = math.inf
                end += 1
        n_rivals = 0
        for k in range(K if admitted[i] else 0):
            rivals[n_rivals] = k
            n_rivals += margins[k] < 1
        room = joining + end - own - 1
        while room > 0 and n_rivals > 0:
            deepest = n_rivals - 1
            if n_rivals > room:
                deepest = i % n_rivals  # so that ties fall on all classes alike
                for r in range(n_rivals):
                    deepest = r if margins[rivals[r]] < margins[rivals[deepest]] else deepest
            classes[end] = rivals[deepest]
            n_rivals -= 1
            rivals[deepest] = rivals[n_rivals]
            room -= 1
            end += 1
        classes[own] = y[i]
        starts[i + 1] = end if end > own + 1 else own


@_compiled
def _extrapolate(now: Array, before: Array, stride: float) -> None:
    """Move on by `stride` times the last step, and remember the place. Sweeps restore bounds."""
    for j in range(len(now)):
        step = now[j] - before[j]
        before[j] = now[j]
        now[j] += stride * step


@_compiled
def _square_change(now: Array, before: Array, rates: Array) -> float:
    total = 0.0
    for j in range(len(now)):
        change = 0.0
        for k in range(now.shape[1]):
            change += (now[j, k] - before[j, k]) * (now[j, k] + before[j, k])
        total += change / rates[j]
    return total


@_inlined
def _read(
    dense: Array | None, csr: Arrays | None, row: int, theta: Array, work: _Work, size: int
) -> None:
    """Compute an object's scores for its classes."""
    classes, scores = work.classes, work.scores
    for c in range(0, size, 4):  # four sums at once spare passes over the row, and waiting
        k0, k1, k2, k3 = classes[c], classes[c + 1], classes[c + 2], classes[c + 3]
        s0 = s1 = s2 = s3 = 0.0
        if dense is not None:
            for j in range(dense.shape[1]):
                x = dense[row, j]
                s0 += x * theta[j, k0]
                s1 += x * theta[j, k1]
                if c + 2 < size:
                    s2 += x * theta[j, k2]
                    s3 += x * theta[j, k3]
        if csr is not None:
            starts, columns, values = csr
            s0, s1, s2, s3 = theta[0, k0], theta[0, k1], theta[0, k2], theta[0, k3]
            for entry in range(starts[row], starts[row + 1]):
                j, x = columns[entry] + np.uint64(1), values[entry]
                s0 += x * theta[j, k0]
                s1 += x * theta[j, k1]
                if c + 2 < size:
                    s2 += x * theta[j, k2]
                    s3 += x * theta[j, k3]
        scores[c], scores[c + 1], scores[c + 2], scores[c + 3] = s0, s1, s2, s3


@_inlined
def _write(
    dense: Array | None, csr: Arrays | None, row: int, rates: Array, theta: Array,
    work: _Work, size: int,
) -> None:  # fmt: skip
    """Move theta with the changes in an object's G."""
    classes, changes = work.classes, work.changes
    if dense is not None:
        for c in range(size):
            k, change = classes[c], changes[c]
            for j in range(dense.shape[1] if change else 0):
                theta[j, k] -= change * rates[j] * dense[row, j]
    if csr is not None:
        starts, columns, values = csr
        changes[size] = changes[size + 1] = changes[size + 2] = 0.0
        for c in range(size):
            theta[0, classes[c]] -= changes[c] * rates[0]
        for c in range(0, size, 4):
            k0, k1, k2, k3 = classes[c], classes[c + 1], classes[c + 2], classes[c + 3]
            d0, d1, d2, d3 = changes[c], changes[c + 1], changes[c + 2], changes[c + 3]
            for entry in range(starts[row], starts[row + 1]):
                j = columns[entry] + np.uint64(1)
                x = rates[j] * values[entry]
                theta[j, k0] -= d0 * x
                theta[j, k1] -= d1 * x
                if c + 2 < size:
                    theta[j, k2] -= d2 * x
                    theta[j, k3] -= d3 * x


@_inlined
def _add_duals(
    dense: Array | None, csr: Arrays | None, duals: _Duals, G: Array, rates: Array, theta: Array,
    work: _Work,
) -> None:  # fmt: skip
    """Move theta with the whole of G."""
    for i in range(len(duals.starts) - 1):
        size = 0
        for entry in range(duals.starts[i], duals.starts[i + 1]):
            work.classes[size], work.changes[size] = duals.classes[entry], G[entry]
            size += G[entry] != 0
        _write(dense, csr, i, rates, theta, work, size)


@_inlined
def _sweep(
    dense: Array | None, csr: Arrays | None, p: float | None, kappa: float, objects: Array,
    weight: Array, reach: Array, rates: Array, duals: _Duals, worth: Array, theta: Array,
    work: _Work,
) -> float:  # fmt: skip
    """Settle some objects in turn, and move theta with them. Return the size of the changes."""
    total = 0.0
    for i in objects:
        first = duals.starts[i]
        size = duals.starts[i + 1] - first
        for c in range(size):
            work.classes[c] = duals.classes[np.uintp(first + c)]
        _read(dense, csr, i, theta, work, size)
        worth[i] = _settle(duals, first, size, weight[i], reach[i], p, kappa, work)
        for c in range(size):
            total += reach[i] * work.changes[c] ** 2
        _write(dense, csr, i, rates, theta, work, size)
    return total


@_inlined
def _settle(
    duals: _Duals, first: int, size: int, weight: float, reach: float,
    p: float | None, kappa: float, work: _Work,
) -> float:  # fmt: skip
    """Give an object the duals that agree with the depths that they bring about.

    Turn its scores in `work` into the changes of G. Return its worth: sum(a (1 - depth)) plus its
    error.
    """
    G, free, depths = work.G, work.free, work.depths
    shift = 1 - work.scores[0] - reach * duals.G[first]
    for c in range(size):
        entry = np.uintp(first + c)
        G[c], depths[c] = duals.G[entry], duals.depths[entry]
        free[c] = shift + work.scores[c] + reach * G[c]
    if p is None or size == 2:
        worth = _settle_sum(work, size, weight, reach, kappa)
        depths[1] = free[1] - 2 * reach * G[1]
    elif p is not None:
        worth = _settle_norm(work, size, weight, reach, p, kappa)
    for c in range(size):
        entry = np.uintp(first + c)
        work.changes[c] = G[c] - duals.G[entry]
        duals.G[entry], duals.depths[entry] = G[c], depths[c]
    return worth


@_inlined
def _settle_sum(work: _Work, size: int, weight: float, reach: float, kappa: float) -> float:
    """Do `_settle` for p = 1 or one margin. Each a follows from the sum, found by Newton steps."""
    G, free = work.G, work.free
    softness = (kappa + 1) / weight
    response = 1 / (reach + softness)
    low, high = 0.0, weight * (size - 1)
    guess = min(max(-G[0], low), high)
    if size == 2:
        guess = min(max(free[1] / (2 * reach + softness), low), high)
    for step in range(_SETTLE_STEPS):
        total = squares = curved = 0.0
        for c in range(1, size):
            a = response * (free[c] - reach * guess)
            curved += 0 < a < weight
            G[c] = min(max(a, 0.0), weight)
            total += G[c]
            squares += G[c] ** 2
        if step == 0:
            enough = _SETTLE_SHARE * abs(total - guess) + _ROUNDING * size * total
        if size == 2 or abs(total - guess) <= enough:
            break
        low, high = (guess, high) if total > guess else (low, guess)
        guess += (total - guess) / (1 + reach * response * curved)
        if step > 0 and not low < guess < high:
            guess = (low + high) / 2
    G[0] = -total
    return total - softness * squares / 2


@_inlined
def _settle_norm(
    work: _Work, size: int, weight: float, reach: float, p: float, kappa: float
) -> float:
    """Do `_settle` for p > 1, by Newton's method in the depths, from those of the last time.

    The solution minimises the error plus a quadratic in the depths, and that `merit` must fall.
    """
    G, free, depths, moves = work.G, work.free, work.depths, work.moves
    bound = 0.0
    for c in range(1, size):
        bound = max(bound, free[c])
    deepest = (kappa + 1) * bound / (reach * weight)  # no solution lies deeper
    deepest = deepest if bound < reach * weight else math.inf
    if bound == 0:
        for c in range(1, size):
            depths[c] = free[c]
    least_merit = least_miss = math.inf
    enough = stride = 0.0
    for step in range(_SETTLE_STEPS):
        error = _derivatives(work, size, weight, p, kappa)
        worth = error
        miss = drops = squares = 0.0
        for c in range(1, size):
            drop = free[c] - depths[c]
            worth += G[c] * (1 - depths[c])
            miss += (drop - reach * (G[c] - G[0])) ** 2
            drops += drop
            squares += drop * drop
        merit = error + (squares - drops * drops / size) / (2 * reach)
        if step == 0:
            enough = _SETTLE_SHARE * miss + (_ROUNDING * reach * G[0]) ** 2
        if miss <= enough or step == _SETTLE_STEPS - 1:
            break
        if merit < least_merit or miss < least_miss / 2:
            least_merit, least_miss = merit, min(miss, least_miss)
            _newton_moves(work, size, reach, (p - 1) / error if error > 0 else 0.0)
            stride = 1.0
            for c in range(1, size):
                room = deepest - min(depths[c], 0.0)
                if stride * moves[c] > room:
                    stride = room / moves[c]
            change = stride
        else:
            stride /= 2
            change = -stride
        for c in range(1, size):
            depths[c] += change * moves[c]
    return worth


@_inlined
def _derivatives(work: _Work, size: int, weight: float, p: float, kappa: float) -> float:
    """Do `_errors` for one object's entries: fill in G and the bends, and return its error."""
    G, bends, width = work.G, work.bends, kappa + 1
    norm = total = 0.0
    for c in range(1, size):
        h, slope = _hinge(work.depths[c], kappa)
        power = h if p == 2 else math.sqrt(h) if p == 1.5 else h ** (p - 1)
        G[c] = power * slope
        bends[c] = power * ((slope < 1) / width + (p - 1) * slope * slope / (h + _TINY))
        total += G[c]
        norm += power * h
    G[0] = -total
    scale = (
        0.0 if norm == 0 else weight / math.sqrt(norm) if p == 2 else weight * norm ** (1 / p - 1)
    )
    for c in range(size):
        G[c] *= scale
        bends[c] *= scale
    return scale * norm


@_inlined
def _newton_moves(work: _Work, size: int, reach: float, coupling: float) -> None:
    """Find `_settle_norm`'s step. Its Jacobian is diagonal but for two terms of rank one."""
    G, gives, moves = work.G, work.bends, work.moves
    held = held_miss = g = g_g = g_miss = 0.0
    for c in range(1, size):
        moves[c] = work.free[c] - work.depths[c] - reach * (G[c] - G[0])
        gives[c] = 1 / (1 + reach * work.bends[c])
        held += 1 - gives[c]
        held_miss += (1 - gives[c]) * moves[c]
        g += gives[c] * G[c]
        g_g += gives[c] * G[c] ** 2
        g_miss += gives[c] * G[c] * moves[c]
    coupling *= reach
    determinant = (1 + held) * (1 - coupling * g_g) - coupling * g * g
    shared = (held_miss * (1 - coupling * g_g) - coupling * g * g_miss) / determinant
    along = coupling * ((1 + held) * g_miss - g * held_miss) / determinant
    for c in range(1, size):
        moves[c] = gives[c] * (moves[c] - shared + along * G[c])


# ---- The choice between the two ------------------------------------------------------------------
#
# Work is counted in multiplications by BLAS. All else is converted by measurement.

_ITERATION_COST = 1e6  # Python's part of an iteration
_MARGIN_COST = 60  # the hinge of one margin
_CHOLESKY_COST = 1 / 5  # a factorization costs this times the matrix's order cubed
_SCAN_COST = 4  # looking whether an object links a pair of classes in the Hessian
_WOODBURY_COST = 60  # one entry of Woodbury's matrix, besides its inner product
_SWEEP_COST = 4  # reading and writing one number of a row in a sweep, which BLAS does not do
_FETCH_COST = 20  # fetching that number from memory, out of order
_HANDFUL = 100  # up to this many unknowns, Newton's method starts at once
_FEW_UNKNOWNS = 400  # and up to this many, if there are more than twice as many objects as features
_TALL = 20  # and with any number, if there are this many objects for each
_ENTRY_COST = 400  # settling one entry of the working set
_SWEEP_OVERHEAD = 4e5  # Python's part of a sweep
_FACTORIZATIONS, _ITERATIONS = 12, 40  # what Newton's method takes on a problem that is not stiff
_CROWDED = 3  # with more curved margins per unknown, L is so smooth that L-BFGS needs no Hessian
_SMOOTH_ITERATIONS = 300  # it then takes this many iterations, over the margins per unknown


class _Costs(NamedTuple):
    iteration: float
    whole: float  # `_factor_whole`
    margins: float  # `_factor_margins`


def _newton_costs(loss: _Loss, K: int, curved: int) -> _Costs:
    """Estimate the costs in Newton's method. A factorization that is ruled out costs infinity."""
    data, n, M = loss.data, loss.y.size, loss.data.M
    order = M * (K - 1)
    whole = margins = math.inf
    if order <= _MAX_FACTOR:
        pairs = curved * (1 if loss.model.p == 1 else 1 + curved / n / 2)
        whole = _CHOLESKY_COST * order**3 + _SCAN_COST * K * K * min(n, curved)
        whole += pairs * data.gram_cost
    if curved <= min(order, _MAX_FACTOR):
        pair = _CHOLESKY_COST * curved + data.row_cost / 2 + K + _WOODBURY_COST
        margins = _ITERATION_COST + curved**2 * pair
        if margins < whole < math.inf and curved * loss.rate * data.spread > _STIFF * loss.softness:
            margins = math.inf
    solving = 2 * min(order, curved, _MAX_FACTOR) ** 2
    iteration = _ITERATION_COST + n * K * (2 * data.row_cost + _MARGIN_COST) + solving
    return _Costs(iteration, whole, margins)


def _suits_newton(n: int, m: int, K: int) -> bool:
    """Tell whether there are so few unknowns that ascent is not worth a try."""
    unknowns = m * (K - 1)
    return unknowns <= (_FEW_UNKNOWNS if n > 2 * m else _HANDFUL) or n > _TALL * unknowns


def _should_hand_over(ascent: _FeatureAscent) -> bool:
    """Tell whether ascent has cost what Newton's method would."""
    loss, K = ascent.loss, ascent.K
    unknowns = loss.data.M * (K - 1)
    margins = int(np.count_nonzero(ascent.duals.G > 0))
    costs = _newton_costs(loss, K, margins)
    factoring = _FACTORIZATIONS * min(costs.whole, costs.margins)
    if margins > _CROWDED * unknowns and loss.data.M <= _MAX_FACTOR:
        factoring = min(factoring, _SMOOTH_ITERATIONS * costs.iteration * unknowns / margins)
    spent = ascent.sweeps * (_SWEEP_OVERHEAD + ascent.sweep_cost())
    return spent > ascent.hardness * (factoring + _ITERATIONS * costs.iteration)


def _minimise(loss: _Loss, start: _Point, tolerance: float) -> _Steps:
    """Run Newton's method if there are few unknowns, and otherwise try ascent first."""
    if _suits_newton(loss.data.n, loss.data.M - 1, len(start.Q)):
        yield from _newton(loss, start, tolerance)
        return
    ascent = _FeatureAscent(loss, start)
    for point, converged in _ascend(ascent, start, tolerance):
        yield point, converged
        if not math.isfinite(point.value) or _should_hand_over(ascent):
            break
    yield from _newton(loss, point if point.value < start.value else start, tolerance)


# ---- SVM kernels ---------------------------------------------------------------------------------
#
# With a kernel, W is a combination of the objects, and theta[1:] holds its n x K coefficients. Each
# class's sum to zero, so it does not matter where the kernel's space has its origin. This section
# calls the ones above. Only `msvm_kernel_path` calls it.

_CENTRING = 64  # the objects about whose mean the kernel is centred
_FIRST_OBJECTS = 256  # the size of the first working set
_GROWTH = 2  # for each object in a working set, this many may join it
_TILE = 256, 1024  # rows and columns of the kernel that stay in the processor's cache together
_MAX_SQUARES = 2**26  # the most kernel values to sweep on; more would seldom save a round
_URGENCY = 0.25  # if objects must take turns, one's chance is this power of its part in the gap
_ROUGH_DROP = 3e-3  # while some objects wait, a round's sweeps lower their changes to this share
_FINE_DROP = 3e-5  # and otherwise to this share, since scoring costs more than sweeps do
_OVERDO = 20  # the last round lowers them this much further than it must, to spare another
_GREED = 3  # a sweep settles the objects that are off by this many times the mean
_SURE_SHARE = 0.5  # or by this share of the most, so that each scan settles some
_MAX_SCANS = 100  # a sweep scans the working set at most this many times
_SCANS_COST = 6000  # looking at an entry in all of those, in multiplications by BLAS
_KERNEL_FACTORIZATIONS = 50  # Newton's method on a working set costs as much as this many
_CHECKED_OBJECTS = 1500  # the most objects on which the kernel's symmetry and sign are checked
_KERNEL_NOISE = 1e-6  # the share of the kernel's size that may be rounding, as in float32
_MAX_DOUBT = 0.01  # the share of L that may hang on the last digit of the kernel's values


def _kernel_path(
    kernel: Kernel, y: Any, lambdas: Any, cache_size: float, definite: bool, **options: Any
) -> list[_Outcome]:
    rho, seedV, settings = _path_options("msvm_kernel_path", options)
    if settings.solver != "auto":
        raise ValueError("A kernel needs solver='auto'")
    megabytes = _scalar("cache_size", cache_size, lambda x: x > 0, "positive")
    n = _labels(y)[1].size
    task = _task((n, n), y, rho, _vector("lambdas", lambdas).tolist(), seedV)
    kept = np.flatnonzero(task.weight)
    matrix = _KernelMatrix(kernel, kept, megabytes)
    known = task.y[kept], task.weight[kept]
    selection = _selection(n, kept)
    if definite or matrix.seems_definite():
        space = _Space(selection @ matrix.means, [selection])
        return _fit(task, _KernelObjects(matrix, *known, space), settings)
    features, basis, means = matrix.positive_part()
    space = _Space(selection @ means, [selection, basis])
    return _fit(task, _Expansion(_with_intercept(features), *known, space), settings)


class _Expansion(_Objects):
    """Objects for which W has a row of coefficients each."""

    def unseen_penalty(self, model: _Model, V: Array) -> float:
        return 0.0

    def support(self, point: Any, V: Array) -> Array:
        return np.count_nonzero(V[1:], axis=1) > 0

    def advice(self, names: Array | None) -> str:
        return (
            "The kernel's values may be too large beside their differences. "
            "Centre and scale the features, compute it in float64, or raise the penalty or kappa."
        )


class _KernelObjects(_Expansion):
    """Objects that are known only by their kernel."""

    def loss(self, model: _Model, each: Any) -> _Loss:
        return _KernelLoss(self.data, self.y, self.weight, model, each)

    def minimise(self, loss: _Loss, start: _Point, tolerance: float) -> _Steps:
        for point, converged in _minimise_with_kernel(loss, start, tolerance):
            if converged:
                G, _ = loss.model.errors(point.Q, loss.y, loss.weight)
                doubt = loss.rate * self.data.rounding * _dot(G, G) / 2
                yield point, doubt <= max(tolerance, _MAX_DOUBT) * point.value
                return
            yield point, False


class _KernelLoss(_Loss):
    def at(self, theta: Array, slope: bool = False) -> _Point:
        Q, square = self.data.scores(theta, self.each)
        _to_margins(Q, self.y)
        _, errors = self.model.errors(Q, self.y, self.weight)
        return _Point(theta, Q, float(errors.sum()), square / (2 * self.rate), 0)


def _minimise_with_kernel(loss: _Loss, start: _Point, tolerance: float) -> _Steps:
    """Run ascent, with a try of Newton's method if it has few unknowns or ascent is slow."""
    ascent = _KernelAscent(loss, start)
    rounds = _ascend(ascent, start, tolerance)
    point = start
    if not _suits_newton(loss.data.n, loss.data.n, ascent.K):
        for point, converged in rounds:
            yield point, converged
            if not math.isfinite(point.value) or ascent.has_cost_enough():
                break
    point = point if math.isfinite(point.value) else start
    if (yield from _newton_on_working_set(loss, point, tolerance)):
        yield from rounds


class _KernelMatrix:
    """A kernel matrix whose values are computed in tiles, whenever they are needed."""

    def __init__(self, kernel: Kernel, kept: Array, megabytes: float) -> None:
        self.kernel = kernel
        self.kept = kept
        self.n = n = kept.size
        room = min(megabytes * 1e6 / 4, _MAX_SQUARES, n * n)
        self.buffer = np.empty(max(int(room), _FIRST_OBJECTS**2), np.float32)
        self.queue = np.random.default_rng(0).permutation(n)  # the order of joining
        self.scored: Arrays = ()  # the last coefficients that were scored, and their products
        sample = np.sort(self.queue[:_CENTRING])
        values = self.block(sample, sample)
        self.means = self.times(sample, np.full((sample.size, 1), 1 / sample.size), map)[0]
        self.mean = self.means[sample].mean()
        self.rounding = float(np.finfo(values.dtype).eps * abs(values).max())
        spread = max(values.diagonal().mean() - self.mean, self.rounding)
        self.spread = spread if spread > np.finfo(values.dtype).tiny else 1.0

    def suits_threads(self, K: int) -> bool:
        return self.n > _TILE[1]

    def block(self, rows: Array, columns: Array) -> Array:
        values = _real("The kernel", self.kernel(self.kept[rows], self.kept[columns]))
        if values.shape != (shape := (rows.size, columns.size)):
            raise ValueError(f"The kernel gave the shape {values.shape} for a block of {shape}")
        return np.require(values, np.float32 if values.dtype == np.float32 else float, ["C", "W"])

    def times(self, objects: Array, C: Array, each: Any) -> Array:
        """Return C' times some objects' rows. A thread takes a strip of the columns."""

        def strip(columns: Array) -> Array:
            total = np.zeros((C.shape[1], columns.size))
            for rows in _cuts(objects.size, _TILE[0]):
                _add_rows(self.block(objects[rows], columns), C[rows], total)
            return total

        everyone = np.arange(self.n)
        strips = [everyone[columns] for columns in _cuts(self.n, _TILE[1])]
        return _numbers("The kernel", np.hstack(list(each(strip, strips))))

    def scores(self, theta: Array, each: Any) -> tuple[Array, float]:
        """Return the K x n scores, and the square of the norm of what theta[1:] stands for."""
        C = theta[1:]
        added, products = C, np.zeros(C.T.shape)
        if self.scored and np.count_nonzero(self.scored[0] != C) < np.count_nonzero(C):
            added, products = C - self.scored[0], self.scored[1]
        objects = np.flatnonzero(added.any(axis=1))
        self.scored = C, products + self.times(objects, added[objects], each)
        square = float(np.einsum("ik,ki->", *self.scored))
        return self.scored[1] + (theta[0] - self.means @ C)[:, None], max(0.0, square)

    def squares(self, groups: list[Array], each: Any) -> Array:
        """Return the kernel matrices of some groups of objects, end to end.

        They are centred, and in units of `spread`. Their rounding to float32 only steers the
        sweeps, since each round starts from the scores.
        """
        ends = np.cumsum([group.size**2 for group in groups])
        offsets = self.means - self.mean / 2

        def fill(band: tuple[Array, Array, Array]) -> None:
            rows, group, target = band
            for part in _cuts(group.size, _TILE[1]):
                values = self.block(rows, group[part])
                shifts = (offsets[some].astype(values.dtype) for some in (rows, group[part]))
                _store(values, *shifts, values.dtype.type(1 / self.spread), target, part.start)

        bands = [
            (group[rows], group, flat.reshape(group.size, group.size)[rows])
            for group, flat in zip(groups, np.split(self.buffer, ends), strict=False)
            for rows in _cuts(group.size, _TILE[0])
        ]
        list(each(fill, bands))
        return self.buffer

    def whole(self, objects: Array) -> Array:
        """Return some objects' kernel matrix."""
        matrix = np.empty((objects.size, objects.size))
        for rows in _cuts(objects.size, _TILE[0]):
            matrix[rows] = self.block(objects[rows], objects)
        return _numbers("The kernel", matrix)

    def seems_definite(self) -> bool:
        """Tell whether a sample of the matrix has no negative eigenvalue, once it is centred."""
        matrix = self.whole(np.sort(self.queue[:_CHECKED_OBJECTS]))
        noise = _KERNEL_NOISE * linalg.norm(matrix) + _TINY
        if abs(matrix - matrix.T).max() > noise:
            raise ValueError("The kernel matrix must be symmetric")
        matrix -= matrix.mean(axis=0)
        matrix -= matrix.mean(axis=1, keepdims=True)
        np.fill_diagonal(matrix, matrix.diagonal() + noise)
        return not lapack.dpotrf(matrix.T, overwrite_a=True)[1]

    def positive_part(self) -> Arrays:
        """Return centred features for it, their basis, and the means of the matrix's columns."""
        if self.n > MAX_INDEFINITE_OBJECTS:
            raise ValueError(
                f"The kernel has negative eigenvalues, and then the limit is "
                f"{MAX_INDEFINITE_OBJECTS:,} objects, not {self.n:,}; choose another kernel"
            )
        matrix = self.whole(np.arange(self.n))
        means = matrix.mean(axis=0)
        values, vectors = linalg.eigh(matrix, overwrite_a=True, driver="evd")
        positive = values > _ROUNDING * abs(values).max()
        if not positive.any():
            raise ValueError("The kernel matrix has no positive eigenvalue; check the kernel")
        basis = vectors[:, positive] / np.sqrt(values[positive])
        return basis * values[positive] - means @ basis, basis, means

    def factor(self, objects: Array) -> tuple[Array, int, Array]:
        """Return features with the objects' kernel, the place of their origin, and their pivots.

        The origin is the most central object. The pivots' features form a lower triangle.
        """
        matrix = self.whole(objects)
        origin = int(np.argmin(matrix.diagonal() - 2 * matrix.mean(axis=0)))
        noise = max(self.rounding, np.spacing(matrix.max())) * math.sqrt(objects.size)
        matrix -= matrix[origin].copy()
        matrix -= matrix[:, [origin]]
        if matrix.max() <= noise:  # LAPACK would take a first pivot all the same
            matrix[:] = 0
        L, order, rank, _ = lapack.dpstrf(matrix.T, noise, lower=True, overwrite_a=True)
        return np.tril(L[:, :rank])[np.argsort(order)], origin, order[:rank] - 1

    def admit(self, Q: Array, members: Array) -> Array:
        """Let the working set grow by stages, since most objects will never need to join it."""
        waiting = (Q < 1).any(axis=0) & ~members
        room = max(_FIRST_OBJECTS, _GROWTH * np.count_nonzero(members))
        admitted = members.copy()
        admitted[self.queue[waiting[self.queue]][:room]] = True
        return admitted


@_inlined
def _store(
    values: Array, row_shifts: Array, column_shifts: Array, scale: float, band: Array, first: int
) -> None:
    """Copy a tile, centred and scaled, to the columns of `band` from `first` on."""
    for r in range(len(values)):
        target = band[r, first:]
        for j in range(values.shape[1]):
            target[j] = (values[r, j] - row_shifts[r] - column_shifts[j]) * scale


class _Squares(NamedTuple):
    """What a greedy sweep needs besides the duals. Entry e has its score at slots[e], less t."""

    values: Array  # class k's square of the kernel starts at values[firsts[k]]
    firsts: Array
    scores: Array  # and its scores at scores[bounds[k]]
    moves: Array  # how far the sweeps have moved those
    bounds: Array
    slots: Array
    reaches: Array  # those of the objects that are swept
    rate: float  # in the unit of the values
    intercept_rate: float


class _KernelAscent(_Ascent):
    """Ascent on a kernel. It keeps the working set's scores up to date.

    So looking at an object costs nothing beside settling it, and sweeps are greedy: they settle
    only the objects that are far off. That gains more than momentum does.

    A class's scores depend only on the entries of that class. So each class has its own square
    of the kernel matrix, unless a single one for all of them is smaller.
    """

    def __init__(self, loss: _Loss, start: _Point) -> None:
        super().__init__(loss, len(start.Q), loss.rate * loss.data.spread)
        self.anchor = start.theta[0]
        self.spent = 0.0

    def _theta(self, duals: _Duals) -> Array:
        theta = np.zeros((self.worth.size + 1, self.K))
        theta[1 + duals.owners, duals.classes] = -self.loss.rate * duals.G
        return theta

    def square(self, duals: _Duals) -> float:
        return self.loss.data.scores(self._theta(duals), self.loss.each)[1] / self.loss.rate

    def _turn(self, point: _Point, objects: Array) -> tuple[Array, Any]:
        """Return the objects to be swept, and a row for each square that marks its members.

        If the squares would not fit, a random share takes its turn. Those with a large part in the
        gap are likelier, but not certain, to be in it: they may all be of one class.
        """
        loss, duals, room = self.loss, self.duals, self.loss.data.buffer.size
        members = np.zeros((self.K, self.worth.size), bool)
        members[duals.classes, duals.owners] = True
        gaps = None
        while (cells := min(np.square(members.sum(axis=1)).sum(), objects.size**2)) > room:
            if gaps is None:
                _, errors = loss.model.errors(point.Q, loss.y, loss.weight)
                gaps = abs(errors - self.lower_bounds(point)) + _TINY
            draws = self.random.exponential(size=objects.size) / gaps[objects] ** _URGENCY
            fitting = int(objects.size * math.sqrt(room / cells))
            objects, waiting = np.split(objects[np.argsort(draws)], [fitting])
            members[:, waiting] = False
        return objects, members if cells < objects.size**2 else members.any(axis=0, keepdims=True)

    def _squares(self, objects: Array, members: Array, imbalance: Array) -> _Squares:
        loss, matrix, duals = self.loss, self.loss.data, self.duals
        values = matrix.squares([np.flatnonzero(marks) for marks in members], loss.each)
        sizes = members.sum(axis=1)
        firsts = np.resize(np.cumsum(sizes**2) - sizes**2, self.K)
        bounds = np.append(0, np.cumsum(np.resize(sizes, self.K)))
        members = np.broadcast_to(members, (self.K, matrix.n))
        slots = members.cumsum().reshape(members.shape)[duals.classes, duals.owners] - 1
        centring = np.outer(loss.rate * imbalance, matrix.means - matrix.mean)
        scores = (matrix.scores(self._theta(duals), loss.each)[0] + centring)[members]
        moves = np.zeros(scores.size, np.float32)
        rate = loss.rate * matrix.spread
        intercept_rate = self.common_rate / math.sqrt(1 + sizes.mean())
        k, slot = loss.y[objects], slots[duals.starts[objects]]
        diagonal = values[firsts[k] + (slot - bounds[k]) * (np.diff(bounds)[k] + 1)]
        reaches = intercept_rate + rate * diagonal.astype(float).clip(0)
        return _Squares(values, firsts, scores, moves, bounds, slots, reaches, rate, intercept_rate)

    def climb(self, point: _Point, pairs: int, wanted: float) -> _Point:
        loss = self.loss
        admitted = loss.data.admit(point.Q, self.duals.sizes > 0)
        working_set = self.choose(point, admitted)
        objects, members = self._turn(point, working_set)
        duals = self.duals
        imbalance = np.bincount(duals.classes, duals.G, self.K)
        squares = self._squares(objects, members, imbalance)
        fixed = loss.weight, *loss.model.hinge, duals, squares, self.work
        t = self.anchor - squares.intercept_rate * imbalance
        complete = objects.size == working_set.size and (admitted | (point.Q >= 1)).all()
        enough = max(_FINE_DROP if complete else _ROUGH_DROP, wanted / _OVERDO)
        target = 0.0
        entries = np.diff(squares.bounds)
        for sweep in range(2 * _MAX_PAIRS):
            self.spent += _SWEEP_OVERHEAD + entries @ (_SWEEP_COST * entries + _SCANS_COST)
            shuffle = self.random.permutation(objects.size)
            change = _sweep_greedily(
                objects, shuffle, shuffle.copy(), *fixed, target, self.worth, t
            )
            settled = t
            t, self.anchor = 2 * t - self.anchor, t
            if change <= target:
                break
            target = enough * change if sweep == 0 else target
        duals.previous[:] = 0  # without momentum, only G says which entries are in use

        # The most central support vector takes up what the coefficients lack of summing to zero.
        theta = self._theta(duals)
        holding = duals.G[duals.starts[objects]] != 0
        if holding.any():
            theta[1 + objects[holding][squares.reaches[holding].argmin()]] -= theta.sum(axis=0)
        theta[0] = settled
        return loss.at(theta)._replace(duals=duals)

    def has_cost_enough(self) -> bool:
        """Tell whether ascent has cost what Newton's method would on the working set."""
        objects = int(np.count_nonzero(self.duals.sizes))
        margins = int(np.count_nonzero(self.duals.G > 0))
        factoring = _ITERATION_COST + margins**2 * (_CHOLESKY_COST * margins + objects / 2)
        newton = self.hardness * _KERNEL_FACTORIZATIONS * factoring
        return max(self.loss.data.n, margins) <= _MAX_FACTOR and self.spent > newton


@_inlined
def _sweep_greedily(
    objects: Array, shuffle: Array, order: Array, weight: Array, p: float | None, kappa: float,
    duals: _Duals, squares: _Squares, work: _Work, target: float, worth: Array, t: Array,
) -> float:  # fmt: skip
    """Scan the objects and settle those far off, until as many are settled as there are objects.

    Stop sooner if they are off by less than `target` in all. Return that total for the first scan.
    """
    starts, classes, G, _, depths = duals
    values, firsts, scores, moves, bounds, slots, reaches, rate, intercept_rate = squares
    width = kappa + 1
    threshold = math.inf
    n_settled = 0
    for scan in range(_MAX_SCANS):
        total = largest = n_off = 0.0
        for turn in range(len(order)):
            place = order[turn]
            order[turn] = shuffle[place]  # ascent in a fixed order is far slower
            i, reach = objects[place], reaches[place]
            first, last = starts[i], starts[i + 1]
            softness = width / weight[i]
            by_sum = p is None or last - first == 2

            # How far are the depths from those that its duals stand for, as one step would go?
            share = softness / (2 * reach + softness)
            own = scores[slots[first]] + moves[slots[first]] + t[classes[first]]
            off = deepest = 0.0
            for e in range(first + 1, last):
                held = softness * G[e] if by_sum else max(0.0, depths[e])
                depth = 1 - own + scores[slots[e]] + moves[slots[e]] + t[classes[e]]
                wanted = held + share * (depth - held)
                deepest = max(deepest, wanted)
                off += (min(max(wanted, 0.0), width if by_sum else math.inf) - held) ** 2
            off /= share * softness
            total += off
            largest = max(largest, off)
            n_off += off > 0
            stale = G[first] != 0 and (deepest == 0 or worth[i] == 0)  # due to leave, or unsettled
            if not (off > threshold or stale):
                continue

            n_settled += 1
            for e in range(first, last):
                work.scores[e - first] = scores[slots[e]] + moves[slots[e]] + t[classes[e]]
            worth[i] = _settle(duals, first, last - first, weight[i], reach, p, kappa, work)
            for e in range(first, last):
                k, change = classes[e], work.changes[e - first]
                if change != 0:
                    size = bounds[k + 1] - bounds[k]
                    row = firsts[k] + (slots[e] - bounds[k]) * size
                    _add(moves[bounds[k] :], np.float32(-rate * change), values[row : row + size])
                    t[k] -= intercept_rate * change
        if scan == 0:
            first_total = total
        if not total > target or n_settled >= len(objects):
            break
        threshold = min(_GREED * total / n_off, _SURE_SHARE * largest)
    return first_total


def _newton_on_working_set(
    loss: _Loss, point: _Point, tolerance: float
) -> Generator[tuple[_Point, bool], None, bool]:
    """Run Newton's method on a factor of the working set's kernel, until no other object errs.

    A last run leaves out the objects without an error, so that they get no coefficients.
    Return whether the working set has outgrown the method.
    """
    matrix = loss.data
    members = point.theta[1:].any(axis=1) | matrix.admit(point.Q, np.zeros(matrix.n, bool))
    pruned = False
    while (objects := np.flatnonzero(members)).size <= _MAX_FACTOR:
        start, done = point, False
        for point, done in _newton_on_factor(loss, objects, start, tolerance / 2):
            if done:
                break
            yield point, False
        _, errors = loss.model.errors(point.Q, loss.y, loss.weight)
        complete = errors[~members].sum() <= tolerance * point.value / 2
        holders = members & _holders(point)
        finished = complete and (pruned or np.count_nonzero(holders) in (0, objects.size))
        yield point, done and finished
        if finished or not done:
            return False
        pruned = pruned or complete
        members = holders if complete else matrix.admit(point.Q, members)
    return True


def _newton_on_factor(loss: _Loss, objects: Array, start: _Point, tolerance: float) -> _Steps:
    """Run Newton's method on explicit features for some objects, and score all at each step."""
    matrix = loss.data
    features, place, pivots = matrix.factor(objects)
    origin, landmarks = objects[[place]], objects[pivots]
    solve = partial(blas.dtrsm, 1.0, np.asfortranarray(features[pivots]), lower=True)
    centre = features.mean(axis=0)
    inner = _Loss(
        _with_intercept(features - centre), loss.y[objects], loss.weight[objects], loss.model
    )
    scores = matrix.scores(start.theta, loss.each)[0].T
    W = solve(scores[landmarks] - scores[origin]) if pivots.size else scores[:0]
    offsets = matrix.block(origin, np.arange(matrix.n)) - matrix.means
    first = inner.at(np.ascontiguousarray(np.vstack([scores[origin] + centre @ W, W])))
    for reached, done in _newton(inner, first, tolerance):
        W = reached.theta[1:]
        theta = np.zeros(start.theta.shape)
        theta[1 + landmarks] = solve(W, trans_a=True) if pivots.size else 0
        theta[1 + origin] = -theta.sum(axis=0)
        theta[0] = reached.theta[0] - centre @ W - offsets @ theta[1:]
        yield loss.at(theta), done


# ---- Shared with crda_numba.py: input checks -----------------------------------------------------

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


# ---- GenSVM's own input checks -------------------------------------------------------------------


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
        X = X.tocoo()  # repeated entries are added below, after the cast
        layout = sparse.csc_array if X.shape[1] < X.nnz else sparse.csr_array  # CSC spares a sort
        X = layout((X.data.astype(float), (X.row, X.col)), X.shape)
        X.sum_duplicates()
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


def _read_weights(name: str, shape: tuple[int, ...], y: Array, rho: Any) -> Array:
    """Check that X, y and rho agree, and return rho / n."""
    n = y.size
    if not shape[1]:
        raise ValueError(f"{name} has no features")
    if shape[0] != n:
        raise ValueError(
            f"{name} has shape {shape} and y has shape {y.shape}; {name} must be objects x "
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


def _read_fit(
    X: Any, y: Any, rho: Any, lambdas: list[Any], seedV: Any, options: _Options
) -> tuple[_Task, _Objects]:
    _check_order("X", X, axis=0, y=y, rho=rho)
    X, names = _table("X", X), _names(X, axis=-1)
    task = _task(X.shape, y, rho, lambdas, seedV)._replace(feature_names=names)
    return task, _linear_objects(X, task, options)


def _task(shape: tuple[int, ...], y: Any, rho: Any, lambdas: list[float], seedV: Any) -> _Task:
    rule = "positive (> 0) and at most 1e150"
    lambdas = [_scalar("lambda_", lambda_, lambda x: x > 0, rule) for lambda_ in lambdas]
    classes, y = _labels(y)
    weight = _read_weights("X", shape, y, rho)
    K = classes.size
    if K < 2:
        raise ValueError(f"y has only one class ({classes[0]}); at least two are needed")
    if max(shape) * K > MAX_CELLS:
        raise ValueError(
            f"X has shape {shape} and y has {K} classes, but the limit for classes times the "
            f"longer side of X is {MAX_CELLS:,}; use fewer of either"
        )
    size = shape[1] + 1, K - 1
    V = np.zeros(size) if _absent(seedV) else _coefficients("seedV", seedV, *size)
    return _Task(classes, y, weight, lambdas, V)


def _read_problem(
    Z: Any, y: Any, rho: Any, p: Any, kappa: Any, lambda_: Any, name: str, V: Any
) -> tuple[_Problem, Array]:
    _check_order("Z", Z, axis=0, y=y, rho=rho)
    Z = _table("Z", Z)
    y = _positions(y, MAX_CLASSES)
    weight = _read_weights("Z", Z.shape, y, rho)
    V = _coefficients(name, V, Z.shape[1])
    if y.max() > V.shape[1]:
        raise ValueError(
            f"y holds {y.max() + 1}, but V is for {V.shape[1] + 1} classes; use fix_labels(y)"
        )
    if (_dense(Z[:, :1]) != 1).any():
        raise ValueError("Z must be [1 X]; put a column of ones before the features")
    lambda_ = _scalar("lambda_", lambda_, lambda x: x >= 0, "positive or 0, and at most 1e150")
    return _Problem(Z, y, weight, _Model(*_read_p_kappa(p, kappa), lambda_)), V


def _read_p_kappa(p: Any, kappa: Any) -> tuple[float, float]:
    return (
        _scalar("p", p, lambda x: 1 <= x <= 2, "from 1 to 2"),
        _scalar("kappa", kappa, lambda x: x > -1, "finite and greater than -1"),
    )


def _finite(loss: float) -> float:
    if not math.isfinite(loss):
        raise ValueError("The loss overflows at this V or seedV; rescale it, X, rho or lambda_")
    return float(loss)


def _path_options(function: str, given: dict[str, Any]) -> tuple[Any, Any, _Options]:
    """Fill in `msvm_fit`'s defaults. Return rho, seedV and the rest."""
    defaults = dict(msvm_fit.__kwdefaults__ or {})
    del defaults["lambda_"]
    if unknown := given.keys() - defaults.keys():
        takes = ", ".join(defaults)
        raise TypeError(f"{function} has no option {min(unknown)!r}; it takes {takes}")
    options = defaults | given
    return options.pop("rho"), options.pop("seedV"), _options(**options)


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
        *_read_p_kappa(p, kappa),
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
