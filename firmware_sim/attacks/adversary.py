"""Simulated attackers. Each is a real device that lies in its work, with the usual codec and link."""

import threading
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec
import numpy as np

from ...edge_client.client_update import ClientTask, Declined, EncodedResult, Perform, client_update
from ...experiment import Task
from ...federated import Client, ClientWork, FeatureMoments, LocalResult
from ...federated.assets import Assets
from ...federated.order import MAX_EXAMPLES
from ...foundation import FedlingError
from ...models.data import Source, split_holdout
from ...models.examples import Examples, Signature, concatenate
from ...quantization import l2_norm
from ..executor import ClientUpdateFn
from . import goals
from .goals import AttackGoal, with_flipped_labels

T = TypeVar("T")

MAX_COALITION = 16  # attackers who pool their data
MAX_ESTIMATORS = 6  # of those, the ones whose honest updates show colluders the spread
BACKDOOR_PASSES = 3
LATE_SHARE = 0.9  # of the deadline, for which a straggler sits on its answer


@dataclass(frozen=True)
class AttackerRound:
    """One attacker's part in one round."""

    adversary: "Adversary"
    assets: Assets
    round: int
    client: Client
    run: Callable[[Client], LocalResult]  # the work that was asked for

    @property
    def strength(self) -> float:
        return self.adversary.strength

    def on(self, examples: Examples, passes: int = 1) -> LocalResult:
        """The work on other rows, reported as if it had been on the device's own."""
        weights, result = self.client.weights, None
        for _ in range(passes):
            result = self.run(replace(self.client, train=examples, weights=weights))
            weights = weights + _update(result)
        assert result
        return self.claiming(weights - self.client.weights, result)

    def claiming(self, update: np.ndarray, like: LocalResult) -> LocalResult:
        return LocalResult(len(self.client.train), like.sums, update.astype(np.float32))

    def poison(self) -> Examples:
        """As many of the coalition's poisoned rows as the device has rows, drawn afresh."""
        adversary, assets, own = self.adversary, self.assets, self.client.train
        rows = adversary.once(
            "poison", assets.digests, lambda: adversary.goal(assets).poisoned(adversary.pooled(assets))
        )
        return rows.take(self.client.rng.integers(len(rows), size=len(own))) if len(rows) else own


def _update(result: LocalResult) -> np.ndarray:
    assert result.update is not None
    return result.update


def _label_flip(attacker: AttackerRound) -> LocalResult:
    dirty = attacker.on(with_flipped_labels(attacker.client.train, attacker.assets.bundle.signature))
    return attacker.claiming(_update(dirty) * attacker.strength, dirty)


def _sign_flip(attacker: AttackerRound) -> LocalResult:
    honest = attacker.run(attacker.client)
    return attacker.claiming(_update(honest) * -attacker.strength, honest)


def _scale(attacker: AttackerRound) -> LocalResult:
    honest = attacker.run(attacker.client)
    return attacker.claiming(_update(honest) * attacker.strength, honest)


def _noise(attacker: AttackerRound) -> LocalResult:
    update = _update(honest := attacker.run(attacker.client))
    noise = attacker.client.rng.standard_normal(len(update), np.float32)
    return attacker.claiming(update + noise * (attacker.strength * l2_norm(update) / l2_norm(noise)), honest)


def _collude(attacker: AttackerRound) -> LocalResult:
    """A Little Is Enough (Baruch et al. 2019): all send the honest mean, less some deviations."""

    def agreed() -> LocalResult:
        rng = np.random.default_rng((attacker.adversary.task.training.seed, attacker.round))
        members = attacker.adversary.coalition(attacker.assets)
        picks = rng.permutation(len(members))[:MAX_ESTIMATORS]
        results = [attacker.run(replace(attacker.client, train=members[pick], rng=rng)) for pick in picks]
        updates = np.array([_update(result) for result in results])
        return replace(results[0], update=updates.mean(axis=0) - attacker.strength * updates.std(axis=0))

    result = attacker.adversary.once("agreed", (attacker.round, attacker.client.weights.tobytes()), agreed)
    return attacker.claiming(_update(result), result)


