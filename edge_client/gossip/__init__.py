"""Learning without a coordinator: each peer averages with a few neighbours, and all keep the ledger."""

from .agent import run_peer
from .learner import GossipPlan, Learner
from .peer import Peer

__all__ = ["GossipPlan", "Learner", "Peer", "run_peer"]
