"""One party as a process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..coordinator.client_registry import Revoked
from ..coordinator.serving import enrolled_coordinator
from ..experiment import OnRound, RoundRecord, Summary, Task, TaskLike, load_task
from ..experiment.live import LiveStatus, RoundProgress, writing_status
from ..experiment.task.settings.parties import KINDS
from ..foundation import FedlingError, PathLike, locked
from ..protocol import Broker, Identity, MqttDriver
from ..protocol.identity import COORDINATOR
from .host import Host
from .member import member_node
from .party import Party
from .results import finish


def run_party(
    task: TaskLike,
    out: PathLike,
    *,
    name: str | None = None,
    data: PathLike | None = None,
    identity: PathLike | None = None,
    fleet: PathLike | None = None,
    broker: str | None = None,
    wait: bool = False,
    on_round: OnRound | None = None,
) -> Summary:
    """Be one party to a vertical or transfer task, until its run ends. With the same folder it resumes.

    The enrolled host gives its `fleet` folder and every other party its `identity` file. On loopback, each
    gives a `broker` and its `name`. `data` replaces the party's file in the task.
    """
    task, folder = load_task(task), Path(out)
    if task.topology.kind not in KINDS:
        raise FedlingError('A party needs a task with [topology] kind = "vertical" or "transfer".')
    if sum(map(bool, (identity, fleet, broker))) != 1 or (broker and not name):
        raise FedlingError(
            "Give the host its fleet's folder and another party its identity file or, on loopback, "
            "give each a broker and a name."
        )
    who, revoked = (None, frozenset) if broker else _enrolled(task, identity, fleet)
    own = task.parties.host if fleet else who.name if who else name
    if name not in (None, own):
        raise FedlingError(f"{identity or fleet} belongs to {own!r}, not to {name!r}. Leave the name out.")
    assert own
    task.parties.table(own)  # which refuses an unknown name
    address = who.broker if who else Broker.on_loopback(broker or "")
    with locked(folder, "party"):
        party = Party(task, own, folder, Path(data) if data else None)
        who = who or unenrolled(party, address)
        with watched(task, folder, on_round) as note:
            node = Host(party, who, revoked, note) if party.is_host else member_node(party, who, note)
            MqttDriver(address, [node], wait=wait).run()
            return finish(party)


@contextmanager
def watched(task: Task, folder: Path, on_round: OnRound | None) -> Iterator[OnRound]:
    """Keeps the folder's live state current for the dashboard, and passes each round on."""
    live = LiveStatus(rounds=task.training.rounds, progress=RoundProgress(0, "finding the shared people"))

    def note(record: RoundRecord) -> bool | None:
        nonlocal live
        is_last = record.round >= live.rounds
        progress = RoundProgress(record.round + (not is_last), "finishing" if is_last else "training")
        live = LiveStatus(rounds=live.rounds, progress=progress, bytes=record.bytes)
        return on_round and on_round(record)

    with writing_status(folder, lambda: live):
        yield note


def unenrolled(party: Party, broker: Broker) -> Identity:
    who = Identity.unenrolled(COORDINATOR if party.is_host else party.name, broker)
    who = who.with_keys_in(party.folder.path / "party.key")
    return who if party.is_host else who.with_card()


def _enrolled(task: Task, identity: PathLike | None, fleet: PathLike | None) -> tuple[Identity, Revoked]:
    if fleet:
        return enrolled_coordinator(fleet)
    who = Identity.load(identity or "")
    if who.name == task.parties.host:
        raise FedlingError(
            f"{who.name!r} is the host, so give it the fleet's folder instead of an identity file."
        )
    if who.floor:
        raise FedlingError(
            f"{identity} requires secure aggregation or noise, and a party sends values for single rows "
            "without either. Enrol it without that floor."
        )
    return who, frozenset
