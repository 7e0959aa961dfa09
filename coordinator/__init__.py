"""Rounds, selection, aggregation workers, the fleet and its broker."""

from .coordinator import Coordinator
from .embedded_broker import embedded_broker
from .fleet import Fleet, fleet_status, run_broker
from .serving import lead, run_training, run_worker, serve
from .training import OnRound, Training

__all__ = [
    "Coordinator",
    "Fleet",
    "OnRound",
    "Training",
    "embedded_broker",
    "fleet_status",
    "lead",
    "run_broker",
    "run_training",
    "run_worker",
    "serve",
]
