"""The process of a gossip peer."""

import importlib.util
import logging
import math
import time
from collections.abc import Callable, Sequence, Set
from pathlib import Path

from ...experiment import (
    OnRound,
    RoundRecord,
    RunFolder,
    Summary,
    Task,
    TaskLike,
    finish_run,
    load_task,
    prepare,
)
from ...experiment.live import DeviceRow, LiveStatus, RoundProgress, writing_status
from ...foundation import FedlingError, PathLike, did_you_mean, locked
from ...models.data import DataSource, Source, device_sources
from ...protocol import Broker, Identity, MqttDriver
from ...protocol.node import Paused
from ...protocol.topics import check_name
from ..agent import TRAINING_NICENESS
from ..client_update import DIVERGED
from ..policy import EligibilityCheck, Policy, watching
from .learner import GossipPlan, Learner
from .peer import Peer, PeerRound, PeerState
from .recorder import GossipRecorder, metrics_of
from .replica_store import ReplicaStore

log = logging.getLogger(__name__)

MAX_DIVERGED_ROUNDS = 5


def run_peer(
    task: TaskLike,
    out: PathLike,
    *,
    identity: PathLike | None = None,
    name: str | None = None,
    brokers: Sequence[str] = (),
    mirrors: Sequence[str] = (),
    data: PathLike | None = None,
    bundle: PathLike | None = None,
    policy: EligibilityCheck | None = None,
    revoked: Callable[[], Set[str]] = frozenset,
    on_round: OnRound | None = None,
    wait: bool = False,
) -> Summary:
    """Be one peer of a gossip task until it ends. Called again with the same folder, it resumes.

    Give an `identity` file, whose broker the `brokers` and `mirrors` add to, or on loopback a `name` and
    `brokers`. Without `data`, it takes the part of the task's training data that has its name.
    """
    task, folder = load_task(task), RunFolder(Path(out))
    if task.topology.kind != "gossip":
        raise FedlingError('This task has no peers. For gossip, add kind = "gossip" under [topology].')
    who, addresses = _who(identity, name, brokers, mirrors)
    source = _source(task, who.name, data)
    if data and not Path(task.data.train or Path(data, "none")).exists():
        task = load_task(task, data={"train": str(Path(data).absolute())})  # its columns size the model
    plan = GossipPlan(prepare(task, bundle))
    source.read(plan.prepared.schema, plan.assets.bundle.signature)  # bad data stops it here
    with locked(folder.path, "peer"):
        who = who.with_keys_in(folder.path / "peer.key")
        stored = _StoredPeer(folder, plan, Learner(who.name, plan, source), who, revoked, on_round)
        peer = stored.peer
        driver = MqttDriver(addresses, [peer] * len(addresses), wait=wait, job_niceness=TRAINING_NICENESS)
        with writing_status(folder.path, lambda: live(plan, peer), lambda: rows(peer)):
            with watching(policy or Policy(), lambda reason: driver.tell(Paused(reason))):
                driver.run()
            stored.close()
            can_report = all(map(importlib.util.find_spec, ("jinja2", "plotly")))  # not on a device's install
            return finish_run(folder, plan.prepared, stored.recorder.checkpoint, report=can_report)


def live(plan: GossipPlan, peer: Peer) -> LiveStatus:
    progress = RoundProgress(min(peer.start.round + 1, plan.rounds), peer.phase.value)
    online, joined = len(peer.endpoint.present) + 1, len(peer.endpoint.contacts) + 1
    return LiveStatus(rounds=plan.rounds, progress=progress, online=online, joined=joined)


def rows(peer: Peer) -> list[DeviceRow]:
    lasts = {chain.signer.name: chain.last for chain in peer.replica.chains.copy().values()}
    present = peer.endpoint.present | {peer.name}
    return [
        DeviceRow(name, "online" if name in present else "offline", last_round=last and last.round)
        for name, last in lasts.items()
    ]


