"""Evidence against single devices, from how each update of a round compares with the others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..quantization import Layout, length
from .aggregation import Accumulator, Aggregate, State
from .contribution import Contribution
from .sketch import direction_of

GROUP = 128  # a larger cohort is compared in groups as it arrives, so that memory stays flat
LEAST_GROUP = 5


@dataclass(frozen=True)
class Finding:
    change: float  # to the device's score
    reason: str = ""
    ceiling: float = 1.0  # past which this kind of evidence raises no score

    def applied_to(self, score: float) -> float:
        return max(min(score + self.change, max(self.ceiling, score)), 0.0)


@dataclass(frozen=True)
class Glance:
    """What is kept of one update."""

    length: float
    rows: float  # that it says it trained on
    examples: float  # that it says it has
    direction: np.ndarray


class Screening:
    """Passes everything on to `inner` as it is. Updates that workers have added up are not seen."""

    def __init__(
        self, inner: Accumulator, layout: Layout, tell: Callable[[dict[str, Finding]], None]
    ) -> None:
        self._inner, self._size, self._tell, self.streams = inner, layout.size, tell, inner.streams
        self._glances: list[tuple[str, Glance]] = []
        self._findings: dict[str, Finding] = {}

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self._inner.accumulate(name, contribution)
        if (update := contribution.update) is None:
            return
        dense = update.values if isinstance(update.indices, slice) else update.to_dense(self._size)
        rows = min(max(float(contribution.sums[1]), 1), 1e15)
        self._glances.append((name, Glance(length(dense), rows, contribution.weight, direction_of(dense))))
        if len(self._glances) == 2 * GROUP:
            self._judge(GROUP)

    def partial(self) -> State:
        return self._inner.partial()

    def merge(self, partial: State) -> None:
        self._inner.merge(partial)

    def report(self) -> Aggregate:
        self._judge(len(self._glances))
        self._tell(self._findings)
        return self._inner.report()

    def _judge(self, count: int) -> None:
        group, self._glances = dict(sorted(self._glances[:count])), self._glances[count:]
        if len(group) >= LEAST_GROUP:
            self._findings |= zip(group, findings(list(group.values())), strict=True)


def findings(glances: list[Glance]) -> list[Finding]:
    lengths = np.array([glance.length for glance in glances])
    return [
        Finding(0.34, "its updates are far longer than the others'") if long else Finding(-0.1)
        for long in lengths > 6 * np.median(lengths)
    ]
