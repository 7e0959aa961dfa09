"""Real runs under a defence, and what an observer sees of them."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...coordinator import Training
from ...coordinator.transport import ExchangeResult, Request
from ...experiment import Task
from ...federated import Contribution, Order
from ...federated.aggregation import State
from ...federated.assets import Assets
from ...federated.private.dp_mean import DpMean
from ...foundation import FedlingError
from ...models.bundle import Bundle
from ...models.data import Schema, Source
from ...models.examples import Examples, Signature
from ...models.optimizers import ServerOptimizer
from ..direct_transport import DirectTransport
from ..executor import Executor
from .subject import ATTACKERS, KEPT, AuditedTask
from .view import ObservedUpdate, Rotation

VICTIMS = 8


@dataclass(frozen=True)
class ObservedRound:
    """What an observer has of one round: single updates, and their sum."""

    singles: list[ObservedUpdate]  # none under a secure sum
    total: ObservedUpdate


@dataclass(frozen=True)
class TrainedModel:
    """The model at the end of a run, and the devices whose updates it holds."""

    assets: Assets
    weights: np.ndarray
    took_part: frozenset[str]


class _Victims:
    """Gives a round's devices the rows of the same cast, whoever is drawn, so that defences compare."""

    def __init__(self, subject: AuditedTask, rows: int, swapped: bool) -> None:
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
class _VictimSource:
    name: str
    own: Source
    victims: _Victims

    def read(self, schema: Schema, signature: Signature) -> Examples:
        return (
            self.own.read(schema, signature)
            if self.victims.roles is None
            else self.victims.rows_for(self.name)
        )


@dataclass
class _Tap:
    """Passes a request's answers on, and keeps those of the victims by role."""

    request: Request
    roles: dict[str, int]
    answers: dict[int, Contribution] = dataclasses.field(default_factory=dict)

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self.request.accumulate(name, contribution)
        if self.roles.get(name, VICTIMS) < VICTIMS:
            self.answers[self.roles[name]] = contribution


@dataclass
class _Finalizer:
    """A server optimizer that also keeps the aggregate that it is given."""

    inner: ServerOptimizer
    given: np.ndarray | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def step(self, state: State, update: np.ndarray) -> tuple[State, np.ndarray]:
        self.given = update
        return self.inner.step(state, update)


class _RoundObserved(Exception):
    """Ends the run, whose rest nobody needs."""


class _TappedTransport(DirectTransport):
    """Notes who trains and, from the watched round on, keeps the victims' answers."""

    took_part: frozenset[str] = frozenset()
    victims: _Victims | None = None
    watched_round = math.inf
    tap: _Tap | None = None

    async def exchange(self, request: Request) -> ExchangeResult:
        query, trains = request.query, request.query.aggregation.work.makes_update
        if self.victims:
            self.victims.roles = {} if trains and query.info.round >= self.watched_round else None
        if self.victims and self.victims.roles is not None:
            self.tap = _Tap(request, self.victims.roles)
            request = dataclasses.replace(request, accumulate=self.tap.accumulate)
        result = await super().exchange(request)
        self.took_part |= frozenset(result.accepted if trains else ())
        return result


def watch(subject: AuditedTask, task: Task, round: int, rows: int, *, swapped: bool = False) -> ObservedRound:
    """Run `task` up to that round, in which each device holds at most so many rows.

    If `swapped`, the devices train on other rows than those that the views name, which makes a control.
    """
    chosen = _Victims(subject, rows, swapped)
    process, prepared = task.process(), dataclasses.replace(subject.prepared, task=task)
    finalizer = _Finalizer(process.finalizer)

    def stop(_record: object) -> None:
        if transport.tap and transport.tap.answers:  # a secret sample may be empty; then the next is watched
            raise _RoundObserved

    training = Training(prepared, dataclasses.replace(process, finalizer=finalizer), None, {}, stop)
    sources = {name: _VictimSource(name, own, chosen) for name, own in subject.sources(KEPT).items()}
    transport = _TappedTransport(training, sources, Executor())
    transport.victims, transport.watched_round = chosen, round
    try:
        transport.run()
        raise FedlingError(f"no device trained in round {round} or later")
    except _RoundObserved:
        pass
    tap, assets, bundle = transport.tap, training.assets, subject.bundle
    assert tap
    order, weights = tap.request.order, tap.request.query.aggregation.model.weights
    cast = [
        (name, assets.preprocessing.scaled(held)) for name, held in map(chosen.victim, range(len(tap.roles)))
    ]
    scheme, rotation = order.privacy and order.privacy.scheme, None
    if scheme and scheme.projection:
        rotation = Rotation(
            scheme.projection, bundle.size if isinstance(scheme, DpMean) else bundle.trainable_size
        )

    def view(update: np.ndarray, held: list[tuple[str, Examples]]) -> ObservedUpdate:
        whole = np.pad(update.astype(np.float32), (0, bundle.size - len(update)))
        victims, others = dict(held[:VICTIMS]), tuple(rows for _, rows in held[VICTIMS:])
        return ObservedUpdate(assets, weights, whole, victims, others, _steps(task, held[0][1]), rotation)

    answers = {} if task.privacy.hides_updates else tap.answers
    singles = [view(_decoded(answers[role], order, bundle), [cast[role]]) for role in sorted(answers)]
    if finalizer.given is None:
        raise FedlingError("the task's algorithm never finalizes a round, so there is no aggregate to attack")
    return ObservedRound(singles, view(finalizer.given, cast))


def _decoded(answer: Contribution, order: Order, bundle: Bundle) -> np.ndarray:
    """One device's update, as well as a coordinator that reads its answer can tell."""
    if order.privacy is None:
        assert answer.update is not None
        return answer.update.to_dense(bundle.trainable_size)
    scheme = order.privacy.scheme
    assert isinstance(scheme, DpMean)
    lanes = scheme.shape(order.work, bundle).unpack(answer.opaque)
    update = scheme.aggregate(*lanes.signed(), devices=1, size=bundle.size, round=1).update
    assert update is not None
    return update


def _steps(task: Task, rows: Examples) -> int:
    training = task.training
    steps = math.ceil(len(rows) / training.batch_size) * training.local_epochs
    return 1 if training.algorithm == "fedsgd" else min(steps, training.local_steps or steps)


def train(subject: AuditedTask, task: Task, executor: Executor, *, swapped: bool = False) -> TrainedModel:
    """The whole run, and the model that devices hold at its end. If `swapped`, on the attacker's rows."""
    training = Training(dataclasses.replace(subject.prepared, task=task), task.process(), None, {})
    fleet = _TappedTransport(training, subject.sources(ATTACKERS if swapped else KEPT), executor)
    fleet.run()
    return TrainedModel(training.assets, training.checkpoint.state.model.weights, fleet.took_part)
