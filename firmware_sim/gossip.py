"""A gossip task on virtual peers: the real peers and the real bytes, in memory or through a real broker."""

import collections
import functools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ..edge_client.client_update import client_update
from ..edge_client.gossip import GossipPlan, Learner, Peer
from ..edge_client.gossip.agent import live, rows
from ..edge_client.gossip.endpoint import PURPOSES
from ..edge_client.gossip.peer import PeerRound
from ..edge_client.gossip.recorder import GossipRecorder, metrics_of
from ..edge_client.gossip.replica_store import ReplicaStore
from ..experiment import OnRound, RoundRecord, RunFolder, Summary, Task, finish_run, prepare
from ..experiment.live import writing_status
from ..experiment.run_folder import Checkpoint
from ..experiment.task.settings.gossip import MAX_PEERS
from ..federated.spread import is_share, main_metric
from ..foundation import FedlingError, PathLike, locked
from ..ledger.entries import CHAIN_NAME_BYTES
from ..models.data import Source, device_sources
from ..protocol import Broker, Identity, Keys, MqttDriver, Traffic
from .attacks.adversary import Adversary
from .executor import Executor, open_executor
from .gossip_snapshot import SNAPSHOT, RoundReports, Snapshot, StoredPeer
from .virtual_fleet import check_data
from .virtual_network import IN_MEMORY, VirtualNetwork

SNAPSHOT_S = 30.0  # all peers' weights are too much to store every round
MAX_STALL_DEADLINES = 100
MAX_IDLE_ROUNDS = 5
MAX_SCORED_PEERS = 200


def simulate_gossip(
    task: Task,
    out: PathLike,
    *,
    on_round: OnRound | None = None,
    cores: int | None = None,
    scheduler: str | None = None,
    broker: str | None = None,
) -> Summary:
    """The run folder is that of one honest peer that stays throughout, with the whole fleet's history."""
    sources, settings = device_sources(task.data, task.training.seed), task.gossip
    if not 2 <= len(sources) <= MAX_PEERS:
        raise FedlingError(f"Gossip takes 2 to {MAX_PEERS:,} peers, and the data makes {len(sources):,}.")
    if broker and (settings.brokers > 1 or settings.lost_peers or settings.late_peers):
        raise FedlingError("[gossip] brokers, lost_peers and late_peers are for a simulation in memory.")
    address, folder = Broker.on_loopback(broker) if broker else IN_MEMORY, RunFolder(Path(out))
    plan = GossipPlan(prepare(task), len(sources))
    fingerprint = plan.fingerprint | check_data(plan.prepared, sources)
    with open_executor(scheduler, task.own_files, cores) as executor, locked(folder.path, "coordinator"):
        gossip = GossipSimulation(plan, sources, folder, fingerprint, on_round, executor, address)
        with writing_status(folder.path, lambda: live(plan, gossip.reporter), lambda: rows(gossip.reporter)):
            if gossip.checkpoint.round < plan.rounds or not gossip.is_scored:
                if broker:
                    gossip.run_through(address)
                else:
                    gossip.run_in_memory(VirtualNetwork(run_jobs=executor.run))
                gossip.close()
            return finish_run(folder, plan.prepared, gossip.checkpoint)


