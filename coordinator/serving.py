"""A whole run: open the folder, lead the rounds through some driver, and leave the finished files."""

import logging
from collections.abc import Callable
from pathlib import Path

from ..experiment import Prepared, RunFolder, Summary, TaskLike, finish_run, load_task, prepare
from ..experiment.live import read_devices, writing_status
from ..foundation import FedlingError, PathLike, locked
from ..protocol import Broker, Identity, Keys, MqttDriver
from ..protocol.identity import COORDINATOR, WORKERS, issue_card, worker_name
from .client_registry import Revoked
from .coordinator import Coordinator
from .fleet import Fleet
from .status import StatusCollector
from .training import OnRound, Training
from .workers.worker import Worker

log = logging.getLogger(__name__)


def serve(
    task: TaskLike,
    out: PathLike,
    *,
    fleet: PathLike | None = None,
    broker: str | None = None,
    bundle: PathLike | None = None,
    on_round: OnRound | None = None,
    on_finish: Callable[[Summary], None] | None = None,
    stay: bool = False,
    wait: bool = False,
) -> Summary:
    """Run a task on an enrolled `fleet`, or on the devices of a `broker` on loopback.

    Called again with the same folder, it resumes. With the task's exported `bundle` it needs no TensorFlow.
    With `stay` it does not return, but goes on handing the final model to devices as they come. With `wait`,
    the broker need not be up yet.
    """
    task = load_task(task)
    if (kind := task.topology.kind) != "central":
        raise FedlingError(f"A {kind} task has no coordinator. Run `fedling peer` on each of its machines.")
    if fleet and not broker:
        opened = Fleet.open(fleet)
        who, revoked = opened.identity(COORDINATOR), opened.revocations()
        address = who.broker
        revoked()  # a damaged list stops the run here
    elif broker and not fleet:
        who = address = Broker.on_loopback(broker)
        revoked = frozenset
    else:
        raise FedlingError("Give the coordinator either a fleet's folder or a broker's address.")

    def drive(node: Coordinator) -> None:
        MqttDriver(address, [node], wait=wait).run()

    return lead(
        prepare(task, bundle),
        Path(out),
        who,
        drive,
        on_round,
        revoked=revoked,
        on_finish=on_finish,
        stay=stay,
    )


def lead(
    prepared: Prepared,
    out: Path,
    who: Identity | Broker,
    drive: Callable[[Coordinator], None],
    on_round: OnRound | None = None,
    *,
    fleet_size: int | None = None,
    data_fingerprint: dict[str, str] | None = None,
    revoked: Revoked = frozenset,
    on_finish: Callable[[Summary], None] | None = None,
    stay: bool = False,
) -> Summary:
    """Given only a broker, the coordinator is not enrolled and keeps its keys in the run's folder."""

    watch = StatusCollector()

    def coordinate(training: Training) -> None:
        identity = who if isinstance(who, Identity) else Identity(COORDINATOR, RunFolder(out).keys(), who)
        drive(coordinator := Coordinator(training, identity, fleet_size, revoked, watch))
        training.commit(coordinator.spent())

    return run_training(prepared, out, coordinate, on_round, data_fingerprint, on_finish, stay, watch)


def run_training(
    prepared: Prepared,
    out: Path,
    drive: Callable[[Training], None],
    on_round: OnRound | None = None,
    data_fingerprint: dict[str, str] | None = None,
    on_finish: Callable[[Summary], None] | None = None,
    stay: bool = False,
    watch: StatusCollector | None = None,
) -> Summary:
    folder, process = RunFolder(out), prepared.task.process()
    with locked(out, "coordinator"):
        fingerprint = prepared.fingerprint() | (data_fingerprint or {})
        training, watch = (
            Training(prepared, process, folder, fingerprint, on_round),
            watch or StatusCollector(),
        )
        watch.begin(training, read_devices(out))
        with writing_status(out, watch.live, watch.devices) as signal:
            drive(training)
            signal.list_devices()
            summary = finish_run(folder, prepared, training.checkpoint)
            if on_finish:
                on_finish(summary)
            if stay:
                log.info("Staying, to hand this model to devices that come later.")
                watch.staying = True
                drive(Training(prepared, process, folder, fingerprint, stay=True))
        return summary


def run_worker(
    *,
    identity: PathLike | None = None,
    broker: str | None = None,
    number: int | None = None,
    once: bool = False,
    wait: bool = False,
) -> None:
    """Add up a shard of each round. Give an `identity` file or, on loopback, a `broker` and a `number`."""
    if identity and not (broker or number):
        who = Identity.load(identity)
    elif broker and number and not identity:
        keys, name = Keys.generate(), worker_name(number)
        who = Identity(name, keys, Broker.on_loopback(broker), card=issue_card(keys, name, keys))
    else:
        raise FedlingError("Give a worker either its identity file, or a broker and a number.")
    if who.name not in WORKERS:
        raise FedlingError(
            f"{who.name!r} is not a worker. `fedling fleet enroll DIR --workers N` enrols them."
        )
    MqttDriver(who.broker, [Worker(who, once=once)], wait=wait).run()
