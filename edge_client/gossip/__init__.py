"""Learning without a coordinator: each peer averages with a few neighbours, and all keep the ledger."""

from .agent import run_peer
from .learner import Learner, Plan
from .peer import Peer

__all__ = ["Learner", "Peer", "Plan", "run_peer"]
