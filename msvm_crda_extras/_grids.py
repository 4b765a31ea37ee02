"""The grids of `MSVMClassifierCV`: its presets, and a grid's candidates."""

from collections.abc import Mapping
from typing import Any

from sklearn.model_selection import ParameterGrid

from ._kernels import READ_BY

type Params = dict[str, Any]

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
    "rbf": {
        "kernel": ["rbf"],
        "gamma_factor": [0.25, 1.0, 4.0],
        "lmd": [1e-6, 1e-5, 1e-4, 1e-3, 1e-2],
    },
}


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
    """List the parameters of each candidate, in `GridSearchCV`'s order.

    A grid, or a part of one, that has no `lmd` gets the default path.
    """
    grid = list(ParameterGrid([{**PRESETS["path"], **part} for part in _parts(param_grid)]))
    if not grid:
        raise ValueError("param_grid is empty")
    for name, kernels in READ_BY.items():
        _refuse_idle(name, kernels, [params for params in grid if name in params])
    return grid


def choices(param_grid: Any, name: str, default: Any) -> list[Any]:
    """List the values that the candidates have for one parameter."""
    return [value for part in _parts(param_grid) for value in part.get(name, [default])]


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
