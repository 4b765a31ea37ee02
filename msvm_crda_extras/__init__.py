"""scikit-learn estimators and plots for `msvm_numba` and `crda_numba`.

The estimators need the extra ``[sklearn]`` and `plots` needs ``[plots]``. Each name is
imported on first use, so either works without the other.
"""

from importlib import import_module
from typing import Any

__all__ = ["PRESETS", "CRDAClassifier", "MSVMClassifier", "MSVMClassifierCV", "plots", "preset"]

_MODULES = {
    "CRDAClassifier": "_crda",
    "MSVMClassifier": "_msvm",
    "MSVMClassifierCV": "_search",
    "PRESETS": "_grids",
    "preset": "_grids",
}


def __dir__() -> list[str]:
    return list(__all__)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(f".{_MODULES.get(name, name)}", __name__)
    except ModuleNotFoundError as error:
        extra, package = ("plots", "matplotlib") if name == "plots" else ("sklearn", "scikit-learn")
        raise ImportError(
            f"{name} needs {package} and the rest of the extra [{extra}] ({error}). "
            f'In a clone of msvm-crda, run: pip install ".[{extra}]"'
        ) from error
    return module if name == "plots" else getattr(module, name)
