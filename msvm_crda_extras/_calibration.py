"""Probabilities from class scores: ``softmax(scores / T)``, with T fitted on held-out scores."""

from collections.abc import Iterator

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp, softmax

from ._common import Array

_FOLDS = 5
_TEMPERATURES = (1e-3, 1e3)  # the least and the most, in standard deviations of the scores


def splits(positions: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the training and the held-out rows of stratified folds, for each sample's class.

    A class's only sample is never held out, so each training part has every class.
    """
    order = np.lexsort([np.random.default_rng(0).permutation(positions.size), positions])
    order = order[np.bincount(positions)[positions[order]] > 1]
    for fold in range(min(_FOLDS, order.size)):
        held_out = order[fold::_FOLDS]
        yield np.delete(np.arange(positions.size), held_out), held_out


def temperature(scores: Array, positions: Array, weights: Array) -> float:
    """Return the T of least weighted log loss, for held-out scores and each sample's class."""
    if not weights.any() or not (spread := float(scores.std())):
        return 1.0
    # n samples without an error leave this chance of one (Jeffreys' prior), which keeps T above 0.
    doubt = 0.5 / (np.count_nonzero(weights) + 1)
    own = scores[np.arange(positions.size), positions]
    others = (scores.sum(axis=1) - own) / (scores.shape[1] - 1)
    expected = (1 - doubt) * own + doubt * others

    def log_loss(log_T: float) -> float:
        T = np.exp(log_T)
        return np.average(logsumexp(scores / T, axis=1) - expected / T, weights=weights)

    with np.errstate(under="ignore"):
        found = minimize_scalar(log_loss, bounds=np.log(_TEMPERATURES) + np.log(spread))
    return float(np.exp(found.x))


def probabilities(scores: Array, T: float) -> Array:
    """Return each sample's probability of each class."""
    with np.errstate(under="ignore"):
        return softmax(scores / T, axis=1)
