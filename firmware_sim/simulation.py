"""A task on virtual devices in memory: the real coordinator, the real devices and the real bytes."""

from pathlib import Path

from ..coordinator import open_run
from ..experiment import OnRound, Summary, TaskLike, load_task, prepare
from ..foundation import FedlingError, PathLike
from ..models.data import device_sources
from ..protocol import Identity
from ..protocol.identity import COORDINATOR
from .direct_transport import DirectTransport
from .executor import open_executor
from .virtual_fleet import check_data, run_in_memory, virtual_devices
from .virtual_network import IN_MEMORY

MAX_WIRED_DEVICES = 100_000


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
        wired = task.simulation.wire
        devices = virtual_devices(task, sources, IN_MEMORY, update_fn=executor.update_fn) if wired else []
        prepared = prepare(task)
        with open_run(prepared, Path(out), on_round, check_data(prepared, sources)) as run:
            if wired:
                identity = Identity.unenrolled(COORDINATOR, IN_MEMORY)
                run_in_memory(run.coordinator(identity, len(sources)), devices, executor)
            else:
                DirectTransport(run.training, sources, executor).run()
            return run.finish()
