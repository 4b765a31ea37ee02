"""The grids of `MSVMClassifierCV`: its presets, a grid's candidates, and which share work."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

from sklearn.model_selection import ParameterGrid

from ._msvm import MSVMClassifier

Params = dict[str, Any]

_HINGES = {"p": [1.0, 1.5, 2.0], "kappa": [-0.9, 0.5, 5.0], "class_weight": [None, "balanced"]}
# The default grid of the gensvm packages, as (p, kappa, log2 lmd, class_weight)
_TINY = [
    (2.0, 5.0, -16, None),
    (2.0, 5.0, -18, None),
    (2.0, 0.5, -18, None),
    (2.0, 5.0, -18, "balanced"),
    (2.0, -0.9, -18, None),
    (2.0, 5.0, -14, None),
    (2.0, 0.5, -18, "balanced"),
    (1.5, -0.9, -18, None),
    (2.0, 0.5, -16, None),
    (2.0, 0.5, -16, "balanced"),
]
PRESETS: dict[str, Any] = {
    "path": {"lmd": [1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1]},
    "tiny": [
        {"p": [p], "kappa": [kappa], "lmd": [2.0**power], "class_weight": [class_weight]}
        for p, kappa, power, class_weight in _TINY
    ],
    "small": _HINGES | {"lmd": [1e-8, 1e-6, 1e-4, 1e-2, 1.0]},
    "full": _HINGES | {"lmd": [2.0**power for power in range(-18, 19, 2)]},
}
# The kernels on which each of these parameters has an effect
_READ_BY = {"gamma": ("rbf", "poly", "sigmoid"), "degree": ("poly",), "coef0": ("poly", "sigmoid")}


class Path(NamedTuple):
    """Candidates that differ in `lmd` alone, and their positions in the grid."""

    estimator: MSVMClassifier
    lmds: list[float]
    positions: list[int]


def preset(name: str, **axes: Any) -> list[Params]:
    """Return one of `PRESETS` as a grid, with some axes added or replaced.

    Examples
    --------
    >>> grid = preset("tiny", kernel=["rbf"], gamma=[0.1, 1.0])
    >>> len(ParameterGrid(grid))
    20
    """
    if name not in PRESETS:
        raise ValueError(f"The presets are {', '.join(map(repr, PRESETS))}, not {name!r}")
    return [part | axes for part in _parts(PRESETS[name])]


def candidates(param_grid: Any) -> list[Params]:
    """List the parameters of each candidate, in `GridSearchCV`'s order."""
    grid = list(ParameterGrid(_parts(param_grid)))
    if not grid:
        raise ValueError("param_grid is empty")
    for name, kernels in _READ_BY.items():
        _refuse_idle(name, kernels, [params for params in grid if name in params])
    return grid


def has_precomputed(param_grid: Any) -> bool:
    """Tell whether any candidate takes X for a kernel matrix."""
    return any("precomputed" in list(part.get("kernel", ())) for part in _parts(param_grid))


def families(grid: list[Params], n_threads: int | None) -> list[list[Path]]:
    """Sort the candidates into paths of `lmd`, and those into families that share their starts."""

    def path(positions: list[int]) -> Path:
        estimator = MSVMClassifier()
        lmds = [grid[position].get("lmd", estimator.lmd) for position in positions]
        estimator.set_params(**grid[positions[0]])
        if n_threads is not None:
            estimator.n_threads = n_threads
        return Path(estimator, lmds, positions)

    def alike(positions: Iterable[int], *free: str) -> list[list[int]]:
        """Group the candidates that differ only in the `free` parameters."""
        groups = defaultdict(list)
        for position in positions:
            fixed = [item for item in grid[position].items() if item[0] not in free]
            groups[frozenset((name, _identity(value)) for name, value in fixed)].append(position)
        return list(groups.values())

    found = []
    for family in alike(range(len(grid)), "lmd", "class_weight", "p"):
        by_p = alike(family, "lmd", "class_weight")  # other weights move a fit less than another p
        found.append([path(members) for same_p in by_p for members in alike(same_p, "lmd")])
    return found


def _identity(value: Any) -> Any:
    """Return a key for a parameter's value, which may be a dict."""
    return value if isinstance(value, str | Real) else id(value)


def precedence(params: Params) -> tuple[float, str]:
    """Order tied candidates: by falling `lmd`, and then by anything but their place in the grid."""
    candidate = MSVMClassifier(**params)
    return -candidate.lmd, repr(sorted(vars(candidate).items()))


def _parts(param_grid: Any) -> Any:
    """Return a preset's name, a dict or a list of dicts as a list of dicts."""
    if isinstance(param_grid, str):
        return preset(param_grid)
    return [param_grid] if isinstance(param_grid, Mapping) else param_grid


def _refuse_idle(name: str, kernels: tuple[str, ...], grid: list[Params]) -> None:
    """Refuse a kernel's parameter that no candidate reads, whose best value would mean nothing."""
    if not grid or any(params.get("kernel") in kernels for params in grid):
        return
    varied = any(params[name] != grid[0][name] for params in grid)
    kernel_forgotten = not any("kernel" in params for params in grid)
    if varied or kernel_forgotten:
        raise ValueError(
            f"param_grid has {name}, but no kernel that uses it (the default kernel is 'linear'). "
            f"Add 'kernel': [{kernels[0]!r}] to the grid, or drop {name}"
        )
