"""`fedling ledger`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from .options import FOLDER, json_option, print_json

if TYPE_CHECKING:
    from ..experiment.ledger_check import LedgerReport
    from ..ledger.credit import DeviceCredit

MAX_ROWS = 50


@click.group()
def ledger() -> None:
    """Check a run's record of who contributed what."""


@ledger.command()
@click.argument("run", type=FOLDER)
@click.option(
    "--head",
    "heads",
    multiple=True,
    metavar="HEAD",
    help="A device's state folder, a peer's run folder, or NUMBER:HASH. It finds a cut tail.",
)
@click.option("--fleet", type=FOLDER, metavar="DIR", help="Accept only its members.")
@json_option
def verify(run: Path, heads: tuple[str, ...], fleet: Path | None, as_json: bool) -> None:
    """Check every signature and link, and report each device's credit."""
    from ..experiment.ledger_check import verify_ledger

    fleet_key = None
    if fleet:
        from ..coordinator import Fleet

        fleet_key = Fleet.open(fleet).settings.fleet_key
    report = verify_ledger(run, heads, fleet_key)
    print_json(report) if as_json else _show(report, pinned=bool(fleet))
    if not report.valid:
        raise SystemExit(1)


def _show(report: "LedgerReport", *, pinned: bool) -> None:
    if report.problems:
        click.echo("\n".join(["The ledger is NOT valid.", *report.problems]))
        return
    chains = f" in {report.chains:,} chains" if report.chains > 1 else ""
    verdict = f"Signed two histories, and so earn no credit: {', '.join(report.exposed)}."
    click.echo(verdict if report.exposed else "The ledger is valid.")
    click.echo(f"{report.entries:,} entries{chains}, up to round {report.rounds:,}. Head: {report.head}")
    lines = [*(f"Signed by {signer}" for signer in report.signers), *report.notes]
    if not pinned:
        lines += [f"Its signers are enrolled in the fleet with the key {key}." for key in report.fleet_keys]
    if not report.heads_checked:
        lines.append(
            "Whoever holds that key could have cut or rewritten it. A device's --head rules that out."
        )
    click.echo("\n".join(lines))
    if report.credits:
        _show_credits(report.credits)


def _show_credits(credits: "list[DeviceCredit]") -> None:
    from .lines import print_lines

    rows = [("device", "updates", "signed", "examples", "credit", "share")] + [
        (
            one.name,
            f"{one.updates:,}",
            f"{one.signed:,}",
            f"{one.examples:,}",
            f"{one.credit:.2f}",
            f"{one.share:.1%}",
        )
        for one in credits[:MAX_ROWS]
    ]
    click.echo()
    print_lines(rows)
    if len(credits) > MAX_ROWS:
        click.echo(f"And {len(credits) - MAX_ROWS:,} more, which --json lists.")
