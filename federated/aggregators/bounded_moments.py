"""The fleet's feature sums, bounded so that a few devices cannot flatten every feature for all the others.

The sums are exact unless a device claims more rows than all the rest, or most of a feature's spread.
"""

from dataclasses import dataclass

import numpy as np

from ...models.data import moments_size
from ...models.examples import Signature
from ...quantization import Layout
from ..aggregation import Accumulator, Aggregate, State, WeightedMean
from ..clustering import SumsByDevice
from ..contribution import Contribution
from .robust import liars_among

LEAST_DEVICES = 8  # among fewer, one may well hold most of the data
MAX_SPREAD = 3.0  # a device's sum of squared deviations, in those of the rest together


@dataclass(frozen=True)
class BoundedMoments(WeightedMean):
    """An aggregator of feature sums that limits any few devices' share of the rows and the variance."""

    signature: Signature
    share: float = 0.0  # of the devices that may lie; one always may

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return _Moments(self, super().zero(state, layout))


class _Moments(SumsByDevice):
    """Holds each device's feature sums, and bounds them before it adds them up."""

    def __init__(self, settings: BoundedMoments, inner: Accumulator) -> None:
        super().__init__()
        self._settings, self._inner = settings, inner

    def report(self) -> Aggregate:
        rows, start = np.array(list(self._sums.values())), 0
        for spec in self._settings.signature.inputs:
            if size := moments_size(Signature((spec,), ())):
                _bound(rows[:, start : start + size], self._settings.share)
                start += size
        for name, sums in zip(self._sums, rows, strict=True):
            self._inner.accumulate(name, Contribution(1, sums))
        return self._inner.report()


def _bound(moments: np.ndarray, share: float) -> None:
    """In place. Each row is a count, the features' sums, and their sums of squares."""
    counts, present = moments[:, :1], moments[:, 0] >= 1
    if present.sum() < LEAST_DEVICES:
        return
    liars = max(liars_among(int(present.sum()), share), 1)
    moments[~present] = 0
    moments *= _excess_factor(counts, liars, 1.0)
    sums, squares = np.split(moments[:, 1:], 2, axis=1)
    centre = np.median(sums[present] / counts[present], axis=0)
    offsets = sums - counts * centre
    spreads = np.maximum(squares - centre * (sums + offsets), 0)
    factor = _excess_factor(spreads, liars, MAX_SPREAD)
    # As if the device's rows were drawn towards the centre.
    offsets, over = offsets * np.sqrt(factor), factor < 1
    sums[over] = (offsets + counts * centre)[over]
    squares[over] = (spreads * factor + centre * (2 * offsets + counts * centre))[over]


def _excess_factor(values: np.ndarray, liars: int, multiple: float) -> np.ndarray:
    """What brings each value down to a multiple of its column's total without the largest `liars`."""
    most = multiple * np.sort(values, axis=0)[:-liars].sum(axis=0)
    return np.divide(most, values, out=np.ones_like(values), where=(values > most) & (most > 0))
