"""`fedling audit`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import FOLDER, cores_option, json_option, task_argument

if TYPE_CHECKING:
    from ..firmware_sim.audit import Audit

_LEAK_STYLES = ((0.5, "red"), (0.15, "yellow"))


@click.command()
@task_argument
@click.option("--out", type=FOLDER, default="runs/audit", help="For audit.html and audit.json.")
@click.option(
    "--trial",
    "trials",
    multiple=True,
    metavar="NAME",
    help="Only these, of gradient_inversion, typed_words, update_membership, model_inversion, "
    "model_membership and poisoning.",
)
@click.option(
    "--defence",
    "defences",
    multiple=True,
    metavar="NAME",
    help="Only these, of float32, compressed, exact_sum, secure_sum, central, central_released, "
    "shared, local and own.",
)
@click.option("--epsilon", type=float, help="For the defences with noise.  [default: the task's, or 8]")
@click.option("--rounds", type=click.IntRange(min=1), help="In place of the task's.")
@click.option(
    "--watch",
    "watched_round",
    type=click.IntRange(min=1),
    default=1,
    metavar="ROUND",
    help="The round whose updates are attacked.",
)
@click.option(
    "--rows",
    type=click.IntRange(min=1),
    multiple=True,
    help="That each device holds in that round.  [default: one batch, and a whole round's]",
)
@click.option(
    "--steps", type=click.IntRange(1, 100_000), default=1000, help="Of gradient inversion's search."
)
@click.option("--attack", "attacks", multiple=True, metavar="NAME", help="Poison in only these ways.")
@click.option("--rule", "rules", multiple=True, metavar="NAME", help="Meet poison with only these rules.")
@click.option("--seeds", type=click.IntRange(1, 100), default=1, help="For poisoning.")
@click.option(
    "--attackers",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="SHARE",
    help="Of the fleet that poisons.  [default: each attack's]",
)
@click.option(
    "--strength", type=click.FloatRange(0, min_open=True), help="Of the poison.  [default: each attack's]"
)
@cores_option
@json_option
def audit(task: Path, out: Path, as_json: bool, **options: Any) -> None:
    """Attack a task in simulation, with and without defences."""
    from rich.console import Console

    from ..firmware_sim.audit import audit

    aside = Console(stderr=True, markup=False, highlight=False)
    with aside.status("") as status:
        found = audit(task, out, progress=status.update if aside.is_terminal else aside.print, **options)
    if as_json:
        click.echo((out / "audit.json").read_text(encoding="utf-8"), nl=False)
    else:
        _show(found, out)


def _show(found: "Audit", out: Path) -> None:
    from rich.text import Text

    from ..firmware_sim.audit.report import notes, overviews
    from .display import console, table

    for overview in overviews(found):
        console.print(f"\n{overview.title}", style="bold")
        results = table(*overview.columns)
        for row in overview.rows:
            styles = (next((s for least, s in _LEAK_STYLES if cell.leak >= least), "") for cell in row)
            results.add_row(*(Text(cell.text, style) for cell, style in zip(row, styles, strict=True)))
        results.columns[0].no_wrap = True
        console.print(results)
    if lines := notes(found):
        console.print("\n" + "\n".join(lines))
    if found.poisoning:
        console.print("\nWhat attackers do to the model, by rule", style="bold")
        rows = found.poisoning.rows()
        for columns in _fitting(rows, console.width):
            results = table(*columns)
            for row in rows:
                results.add_row(*(Text(row[name], "red" * row[name].endswith("✗")) for name in columns))
            console.print(results, "")
        console.print(found.poisoning.legend)
    console.print(f"\nWrote audit.html and audit.json in {out}.", soft_wrap=True)


def _fitting(rows: list[dict[str, str]], width: int) -> list[list[str]]:
    """The columns in groups that fit the terminal, each headed by the first."""
    first, *others = widths = {
        name: max(len(name), *(len(row[name]) for row in rows)) + 2 for name in rows[0]
    }
    groups = [[first]]
    for name in others:
        if len(groups[-1]) > 1 and sum(widths[one] for one in (*groups[-1], name)) > width:
            groups.append([first])
        groups[-1].append(name)
    return groups
