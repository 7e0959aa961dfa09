"""An audit as tables, a page and a JSON file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ...experiment.pages import render
from ...foundation import write_atomically, write_json
from .defences import CONTROL, FLOAT32
from .findings import Audit, Finding, LeakScore
from .pictures import Picture
from .typed_words import ANYONES, ITS_BASELINE

FORMAT = 1
_NOTABLE = 0.1


@dataclass(frozen=True)
class ReportCell:
    """The text of one cell of an `Overview`, and the leak that sets its colour."""

    text: str
    leak: float = 0.0


@dataclass(frozen=True)
class Overview:
    """A table of attacks' scores, with a row for each defence and a column for each trial."""

    title: str
    columns: list[str]
    rows: list[list[ReportCell]]


def heading(finding: Finding) -> str:
    rows = "" if finding.rows is None else ", 1 row" if finding.rows == 1 else f", {finding.rows} rows"
    return finding.title + rows


def overviews(audit: Audit) -> list[Overview]:
    """Defences by trials: one table for updates, and one for the final model."""
    tables = []
    for of_updates, title in (
        (True, f"What the updates of round {audit.watched_round} give away"),
        (False, f"What the model gives away after round {audit.rounds}"),
    ):
        made = [one for one in audit.findings if one.attacks_updates == of_updates and not one.unsuited]
        rows = []
        for defence in audit.defences:
            row = [ReportCell(defence.title + " *" * defence.is_tasks_own)]
            row += (_cell(finding.scores.get(defence.name)) for finding in made)
            if not of_updates:
                row.append(ReportCell("-" if defence.metric is None else f"{defence.metric:.3g}"))
            rows.append(row)
        if made:
            columns = ["Defence", *map(heading, made), *([] if of_updates else [audit.metric])]
            tables.append(Overview(title, columns, rows))
    return tables


def _cell(score: LeakScore | None) -> ReportCell:
    return ReportCell(f"{score.value:z.2f} ({score.baseline:z.2f})", score.leak) if score else ReportCell("-")


def notes(audit: Audit) -> list[str]:
    lines = []
    if overviews(audit):
        mark = "* marks the task's own defence. " * any(one.is_tasks_own for one in audit.defences)
        lines.append(
            "Each cell is an attack's score, where 1 is complete success, and in brackets its baseline. "
            f"{mark}Noise is for epsilon {audit.epsilon:g} over {audit.rounds} rounds. "
            "The control is float32 on other rows than those that are scored. "
            "An attack that fails proves nothing about better ones."
        )
    for finding in audit.findings:
        lines += _doubts(finding)
        for defence in audit.defences:
            more = finding.scores[defence.name].more if defence.name in finding.scores else {}
            if more.get(ANYONES, 0) > more.get(ITS_BASELINE, 0) + _NOTABLE:
                lines.append(
                    f"{heading(finding)}: {defence.title} hides who typed what, but gives away "
                    f"{more[ANYONES]:.0%} of the cohort's words, where a guess gets {more[ITS_BASELINE]:.0%}."
                )
    lines += [
        f"{one.title} does not suit this task: {one.unsuited.rstrip('.')}."
        for one in audit.findings
        if one.unsuited
    ]
    lines += [
        f"The task does not run with {one.title}: {one.refused.rstrip('.')}."
        for one in audit.defences
        if one.refused
    ]
    if audit.set_aside and audit.defences:
        lines.append(f"The trials of leaks ran without the task's {', '.join(audit.set_aside)}.")
    return lines


def _doubts(finding: Finding) -> Iterator[str]:
    """A trial tells defences apart only if it finds something without them, and nothing in the control."""
    scores, title = finding.scores, heading(finding)
    if not (control := scores.get(CONTROL.name)):
        return
    if control.leak > _NOTABLE:
        yield f"{title}: the control scores too, so only what exceeds it comes from the scored rows."
    elif plain := scores.get(FLOAT32.name):
        if not plain.leak or plain.value <= control.value + (plain.margin or 0):
            yield f"{title} is no evidence for any defence, as even float32 is within chance."
    elif not any(score.leak for score in scores.values()):
        yield f"{title} is no evidence for any defence without float32, on which the attack may fail too."


def write_report(audit: Audit, pictures: Mapping[str, Picture | None], out: Path) -> None:
    """`pictures` are by heading. They show devices' data, so only its owner may read the page."""
    page = render(
        Path(__file__).with_name("audit.html.jinja"),
        audit=audit,
        overviews=overviews(audit),
        notes=notes(audit),
        sections=[(heading(one), one, pictures[heading(one)]) for one in audit.findings if not one.unsuited],
    )
    write_atomically(out / "audit.html", page.encode(), private=True)
    write_json(out / "audit.json", "audit", FORMAT, audit)
