"""A run in the terminal: its progress, then its results."""

from collections.abc import Iterator, Mapping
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

from ..coordinator import OnRound
from ..experiment import RoundRecord, Summary, Task
from ..foundation import byte_size

console = Console(markup=False, highlight=False, emoji=False)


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
    columns = (
        SpinnerColumn(),
        BarColumn(16),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        line = bar.add_task("preparing the model", total=rounds + 1e-9)
        metrics = ""

        def on_round(record: RoundRecord) -> None:
            nonlocal metrics
            metrics = _metrics_text(record.metrics) or metrics
            text = f"{metrics}  {byte_size(record.bytes.total)}"
            bar.update(
                line,
                completed=record.round,
                description=text if record.round < rounds else "writing the model",
            )
            if record.metrics and not console.is_terminal:
                print(
                    f"round {record.round}/{rounds}  {record.updates} of {record.invited} devices  {text}",
                    flush=True,
                )

        yield on_round


def show_summary(summary: Summary, run: Path) -> None:
    refused = f" ({summary.refused} refused or missing)" if summary.refused else ""
    console.print(
        f"\n{summary.rounds} rounds, {summary.updates:,} updates from {summary.devices:,} devices"
        f"{refused}, {summary.parameters:,} parameters.\n"
    )
    results = table(f"On {summary.evaluated_on}", "model", *(["int8"] if summary.int8_metrics else []))
    for name, value in summary.metrics.items():
        results.add_row(
            name, number(value), *([number(summary.int8_metrics.get(name))] if summary.int8_metrics else [])
        )
    console.print(results)
    traffic, saving = summary.bytes, summary.float32_payload_bytes / summary.bytes.total
    console.print(f"\nOver MQTT: {byte_size(traffic.up)} up and {byte_size(traffic.down)} down.")
    if saving > 1:
        console.print(
            f"As bare float32 it would be {byte_size(summary.float32_payload_bytes)}: "
            f"{saving:.1f} times fewer bytes, {1 - 1 / saving:.1%} saved."
        )
    console.print(
        f"\nThe run is in {run}: model.keras, model.tflite, report.html and summary.json.", soft_wrap=True
    )
