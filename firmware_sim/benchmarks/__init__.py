"""Measurements of bytes and speed, each beside its baselines in the same run."""

from .bandwidth import compare
from .methods import METHODS
from .results import result_rows, write_results

__all__ = ["METHODS", "compare", "result_rows", "write_results"]
