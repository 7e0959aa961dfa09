"""Evidence against single devices: how each update compares with the others', and with its own earlier ones.

Devices with uneven data disagree honestly, so disagreement proves nothing. But whatever its data, a device
that descends a loss pulls less in a direction once the model has moved that way: a gradient is monotone
near a minimum. One that ascends pulls more. That needs no comparison with other devices.
"""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, replace

import numpy as np

from ...quantization import l2_norm
from ..aggregation import Accumulator, Aggregate, State
from ..contribution import Contribution
from .sketch import sketch_of, unit

GROUP = 128  # a larger cohort is compared in groups as it arrives, so that memory stays flat
LEAST_GROUP = 5
REMEMBERED = 2000  # devices, the most recently seen
USUAL_SPREAD = 0.07  # of a cosine among honest devices
CLEAR_ANSWER = 0.04  # of the typical device to the model's move; with less, none can be called stale
FORGETTING = 0.15  # the share of a device's remembered past that each update replaces


@dataclass(frozen=True)
class AnomalySignal:
    """A kind of evidence. It adds up over a device's updates, from 0 to its ceiling (a CUSUM; Page 1954)."""

    reason: str
    threshold: float  # of its measure, above which the evidence rises and below which it falls
    span: float  # the distance from that at which one update counts in full
    ceiling: float = 1.0  # below 1 for a sign that honest devices show too, so that it drops nobody

    def after(self, evidence: float, measure: float) -> float:
        """It takes three updates or more to reach 1."""
        change = 0.34 * min(max((measure - self.threshold) / self.span, -1), 1)
        return round(min(max(evidence + change, 0.0), self.ceiling), 3)


SIGNS = {
    "long": AnomalySignal("its updates are far longer than the others'", math.log(2.5), math.log(1.7)),
    "uphill": AnomalySignal("its updates climb the loss instead of descending it", 0.015, 0.1),
    # A device with new data can look uphill too, but then the model follows it.
    "contrary": AnomalySignal("its updates climb the loss, against the fleet's", 0.015, 0.1),
    "stale": AnomalySignal("its updates do not answer to the model that it is sent", 0.0, 0.06, ceiling=0.75),
    "undoing": AnomalySignal("its updates undo what the model has learned", 0.04, 0.1, ceiling=0.75),
    "alike": AnomalySignal("its updates are oddly like another device's", 0.3, 0.2, ceiling=0.75),
    "boastful": AnomalySignal(
        "it claims far more examples than the others", math.log(100), math.log(3), ceiling=0.75
    ),
}

Measures = dict[str, float]  # by sign


@dataclass(frozen=True)
class UpdateSketch:
    """What is kept of one update until its cohort can be compared."""

    l2_norm: float
    rows: float  # that the device says it trained on
    examples: float  # that it says it has
    direction: np.ndarray


@dataclass(frozen=True)
class _Cosines:
    """Cosines that set an update beside its device's earlier ones, and the model's move since those."""

    with_model: float  # of the change in its direction, and the move
    resisted: float  # of its usual direction, and the move reversed
    sameness: float  # of its direction and its usual one


class AnomalyDetector:
    """Measures how odd each update is, beside its cohort's and its own device's earlier ones."""

    def __init__(self) -> None:
        self._pasts: dict[str, tuple[np.ndarray, np.ndarray, int]] = {}
        self._start: np.ndarray | None = None

    def measures(self, group: dict[str, UpdateSketch], weights: np.ndarray | None) -> dict[str, Measures]:
        """`weights` are the trainable ones that the group worked on."""
        by_sign = _compared(group) if len(group) >= LEAST_GROUP else {}
        if weights is not None:
            place = sketch_of(weights)
            self._start = place if self._start is None else self._start
            learned = unit(place - self._start)
            turns = {n: turn for n, g in group.items() if (turn := self._turn(n, g.direction, place))}
            by_sign["uphill"] = _beyond_cohort({name: turn.with_model for name, turn in turns.items()})
            by_sign["contrary"] = _beyond_cohort({n: min(t.with_model, t.resisted) for n, t in turns.items()})
            by_sign["stale"] = _unmoved(turns)
            by_sign["undoing"] = _beyond_cohort({n: -float(g.direction @ learned) for n, g in group.items()})
        return {name: {sign: of[name] for sign, of in by_sign.items() if name in of} for name in group}

    def _turn(self, name: str, direction: np.ndarray, place: np.ndarray) -> _Cosines | None:
        if name not in self._pasts:
            self._pasts[name] = (direction, place, 1)  # a cohort's newcomers share one place
            if len(self._pasts) > REMEMBERED:
                del self._pasts[next(iter(self._pasts))]
            return None
        usual, usual_place, count = self._pasts.pop(name)
        turn, move, share = direction - usual, place - usual_place, max(FORGETTING, 1 / (count + 1))
        self._pasts[name] = (usual + share * turn, usual_place + share * move, count + 1)
        move, usual = unit(move), unit(usual)
        return _Cosines(float(unit(turn) @ move), -float(usual @ move), float(usual @ direction))


