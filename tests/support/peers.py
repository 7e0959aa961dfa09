"""Gossip peers in memory, whose every node and message a test can reach."""

from fedling.edge_client.gossip import GossipPlan, Learner, Peer
from fedling.edge_client.gossip.recorder import metrics_of
from fedling.experiment import load_task, prepare
from fedling.firmware_sim.virtual_network import IN_MEMORY, VirtualNetwork
from fedling.models.data import device_sources
from fedling.protocol import Identity, Keys

GOSSIP = '[topology]\nkind = "gossip"\n'


class Peers:
    def __init__(self, task, route=None, brokers=1, absent=(), enrol=lambda identity: identity, **changes):
        prepared = prepare(load_task(task, **changes))
        self.sources = device_sources(prepared.task.data, 0)
        self.plan, self.network = GossipPlan(prepared, len(self.sources)), VirtualNetwork(route)
        self.peers, self.steps, self._brokers = {}, [], brokers
        self.identities = {name: enrol(Identity(name, Keys.generate(), IN_MEMORY)) for name in self.sources}
        for name in sorted(self.sources.keys() - set(absent)):
            self.start(name)

    def start(self, name, start=None, brokers=None, **options):
        learner = Learner(name, self.plan, self.sources[name])
        self.peers[name] = peer = Peer(
            self.identities[name], self.plan, learner, start, expected=2, on_step=self._note, **options
        )
        for broker in range(self._brokers) if brokers is None else brokers:
            self.network.connect(peer, broker)
        return peer

    def kill(self, name):
        self.network.kill(peer := self.peers.pop(name))
        peer.finished = True
        return peer

    def run(self, round=None):
        def reached():
            return all(
                peer.finished if round is None else peer.start.round >= round for peer in self.peers.values()
            )

        self.network.run(reached, self.network.now_s + 20_000)
        assert reached(), {name: (peer.phase, peer.start.round) for name, peer in self.peers.items()}
        return self

    def accuracies(self):
        return [metrics_of(self.plan, peer.start.state, ())["accuracy"] for peer in self.peers.values()]

    def _note(self, peer, step):
        self.steps.append((peer.name, step))
