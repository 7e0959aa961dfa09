"""The end of one party's run, in the terminal."""

from pathlib import Path

from ..experiment import Summary
from ..foundation import byte_size
from .display import console, number, table

_FILES = ("model.keras", "model.tflite", "encoder.tflite", "head.tflite", "predictions.csv", "report.html")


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
    files = [name for name in _FILES if (run / name).exists()]
    console.print(f"\nThe run is in {run}: {', '.join(files)} and summary.json.", soft_wrap=True)
