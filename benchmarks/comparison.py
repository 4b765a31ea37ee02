"""Table cells that set us beside a peer, and the row that gives their mean and worst case."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.measure import mean, row, times


@dataclass
class Pair:
    """Our figure and the peer's."""

    ours: float
    theirs: float

    @staticmethod
    def summary(ours: Any, theirs: Any) -> str:
        """Give the mean and the worst case of a column."""
        raise NotImplementedError


class Speed(Pair):
    """Two times, shown as how many times faster we are."""

    def __str__(self) -> str:
        return times(self.theirs / self.ours)

    @staticmethod
    def summary(ours: Any, theirs: Any) -> str:
        return f"{times(mean(theirs / ours))}; {times(min(theirs / ours))}"


class Accuracy(Pair):
    """Two accuracies, summarised as our lead in points."""

    def __str__(self) -> str:
        return f"{self.ours:.1%} / {self.theirs:.1%}"

    @staticmethod
    def summary(ours: Any, theirs: Any) -> str:
        lead = 100 * (ours - theirs)
        return f"{lead.mean():+.1f}; {lead.min():+.1f}"


class Loss(Pair):
    """Two losses, summarised as our relative excess."""

    def __str__(self) -> str:
        return f"{self.ours:.3f} / {self.theirs:.3f}"

    @staticmethod
    def summary(ours: Any, theirs: Any) -> str:
        return f"{mean(ours / theirs) - 1:+.1%}; {max(ours / theirs) - 1:+.1%}"


def summarised(label: str, rows: Iterable[Sequence[object]]) -> None:
    """Print rows as they come, and then the summary of each column of pairs."""

    def summary(column: Sequence[Any]) -> str:
        if not isinstance(column[0], Pair):
            return ""
        ours, theirs = np.transpose([(pair.ours, pair.theirs) for pair in column])
        return f"**{column[0].summary(ours, theirs)}**"

    printed = []
    for cells in rows:
        row(*cells)
        printed.append(cells[1:])
    row(f"**{label}: mean; worst**", *map(summary, zip(*printed, strict=True)))
