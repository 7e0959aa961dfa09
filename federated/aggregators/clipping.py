"""Bounds on any one device's influence, set by what the typical device does.

A device's pull on the model is its weight times the L2 norm of its update. Its weight and pull are each
capped at a multiple of the cohort's median, which a minority cannot move. The caps come from the previous
round, so that updates are added as they arrive; only the first round holds them until it closes.
With error feedback the device clips too, in `Upload.clipped`. Private sums clip in `federated/private/`.
"""

import statistics
from dataclasses import dataclass, replace

import numpy as np

from ...quantization import Layout, RoundInfo, l2_norm, steps
from ..aggregation import Accumulator, Aggregate, Aggregator, State
from ..contribution import Contribution
from ..upload import Upload

Caps = tuple[float, float, float]  # of the weight, and of the pull on trainable weights and on state

_RAW_SHARE = 2 / 3  # an update's norm over that of what is sent, which includes a residual


@dataclass(frozen=True)
class Clipped:
    """An aggregator that clips each update's weight and weighted L2 norm to a `multiple` of the median."""

    inner: Aggregator
    multiple: float = 3.0

    def upload(self, state: State, layout: Layout, pace: RoundInfo) -> Upload:
        upload = self.inner.upload(state.get("inner", {}), layout, pace)
        if not (caps := state.get("caps")):
            return upload
        weight, pull = steps.nearest_codes(np.array([caps[0], _RAW_SHARE * caps[1]])).tolist()
        return Upload(upload.codec, (weight, pull))

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return _Clipping(self.inner.zero(state.get("inner", {}), layout), state.get("caps"), self.multiple)


class _Clipping:
    def __init__(self, inner: Accumulator, caps: Caps | None, multiple: float) -> None:
        self._inner, self._caps, self._multiple = inner, caps, multiple
        self._sizes: dict[str, tuple[float, float, float]] = {}  # each device's weight and two lengths
        self._held: dict[str, Contribution] = {}
        self._clipped: list[str] = []
        self.streams = caps is not None and inner.streams

    def accumulate(self, name: str, contribution: Contribution) -> None:
        assert contribution.update is not None and contribution.state_update is not None
        self._sizes[name] = (
            contribution.weight,
            l2_norm(contribution.update.values),
            l2_norm(contribution.state_update),
        )
        if self._caps is None:
            self._held[name] = contribution
        else:
            self._pass_on(name, contribution, self._caps)

    def partial(self) -> State:
        assert self.streams
        return {"inner": self._inner.partial(), "sizes": self._sizes, "clipped": self._clipped}

    def merge(self, partial: State) -> None:
        self._inner.merge(partial["inner"])
        self._sizes |= partial["sizes"]
        self._clipped += partial["clipped"]

    def report(self) -> Aggregate:
        caps = self._caps_of_cohort()
        for name, contribution in self._held.items():
            self._pass_on(name, contribution, caps)
        self._held = {}
        aggregate = self._inner.report()
        # After a round in which nothing moved there is no scale to go by, so the next is held again.
        state = {"inner": aggregate.state, "caps": caps if caps[1] > 0 else None}
        return replace(
            aggregate, state=state, measurements=aggregate.measurements | {"clipped": sorted(self._clipped)}
        )

    def _caps_of_cohort(self) -> Caps:
        sizes = self._sizes.values()
        weight_cap = self._multiple * statistics.median_low(weight for weight, _, _ in sizes)
        pulls = [(min(weight, weight_cap) * a, min(weight, weight_cap) * b) for weight, a, b in sizes]
        on_weights, on_state = (
            self._multiple * statistics.median_low(side) for side in zip(*pulls, strict=True)
        )
        return weight_cap, on_weights, on_state

    def _pass_on(self, name: str, contribution: Contribution, caps: Caps) -> None:
        assert contribution.update is not None and contribution.state_update is not None
        claimed, *lengths = self._sizes[name]
        weight = min(claimed, caps[0])
        on_weights, on_state = (
            cap / (weight * size) if weight * size > cap else 1.0
            for cap, size in zip(caps[1:], lengths, strict=True)
        )
        if weight < claimed or min(on_weights, on_state) < 1:
            self._clipped.append(name)
            update = contribution.update.scaled(on_weights)
            state_update = contribution.state_update.astype(np.float64) * on_state
            contribution = replace(contribution, weight=weight, update=update, state_update=state_update)
        self._inner.accumulate(name, contribution)
