"""The `peers` file, from which a simulation of gossip resumes."""

import msgspec

from ..edge_client.gossip import GossipPlan, Peer
from ..edge_client.gossip.peer import PeerState
from ..federated import LearningState
from ..foundation import StoredFormat
from ..protocol import Keys


class RoundReports(msgspec.Struct):
    """What the peers have said of one round."""

    names: list[str] = []
    refused: dict[str, str] = {}
    clipped: list[str] = []
    losses: list[float] = []


class StoredPeer(msgspec.Struct):
    """What one simulated peer needs to resume: its keys, its model and its own ledger chain."""

    keys: Keys
    state: LearningState  # with its model slimmed
    round: int
    parent: int
    chain: list[bytes]

    @classmethod
    def of(cls, peer: Peer, plan: GossipPlan) -> "StoredPeer":
        start = peer.start
        state = msgspec.structs.replace(start.state, model=start.state.model.slimmed(plan.assets.basis))
        return cls(peer.endpoint.identity.keys, state, start.round, start.parent, peer.replica.own.packed)

    def start(self, plan: GossipPlan) -> PeerState:
        state = msgspec.structs.replace(self.state, model=self.state.model.restored(plan.assets.basis))
        return PeerState(state, self.round, self.parent)


class Snapshot(msgspec.Struct):
    """The state of a whole gossip simulation, from which it resumes."""

    peers: dict[str, StoredPeer] = {}
    tallies: dict[int, RoundReports] = {}
    totals: dict[str, int] = {}


SNAPSHOT = StoredFormat("peers", 1, Snapshot)
