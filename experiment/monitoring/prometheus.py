"""Runs as Prometheus metrics. No label names a device, so a larger fleet makes no more series."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from ...foundation.local_site import HttpResponse
from ..live import State
from .run_view import RunStatus

# By name: the help text, and the label beside "run", if any.
_GAUGES = {
    "state": ("1 for the state that the run is in", "state"),
    "round": ("The last finished round", None),
    "rounds_planned": ("The rounds that the task asks for", None),
    "round_devices": ("Devices of the exchange in hand", "stage"),
    "devices": ("Devices that have joined, are online, are suspected or are dropped", "state"),
    "model_metric": ("The last evaluation", "metric"),
    "privacy_epsilon": ("Epsilon spent so far", None),
    "privacy_epsilon_budget": ("The epsilon at which the run stops", None),
}
_COUNTERS = {
    "updates_total": ("Updates in finished rounds", "outcome"),
    "traffic_bytes_total": ("Bytes on the devices' links", "direction"),
    "elapsed_seconds_total": ("Time until the last finished round; modelled, in a simulation", None),
}


def exposition(statuses: Sequence[RunStatus]) -> HttpResponse:
    families = {
        name: kind(f"fedling_{name}", text, labels=["run", label] if label else ["run"])
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
        for name, (text, label) in table.items()
    }
    for status in statuses:
        for name, labels, value in _samples(status):
            if value is not None:
                families[name].add_metric([status.name, *labels], value)
    return HttpResponse(generate_latest(_Collected(list(families.values()))), CONTENT_TYPE_PLAIN_0_0_4)


@dataclass(frozen=True)
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _samples(status: RunStatus) -> Iterator[tuple[str, list[str], float | None]]:
    for state in get_args(State):
        yield "state", [state], int(state == status.state)
    yield "round", [], status.round
    yield "rounds_planned", [], status.rounds or None
    for stage in ("invited", "accepted", "refused"):
        yield "round_devices", [stage], getattr(status.progress, stage, 0)
    for state in ("joined", "online", "suspected", "dropped"):
        yield "devices", [state], getattr(status, state)
    for metric, value in status.metrics.items():
        yield "model_metric", [metric], value
    if status.privacy:
        yield "privacy_epsilon", [], status.privacy.epsilon
        yield "privacy_epsilon_budget", [], status.privacy.budget_epsilon
    yield "updates_total", ["accepted"], status.updates
    yield "updates_total", ["refused"], status.refused
    yield "traffic_bytes_total", ["up"], status.bytes.up
    yield "traffic_bytes_total", ["down"], status.bytes.down
    yield "elapsed_seconds_total", [], status.elapsed_s