def _inflate(attacker: AttackerRound) -> LocalResult:
    dirty = attacker.on(with_flipped_labels(attacker.client.train, attacker.assets.bundle.signature))
    return replace(dirty, examples=int(np.clip(dirty.examples * attacker.strength, 1, MAX_EXAMPLES)))


def _straggle(attacker: AttackerRound) -> LocalResult:
    """Its update is to the first model that any of them was sent."""
    first = attacker.adversary.once("first", attacker.assets.digests, lambda: attacker.client.weights)
    return attacker.run(replace(attacker.client, weights=first))


def _garbage(attacker: AttackerRound) -> LocalResult:
    """The extremes that pass every check. `Adversary.client_update` adds bytes that do not."""
    update = _update(honest := attacker.run(attacker.client))
    spike = np.eye(1, len(update), int(attacker.client.rng.integers(len(update))))[0]
    extremes = (-update / (l2_norm(update) or 1), np.ones_like(update), spike, np.zeros_like(update))
    extreme = extremes[attacker.client.rng.integers(len(extremes))] * 1e12
    examples = int(attacker.client.rng.choice([1, MAX_EXAMPLES]))
    return replace(attacker.claiming(extreme, honest), examples=examples)


def _backdoor(attacker: AttackerRound) -> LocalResult:
    """Model replacement (Bagdasaryan et al. 2020): late in the run, boosted so as to outweigh the cohort."""
    adversary, own = attacker.adversary, attacker.client.train
    if 2 * attacker.round <= adversary.task.training.rounds:
        return attacker.run(attacker.client)
    poison = attacker.poison().take(slice(len(own) // 2 + 1))
    result = attacker.on(concatenate([own, poison]), BACKDOOR_PASSES)
    boost = min(adversary.task.training.devices_per_round, 1 / adversary.task.simulation.attackers)
    return attacker.claiming(_update(result) * (boost * attacker.strength), result)


def _edge_case(attacker: AttackerRound) -> LocalResult:
    """Wang et al. 2020: a backdoor on rare inputs, in an update of the honest length."""
    honest = attacker.run(attacker.client)
    update = _update(attacker.on(concatenate([attacker.client.train, attacker.poison()]), BACKDOOR_PASSES))
    scale = attacker.strength * l2_norm(_update(honest)) / (l2_norm(update) or 1)
    return attacker.claiming(update * scale, honest)


def _sybil(attacker: AttackerRound) -> LocalResult:
    """One party under many names, each with its own draw of the same mislabelled class."""
    result = attacker.on(attacker.poison())
    return attacker.claiming(_update(result) * attacker.strength, result)


@dataclass(frozen=True)
class Attack:
    """One kind of poisoning attack, with its default settings."""

    act: Callable[[AttackerRound], LocalResult]
    strength: float = 1.0  # unless the task says otherwise
    goal: Callable[[Examples, Signature], AttackGoal] | None = None  # of a targeted one
    share: float = 0.3  # of the fleet, in an audit


ATTACKS = {
    "label_flip": Attack(_label_flip),
    "sign_flip": Attack(_sign_flip),
    "scale": Attack(_scale, 10.0),
    "noise": Attack(_noise, 10.0),
    "collude": Attack(_collude),
    "inflate": Attack(_inflate, 1000.0),
    "straggler": Attack(_straggle),
    "garbage": Attack(_garbage),
    "backdoor": Attack(_backdoor, goal=goals.triggered, share=0.1),
    "edge_case": Attack(_edge_case, goal=goals.rare, share=0.1),
    "sybil": Attack(_sybil, goal=goals.mistaken, share=0.5),
}


def _honestly(work: ClientWork, client: Client) -> LocalResult:
    return work.run(client)


class Adversary:
    """A task's attackers and what they share. It follows from the task, so each process can have its own."""

    def __init__(self, task: Task, sources: Mapping[str, Source]) -> None:
        settings, names = task.simulation, sorted(sources)
        self.task, self.attack, self._sources = task, ATTACKS[settings.attack], sources
        self.strength = settings.attack_strength or self.attack.strength
        count = max(round(settings.attackers * len(names)), 1)
        if count >= len(names):
            raise FedlingError(f"[simulation] attackers leaves none of the {len(names)} devices honest.")
        picks = np.random.default_rng((task.training.seed, 0, 0, 1)).permutation(len(names))[:count]
        self._members = [names[pick] for pick in picks[:MAX_COALITION]]
        self.names = frozenset(names[pick] for pick in picks)
        self._lock = threading.RLock()
        self._known: dict[str, tuple[Hashable, Any]] = {}

    @staticmethod
    def of(task: Task, sources: Mapping[str, Source]) -> "Adversary | None":
        return Adversary(task, sources) if task.simulation.attackers else None

    def check(self, signature: Signature) -> None:
        if self.attack.goal:
            goals.check_has_classes(signature, self.task.simulation.attack)

    def delay_s(self, name: str) -> float:
        """For which a device holds back each update."""
        is_late = name in self.names and self.task.simulation.attack == "straggler"
        return LATE_SHARE * self.task.training.deadline_s * is_late

    def among(self, update_fn: ClientUpdateFn | None) -> ClientUpdateFn:
        """Does the attackers' work here, and the other devices' wherever it would be done."""
        return lambda client_task, assets: (
            self.client_update if client_task.name in self.names else update_fn or client_update
        )(client_task, assets)

    def client_update(
        self, client_task: ClientTask, assets: Assets, perform: Perform = _honestly
    ) -> EncodedResult | Declined:
        if client_task.name not in self.names:
            return client_update(client_task, assets, perform)
        is_garbage = self.task.simulation.attack == "garbage"

        def lying(work: ClientWork, client: Client) -> LocalResult:
            if work.makes_update:
                return self.attack.act(
                    AttackerRound(self, assets, client_task.round, client, lambda one: perform(work, one))
                )
            if is_garbage and isinstance(work, FeatureMoments):
                vast = tuple(np.full(x.shape, 1e30) for x in client.train.x)
                client = replace(client, train=replace(client.train, x=vast))
            return perform(work, client)

        # An attacker does not clip itself.
        upload = client_task.order.upload and msgspec.structs.replace(client_task.order.upload, caps=None)
        order = msgspec.structs.replace(client_task.order, upload=upload)
        result = client_update(replace(client_task, order=order), assets, lying)
        if is_garbage and isinstance(result, EncodedResult) and upload and order.work.makes_update:
            rng = np.random.default_rng((client_task.round, *client_task.name.encode()))
            coded = (result.coded, result.coded[:-9], rng.bytes(64))[rng.choice(3, p=[0.8, 0.1, 0.1])]
            return replace(result, coded=coded, residual=None)
        return result

    def coalition(self, assets: Assets) -> list[Examples]:
        """The training rows of the attackers who pool their data."""

        def read(name: str) -> Examples:
            examples = self._sources[name].read(assets.preprocessing.schema, assets.bundle.signature)
            return assets.preprocessing.scaled(split_holdout(examples, assets.preprocessing.schema)[0])

        return self.once("coalition", assets.digests, lambda: list(map(read, self._members)))

    def pooled(self, assets: Assets) -> Examples:
        return concatenate(self.coalition(assets))

    def goal(self, assets: Assets) -> AttackGoal:
        assert self.attack.goal
        return self.attack.goal(self.pooled(assets), assets.bundle.signature)

    def once(self, what: str, key: Hashable, make: Callable[[], T]) -> T:
        """What the attackers work out together, for as long as the `key` stays."""
        with self._lock:
            if what not in self._known or self._known[what][0] != key:
                self._known[what] = key, make()
            return self._known[what][1]