class GossipSimulation:
    """A fleet of virtual peers, whose rounds are recorded as those of one run."""

    def __init__(
        self,
        plan: GossipPlan,
        sources: Mapping[str, Source],
        folder: RunFolder,
        fingerprint: dict[str, str],
        on_round: OnRound | None = None,
        executor: Executor = Executor(),  # noqa: B008 (frozen)
        broker: Broker = IN_MEMORY,
    ) -> None:
        self._plan, self._executor, self._file = plan, executor, folder.path / "peers"
        self._recorder = GossipRecorder(folder, plan, fingerprint, on_round, self._store_peers)
        if (stored := self._recorder.resumed) and not self._file.exists():
            raise FedlingError(f"{self._file} is missing, so this run cannot go on. Choose another folder.")
        snapshot = SNAPSHOT.read(self._file) if stored else Snapshot()
        self._tallies, self._totals = collections.defaultdict(RoundReports, snapshot.tallies), snapshot.totals
        adversary = Adversary.of(plan.task, sources)
        self._honest = sorted(sources.keys() - (adversary.names if adversary else set()))
        self._lost, self._late = self._churn(sorted(sources))
        work = adversary.among(executor.update_fn) if adversary else executor.update_fn or client_update
        self.peers: dict[str, Peer] = {}
        for name in sorted(sources):
            learner, known = Learner(name, plan, sources[name], work), snapshot.peers.get(name)
            identity = Identity(name, known.keys if known else Keys.generate(), broker)
            start = known and known.start(plan)
            self.peers[name] = peer = Peer(identity, plan, learner, start, expected=2, on_step=self._note)
            if name == self._honest[0]:
                self.reporter, self._replica_store = peer, ReplicaStore(folder.path, identity.keys, plan.run)
                if stored:
                    self._replica_store.load(peer.replica)
                else:
                    self._replica_store.clear()
            if known:
                peer.replica.take([(identity.keys.verifying_key[:CHAIN_NAME_BYTES], known.chain)], ())
        self._active: set[str] = set()  # whose rounds make the fleet's
        self._began_s, self._stored_s = time.monotonic() - self.checkpoint.elapsed_s, -math.inf
        self._stop: Callable[[], None] = lambda: None
        self._idle_rounds, self._is_stopped = 0, False

    @property
    def checkpoint(self) -> Checkpoint:
        return self._recorder.checkpoint

    @property
    def is_scored(self) -> bool:
        return bool(self._recorder.last and "ledger_entries" in self._recorder.last.measurements)

    def run_through(self, broker: Broker) -> None:
        driver = MqttDriver(broker, list(self.peers.values()))
        self._active, self._stop = set(self.peers), driver.stop
        driver.run()

    def run_in_memory(self, network: VirtualNetwork) -> None:
        """Late peers come after a third of the rounds. Peers and brokers are lost after half of them."""
        settings, rounds = self._plan.task.gossip, self._plan.rounds
        patience_s = MAX_STALL_DEADLINES * self._plan.task.training.deadline_s

        def connect(names: set[str]) -> None:
            for name in sorted(names):
                for broker in range(settings.brokers):
                    network.connect(self.peers[name], broker)

        def run(until: Callable[[], bool]) -> None:
            while not (self._is_stopped or until()):
                before = self.checkpoint.round
                network.run(lambda: self._is_stopped or until(), network.now_s + patience_s)
                if not (self._is_stopped or until()) and self.checkpoint.round == before:
                    raise FedlingError(
                        f"The peers are stuck in round {before + 1}. Finished rounds are kept."
                    )

        gone = self._lost if self.checkpoint.round >= rounds // 2 > 0 else set()
        self._active = self.peers.keys() - self._late - gone
        connect(self._active)
        run(lambda: self.checkpoint.round >= rounds // 3)
        connect(self._late)
        run(lambda: self.checkpoint.round >= rounds // 2)
        self._active -= self._lost
        for broker in range(settings.lost_brokers):
            network.stop_broker(broker)
        for name in sorted(self._lost):
            network.kill(self.peers[name])
            self.peers[name].finished = True
        remaining = list(self.peers.values())

        def have_finished() -> bool:
            while remaining and remaining[-1].finished:
                remaining.pop()
            return not remaining

        run(have_finished)

    def close(self) -> None:
        """Score the honest peers' own models, and store everything."""
        assert self._recorder.last
        plan, metric = self._plan, main_metric(self._plan.assets.bundle.metric_names)
        peers = [self.peers[name] for name in self._honest if name in self._active]
        # Without a test file, each is scored on the data of a few peers, so that this stays linear.
        learners = [peer.learner for peer in peers[:: math.ceil(len(peers) / 10)]]
        scoring = [
            functools.partial(metrics_of, plan, peer.start.state, learners)
            for peer in peers[:: math.ceil(len(peers) / MAX_SCORED_PEERS)]
        ]
        scores = [score for found in self._executor.run(scoring) if (score := found.get(metric)) is not None]
        measured = self._measurements() | {
            "ledger_entries": sum(len(chain.packed) for chain in self.reporter.replica.chains.values())
        }
        if scores:
            worst = min(scores) if is_share(metric) else max(scores)
            measured |= {f"peers_mean_{metric}": float(np.mean(scores)), f"peers_worst_{metric}": worst}
        metrics = self._recorder.last.metrics or self._metrics()
        record = msgspec.structs.replace(
            self._recorder.last, measurements=measured, metrics=metrics, bytes=self._bytes()
        )
        self._recorder.record(record)
        self._stored_s = -math.inf
        self._recorder.commit(bytes=record.bytes)

    def _churn(self, names: list[str]) -> tuple[set[str], set[str]]:
        settings, others = self._plan.task.gossip, [name for name in names if name != self._honest[0]]
        order = np.random.default_rng((self._plan.task.training.seed, 0, 0, 2)).permutation(len(others))
        lost, late = (round(share * len(names)) for share in (settings.lost_peers, settings.late_peers))
        if len(names) - lost - late < 2:
            raise FedlingError(
                "[gossip] lost_peers and late_peers must leave two peers that stay throughout."
            )
        return {others[pick] for pick in order[:lost]}, {others[pick] for pick in order[lost : lost + late]}

    def _note(self, peer: Peer, step: PeerRound) -> None:
        learned, round = step.learned, step.entry.round
        if step.entry.opening or self._is_stopped:
            return
        self._active.add(peer.name)
        for key, count in (("peer_rounds", 1), ("models_received", len(step.entry.credits or ()))):
            self._totals[key] = self._totals.get(key, 0) + count
        if round > self.checkpoint.round:
            tally = self._tallies[round]
            tally.refused |= step.refused | ({peer.name: learned.declined} if learned.declined else {})
            tally.names += [] if learned.declined else [peer.name]
            tally.clipped += learned.clipped
            tally.losses += [] if learned.train_loss is None else [learned.train_loss]
        while not self._is_stopped and all(
            self.peers[name].start.round > self.checkpoint.round for name in self._active
        ):
            self._finish_round(self.checkpoint.round + 1)

    def _finish_round(self, round: int) -> None:
        tally, last = self._tallies.pop(round, RoundReports()), self.reporter.replica.own.last
        assert last
        record = RoundRecord(
            round=round,
            invited=len({*tally.names, *tally.refused}),
            updates=len(tally.names),
            refused=tally.refused,
            clipped=sorted(set(tally.clipped)),
            train_loss=float(np.mean(sorted(tally.losses))) if tally.losses else None,
            measurements=self._measurements(),
            metrics=self._metrics() if self._recorder.is_evaluated(round) else {},
            bytes=self._bytes(),
            first_download_bytes=0,
            elapsed_s=time.monotonic() - self._began_s,
        )
        self._recorder.finish_peer_round(record, self.reporter.start.state, tally.names, last.head)
        self._idle_rounds = self._idle_rounds + 1 if len(tally.names) < len(self._honest) / 4 else 0
        if self._idle_rounds == MAX_IDLE_ROUNDS and tally.refused:
            why = collections.Counter(tally.refused.values()).most_common(1)[0][0]
            raise FedlingError(f"Most peers have not trained in {MAX_IDLE_ROUNDS} rounds. For one, {why}.")
        if self._recorder.report():
            self._is_stopped = True
            self._stop()

    def _metrics(self) -> dict[str, float | None]:
        learners = (self.peers[name].learner for name in self._honest)
        return metrics_of(self._plan, self.reporter.start.state, learners)

    def _traffic(self) -> dict[str, int]:
        """Since the run began, by purpose and direction."""
        totals = {
            p: sum((peer.endpoint.traffic[p] for peer in self.peers.values()), Traffic()) for p in PURPOSES
        }
        return {
            f"{purpose} {side}": getattr(spent, side) + self._totals.get(f"{purpose} {side}", 0)
            for purpose, spent in totals.items()
            for side in ("up", "down")
        }

    def _bytes(self) -> Traffic:
        traffic = self._traffic()
        return Traffic(
            *(sum(traffic[f"{purpose} {side}"] for purpose in PURPOSES) for side in ("up", "down"))
        )

    def _measurements(self) -> dict[str, Any]:
        traffic, count = self._traffic(), self._totals["peer_rounds"]
        return {"models_received": self._totals["models_received"]} | {
            f"{purpose}_bytes_a_peer_round": round(
                (traffic[f"{purpose} up"] + traffic[f"{purpose} down"]) / count
            )
            for purpose in PURPOSES
        }

    def _store_peers(self) -> bool:
        """If it is time to. Returns whether they are on disk."""
        if time.monotonic() - self._stored_s < SNAPSHOT_S:
            return False
        peers = {name: StoredPeer.of(peer, self._plan) for name, peer in self.peers.items()}
        # First, since the peers must never resume from before an entry that is on disk.
        snapshot = Snapshot(peers, dict(self._tallies), self._totals | self._traffic())
        SNAPSHOT.write(self._file, snapshot, private=True)
        self._replica_store.writer(self.reporter.replica)(None)
        self._stored_s = time.monotonic()
        return True
