"""Agnostic federated learning (Mohri et al. 2019): minimise the loss of the worst mixture of groups.

The server keeps a weight for each group, raises it by exponentiated gradient ascent where the loss is high,
and gives each group that share of the mean update, however few its examples.
"""

import fnmatch
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...quantization import Layout, RoundInfo
from ..aggregation import Accumulator, Aggregate, Aggregator, State
from ..contribution import Contribution
from ..upload import Upload

MAX_LOG_RATIO = 4.0  # between the highest and the lowest weight, so that no group is ever ignored
MAX_REPORTED = 32


@dataclass(frozen=True)
class Agnostic:
    """An aggregator that gives more weight to the groups of devices whose loss is high."""

    inner: Aggregator
    # Patterns of device names. A device that none matches is its own group.
    groups: Mapping[str, Sequence[str]]
    rate: float = 0.1

    def group_of(self, name: str) -> str:
        matching = (
            g for g, patterns in self.groups.items() if any(fnmatch.fnmatchcase(name, p) for p in patterns)
        )
        return next(matching, name)

    def upload(self, state: State, layout: Layout, pace: RoundInfo) -> Upload:
        return self.inner.upload(state.get("inner", {}), layout, pace)

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return _Mixture(self, state, self.inner.zero(state.get("inner", {}), layout))


class _Mixture:
    def __init__(self, settings: Agnostic, state: State, inner: Accumulator) -> None:
        self._settings, self._inner, self.streams = settings, inner, inner.streams
        self._logs: dict[str, float] = state.get("logs", {})
        self._examples: dict[str, float] = state.get("examples", {})  # a group's usual ones in a round
        self._seen: dict[str, tuple[float, float]] = {}  # by device: its examples and its loss

    def accumulate(self, name: str, contribution: Contribution) -> None:
        group, (loss_sum, rows) = self._settings.group_of(name), contribution.sums[:2].tolist()
        self._seen[name] = contribution.weight, min(max(loss_sum / max(rows, 1), 0), 1e30)
        share = contribution.weight / self._examples.get(group, contribution.weight)
        self._inner.accumulate(name, replace(contribution, weight=share * math.exp(self._logs.get(group, 0))))

    def partial(self) -> State:
        return {"inner": self._inner.partial(), "seen": self._seen}

    def merge(self, partial: State) -> None:
        self._inner.merge(partial["inner"])
        self._seen |= partial["seen"]

    def report(self) -> Aggregate:
        members = defaultdict[str, list[tuple[float, float]]](list)
        for name, seen in sorted(self._seen.items()):
            members[self._settings.group_of(name)].append(seen)
        losses = {
            g: float(np.average([loss for _, loss in m], weights=[n for n, _ in m]))
            for g, m in members.items()
        }
        logs, examples = dict(self._logs), dict(self._examples)
        # Relative to the mixture's loss, so that the rate suits any loss and absent groups keep their place.
        mixed = (
            float(np.average(list(losses.values()), weights=[math.exp(logs.get(g, 0)) for g in losses])) or 1
        )
        for group, loss in losses.items():
            rise = self._settings.rate * min(loss / mixed - 1, 1)
            logs[group] = min(max(logs.get(group, 0) + rise, -MAX_LOG_RATIO / 2), MAX_LOG_RATIO / 2)
            now = sum(n for n, _ in members[group])
            examples[group] = 0.9 * examples.get(group, now) + 0.1 * now
        total, aggregate = sum(map(math.exp, logs.values())), self._inner.report()
        heaviest = sorted(logs, key=logs.__getitem__, reverse=True)[:MAX_REPORTED]
        mixture = {group: math.exp(logs[group]) / total for group in heaviest}
        state = {"inner": aggregate.state, "logs": logs, "examples": examples}
        return replace(aggregate, state=state, measurements=aggregate.measurements | {"mixture": mixture})
