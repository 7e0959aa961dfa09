"""A task on virtual devices in memory: the real coordinator, the real devices and the real bytes."""

import os
import random
from collections.abc import Mapping
from pathlib import Path

from ..coordinator import Coordinator, OnRound, lead
from ..edge_client import Device, LocalWork, Shelf
from ..experiment import Prepared, Summary, TaskLike, load_task, prepare
from ..foundation import digest
from ..models.data import Source, device_sources
from ..protocol import Keys, Topics
from ..protocol.topics import check_name
from .virtual_network import VirtualNetwork


def simulate(task: TaskLike, out: str | os.PathLike[str], *, on_round: OnRound | None = None) -> Summary:
    """Run a task on one virtual device for each part of its training data."""
    task = load_task(task)
    sources = device_sources(task.data, task.training.seed)
    prepared = prepare(task)
    return lead(
        prepared,
        Path(out),
        Topics(),
        lambda coordinator: run_in_memory(coordinator, sources),
        on_round,
        fleet_size=len(sources),
        data_fingerprint=check_data(prepared, sources),
    )


def check_data(prepared: Prepared, sources: Mapping[str, Source]) -> dict[str, str]:
    """Read every device's data, so that a bad file stops the run instead of being left out of it."""
    digests = []
    for name, source in sorted(sources.items()):
        check_name(name)
        examples = source.read(prepared.schema, prepared.export.bundle.signature)
        digests.append(digest(name.encode(), *(array.tobytes() for array in examples.x + examples.y)))
    return {"the training data": digest(*digests).hex()}


def virtual_devices(sources: Mapping[str, Source], topics: Topics, *, once: bool = False) -> list[Device]:
    shelf = Shelf()
    return [
        Device(
            LocalWork(name, source, shelf=shelf), Keys.generate(), topics, once=once, rng=random.Random(name)
        )
        for name, source in sources.items()
    ]


def run_in_memory(coordinator: Coordinator, sources: Mapping[str, Source]) -> None:
    network = VirtualNetwork()
    for node in (coordinator, *virtual_devices(sources, Topics())):
        network.connect(node)
    network.run(until=lambda: coordinator.finished)
