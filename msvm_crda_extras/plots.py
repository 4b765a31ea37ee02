"""Plots. Each takes a module's result or a fitted estimator, and returns the Axes.

The estimator may be the last step of a pipeline, or the best of a search.
"""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, MaxNLocator
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binomtest

from crda_numba import CRDA0Result, CRDAResult
from msvm_numba import MSVMFit, SimplexGen

__all__ = ["convergence", "cv_error", "reliability", "simplex", "top_features"]

# From Okabe and Ito's colour-blind-safe palette. Shapes and dashes repeat what the colours say.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_MARKERS = "os^D"
_DASHES = ["-", "--", "-.", ":"]
_LONG_HISTORY = 50  # iterations, beyond which their axis is logarithmic too
_CROWDED = 40  # characters of class names that fit side by side
_SELECTOR_SHIFT = 1.03  # the factor between the selectors' error bars, so that none hides another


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
    """Draw how far each iteration's loss is above the least loss that any of the fits reached.

    The scale is logarithmic, so a fit that reaches that loss drops out of the bottom.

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
    least = min(history.min() for history in histories)
    gaps = [history - least for history in histories]
    for gap, colour, dash in zip(gaps, cycle(_COLOURS), cycle(_DASHES)):
        handles += ax.plot(gap, color=colour, linestyle=dash, marker="o", markevery=[-1])
    if not any(gap.any() for gap in gaps):  # a logarithmic axis has nothing to take its range from
        ax.set_ylim(np.finfo(float).eps, 1)
    if max(map(len, histories)) > _LONG_HISTORY:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
        ax.set_xlim(left=0)
        ax.xaxis.set_major_formatter("{x:g}")
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="Iteration", ylabel="Loss above the least", yscale="log")
    _legend(ax, handles, labels)
    return ax


def cv_error(result: Any, *, ax: Axes | None = None) -> Axes:
    """Draw CRDA's cross-validated error against K for each selector, and mark the choice.

    The bars span one standard error each way.

    Parameters
    ----------
    result : CRDAResult or CRDAClassifier
    ax : Axes, optional
    """
    result = _result(result, CRDAResult)
    if result.cverr is None:
        raise ValueError("There was no search, since no folds could be fitted; use more samples")
    ax, handles = _axes(ax), []
    for column, errors in enumerate(result.cverr.T):
        style: dict[str, Any] = {"marker": _MARKERS[column], "linestyle": _DASHES[column], "ms": 4}
        handles += ax.plot(result.kgrid, errors, color=_COLOURS[column], **style)
        if result.cvse is not None:
            places = result.kgrid * _SELECTOR_SHIFT ** (column - (len(result.selectors) - 1) / 2)
            bars = errors - result.cvse[:, column], errors + result.cvse[:, column]
            ax.vlines(places, *bars, color=_COLOURS[column], linewidth=0.8, alpha=0.6)
    least = result.cverr[result.kgrid == result.K, result.selectors.index(result.q)]
    handles += ax.plot(result.K, least, "ko", markersize=13, fillstyle="none")
    ax.set(xlabel="Features kept, K", ylabel="Cross-validated error rate", xscale="log")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter(LogFormatter())
    labels = [f"q = {q}" for q in result.selectors] + [f"chosen: K = {result.K}, q = {result.q}"]
    if result.selection == "backward":  # which has no selector
        labels = [*["error rate"] * len(result.selectors), f"chosen: K = {result.K}"]
    _legend(ax, handles, labels)
    return ax


def top_features(
    result: Any, names: ArrayLike | None = None, *, count: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw in which classes each of the best features is high or low, best at the top.

    For CRDA the colours are the result's `differences`. A result that has none shows its class
    means, centred and stretched to the same range for each feature. For linear GenSVM they are
    the class scores' coefficients, and the best features are those whose coefficients differ most
    between classes, so the features should be on one scale.

    Parameters
    ----------
    result : CRDAResult, CRDA0Result, MSVMFit or a fitted estimator
    names : array_like, optional
        The names of all features. By default those that the classifier was given, or that
        a pipeline's earlier steps give, or else 0-based positions.
    count : int
        The most features to draw.
    ax : Axes, optional
    """
    model, result = result, _result(result, CRDA0Result, MSVMFit)
    if getattr(_unwrapped(model)[0], "kernel", "linear") != "linear":
        raise ValueError("top_features needs kernel='linear'; no other has a weight per feature")
    names = _feature_names(model, result) if names is None else names
    size = len(result.W if isinstance(result, MSVMFit) else result.B)
    labels = np.arange(size) if names is None else np.asarray(names).ravel()
    if labels.size != size:
        raise ValueError(f"names has {labels.size} entries, but there are {size} features")
    if count < 1:
        raise ValueError(f"count must be at least 1, not {count}")
    top, levels, meaning = _levels(result, count)
    ax = _axes(ax)
    limit = np.abs(levels).max()
    image = ax.imshow(levels, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=meaning)
    ax.set_yticks(range(top.size), [str(name) for name in labels[top]])
    crowded = sum(len(str(name)) + 2 for name in result.classes) > _CROWDED
    slant: dict[str, Any] = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    )
    ax.set_xticks(range(result.classes.size), [str(name) for name in result.classes], **slant)
    _as_typed(ax.get_xticklabels() + ax.get_yticklabels())
    ax.set(xlabel="Class", ylabel="Feature")
    return ax


