"""Aggregators: the only way by which values placed at the clients reach the server."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ..quantization import Float32Codec, Layout, RoundInfo, UpdateCodec
from .contribution import Contribution
from .fixed_point import ExactSum, VectorSum
from .upload import Upload

State = dict[str, Any]  # numbers, text and arrays, so that it fits a checkpoint


@dataclass(frozen=True)
class Aggregate:
    """A round's results combined: their total weight, their summed statistics and the mean update."""

    weight: float
    sums: np.ndarray
    update: np.ndarray | None  # the weighted mean, for all weights
    state: State = field(default_factory=dict)  # the aggregator's, for its next round
    measurements: dict[str, Any] = field(default_factory=dict)
    examples: float = 1.0  # that devices claimed, whatever weight they were given


class Accumulator(Protocol):
    """The server half of an aggregator: it takes one round's contributions, and reports their aggregate."""

    @property
    def streams(self) -> bool:
        """Whether its memory stays flat as contributions come. Only then has it a `partial`."""
        ...

    def accumulate(self, name: str, contribution: Contribution) -> None: ...

    def partial(self) -> State:
        """All that it has added up, as data that can go to another host."""
        ...

    def merge(self, partial: State) -> None: ...

    def report(self) -> Aggregate: ...


class Aggregator(Protocol):
    """A rule for combining devices' results, with a half for the device and a half for the server."""

    def upload(self, state: State, layout: Layout, pace: RoundInfo) -> Upload:
        """The device half: how an update is to be prepared and coded."""
        ...

    def zero(self, state: State, layout: Layout) -> Accumulator:
        """The server half. The state is empty at first."""
        ...


class WeightedMean:
    """FedAvg's aggregator: it averages updates by their weights, and adds up the sums."""

    def upload(self, state: State, layout: Layout, pace: RoundInfo) -> Upload:
        return Upload(Float32Codec())

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return _Totals(layout)


class _Totals:
    streams = True

    def __init__(self, layout: Layout) -> None:
        self._sums = ExactSum()  # the weight and the examples come first
        self._update = VectorSum(layout.size)
        self._state_update = ExactSum()
        self._has_update = False

    def accumulate(self, name: str, contribution: Contribution) -> None:
        weight = contribution.weight
        self._sums.add(np.append([weight, contribution.examples or weight], contribution.sums))
        if contribution.update is not None and contribution.state_update is not None:
            self._has_update = True
            self._update.add(contribution.update, weight)
            self._state_update.add(contribution.state_update.astype(np.float64) * weight)

    def partial(self) -> State:
        sums = {"sums": self._sums, "update": self._update, "state": self._state_update}
        return {name: total.partial() for name, total in sums.items()} | {"has_update": self._has_update}

    def merge(self, partial: State) -> None:
        self._sums.merge(partial["sums"])
        self._update.merge(partial["update"])
        self._state_update.merge(partial["state"])
        self._has_update |= partial["has_update"]

    def report(self) -> Aggregate:
        totals = self._sums.total()
        weight = float(totals[0])
        if not self._has_update:
            return Aggregate(weight, totals[2:], None, examples=float(totals[1]))
        with np.errstate(over="ignore"):
            update = (np.append(self._update.total(), self._state_update.total()) / weight).astype(np.float32)
        return Aggregate(weight, totals[2:], update, examples=float(totals[1]))


@dataclass(frozen=True)
class Compressed:
    """An aggregator that has `inner`'s updates coded, by the codec that `choose` gives for each round."""

    inner: Aggregator
    choose: Callable[[Layout, RoundInfo], UpdateCodec]

    def upload(self, state: State, layout: Layout, pace: RoundInfo) -> Upload:
        upload, codec = self.inner.upload(state, layout, pace), self.choose(layout, pace)
        # Without error feedback, clipping on the server alone gives the same result.
        return Upload(codec, upload.caps if codec.carries_error else None)

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return self.inner.zero(state, layout)
