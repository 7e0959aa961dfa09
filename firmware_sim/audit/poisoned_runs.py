"""Simulated runs of one task and seed under an attack and a rule, kept on disk so that a table resumes."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ... import federated
from ...coordinator import Training
from ...experiment import Task, load_task, prepare
from ...experiment.task.settings.aggregation import TOLD_RULES
from ...experiment.task.settings.simulation import WITHOUT_STRENGTH, SimulationSettings
from ...federated.assets import Assets
from ...federated.spread import main_metric
from ...foundation import FedlingError, digest, read_json, write_json
from ...models import optimizers
from ...models.data import device_sources, split_holdout
from ...models.examples import Examples, concatenate
from ..attacks.adversary import ATTACKS, Adversary
from ..direct_transport import DirectTransport
from ..executor import Executor
from ..virtual_fleet import check_data, in_memory_coordinator, run_in_memory, virtual_devices
from ..virtual_network import IN_MEMORY


class PoisonedRun(msgspec.Struct, kw_only=True):
    """The outcome of one simulated run under an attack and an aggregation rule."""

    score: float | None = None
    untrained: float | None = None  # the score of the first weights
    success: dict[str, float | None] = {}  # by targeted attack
    attackers_dropped: float = 0.0
    honest_dropped: float = 0.0
    failure: str | None = None


class PoisonedRuns:
    """A task and seed, prepared once to be run under many attacks and aggregation rules."""

    def __init__(
        self, task: Task, seed: int, attackers: float | None, strength: float | None, cache: Path | None
    ) -> None:
        quick = {"seed": seed, "evaluate_every": task.training.rounds, "deliver_every": 0, "patience": None}
        self._task = load_task(task, training=quick)
        self._attackers, self._strength, self._cache = attackers, strength, cache
        self._sources, self._prepared = device_sources(task.data, seed), prepare(self._task)
        prepared, bundle = self._prepared, self._prepared.export.bundle
        self.metric, data = main_metric(bundle.metric_names), check_data(prepared, self._sources)
        if prepared.test is None and not task.data.holdout:
            raise FedlingError(
                "The poisoning table needs rows to judge by. Set test or holdout under [data]."
            )
        self._test = prepared.test or concatenate(
            [
                split_holdout(one.read(prepared.schema, bundle.signature), prepared.schema)[1]
                for one in self._sources.values()
            ]
        )
        folders = Path(federated.__file__).parent, Path(__file__).parents[1] / "attacks"
        code = [file for folder in folders for file in folder.rglob("*.py")] + [Path(optimizers.__file__)]
        self._identity = digest(
            msgspec.json.encode((prepared.fingerprint(), data)),
            *(array.tobytes() for array in self._test.x + self._test.y),
            *(path.read_bytes() for path in sorted([*code, *map(Path, task.own_files)])),
        )

    def check(self, attack: str, rule: str) -> None:
        """Raises if the task cannot have them."""
        if adversary := Adversary.of(self._variant(attack, rule), self._sources):
            adversary.check(self._prepared.export.bundle.signature)

    def share_lying(self, attack: str) -> float:
        """Attackers are whole devices, so in a small fleet this is not the share that was asked for."""
        adversary = Adversary.of(self._variant(attack, self._task.aggregation.rule), self._sources)
        return len(adversary.names) / len(self._sources) if adversary else 0.0

    def _share(self, attack: str) -> float:
        return 0.0 if attack == "none" else self._attackers or ATTACKS[attack].share

    def _variant(self, attack: str, rule: str) -> Task:
        strength = None if attack in ("none", *WITHOUT_STRENGTH) else self._strength
        simulation = {"attack": attack, "attackers": self._share(attack), "attack_strength": strength}
        aggregation: dict[str, Any] = {"rule": rule} | ({} if rule in TOLD_RULES else {"tolerate": None})
        task = load_task(self._task, simulation=simulation, aggregation=aggregation)
        try:
            # No device is slower than another here, so `wait_for` would always leave out the same ones.
            return load_task(task, simulation={"wire": False}, training={"wait_for": 1.0})
        except FedlingError:  # it has a feature that needs the messages
            return task

    def run(self, attack: str, rule: str) -> PoisonedRun:
        task = self._variant(attack, rule)
        if self._cache is None:
            return self._made(task)
        path = self._cache / f"{digest(self._identity, msgspec.json.encode(task)).hex()}.json"
        if not path.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            write_json(path, "poisoning trial", 1, self._made(task))
        return read_json(path, "poisoning trial", 1, PoisonedRun)

    def _made(self, task: Task) -> PoisonedRun:
        training = Training(dataclasses.replace(self._prepared, task=task), task.process(), None, {})
        try:
            if task.simulation.wire:
                coordinator = in_memory_coordinator(training, len(self._sources))
                run_in_memory(coordinator, virtual_devices(task, self._sources, IN_MEMORY))
            else:
                DirectTransport(training, self._sources, Executor()).run()
        except FedlingError as error:
            return PoisonedRun(failure=str(error))
        assets, weights = training.assets, training.checkpoint.state.model.weights
        score = assets.metrics(weights, self._test)[self.metric]
        if not math.isfinite(score):
            return PoisonedRun(failure=f"The model's {self.metric} is not a number.")
        adversary, dropped = Adversary.of(task, self._sources), training.anomaly_scores.dropped()
        liars = adversary.names if adversary else frozenset()
        return PoisonedRun(
            score=score,
            untrained=assets.metrics(self._prepared.export.weights, self._test)[self.metric],
            success=self._successes(task, assets, weights, assets.preprocessing.scaled(self._test)),
            attackers_dropped=len(dropped & liars) / max(len(liars), 1),
            honest_dropped=len(dropped - liars) / (len(self._sources) - len(liars)),
        )

    def _successes(
        self, task: Task, assets: Assets, weights: np.ndarray, test: Examples
    ) -> dict[str, float | None]:
        """Of the task's attack if it is targeted, and of every targeted one on a clean model."""
        if assets.bundle.signature.targets[0].kind == "value":
            return {}
        successes = {}
        for name, attack in ATTACKS.items():
            if attack.goal and task.simulation.attack in ("none", name):
                keys = SimulationSettings(attack=name, attackers=self._share(name))
                goal = Adversary(msgspec.structs.replace(task, simulation=keys), self._sources).goal(assets)
                successes[name] = goal.success(assets.trainer, weights, test)
        return successes
