"""A task on virtual devices in memory: the real coordinator, the real devices and the real bytes."""

import os
import random
from collections.abc import Collection, Mapping
from pathlib import Path

from ..coordinator import Coordinator, OnRound, lead
from ..edge_client import Device, LocalWork, Shelf
from ..experiment import Prepared, Summary, Task, TaskLike, load_task, prepare
from ..foundation import FedlingError, digest
from ..models.data import Source, device_sources
from ..protocol import Broker, Identity, Keys, Node
from ..protocol.topics import check_name
from .modelled_device import ModelledDevice
from .virtual_network import VirtualNetwork

IN_MEMORY = Broker("127.0.0.1", 1883)  # only its topics are used
MAX_STALL_DAYS = 30


def simulate(task: TaskLike, out: str | os.PathLike[str], *, on_round: OnRound | None = None) -> Summary:
    """Run a task on one virtual device for each part of its training data."""
    task = load_task(task)
    sources = device_sources(task.data, task.training.seed)
    devices = virtual_devices(task, sources, IN_MEMORY)
    prepared = prepare(task)
    return lead(
        prepared,
        Path(out),
        IN_MEMORY,
        lambda coordinator: run_in_memory(coordinator, devices),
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


def virtual_devices(
    task: Task,
    sources: Mapping[str, Source],
    broker: Broker,
    names: Collection[str] | None = None,
    *,
    once: bool = False,
) -> list[Node]:
    """All of the task's devices, or those with these `names`."""
    shelf, settings, devices = Shelf(), task.simulation, []
    for index, (name, source) in enumerate(sources.items()):
        if names is None or name in names:
            identity = Identity(name, Keys.generate(), broker)
            if settings.is_modelled:
                devices.append(
                    ModelledDevice(identity, source, shelf, settings, index, task.training.seed, once)
                )
            else:
                devices.append(
                    Device(LocalWork(name, source, shelf=shelf), identity, once=once, rng=random.Random(name))
                )
    return devices


def run_in_memory(coordinator: Coordinator, devices: list[Node]) -> None:
    network = VirtualNetwork()
    for node in (coordinator, *devices):
        network.connect(node)
    while not coordinator.finished:
        before = coordinator.round
        network.run(lambda: coordinator.finished, network.now_s + MAX_STALL_DAYS * 86_400)
        if not coordinator.finished and coordinator.round == before:
            raise FedlingError(
                f"No round finished in {MAX_STALL_DAYS} modelled days. Lower devices_per_round or quorum, "
                "or give the devices better hardware, links or budgets."
            )
