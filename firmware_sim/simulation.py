"""A task on virtual devices in memory: the real coordinator, the real devices and the real bytes."""

import dataclasses
import functools
import random
from collections.abc import Collection, Mapping
from pathlib import Path

from ..coordinator import Coordinator, OnRound, Training, lead, run_training
from ..edge_client import Device, LocalWork, ModelCache
from ..experiment import Prepared, Summary, Task, TaskLike, load_task, prepare
from ..foundation import FedlingError, PathLike, digest
from ..models.data import Source, device_sources
from ..protocol import Broker, Identity, Keys, Node
from ..protocol.keys import verify
from ..protocol.topics import check_name
from .attacks.adversary import Adversary
from .devices.modelled_device import ModelledDevice
from .direct_transport import DirectTransport
from .executor import ClientUpdateFn, Executor, open_executor
from .virtual_network import VirtualNetwork

IN_MEMORY = Broker("127.0.0.1", 1883)  # only its topics are used
MAX_STALL_DAYS = 30
MAX_WIRED_DEVICES = 100_000
SHARED_SIGNATURES = 16_384


def simulate(
    task: TaskLike,
    out: PathLike,
    *,
    on_round: OnRound | None = None,
    cores: int | None = None,
    scheduler: str | None = None,
) -> Summary:
    """Run a task on one virtual device for each part of its training data.

    Devices work on all `cores` by default, or on the Dask cluster of a `scheduler`. The result is the same.
    """
    task = load_task(task)
    if task.topology.kind in ("vertical", "transfer"):
        from .parties import simulate_parties

        return simulate_parties(task, out, on_round=on_round, scheduler=scheduler)
    if task.topology.kind == "gossip":
        from .gossip import simulate_gossip

        return simulate_gossip(task, out, on_round=on_round, cores=cores, scheduler=scheduler)
    if scheduler and task.simulation.is_modelled:
        raise FedlingError("Modelled devices are timed in this process, so they cannot use a scheduler.")
    sources = device_sources(task.data, task.training.seed)
    if task.simulation.wire and len(sources) > MAX_WIRED_DEVICES:
        raise FedlingError(f"Over {MAX_WIRED_DEVICES:,} devices need wire = false under [simulation].")
    with open_executor(scheduler, task.own_files, cores) as executor:
        devices = (
            virtual_devices(task, sources, IN_MEMORY, update_fn=executor.update_fn)
            if task.simulation.wire
            else []
        )
        prepared = prepare(task)
        fingerprint = check_data(prepared, sources)
        if not task.simulation.wire:

            def drive(training: Training) -> None:
                training.commit(direct_transport(training, sources, executor).run())

            return run_training(prepared, Path(out), drive, on_round, fingerprint)
        return lead(
            prepared,
            Path(out),
            IN_MEMORY,
            lambda coordinator: run_in_memory(coordinator, devices, executor),
            on_round,
            fleet_size=len(sources),
            data_fingerprint=fingerprint,
        )


def direct_transport(
    training: Training, sources: Mapping[str, Source], executor: Executor
) -> DirectTransport:
    """With the task's attackers in it."""
    if adversary := Adversary.of(training.task, sources):
        executor = dataclasses.replace(executor, update_fn=adversary.among(executor.update_fn))
    return DirectTransport(training, sources, executor)


def check_data(prepared: Prepared, sources: Mapping[str, Source]) -> dict[str, str]:
    """Read every device's data, so that a bad file stops the run instead of being left out of it."""
    if adversary := Adversary.of(prepared.task, sources):
        adversary.check(prepared.export.bundle.signature)
    digests = []
    for name in sorted(sources):
        check_name(name)
        examples = sources[name].read(prepared.schema, prepared.export.bundle.signature)
        digests.append(digest(name.encode(), *(array.tobytes() for array in examples.x + examples.y)))
    return {"the training data": digest(*digests).hex()}


def virtual_devices(
    task: Task,
    sources: Mapping[str, Source],
    broker: Broker,
    names: Collection[str] | None = None,
    *,
    once: bool = False,
    update_fn: ClientUpdateFn | None = None,
) -> list[Node]:
    """All of the task's devices, or those with these `names`."""
    # A signature that one member of a cohort has found right is right for all. A wrong one is not remembered.
    model_cache = ModelCache(functools.lru_cache(SHARED_SIGNATURES)(verify))
    devices, adversary = [], Adversary.of(task, sources)
    for index, (name, source) in enumerate(sources.items()):
        if names is None or name in names:
            identity = Identity(name, Keys.generate(), broker)
            master = adversary if adversary and name in adversary.names else None
            if task.simulation.is_modelled or (master and master.delay_s(name)):
                devices.append(ModelledDevice(identity, source, model_cache, task, index, once, master))
            else:
                work = LocalWork(
                    name,
                    source,
                    model_cache=model_cache,
                    update_fn=master.client_update if master else update_fn,
                )
                devices.append(Device(work, identity, once=once, rng=random.Random(name)))
    return devices


def run_in_memory(coordinator: Coordinator, devices: list[Node], executor: Executor = Executor()) -> None:  # noqa: B008
    network = VirtualNetwork(run_jobs=executor.run)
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
