"""Attacks on a user's own task, in simulation: what its updates and models leak, and what poison does."""

from .auditing import audit
from .findings import Audit

__all__ = ["Audit", "audit"]
