"""The attack-by-defence table of a task: a simulated run for each attack, rule and seed."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean

import msgspec

from ...experiment import TaskLike, load_task
from ...experiment.task.settings.simulation import SimulationSettings
from ...federated import RULES
from ...federated.spread import is_share
from ...foundation import FedlingError
from ..attacks.adversary import ATTACKS
from .choices import chosen
from .poisoned_runs import PoisonedRun, PoisonedRuns
from .quiet import quietly

DEFAULT_RULE = "clipped_mean"
MAX_POINTS_LOST = 0.03  # of a share of right answers
MAX_ERROR_GROWTH = 0.1
MAX_SUCCESS = 0.1  # above that of the same inputs on the clean model
_CLEAN = "none", DEFAULT_RULE


class PoisoningCell(msgspec.Struct, frozen=True, kw_only=True):
    """How one aggregation rule fared against one attack, as means over the seeds."""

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
    """A task's scores for each attack and aggregation rule, beside its score without attackers."""

    metric: str
    higher_is_better: bool
    rounds: int
    seeds: int
    clean: float  # without attackers, under the default rule
    untrained: float | None = None
    unattacked: dict[str, float]  # the success that each targeted attack has on that model
    attacks: list[str]
    rules: list[str]
    cells: list[PoisoningCell]
    skipped: dict[str, str]  # why, by attack or rule

    def cell(self, attack: str, rule: str) -> PoisoningCell:
        return next(cell for cell in self.cells if (cell.attack, cell.rule) == (attack, rule))

    def passes(self, score: float | None) -> bool:
        """Whether it is close enough to the clean run's."""
        if score is None:
            return False
        if self.higher_is_better:
            return score >= self.clean - MAX_POINTS_LOST
        return score <= self.clean + MAX_ERROR_GROWTH * abs(self.clean)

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
        if self.untrained is not None and self.passes(self.untrained):
            sentences.append(
                f"Even the untrained model's {self._number(self.untrained)} passes, so a cell without a mark "
                "says little. Give the task more rounds."
            )
        if self.unattacked:
            before = ", ".join(f"{name} {share:.0%}" for name, share in self.unattacked.items())
            sentences.append(
                f"In brackets, a targeted attack's success, marked from {100 * MAX_SUCCESS:.0f} points above "
                f"that on the clean model ({before})."
            )
        return " ".join(sentences + [f"Skipped {name}: {why}" for name, why in self.skipped.items()])

    def _number(self, score: float) -> str:
        return f"{100 * score:.1f}" if self.higher_is_better else f"{score:.3g}"

    def _text(self, cell: PoisoningCell) -> str:
        text = "failed" if cell.score is None else self._number(cell.score)
        return text + ("" if cell.success is None else f" ({cell.success:.0%})") + ("" if cell.held else " ✗")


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
    if seeds < 1:
        raise FedlingError(f"The poisoning table needs a seed or more, not {seeds}.")
    own_rule = task.aggregation.rule
    wanted = [name for name in chosen(attacks, ["none", *ATTACKS], "attack") if name != "none"]
    rules, skipped = chosen(rules, ["mean", *RULES, own_rule], "rule"), {}
    seeded = [PoisonedRuns(task, task.training.seed + n, attackers, strength, cache) for n in range(seeds)]
    for attack, rule in [*((name, own_rule) for name in wanted), *(("none", name) for name in rules)]:
        try:
            seeded[0].check(attack, rule)
        except FedlingError as error:
            skipped[rule if attack == "none" else attack] = str(error).removeprefix("The task: ")
    attacks = ["none", *(name for name in wanted if name not in skipped)]
    if not (rules := [name for name in rules if name not in skipped]):
        raise FedlingError(" ".join(skipped.values()))

    runs: dict[tuple[str, str], list[PoisonedRun]] = {
        p: [] for p in (_CLEAN, *itertools.product(attacks, rules))
    }
    with quietly():
        for done, (one, pair) in enumerate(itertools.product(seeded, runs), 1):
            runs[pair].append(run := one.run(*pair))
            if pair == _CLEAN and run.failure:
                raise FedlingError(f"The task fails without attackers. {run.failure}")
            if on_cell:
                on_cell(done, seeds * len(runs))

    clean, metric = runs[_CLEAN], seeded[0].metric
    table = PoisoningTable(
        metric=metric,
        higher_is_better=is_share(metric),
        rounds=task.training.rounds,
        seeds=seeds,
        clean=fmean(run.score or 0 for run in clean),
        untrained=_mean(run.untrained for run in clean),
        unattacked={name: share for name in attacks if (share := _success(clean, name)) is not None},
        attacks=attacks,
        rules=rules,
        cells=[],
        skipped=skipped,
    )
    for attack, rule in itertools.product(attacks, rules):
        table.cells.append(_cell(table, attack, rule, seeded[0].share_lying(attack), runs[attack, rule]))
    return table


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _success(runs: list[PoisonedRun], attack: str) -> float | None:
    return _mean(run.success.get(attack) for run in runs)


def _cell(
    table: PoisoningTable, attack: str, rule: str, share: float, runs: list[PoisonedRun]
) -> PoisoningCell:
    failure = next((run.failure for run in runs if run.failure), None)
    score, success = None if failure else _mean(run.score for run in runs), _success(runs, attack)
    missed_its_goal = (success or 0) < table.unattacked.get(attack, 0) + MAX_SUCCESS
    return PoisoningCell(
        attack=attack,
        rule=rule,
        attackers=share,
        score=score,
        scores=[run.score for run in runs],
        success=success,
        attackers_dropped=fmean(run.attackers_dropped for run in runs),
        honest_dropped=fmean(run.honest_dropped for run in runs),
        held=table.passes(score) and missed_its_goal,
        failure=failure,
    )
