"""One audit of a task, from its options to its files."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from ...experiment import Task, TaskLike, load_task
from ...federated import RULES
from ...foundation import FedlingError, PathLike, locked
from ..attacks.adversary import ATTACKS
from ..executor import open_executor
from .choices import chosen
from .defences import DEFAULT_EPSILON, auditable, defences_for
from .findings import Audit, Finding
from .poisoning import poisoning_table
from .quiet import quietly
from .report import heading, write_report
from .subject import AuditedTask
from .trials import TRIALS, LeakTrials, Progress

POISONING = "poisoning"


def audit(
    task: TaskLike,
    out: PathLike,
    *,
    trials: Sequence[str] = (),
    defences: Sequence[str] = (),
    rows: Sequence[int] = (),
    watched_round: int = 1,
    rounds: int | None = None,
    epsilon: float | None = None,
    steps: int = 1000,
    attacks: Sequence[str] = (),
    rules: Sequence[str] = (),
    seeds: int = 1,
    attackers: float | None = None,
    strength: float | None = None,
    cores: int | None = None,
    progress: Progress = lambda _text: None,
) -> Audit:
    """Attack a task's updates and models in simulation, and write `audit.html` and `audit.json` in `out`.

    By default all trials are made under all defences. `attacks` to `strength` are for poisoning.
    """
    whole = load_task(task, **({"training": {"rounds": rounds}} if rounds else {}))
    task, set_aside = auditable(whole)
    known = defences_for(task)
    trials = chosen(trials, [*TRIALS, POISONING], "trial")
    leak_trials = [name for name in TRIALS if name in trials]
    compared = [one for name, one in known.items() if name in chosen(defences, known, "defence")]
    # Poisoning comes last, which is too late to learn of a slip in its options.
    chosen(attacks, ["none", *ATTACKS], "attack")
    chosen(rules, [*RULES, task.aggregation.rule], "rule")
    if POISONING not in trials and (attacks or rules or seeds != 1 or attackers or strength):
        raise FedlingError("Attacks, rules, seeds, attackers and strength are for the poisoning trial.")
    if not leak_trials and (defences or rows or epsilon is not None or watched_round != 1):
        raise FedlingError(
            "Defences, epsilon, rows and the watched round are for the trials of leaks. "
            "Poisoning runs under the task's own [privacy]."
        )
    if min((steps, seeds, *rows)) < 1:
        raise FedlingError("Steps, seeds and rows must be 1 or more.")
    if epsilon is None:
        epsilon = task.privacy.epsilon or DEFAULT_EPSILON
    load_task(Task(model=task.model), privacy={"epsilon": epsilon})  # which refuses one out of range
    if not 1 <= watched_round <= task.training.rounds:
        raise FedlingError(f"Round {watched_round} cannot be watched: the task has {task.training.rounds}.")
    progress("Preparing the model")
    subject, out = AuditedTask(task), Path(out)
    with locked(out, "audit"), open_executor(cores=cores) as executor, quietly():
        leaks = LeakTrials(
            subject, compared, executor, progress, epsilon=epsilon, round=watched_round, steps=steps
        )
        found = Audit(
            parameters=subject.bundle.parameters,
            devices=subject.devices,
            devices_per_round=min(task.training.devices_per_round, subject.devices),
            rounds=task.training.rounds,
            watched_round=watched_round,
            epsilon=epsilon,
            steps=steps,
            seed=subject.seed,
            metric=leaks.metric,
            set_aside=set_aside,
        )
        pictures = {}
        for name in leak_trials:
            for finding, picture in leaks.make(name, leaks.sizes(rows)):
                pictures[heading(finding)] = picture
                found = msgspec.structs.replace(found, findings=[*found.findings, finding])
            found = msgspec.structs.replace(found, defences=leaks.defence_results())
            write_report(found, pictures, out)  # so that an audit that is stopped leaves what it has
        if POISONING in trials:
            try:
                table = poisoning_table(
                    whole,
                    attacks=attacks,
                    rules=rules,
                    seeds=seeds,
                    attackers=attackers,
                    strength=strength,
                    cache=out / POISONING,
                    on_cell=lambda done, total: progress(f"Poisoning: {done} of {total} runs"),
                )
                found = msgspec.structs.replace(found, poisoning=table)
            except FedlingError as reason:
                failed = Finding(trial=POISONING, title="Poisoning", unsuited=str(reason))
                found = msgspec.structs.replace(found, findings=[*found.findings, failed])
            write_report(found, pictures, out)
    return found