def _unmoved(turns: dict[str, _Cosines]) -> dict[str, float]:
    """By how much a device both answers the model's move less than most, and repeats itself more."""
    if len(turns) < LEAST_GROUP:
        return {}
    answer, sameness = np.median(
        [(turn.with_model, turn.sameness) for turn in turns.values()], axis=0
    ).tolist()
    most = math.inf if answer < -CLEAR_ANSWER else 0.0
    return {n: min(t.with_model - 0.6 * answer, t.sameness - sameness - 0.02, most) for n, t in turns.items()}


def _beyond_cohort(cosines: dict[str, float]) -> dict[str, float]:
    """Less what most devices show, as near a saddle. Discounted where chance is large: a tiny model."""
    if len(cosines) < LEAST_GROUP:
        return {}
    low, middle = np.quantile(list(cosines.values()), [0.16, 0.5]).tolist()
    usual, discount = max(2 * middle - low, 0), max((middle - low) / USUAL_SPREAD, 1)
    return {name: (cosine - usual) / discount for name, cosine in cosines.items()}


def _compared(group: dict[str, UpdateSketch]) -> dict[str, dict[str, float]]:
    sketches = list(group.values())
    lengths, rows, examples = np.log([(max(g.l2_norm, 1e-300), g.rows, g.examples) for g in sketches]).T
    directions = np.array([sketch.direction for sketch in sketches])
    nearest = (directions @ directions.T - 2 * np.eye(len(sketches))).max(axis=1)
    # More steps make a longer update, but a claim of many cannot excuse just any length.
    excused = np.clip((rows - np.median(rows)) / 2, 0, math.log(10))
    measures = {"alike": nearest - np.quantile(nearest, 0.25), "boastful": examples - np.median(examples)}
    if 2 * sum(sketch.l2_norm > 0 for sketch in sketches) > len(sketches):
        measures["long"] = lengths - np.median(lengths) - excused
    return {sign: dict(zip(group, values.tolist(), strict=True)) for sign, values in measures.items()}


class Screening:
    """An accumulator that sketches each update for anomaly detection, and leaves out `ignored` devices'.

    Updates that workers have added up are not seen.
    """

    def __init__(
        self,
        inner: Accumulator,
        size: int,
        examine: Callable[[dict[str, UpdateSketch]], None],
        ignored: Set[str],
    ) -> None:
        self._ignored, self._is_empty = ignored, True
        self._spare: tuple[str, Contribution] | None = None  # an ignored one, in case no other comes
        self._inner, self._size, self._examine, self.streams = inner, size, examine, inner.streams
        self._sketches: list[tuple[str, UpdateSketch]] = []

    def accumulate(self, name: str, contribution: Contribution) -> None:
        if name in self._ignored:
            self._spare = min(
                self._spare or (name, contribution), (name, contribution), key=lambda one: one[0]
            )
        else:
            self._inner.accumulate(name, contribution)
            self._is_empty = False
        if (update := contribution.update) is None:
            return
        dense = update.values if isinstance(update.indices, slice) else update.to_dense(self._size)
        rows, examples = max(float(contribution.sums[1]), 1), max(contribution.weight, 1)
        self._sketches.append((name, UpdateSketch(l2_norm(dense), rows, examples, unit(sketch_of(dense)))))
        if len(self._sketches) == 2 * GROUP:
            self._judge(GROUP)

    def partial(self) -> State:
        return self._inner.partial()

    def merge(self, partial: State) -> None:
        self._inner.merge(partial)
        self._is_empty = False

    def report(self) -> Aggregate:
        self._judge(len(self._sketches))
        if self._is_empty and self._spare:
            name, one = self._spare
            assert one.update and one.state_update is not None
            self._inner.accumulate(
                name, replace(one, update=one.update.scaled(0), state_update=0 * one.state_update)
            )
        return self._inner.report()

    def _judge(self, count: int) -> None:
        group, self._sketches = dict(sorted(self._sketches[:count])), self._sketches[count:]
        self._examine(group)
