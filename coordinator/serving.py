"""A whole run: open its folder, drive a coordinator over MQTT, and leave the finished files."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ..experiment import OnRound, Prepared, RunFolder, Summary, TaskLike, finish_run, load_task, prepare
from ..experiment.live import StatusWriter, read_devices, writing_status
from ..foundation import FedlingError, PathLike, locked
from ..protocol import Broker, Identity, MqttDriver
from ..protocol.identity import COORDINATOR
from .client_registry import Revoked
from .coordinator import Coordinator
from .fleet import Fleet
from .status import StatusCollector
from .training import Training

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
        identity, revoked = enrolled_coordinator(fleet)
    elif broker and not fleet:
        identity, revoked = Identity.unenrolled(COORDINATOR, Broker.on_loopback(broker)), frozenset
    else:
        raise FedlingError("Give the coordinator either a fleet's folder or a broker's address.")
    with open_run(prepare(task, bundle), Path(out), on_round) as run:
        MqttDriver(identity.broker, [run.coordinator(identity, revoked=revoked)], wait=wait).run()
        summary = run.finish()
        if on_finish:
            on_finish(summary)
        if stay:
            log.info("Staying, to hand this model to devices that come later.")
            MqttDriver(
                identity.broker, [run.coordinator(identity, revoked=revoked, stay=True)], wait=wait
            ).run()
    return summary


def enrolled_coordinator(fleet: PathLike) -> tuple[Identity, Revoked]:
    opened = Fleet.open(fleet)
    identity, revoked = opened.identity(COORDINATOR), opened.revocations()
    revoked()  # a damaged list stops the run here
    return identity, revoked


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder this process has locked, and whose live files it keeps current."""

    training: Training
    _prepared: Prepared
    _folder: RunFolder
    _status: StatusCollector
    _status_writer: StatusWriter

    def coordinator(
        self,
        identity: Identity,
        fleet_size: int | None = None,
        revoked: Revoked = frozenset,
        stay: bool = False,
    ) -> Coordinator:
        return Coordinator(
            self.training, self._folder.lasting(identity), fleet_size, revoked, self._status, stay=stay
        )

    def finish(self) -> Summary:
        """Once the training has run: store its last costs, and write the model's files and the summary."""
        self.training.commit()
        self._status_writer.list_devices()
        return finish_run(self._folder, self._prepared, self.training.checkpoint)


@contextlib.contextmanager
def open_run(
    prepared: Prepared, out: Path, on_round: OnRound | None, data_fingerprint: dict[str, str] | None = None
) -> Iterator[OpenRun]:
    """Start or resume the run in `out`. A simulation also gives the fingerprint of its devices' data."""
    folder, process = RunFolder(out), prepared.task.process()
    with locked(out, "coordinator"):
        training = Training(
            prepared, process, folder, prepared.fingerprint() | (data_fingerprint or {}), on_round
        )
        status = StatusCollector(training, read_devices(out))
        with writing_status(out, status.live, status.devices) as writer:
            yield OpenRun(training, prepared, folder, status, writer)
