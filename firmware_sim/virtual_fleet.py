"""A task's devices as objects in this process, and running a coordinator among them."""

import functools
import random
from collections.abc import Collection, Mapping

from ..coordinator import Coordinator, Training
from ..edge_client import Device, LocalWork, ModelCache
from ..edge_client.client_update import ClientUpdateFn
from ..experiment import Prepared, Task
from ..foundation import FedlingError, digest
from ..models.data import Source
from ..protocol import Broker, Identity, Node
from ..protocol.identity import COORDINATOR
from ..protocol.keys import verify
from ..protocol.topics import check_name
from .attacks.adversary import Adversary
from .devices.modelled_device import ModelledDevice
from .executor import Executor
from .virtual_network import IN_MEMORY, VirtualNetwork

MAX_STALL_DAYS = 30
SHARED_SIGNATURES = 16_384


def in_memory_coordinator(training: Training, devices: int) -> Coordinator:
    """For a run that stores nothing, and so needs no lasting keys."""
    return Coordinator(training, Identity.unenrolled(COORDINATOR, IN_MEMORY), devices)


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
            identity = Identity.unenrolled(name, broker)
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
        before = coordinator.training.checkpoint.round
        network.run(lambda: coordinator.finished, network.now_s + MAX_STALL_DAYS * 86_400)
        if not coordinator.finished and coordinator.training.checkpoint.round == before:
            raise FedlingError(
                f"No round finished in {MAX_STALL_DAYS} modelled days. Lower devices_per_round or quorum, "
                "or give the devices better hardware, links or budgets."
            )
