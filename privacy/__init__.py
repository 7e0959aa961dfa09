"""Masking, secret sharing, noise, accounting and encrypted sums. A device imports only what a round needs."""

from .lanes import Lanes, LaneShape

__all__ = ["LaneShape", "Lanes"]