def _who(
    identity: PathLike | None, name: str | None, brokers: Sequence[str], mirrors: Sequence[str]
) -> tuple[Identity, list[Broker]]:
    if identity and name is None:
        who = Identity.load(identity)
        others = [who.broker.beside(url) for url in brokers]
        addresses = [who.broker, *others, *(who.broker.beside(url, mirror=True) for url in mirrors)]
    elif brokers and name is not None and not (identity or mirrors):
        addresses = [Broker.on_loopback(url) for url in brokers]
        who = Identity.unenrolled(name, addresses[0])
    else:
        raise FedlingError("Give a peer either its identity file, or a broker and a name.")
    check_name(who.name)
    if who.floor:
        raise FedlingError(
            f"{identity} requires secure aggregation or noise, and a peer's neighbours see its model."
        )
    if len({address.prefix for address in addresses}) > 1:
        raise FedlingError("A peer's brokers must all have the same topic prefix.")
    # Two connections to one broker would evict each other.
    distinct: dict[tuple[str, int], Broker] = {}
    for address in addresses:
        distinct.setdefault((address.host, address.port), address)
    return who, list(distinct.values())


def _source(task: Task, name: str, data: PathLike | None) -> Source:
    if data:
        (source := DataSource(Path(data))).check()
        return source
    if task.data.train is None:
        raise FedlingError("Give this peer its data with --data.")
    if name not in (sources := device_sources(task.data, task.training.seed)):
        raise FedlingError(
            f"The task's training data has no part called {name!r}. Give --data, or another name. "
            f"{did_you_mean(name, sources)}"
        )
    return sources[name]


class _StoredPeer:
    """A peer that resumes from its folder, and stores each round there on the thread of its jobs."""

    def __init__(
        self,
        folder: RunFolder,
        plan: GossipPlan,
        learner: Learner,
        who: Identity,
        revoked: Callable[[], Set[str]],
        on_round: OnRound | None,
    ) -> None:
        self.recorder = GossipRecorder(
            folder, plan, plan.fingerprint | {"the peer's name": who.name}, on_round
        )
        last, self._plan = self.recorder.checkpoint, plan
        self._chains = ReplicaStore(folder.path, who.keys, plan.run)
        start = (
            PeerState(last.state, last.round, last.head[0] if last.head else 0)
            if self.recorder.resumed
            else None
        )
        self.peer = Peer(who, plan, learner, start, revoked=revoked, keeper=self._keeper)
        self._chains.load(self.peer.replica)
        if last.head:
            self._chains.require(self.peer.replica, last.head)
        self._bytes_before, self._began_s, self._diverged = last.bytes, math.inf, 0

    def close(self) -> None:
        self._chains.writer(self.peer.replica)(None)
        self.recorder.commit(bytes=sum(self.peer.endpoint.traffic.values(), self._bytes_before))

    def _keeper(self, peer: Peer) -> Callable[[PeerRound], None]:
        write = self._chains.writer(peer.replica)
        self._began_s = min(self._began_s, time.monotonic() - self.recorder.checkpoint.elapsed_s)

        def keep(step: PeerRound) -> None:
            write(step.entry)
            if not step.entry.opening:
                self._finish_round(step)

        return keep

    def _finish_round(self, step: PeerRound) -> None:
        peer, entry, learned = self.peer, step.entry, step.learned
        names = [credit.name for credit in entry.credits or ()]
        metrics = (
            metrics_of(self._plan, learned.state, [peer.learner])
            if self.recorder.is_evaluated(entry.round)
            else {}
        )
        record = RoundRecord(
            round=entry.round,
            invited=len(names) + len(step.refused),
            updates=len(names),
            refused=step.refused | ({peer.name: learned.declined} if learned.declined else {}),
            clipped=list(learned.clipped),
            train_loss=learned.train_loss,
            metrics=metrics,
            bytes=sum(peer.endpoint.traffic.values(), self._bytes_before),
            first_download_bytes=0,
            elapsed_s=time.monotonic() - self._began_s,
        )
        self.recorder.finish_peer_round(record, learned.state, names, entry.head)
        self.recorder.report()
        if learned.declined:
            log.warning("Round %d: this peer only averaged, as %s.", entry.round, learned.declined)
        self._diverged = self._diverged + 1 if learned.declined == DIVERGED else 0
        if self._diverged == MAX_DIVERGED_ROUNDS:
            raise FedlingError(f"This peer stops, as {DIVERGED}. Finished rounds are kept.")