def _levels(result: Any, count: int) -> tuple[NDArray[Any], NDArray[Any], str]:
    """Return the best features, their level in each class, and what the levels are."""
    if isinstance(result, MSVMFit):
        coefficients = result.W @ SimplexGen(result.classes.size).T
        top = np.argsort(-np.ptp(coefficients, axis=1), kind="stable")[:count]
        return top, coefficients[top], "Coefficient in the class's score"
    top = result.features[:count]
    if result.differences is not None:
        return top, result.differences[:count], "Class mean less overall mean (SD)"
    levels = result.M[top] - result.M[top].mean(axis=1, keepdims=True)
    levels /= np.abs(levels).max(axis=1, keepdims=True).clip(np.finfo(float).tiny)
    return top, levels, "Class mean, from low to high"


def reliability(model: Any, X: Any, y: ArrayLike, *, bins: int = 5, ax: Axes | None = None) -> Axes:
    """Draw how often the predicted label is right, against the probability that it was given.

    Honest probabilities lie on the diagonal. The bars are Wilson's 95% intervals.

    Parameters
    ----------
    model : CRDAResult, CRDA0Result or a fitted estimator
        GenSVM's must have ``probability=True``.
    X, y : array_like
        Samples that the model was not fitted to, laid out as its `predict_proba` takes them,
        and their labels.
    bins : int
        The number of points. Each stands for about equally many samples.
    ax : Axes, optional
    """
    classes, y = _result(model, CRDA0Result, MSVMFit).classes, np.asarray(y).ravel()
    if not hasattr(model, "predict_proba"):
        raise TypeError("reliability needs probabilities; fit MSVMClassifier(probability=True)")
    if bins < 1:
        raise ValueError(f"bins must be at least 1, not {bins}")
    probabilities = model.predict_proba(X)
    if not y.size or y.size != len(probabilities) or not np.isin(y, classes).all():
        raise ValueError(
            f"y must hold one of the labels {classes} for each of {len(probabilities)} samples"
        )
    claimed = probabilities.max(axis=1)
    right = classes[probabilities.argmax(axis=1)] == y
    edges = np.quantile(claimed, np.arange(1, bins) / bins)
    _, members, counts = np.unique(
        edges.searchsorted(claimed), return_inverse=True, return_counts=True
    )
    means = np.bincount(members, claimed) / counts
    hits = np.bincount(members[right], minlength=counts.size)
    intervals = [
        binomtest(k, n).proportion_ci(method="wilson") for k, n in zip(hits, counts, strict=True)
    ]
    ax = _axes(ax)
    handles = ax.plot(means, hits / counts, "o-", color=_COLOURS[0])
    ax.vlines(means, *np.transpose(intervals), color=_COLOURS[0], linewidth=0.8)
    handles += ax.plot([1 / classes.size, 1], [1 / classes.size, 1], ":", color="0.4")
    ax.set(
        xlabel="Probability of the predicted label", ylabel="Share of those labels that is right"
    )
    _legend(ax, handles, [f"{y.size} samples", "perfect calibration"], loc="lower right")
    return ax


def _unwrapped(model: Any) -> tuple[Any, list[Any]]:
    """Return what is inside any searches and pipelines, and the steps that come before it."""
    earlier = []
    while True:
        if hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        elif hasattr(model, "steps"):
            earlier += [step for _, step in model.steps[:-1] if step not in (None, "passthrough")]
            model = model.steps[-1][1]
        else:
            return model, earlier


def _feature_names(model: Any, result: Any) -> Any:
    """Return the names of the features that reach the classifier, or None."""
    if result.feature_names is not None:
        return result.feature_names
    estimator, earlier = _unwrapped(model)
    if getattr(estimator, "_columns", None) is not None:
        return estimator._columns
    if not earlier or not all(hasattr(step, "get_feature_names_out") for step in earlier):
        return None
    names = getattr(earlier[0], "feature_names_in_", None)
    for step in earlier:
        names = step.get_feature_names_out(names)
    return names


def _result(model: Any, *kinds: type) -> Any:
    """Return the module's result inside an estimator, or the result itself."""
    estimator, _ = _unwrapped(model)
    result = getattr(estimator, "result_", estimator)
    if not isinstance(result, kinds):
        expected = ", ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"Expected {expected} or its fitted estimator, not {type(model).__name__}")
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
