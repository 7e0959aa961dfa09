"""A run in the terminal: its progress, then its results."""

import json
import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Table

from ..experiment import OnRound, RoundRecord, Summary, Task
from ..experiment.monitoring import RunStatus
from ..experiment.run_folder import PrivacySpent
from ..experiment.suspects import read_suspects
from ..foundation import byte_size, duration
from ..protocol.refusal_log import printable
from .lines import print_lines

console = Console(markup=False, highlight=False, emoji=False)
_FILES = ("model.keras", "model.tflite", "encoder.tflite", "head.tflite", "predictions.csv", "report.html")
# Fedling's own measurements, whose names alone say little.
_MEASUREMENTS = {
    "dissimilarity": "Dissimilarity of the last round's updates, 1 where all agree",
    "wrapped": "Share of the last secure sum's entries that overflowed",
}


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.4g}"


def table(*columns: str) -> Table:
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def _metrics_text(metrics: Mapping[str, float | None]) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in list(metrics.items())[:3])


@contextmanager
def progress(task: Task) -> Iterator[OnRound]:
    """A live bar in a terminal. Elsewhere, a line for each evaluated round."""
    rounds = task.training.rounds
    who = {"central": "devices", "gossip": "peers"}.get(task.topology.kind, "parties")
    columns = (
        SpinnerColumn(),
        BarColumn(16),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        # A total that is never reached keeps the spinner and the clock going while the model is written.
        line = bar.add_task("preparing the model", total=rounds + 1e-9)
        metrics = ""

        def on_round(record: RoundRecord) -> None:
            nonlocal metrics
            metrics = _metrics_text(record.metrics) or metrics
            text = f"{metrics}  {byte_size(record.bytes.total)}" if record.bytes.total else metrics
            bar.update(
                line,
                completed=record.round,
                description=text if record.round < rounds else "writing the model",
            )
            if record.metrics and not console.is_terminal:
                devices = f"{record.updates} of {record.invited} {who}  " if record.invited else ""
                print(f"round {record.round}/{rounds}  {devices}{text}", flush=True)

        yield on_round


def _privacy_text(spent: PrivacySpent) -> str:
    sentences = ["Privacy:"]
    if (epsilon := spent.epsilon) is not None:
        budget = f"epsilon {epsilon:.3g} of {number(spent.budget_epsilon)} at delta {number(spent.delta)}"
        if_seen = spent.epsilon_if_seen or 0
        seen = f" ({if_seen:.3g} against someone who sees who took part)" if if_seen > epsilon else ""
        sentences.append(f"{budget}, {spent.noise} noise{seen}.")
    if spent.secure_aggregation:
        sentences.append("Secure aggregation is on.")
    if spent.key_holder:
        sentences.append(f"Updates are encrypted for {spent.key_holder}.")
    return " ".join(sentences)


def _headline(summary: Summary) -> str:
    if summary.updates:
        updates = f"{summary.updates:,} updates from {summary.devices:,} devices"
    elif summary.privacy and summary.privacy.devices:
        updates = f"secret samples of {summary.devices:,} devices"
    else:
        updates = "no training"
    rounds = "1 round" if summary.rounds == 1 else f"{summary.rounds} rounds"
    refused = f" ({summary.refused} refused or missing)" if summary.refused else ""
    return f"{rounds}, {updates}{refused}, {summary.parameters:,} parameters."


def _metrics_table(summary: Summary) -> Table:
    columns = {"model": summary.metrics} | ({"int8": summary.int8_metrics} if summary.int8_metrics else {})
    results = table(f"On {summary.evaluated_on}", *columns)
    for name in summary.metrics:
        results.add_row(name, *(number(metrics.get(name)) for metrics in columns.values()))
    return results


def show_summary(summary: Summary, run: Path, *, modelled: bool = False) -> None:
    console.print(f"\n{_headline(summary)}\n")
    console.print(_metrics_table(summary))
    if spread := summary.spread:
        console.print(
            f"\n{spread.metric} over {spread.devices:,} devices, each on its own data: {number(spread.mean)} "
            f"± {spread.deviation:.2g}, and {number(spread.worst_tenth)} for the worst tenth."
        )
    if summary.clusters:
        console.print(f"Devices in each cluster: {', '.join(str(len(names)) for names in summary.clusters)}.")
    for name, value in summary.measurements.items():
        shown = number(value) if isinstance(value, float) else textwrap.shorten(json.dumps(value), 200)
        console.print(f"{_MEASUREMENTS.get(name, name)}: {shown}")
    if summary.privacy:
        console.print(f"\n{_privacy_text(summary.privacy)}")
    standings = Counter(suspect.standing for suspect in read_suspects(run).values())
    if barred := [f"{standings[word]:,} {word}" for word in ("dropped", "suspected") if standings[word]]:
        command = shlex.join(["fedling", "suspects", str(run)])
        console.print(f"Devices: {', '.join(barred)}. See `{command}`.", soft_wrap=True)
    traffic, saving = summary.bytes, summary.float32_payload_bytes / max(summary.bytes.total, 1)
    console.print(f"\nOver MQTT: {byte_size(traffic.up)} up and {byte_size(traffic.down)} down.")
    if saving > 1:
        console.print(
            f"As bare float32 it would be {byte_size(summary.float32_payload_bytes)}: "
            f"{saving:.1f} times fewer bytes, {1 - 1 / saving:.1%} saved."
        )
    if modelled:
        console.print(f"On the modelled hardware and links, the rounds took {duration(summary.elapsed_s)}.")
    _show_files(run)


def show_party(summary: Summary, run: Path) -> None:
    measurements = dict(summary.measurements)
    shared = measurements.pop("shared_people")
    console.print(
        f"\n{summary.rounds} rounds among {summary.devices} parties that share {shared:,} people.\n"
    )
    if summary.metrics:
        results = table("", f"on {summary.evaluated_on}", *(f"at {name}" for name in measurements))
        for metric, value in summary.metrics.items():
            results.add_row(
                metric, number(value), *(number(own.get(metric)) for own in measurements.values())
            )
        console.print(results, "")
    console.print(
        f"Over MQTT: {byte_size(summary.bytes.up)} to the host and {byte_size(summary.bytes.down)} from it."
    )
    _show_files(run)


def _show_files(run: Path) -> None:
    files = [name for name in _FILES if (run / name).exists()]
    console.print(f"\nThe run is in {run}: {', '.join(files)} and summary.json.", soft_wrap=True)


def show_runs(statuses: Sequence[RunStatus]) -> None:
    metrics = list(dict.fromkeys(name for status in statuses for name in status.metrics))
    rows = [["run", "state", "rounds", *metrics, "up", "down", "updates", "refused", "epsilon"]]
    for status in statuses:
        rounds = f"{status.round}/{status.rounds}" if status.rounds else str(status.round)
        figures = (
            *(number(status.metrics.get(name)) for name in metrics),
            *map(byte_size, (status.bytes.up, status.bytes.down)),
            *("n/a" if count is None else f"{count:,}" for count in (status.updates, status.refused)),
            number(status.privacy and status.privacy.epsilon),
        )
        rows.append([status.name, status.state or "", rounds, *figures])
    print_lines(rows if any(status.privacy for status in statuses) else [row[:-1] for row in rows])
    for status in statuses:
        if status.trouble:
            print(printable(f"{status.name}: {status.trouble}"))
