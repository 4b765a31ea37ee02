"""Plots. Each takes a module's result or a fitted estimator, and returns the Axes."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import ArrayLike, NDArray

from crda_numba import CRDA0Result, CRDAResult
from msvm_numba import MSVMFit, SimplexGen

__all__ = ["convergence", "cv_error", "simplex", "top_features"]

# From Okabe and Ito's colour-blind-safe palette. Shapes and dashes repeat what the colours say.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^D"
_DASHES = ["-", "--", "-.", ":"]


def simplex(fit: Any, X: Any, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw samples in the simplex space, with the decision regions and the support vectors.

    Parameters
    ----------
    fit : MSVMFit, MSVMClassifier or MSVMClassifierCV
        A model of two or three classes. More need over two dimensions, and raise ValueError.
    X, y : array_like
        Samples x features, and labels. Those with a margin below 1, whatever their weight,
        are drawn filled, as support vectors.
    ax : Axes, optional
    """
    classes, y = _result(fit, MSVMFit).classes, np.asarray(y).ravel()
    if classes.size > 3:
        raise ValueError(f"simplex draws two or three classes, but the fit has {classes.size}")
    scores, own = fit.decision_function(X), y[:, None] == classes
    scores = np.outer(scores, [-0.5, 0.5]) if scores.ndim == 1 else scores
    if own.shape != scores.shape or not own.any(axis=1).all():
        raise ValueError(
            f"y must hold one of the labels {classes} for each of {len(scores)} samples"
        )
    support = ((scores[own][:, None] - scores < 1) & ~own).any(axis=1)
    vertices = SimplexGen(classes.size)
    points, ax = scores @ (2 * vertices), _axes(ax)
    if classes.size == 2:  # the space is a line, so spread the samples out by their position
        points = np.c_[points, np.arange(y.size)]
        vertices = np.c_[vertices, [(y.size - 1) / 2] * 2]
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    else:
        ax.set_aspect("equal")

    handles: list[Any] = []
    for members, colour, marker in zip(own.T, _COLOURS, _MARKERS, strict=False):
        style: dict[str, Any] = {"marker": marker, "s": 22, "edgecolors": colour, "linewidths": 0.8}
        handles.append(ax.scatter(*points[members & ~support].T, facecolors="white", **style))
        ax.scatter(*points[members & support].T, facecolors=colour, **style)
    handles.append(ax.scatter([], [], s=22, c="0.35"))
    handles += ax.plot(*vertices[[*range(classes.size), 0]].T, "k+-", linewidth=0.8)
    _shade_regions(ax, vertices)
    ax.set_xlabel("Simplex coordinate 1")
    ax.set_ylabel("Simplex coordinate 2" if classes.size == 3 else "Sample")
    labels = [*classes, "filled: support vector", "simplex"]
    _legend(ax, handles, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _shade_regions(ax: Axes, vertices: NDArray[Any]) -> None:
    """Tint the places nearest to each vertex, out to the edges of the view."""
    view = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
    far, middle = 10 * np.abs(list(view.values())).max(), vertices.mean(axis=0)
    for k, colour in enumerate(_COLOURS[: len(vertices)]):
        outward = vertices[k] - middle
        # A boundary runs from the middle, away from the third vertex or else across the line.
        sides = middle - np.delete(vertices, k, 0) if len(vertices) == 3 else np.c_[[0, 0], [1, -1]]
        corners = middle + far * np.array([[0, 0], sides[0], 2 * outward, sides[1]])
        ax.fill(*corners.T, facecolor=(colour, 0.1), edgecolor="0.5", linewidth=0.6, zorder=0)
    ax.set(**view)


def convergence(*fits: Any, labels: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw the loss at each iteration of one or more fits.

    Parameters
    ----------
    *fits : MSVMFit, MSVMClassifier or MSVMClassifierCV
    labels : sequence of str, optional
        One per fit, for the legend.
    ax : Axes, optional
    """
    histories = [_result(fit, MSVMFit).history for fit in fits]
    labels = [f"fit {k + 1}" for k in range(len(fits))] if labels is None else labels
    if not fits or len(labels) != len(fits):
        raise ValueError(
            f"Pass at least one fit, and a label each; got {len(fits)} and {len(labels)}"
        )
    ax, handles = _axes(ax), []
    for history, colour, dash in zip(histories, cycle(_COLOURS), cycle(_DASHES)):
        handles += ax.plot(history, color=colour, linestyle=dash, marker="o", markevery=[-1])
    if max(map(len, histories)) > 50:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=0)
        ax.xaxis.set_major_formatter("{x:g}")
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Iteration", ylabel="Loss", yscale="log")
    _legend(ax, handles, labels, loc="upper right")
    return ax


def cv_error(result: Any, *, ax: Axes | None = None) -> Axes:
    """Draw CRDA's cross-validated error against K for each selector, and mark the choice.

    Parameters
    ----------
    result : CRDAResult or CRDAClassifier
    ax : Axes, optional
    """
    result = _result(result, CRDAResult)
    if result.cverr is None:
        raise ValueError("There was no search, since one K and one q were given; pass several")
    ax, handles = _axes(ax), []
    for errors, colour, marker, dash in zip(
        result.cverr.T, _COLOURS, _MARKERS, _DASHES, strict=False
    ):
        handles += ax.plot(result.kgrid, errors, color=colour, marker=marker, ms=4, linestyle=dash)
    least = result.cverr[result.kgrid == result.K, result.selectors.index(result.q)]
    handles += ax.plot(result.K, least, "ko", markersize=13, fillstyle="none")
    ax.set(xlabel="Features kept, K", ylabel="Cross-validated error rate", xscale="log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(LogFormatter())
    labels = [f"q = {q}" for q in result.selectors] + [f"chosen: K = {result.K}, q = {result.q}"]
    _legend(ax, handles, labels)
    return ax


def top_features(
    result: Any, names: ArrayLike | None = None, *, count: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw the coefficients of CRDA's best features for each class, best at the top.

    Parameters
    ----------
    result : CRDAResult, CRDA0Result or CRDAClassifier
    names : array_like, optional
        The names of all features. By default those of the training data, or 0-based positions.
    count : int
        The most features to draw.
    ax : Axes, optional
    """
    model, result = result, _result(result, CRDA0Result)
    names = getattr(model, "_columns", result.feature_names) if names is None else names
    labels = np.arange(len(result.B)) if names is None else np.asarray(names).ravel()
    if labels.size != len(result.B):
        raise ValueError(f"names has {labels.size} entries, but there are {len(result.B)} features")
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    top, ax = result.features[:count], _axes(ax)
    limit = np.abs(result.B[top]).max()
    image = ax.imshow(result.B[top], cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="Coefficient")
    ax.set_yticks(range(top.size), [str(name) for name in labels[top]])
    crowded = sum(len(str(name)) + 2 for name in result.classes) > 40
    slant: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    )
    ax.set_xticks(range(result.classes.size), [str(name) for name in result.classes], **slant)
    _as_typed(ax.get_xticklabels() + ax.get_yticklabels())
    ax.set(xlabel="Class", ylabel="Feature")
    return ax


def _result(model: Any, kind: type) -> Any:
    """Return the module's result inside an estimator, or the result itself."""
    result = getattr(getattr(model, "best_estimator_", model), "result_", model)
    if not isinstance(result, kind):
        raise TypeError(
            f"Expected {kind.__name__} or its fitted estimator, not {type(model).__name__}"
        )
    return result


def _axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _as_typed(texts: Sequence[Text]) -> None:
    for text in texts:
        text.set(parse_math=False, usetex=False)


def _legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], **place: Any) -> None:
    # Matplotlib drops labels that start with "_", so they go in afterwards.
    texts = ax.legend(handles, [" "] * len(handles), frameon=False, **place).get_texts()
    for text, label in zip(texts, labels, strict=True):
        text.set_text(str(label))
    _as_typed(texts)
