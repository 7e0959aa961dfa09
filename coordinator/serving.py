"""A whole run: open the folder, lead the rounds through some driver, and leave the finished files."""

import os
from collections.abc import Callable
from pathlib import Path

from ..experiment import Prepared, RunFolder, Summary, TaskLike, finish_run, prepare
from ..foundation import locked
from ..protocol import Broker, MqttDriver, Topics
from .rounds import Coordinator
from .training import OnRound, Training


def serve(
    task: TaskLike, out: str | os.PathLike[str], *, broker: str, on_round: OnRound | None = None
) -> Summary:
    """Run a task on the devices of a broker. Called again with the same folder, it resumes."""
    address = Broker.on_loopback(broker)
    return lead(
        prepare(task), Path(out), address.topics, lambda node: MqttDriver(address, [node]).run(), on_round
    )


def lead(
    prepared: Prepared,
    out: Path,
    topics: Topics,
    drive: Callable[[Coordinator], None],
    on_round: OnRound | None = None,
    *,
    fleet_size: int | None = None,
    data_fingerprint: dict[str, str] | None = None,
) -> Summary:
    folder = RunFolder(out)
    with locked(out, "coordinator"):
        fingerprint = prepared.fingerprint() | (data_fingerprint or {})
        training = Training(prepared, prepared.task.process(), folder, fingerprint, on_round)
        coordinator = Coordinator(training, folder.keys(), topics, fleet_size)
        drive(coordinator)
        training.commit(coordinator.spent())
        return finish_run(folder, prepared, training.checkpoint)
