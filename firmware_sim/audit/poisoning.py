"""The attack-by-defence table of a task: a simulated run for each attack, rule and seed."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from ... import federated
from ...coordinator import Coordinator, Training
from ...experiment import Task, TaskLike, load_task, prepare
from ...experiment.settings.aggregation import TOLD_RULES
from ...experiment.settings.simulation import WITHOUT_STRENGTH, SimulationSettings
from ...federated import RULES
from ...federated.spread import is_share, main_metric
from ...foundation import FedlingError, did_you_mean, digest, read_json, write_json
from ...models.data import device_sources, split_holdout
from ...models.examples import concatenate
from ...protocol import Identity, Keys
from ...protocol.identity import COORDINATOR
from ..attacks import ATTACKS, Adversary
from ..crew import Crew
from ..simulation import IN_MEMORY, check_data, direct_fleet, run_in_memory, virtual_devices

DEFAULT_RULE = "clipped_mean"
MAX_POINTS_LOST = 0.03  # of a share of right answers
MAX_ERROR_GROWTH = 0.1
MAX_SUCCESS = 0.1  # above that of the same inputs on the clean model


class Cell(msgspec.Struct, frozen=True, kw_only=True):
    """Means over the seeds."""

    attack: str
    rule: str
    attackers: float  # their share of the fleet
    score: float | None  # None when a run failed
    scores: list[float | None]  # by seed
    success: float | None  # of a targeted attack
    attackers_dropped: float
    honest_dropped: float
    held: bool
    failure: str | None


class PoisoningTable(msgspec.Struct, frozen=True, kw_only=True):
    metric: str
    higher_is_better: bool
    rounds: int
    seeds: int
    clean: float  # without attackers, under the default rule
    unattacked: dict[str, float]  # the success that each targeted attack has on that model
    attacks: list[str]
    rules: list[str]
    cells: list[Cell]
    skipped: dict[str, str]  # why, by attack or rule

    def cell(self, attack: str, rule: str) -> Cell:
        return next(cell for cell in self.cells if (cell.attack, cell.rule) == (attack, rule))

    def rows(self) -> list[dict[str, str]]:
        """For people: a row for each attack, by column."""
        rows = []
        for attack in self.attacks:
            cells = [self.cell(attack, rule) for rule in self.rules]
            title = f"{attack}, {cells[0].attackers:.0%}" if cells[0].attackers else attack
            rows.append({"Attack": title} | {Path(cell.rule).name: self._text(cell) for cell in cells})
        return rows

    @property
    def legend(self) -> str:
        bound = (
            f"{100 * MAX_POINTS_LOST:.0f} points below"
            if self.higher_is_better
            else f"{MAX_ERROR_GROWTH:.0%} above"
        )
        sentences = [
            f"The {self.metric} after {self.rounds} rounds, over {self.seeds} seed{'s' * (self.seeds > 1)}.",
            f"✗ marks more than {bound} the clean run's {self._number(self.clean)}.",
        ]
        if self.unattacked:
            before = ", ".join(f"{name} {share:.0%}" for name, share in self.unattacked.items())
            sentences.append(
                f"In brackets, a targeted attack's success, marked from {100 * MAX_SUCCESS:.0f} points above "
                f"that on the clean model ({before})."
            )
        return " ".join(sentences + [f"Skipped {name}: {why}" for name, why in self.skipped.items()])

    def _number(self, score: float) -> str:
        return f"{100 * score:.1f}" if self.higher_is_better else f"{score:.3g}"

    def _text(self, cell: Cell) -> str:
        text = "failed" if cell.score is None else self._number(cell.score)
        return text + ("" if cell.success is None else f" ({cell.success:.0%})") + ("" if cell.held else " ✗")


class _Trial(msgspec.Struct, kw_only=True):
    score: float | None = None
    success: dict[str, float | None] = {}  # by targeted attack
    attackers_dropped: float = 0.0
    honest_dropped: float = 0.0
    failure: str | None = None


def poisoning_table(
    task: TaskLike,
    *,
    attacks: Sequence[str] | None = None,
    rules: Sequence[str] | None = None,
    seeds: int = 1,
    rounds: int | None = None,
    attackers: float | None = None,
    strength: float | None = None,
    cache: Path | None = None,
    on_cell: Callable[[int, int], None] | None = None,
) -> PoisoningTable:
    """By default all attacks by all rules, each attack with its usual share of `attackers` and `strength`.

    Finished runs are kept in the `cache` folder. `on_cell` is told how many runs are done, and of how many.
    """
    changes = {"rounds": rounds} if rounds else {}
    task = load_task(task, training=changes, simulation=msgspec.to_builtins(SimulationSettings()))
    if task.topology.kind != "central" or task.training.clusters or task.training.local_layers:
        raise FedlingError("The poisoning table needs a task in which a coordinator trains one whole model.")
    own_rule = task.aggregation.rule
    wanted = _known([name for name in attacks or ATTACKS if name != "none"], ATTACKS, "attack")
    every_rule = dict.fromkeys(["mean", *RULES, own_rule])
    rules, skipped = _known(rules or list(every_rule), every_rule, "rule"), {}
    benches = [_Bench(task, task.training.seed + n, attackers, strength, cache) for n in range(seeds)]
    for attack, rule in [*((name, own_rule) for name in wanted), *(("none", name) for name in rules)]:
        try:
            if adversary := Adversary.of(benches[0].variant(attack, rule), benches[0].sources):
                adversary.check(benches[0].prepared.export.bundle.signature)
        except FedlingError as error:
            skipped[rule if attack == "none" else attack] = str(error).removeprefix("The task: ")
    attacks = ["none", *(name for name in wanted if name not in skipped)]
    if not (rules := [name for name in rules if name not in skipped]):
        raise FedlingError(" ".join(skipped.values()))

    pairs = dict.fromkeys([("none", DEFAULT_RULE), *itertools.product(attacks, rules)])
    trials: dict[tuple[str, str], list[_Trial]] = {pair: [] for pair in pairs}
    with _quietly():
        for done, (bench, pair) in enumerate(itertools.product(benches, pairs), 1):
            trials[pair].append(trial := bench.trial(*pair))
            if pair == ("none", DEFAULT_RULE) and trial.failure:
                raise FedlingError(f"The task fails without attackers. {trial.failure}")
            if on_cell:
                on_cell(done, seeds * len(pairs))

    clean, metric = trials["none", DEFAULT_RULE], benches[0].metric
    table = PoisoningTable(
        metric=metric,
        higher_is_better=is_share(metric),
        rounds=task.training.rounds,
        seeds=seeds,
        clean=fmean(trial.score or 0 for trial in clean),
        unattacked={name: share for name in attacks if (share := _success(clean, name)) is not None},
        attacks=attacks,
        rules=rules,
        cells=[],
        skipped=skipped,
    )
    for attack, rule in itertools.product(attacks, rules):
        table.cells.append(_cell(table, attack, rule, benches[0].share(attack), trials[attack, rule]))
    return table


def _known(names: Sequence[str], known: Collection[str], what: str) -> list[str]:
    for name in names:
        if name not in known:
            raise FedlingError(f"There is no {what} called {name!r}. {did_you_mean(name, known)}")
    return list(dict.fromkeys(names))


def _success(trials: list[_Trial], attack: str) -> float | None:
    shares = [share for trial in trials if (share := trial.success.get(attack)) is not None]
    return fmean(shares) if shares else None


def _cell(table: PoisoningTable, attack: str, rule: str, share: float, trials: list[_Trial]) -> Cell:
    failure = next((trial.failure for trial in trials if trial.failure), None)
    score, success = None if failure else fmean(t.score or 0 for t in trials), _success(trials, attack)
    held = score is not None and (
        score >= table.clean - MAX_POINTS_LOST
        if table.higher_is_better
        else score <= table.clean * (1 + MAX_ERROR_GROWTH)
    )
    return Cell(
        attack=attack,
        rule=rule,
        attackers=share,
        score=score,
        scores=[trial.score for trial in trials],
        success=success,
        attackers_dropped=fmean(trial.attackers_dropped for trial in trials),
        honest_dropped=fmean(trial.honest_dropped for trial in trials),
        held=held and (success or 0) < table.unattacked.get(attack, 0) + MAX_SUCCESS,
        failure=failure,
    )


class _Bench:
    """The task with one seed."""

    def __init__(
        self, task: Task, seed: int, attackers: float | None, strength: float | None, cache: Path | None
    ) -> None:
        quick = {"seed": seed, "evaluate_every": task.training.rounds, "deliver_every": 0, "patience": None}
        self._task, self._attackers, self._strength = load_task(task, training=quick), attackers, strength
        self.sources, self.prepared, self._cache = device_sources(task.data, seed), prepare(self._task), cache
        prepared, bundle = self.prepared, self.prepared.export.bundle
        self.metric, data = main_metric(bundle.metric_names), check_data(prepared, self.sources)
        if prepared.test is None and not task.data.holdout:
            raise FedlingError(
                "The poisoning table needs rows to judge by. Set test or holdout under [data]."
            )
        self._test = prepared.test or concatenate(
            [
                split_holdout(one.read(prepared.schema, bundle.signature), prepared.schema)[1]
                for one in self.sources.values()
            ]
        )
        code = [*Path(federated.__file__).parent.glob("*.py"), *Path(__file__).parents[1].glob("attack*.py")]
        self._identity = digest(
            msgspec.json.encode((prepared.fingerprint(), data)),
            *(array.tobytes() for array in self._test.x + self._test.y),
            *(path.read_bytes() for path in sorted([*code, *map(Path, task.own_files)])),
        )

    def share(self, attack: str) -> float:
        return 0.0 if attack == "none" else self._attackers or ATTACKS[attack].share

    def variant(self, attack: str, rule: str) -> Task:
        strength = None if attack in ("none", *WITHOUT_STRENGTH) else self._strength
        simulation = {"attack": attack, "attackers": self.share(attack), "attack_strength": strength}
        aggregation: dict[str, Any] = {"rule": rule} | ({} if rule in TOLD_RULES else {"tolerate": None})
        task = load_task(self._task, simulation=simulation, aggregation=aggregation)
        try:
            return load_task(task, simulation={"wire": False})
        except FedlingError:  # it has a feature that needs the messages
            return task

    def trial(self, attack: str, rule: str) -> _Trial:
        task = self.variant(attack, rule)
        if self._cache is None:
            return self._run(task)
        path = self._cache / f"{digest(self._identity, msgspec.json.encode(task)).hex()}.json"
        if not path.exists():
            self._cache.mkdir(parents=True, exist_ok=True)
            write_json(path, "poisoning trial", 1, self._run(task))
        return read_json(path, "poisoning trial", 1, _Trial)

    def _run(self, task: Task) -> _Trial:
        training = Training(dataclasses.replace(self.prepared, task=task), task.process(), None, {})
        try:
            if task.simulation.wire:
                identity = Identity(COORDINATOR, Keys.generate(), IN_MEMORY)
                coordinator = Coordinator(training, identity, len(self.sources))
                run_in_memory(coordinator, virtual_devices(task, self.sources, IN_MEMORY))
            else:
                direct_fleet(training, self.sources, Crew()).run()
        except FedlingError as error:
            return _Trial(failure=str(error))
        assets, weights = training.assets, training.checkpoint.state.model.weights
        test, trainer = assets.reading.scaled(self._test), assets.trainer
        score = trainer.metrics(trainer.evaluate(weights, test))[self.metric]
        if not math.isfinite(score):
            return _Trial(failure=f"The model's {self.metric} is not a number.")
        success = {}
        for attack in (name for name, known in ATTACKS.items() if known.goal):
            if (
                task.simulation.attack in ("none", attack)
                and assets.bundle.signature.targets[0].kind != "value"
            ):
                keys = SimulationSettings(attack=attack, attackers=self.share(attack))
                goal = Adversary(msgspec.structs.replace(task, simulation=keys), self.sources).goal(assets)
                success[attack] = goal.success(trainer, weights, test)
        adversary, dropped = Adversary.of(task, self.sources), training.suspicion.dropped()
        liars = adversary.names if adversary else frozenset()
        return _Trial(
            score=score,
            success=success,
            attackers_dropped=len(dropped & liars) / max(len(liars), 1),
            honest_dropped=len(dropped - liars) / (len(self.sources) - len(liars)),
        )


@contextmanager
def _quietly() -> Iterator[None]:
    """Refusals and dropped devices are the point here, and no news."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)
