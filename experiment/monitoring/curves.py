"""A run's history as named series of numbers, for charts and for TensorBoard."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from ..run_folder import RoundRecord

MAX_POINTS = 1000
MAX_MEASUREMENTS = 64


class Curve(msgspec.Struct):
    """One quantity over a run, as columns that can be plotted by round or by bytes."""

    round: list[int] = []
    bytes: list[int] = []  # spent by then, up and down
    value: list[float] = []


def scalars(record: RoundRecord) -> Iterator[tuple[str, float]]:
    """Each finite number of a round, named "group/name"."""
    epsilon = record.privacy and record.privacy.epsilon
    # A private run names nobody as refused or clipped, and may keep even its updates and bytes secret.
    counted, listed = record.invited or record.updates, epsilon is None
    named = {
        **{f"metrics/{name}": value for name, value in record.metrics.items()},
        "training/loss": record.train_loss,
        "bytes/up": record.bytes.up or None,
        "bytes/down": record.bytes.down or None,
        "updates/accepted": record.updates if counted else None,
        "updates/refused": len(record.refused) if counted and listed else None,
        "updates/clipped": len(record.clipped) if counted and listed else None,
        "privacy/epsilon": epsilon,
        **{f"measurements/{name}": value for name, value in record.measurements.items()},
    }
    for name, value in named.items():
        if type(value) in (int, float) and abs(value) < math.inf:
            yield name, value


def curves(history: Sequence[RoundRecord]) -> dict[str, Curve]:
    """Only the measurements are limited, so that they cannot crowd out a metric that comes later."""
    found: dict[str, Curve] = {}
    room = MAX_MEASUREMENTS
    for record in history:
        for name, value in scalars(record):
            if name not in found and (room or not name.startswith("measurements/")):
                room -= name.startswith("measurements/")
                found[name] = Curve()
            if curve := found.get(name):
                curve.round.append(record.round)
                curve.bytes.append(record.bytes.total)
                curve.value.append(value)
    return {name: _thinned(curve) for name, curve in found.items()}


def _thinned(curve: Curve) -> Curve:
    """Keeps both ends, and the lowest and highest point of each stretch, so that no spike is lost."""
    if (count := len(curve.value)) <= MAX_POINTS:
        return curve
    values, kept = np.array(curve.value, float), {0, count - 1}
    for stretch in np.array_split(np.arange(count), MAX_POINTS // 2 - 1):
        kept |= {stretch[values[stretch].argmin()], stretch[values[stretch].argmax()]}
    return Curve(*([column[at] for at in sorted(kept)] for column in msgspec.structs.astuple(curve)))
