"""Real runs under a defence, and what an observer sees of them."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...coordinator import Training
from ...coordinator.calls import Call
from ...experiment import Task
from ...experiment.assets import Assets
from ...federated import Accumulator, Aggregate, Contribution, Order
from ...foundation import FedlingError
from ...models.data import Schema, Source
from ...models.examples import Examples, Signature
from ..crew import Crew
from ..direct import DirectFleet
from .subject import ATTACKERS, KEPT, Subject

VICTIMS = 8


@dataclass(frozen=True)
class View:
    """One vector that an observer has, beside the truth that attacks on it are scored by."""

    assets: Assets
    weights: np.ndarray  # that the round began with
    update: np.ndarray
    victims: dict[str, Examples]  # scaled, as the model takes them
    others: tuple[Examples, ...] = ()  # of the other devices in a sum
    steps: int = 1  # of SGD

    @property
    def middle(self) -> np.ndarray:
        """Several steps are much like one that is taken from the middle of their path (Zhu et al. 2023)."""
        return self.weights + np.float32((self.steps - 1) / (2 * self.steps)) * self.update


@dataclass(frozen=True)
class Watched:
    singles: list[View]  # none under a secure sum
    total: View


@dataclass(frozen=True)
class Trained:
    assets: Assets
    weights: np.ndarray
    took_part: frozenset[str]


class _Stage:
    """Gives a round's devices the rows of the same cast, whoever is drawn, so that defences compare."""

    def __init__(self, subject: Subject, rows: int, swapped: bool) -> None:
        self._subject, self._rows, self._swapped = subject, rows, swapped
        self.roles: dict[str, int] | None = None  # by device, during the watched round

    def victim(self, role: int) -> tuple[str, Examples]:
        name = self._subject.names[role % len(self._subject.names)]
        return name, self._subject.rows(name, KEPT).take(slice(self._rows))

    def rows_for(self, device: str) -> Examples:
        assert self.roles is not None
        role = self.roles.setdefault(device, len(self.roles))
        rows = self.victim(role)[1]
        if not self._swapped:
            return rows
        spare = self._subject.attackers_rows
        return spare.take((len(spare) - 1 - role * len(rows) - np.arange(len(rows))) % len(spare))


@dataclass(frozen=True)
class _Actor:
    name: str
    own: Source
    stage: _Stage

    def read(self, schema: Schema, signature: Signature) -> Examples:
        return (
            self.own.read(schema, signature) if self.stage.roles is None else self.stage.rows_for(self.name)
        )


class _Tap:
    """An accumulator that also keeps what passes through it."""

    def __init__(self, inner: Accumulator, roles: Mapping[str, int]) -> None:
        self._inner, self._roles = inner, roles
        self.contributions: dict[int, Contribution] = {}
        self.aggregate: Aggregate | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self._inner.accumulate(name, contribution)
        if self._roles.get(name, VICTIMS) < VICTIMS:
            self.contributions[self._roles[name]] = contribution

    def report(self) -> Aggregate:
        self.aggregate = self._inner.report()
        return self.aggregate


class _Seen(Exception):
    """Ends the run, whose rest nobody needs."""


class _WatchedTraining(Training):
    def __init__(self, subject: Subject, task: Task, stage: _Stage, round: int) -> None:
        prepared = dataclasses.replace(subject.prepared, task=task)
        super().__init__(prepared, task.process(), None, {}, self._stop)
        self._stage, self._watched_round = stage, round
        self.tap: _Tap | None = None
        self.sent = self.checkpoint.state.model.weights

    def open(self, call: Call, participation: float) -> tuple[Order, Accumulator]:
        order, accumulator = super().open(call, participation)
        self._stage.roles = None
        if call.round < self._watched_round or not call.collect.work.makes_update:
            return order, accumulator
        self._stage.roles = self.roles = {}
        self.tap, self.sent = _Tap(accumulator, self.roles), call.collect.model.weights
        return order, self.tap  # pyright: ignore[reportReturnType]

    def _stop(self, _record: object) -> None:
        if self.tap and self.tap.aggregate and self.roles:
            raise _Seen


def watch(subject: Subject, task: Task, round: int, rows: int, *, swapped: bool = False) -> Watched:
    """Run `task` up to that round, in which each device holds at most so many rows.

    If `swapped`, the devices train on other rows than those that the views name, which makes a control.
    """
    stage = _Stage(subject, rows, swapped)
    training = _WatchedTraining(subject, task, stage, round)
    actors = {name: _Actor(name, own, stage) for name, own in subject.sources(KEPT).items()}
    try:
        DirectFleet(training, actors, Crew()).run()
        raise FedlingError(f"the run ended before round {round}")
    except _Seen:
        pass
    tap, assets = training.tap, training.assets
    assert tap and tap.aggregate and tap.aggregate.update is not None
    cast = [
        (name, assets.reading.scaled(held)) for name, held in map(stage.victim, range(len(training.roles)))
    ]
    singles = [
        View(assets, training.sent, _dense(sent, assets), dict([cast[role]]), (), _steps(task, cast[role][1]))
        for role, sent in sorted(tap.contributions.items())
    ]
    others = tuple(held for _, held in cast[VICTIMS:])
    steps = _steps(task, cast[0][1])
    total = View(assets, training.sent, tap.aggregate.update, dict(cast[:VICTIMS]), others, steps)
    return Watched(singles, total)


def _steps(task: Task, rows: Examples) -> int:
    training = task.training
    steps = math.ceil(len(rows) / training.batch_size) * training.local_epochs
    return 1 if training.algorithm == "fedsgd" else min(steps, training.local_steps or steps)


def _dense(sent: Contribution, assets: Assets) -> np.ndarray:
    assert sent.update is not None and sent.state_update is not None
    return np.append(sent.update.to_dense(assets.space.layout.size), sent.state_update).astype(np.float32)


class _Noted(DirectFleet):
    took_part: frozenset[str] = frozenset()

    def _answer(self, call: Call) -> Any:
        outcome = super()._answer(call)
        if call.collect.work.makes_update:
            self.took_part |= frozenset(outcome.accepted)
        return outcome


def train(subject: Subject, task: Task, workers: Crew, *, swapped: bool = False) -> Trained:
    """The whole run, and the model that devices hold at its end. If `swapped`, on the attacker's rows."""
    training = Training(dataclasses.replace(subject.prepared, task=task), task.process(), None, {})
    fleet = _Noted(training, subject.sources(ATTACKERS if swapped else KEPT), workers)
    fleet.run()
    return Trained(training.assets, training.checkpoint.state.model.weights, fleet.took_part)
