"""The rules of the bandwidth benchmark: the target, tuning, and what a method is charged for reaching it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
import numpy as np

from ...federated.spread import is_share
from ..devices.links import LINKS
from .methods import METHODS, REFERENCE
from .trial import Point, Setup, Trial

WINDOW = 5  # a score is the mean over the seeds and this many consecutive evaluations
MAX_TUNING_STEPS = 6
MAX_SETTINGS_TRIED = 3

Side = Literal["test", "validation"]


@dataclass(frozen=True)
class TargetMetric:
    """The metric by which methods are compared, and how close to float32's score they must come."""

    metric: str

    def target(self, reference: float) -> float:
        if not is_share(self.metric):
            return 1.02 * reference
        return reference - (0.005 if self.metric == "top3" else 0.01)

    def shortfall(self, score: float) -> float:
        """Less is better."""
        return math.inf if math.isnan(score) else -score if is_share(self.metric) else score


class CurvePoint(msgspec.Struct, frozen=True):
    """A method's score and bytes at one evaluation, as means over the seeds."""

    round: int
    score: float
    spread: float  # the deviation of the seeds' own scores
    up_bytes: float
    down_bytes: float
    first_download_bytes: float
    updates: float

    @property
    def bytes(self) -> float:
        return self.up_bytes + self.down_bytes

    @property
    def modelled_s(self) -> dict[str, float]:
        """Time on the wire alone, with a round's devices in parallel and each moving the mean bytes."""
        cohort = self.updates / self.round
        return {
            name: link.seconds(self.up_bytes / cohort, self.down_bytes / cohort, self.round)
            for name, link in LINKS.items()
        }


class MethodResult(msgspec.Struct, frozen=True):
    """One compression method's learning curve, and whether it reached the target."""

    method: str
    setting: str
    reached: bool
    curve: list[CurvePoint]  # up to the target, or for as long as the method was given

    @property
    def end(self) -> CurvePoint | None:
        return self.curve[-1] if self.curve else None


def mean_curve(trials: Sequence[Trial], side: Side) -> Iterator[CurvePoint]:
    """Runs the seeds in step. Before there are enough evaluations, the score is over those there are."""
    recent: list[list[Point]] = []
    for index in itertools.count():
        points = [point for trial in trials if (point := trial.point(index))]
        if len(points) < len(trials):
            return
        recent = [*recent, points][-WINDOW:]
        by_seed = np.array([[getattr(point, side) for point in row] for row in recent], float).mean(axis=0)
        spent = np.mean([msgspec.structs.astuple(point)[3:] for point in points], axis=0)
        yield CurvePoint(points[0].round, float(by_seed.mean()), float(by_seed.std()), *spent.tolist())


def until_target(
    trials: Sequence[Trial], side: Side, goal: TargetMetric, target: float, max_bytes: float = math.inf
) -> tuple[bool, list[CurvePoint]]:
    curve: list[CurvePoint] = []
    for point in mean_curve(trials, side):
        curve.append(point)
        if point.bytes > max_bytes:
            break
        if len(curve) >= WINDOW and goal.shortfall(point.score) <= goal.shortfall(target):
            return True, curve
    return False, curve


def final_score(trials: Sequence[Trial], side: Side, rounds: int) -> float:
    return next((point.score for point in mean_curve(trials, side) if point.round >= rounds), math.nan)


def climb(
    first: float, factor: float, limits: tuple[float, float], cost: Callable[[float], tuple[float, ...]]
) -> float:
    """The best setting on a ladder, found by stepping up and then down for as long as the cost falls."""
    best, least = first, cost(first)
    for step in (factor, 1 / factor):
        for _ in range(MAX_TUNING_STEPS):
            candidate = float(f"{best * step:.12g}")  # so that thirds of 27 are whole
            if not limits[0] <= candidate <= limits[1] or (price := cost(candidate)) >= least:
                break
            best, least = candidate, price
        if best != first:
            break
    return best


@dataclass(frozen=True)
class BandwidthSweep:
    """One task, with the learning rate that suits float32 and the targets that float32 sets."""

    setups: tuple[Setup, ...]  # one for each seed; the first also tunes
    goal: TargetMetric
    rates: Mapping[str, float]
    target: float
    validation_target: float

    @classmethod
    def set_by_float32(cls, setups: Sequence[Setup], goal: TargetMetric, rounds: int) -> "BandwidthSweep":
        task = setups[0].prepared.task
        finalizer = task.process().finalizer
        key = "server_learning_rate" if finalizer.adaptive else "learning_rate"
        first = (finalizer if finalizer.adaptive else task.training).learning_rate

        def validated(rate: float) -> float:
            return final_score([Trial(setups[0], REFERENCE, 0, {key: rate})], "validation", rounds)

        rate = climb(first, 2, (0, 1e6), lambda rate: (goal.shortfall(validated(rate)),))
        reference = final_score([Trial(setup, REFERENCE, 0, {key: rate}) for setup in setups], "test", rounds)
        return cls(tuple(setups), goal, {key: rate}, goal.target(reference), goal.target(validated(rate)))

    def run(self, name: str) -> MethodResult:
        """With the setting that is best on validation data or, if that never gets there, the next best."""
        method, results = METHODS[name], []
        for setting in self._ranked_settings(name)[:MAX_SETTINGS_TRIED] if method.factor else [0]:
            trials = [Trial(setup, name, setting, self.rates) for setup in self.setups]
            label = f"{method.setting_name} {setting:.4g}" if method.factor else ""
            results.append(MethodResult(name, label, *until_target(trials, "test", self.goal, self.target)))
            if results[-1].reached:
                return results[-1]
        return results[0]

    def _ranked_settings(self, name: str) -> list[float]:
        method, costs = METHODS[name], {}

        def cost(setting: float) -> tuple[float, float]:
            """Bytes to the validation target and, for settings that never get there, how close they came."""
            fewest_bytes = min((price[0] for price in costs.values()), default=math.inf)
            trial = Trial(self.setups[0], name, setting, self.rates)
            reached, curve = until_target(
                [trial], "validation", self.goal, self.validation_target, fewest_bytes
            )
            closest = min((self.goal.shortfall(point.score) for point in curve), default=math.inf)
            costs[setting] = (curve[-1].bytes, 0) if reached else (math.inf, closest)
            return costs[setting]

        climb(method.first_setting, method.factor, method.limits, cost)
        return sorted(costs, key=costs.__getitem__)
