"""Rounds, selection and the broker."""

from .embedded_broker import embedded_broker
from .rounds import Coordinator
from .serving import lead, serve
from .training import OnRound, Training

__all__ = ["Coordinator", "OnRound", "Training", "embedded_broker", "lead", "serve"]
