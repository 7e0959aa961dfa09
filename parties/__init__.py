"""Parties that hold different columns: vertical learning and federated transfer. See `docs/vertical.md`."""

from .host import Host
from .member import member_node
from .party import Party
from .results import finish
from .running import run_party

__all__ = ["Host", "Party", "finish", "member_node", "run_party"]
