"""What an audit found, as it stands in `audit.json`."""

import msgspec

from ...foundation import FedlingError
from .poisoning import PoisoningTable


class NotApplicable(FedlingError):
    """The reason why a trial cannot be made on this task. The audit reports it, and goes on."""


class LeakScore(msgspec.Struct, frozen=True):
    """How well an attack did, beside what it would score by chance."""

    value: float
    baseline: float  # what the same measure gives to someone who has learned nothing
    margin: float | None = None  # by which chance alone may set the two apart, 19 times in 20
    more: dict[str, float] = {}

    @property
    def leak(self) -> float:
        """How far, beyond chance, the attack got on the way from its baseline to a perfect 1."""
        floor = self.baseline + (self.margin or 0)
        return (self.value - floor) / (1 - floor) if floor < min(self.value, 1) else 0.0


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One trial's scores under each defence, or why it does not suit the task."""

    trial: str
    title: str
    method: str = ""
    attacks_updates: bool = False  # or else the final model
    rows: int | None = None  # the most that a watched device held
    scores: dict[str, LeakScore] = {}  # by defence
    unsuited: str | None = None


class DefenceResult(msgspec.Struct, frozen=True, kw_only=True):
    """A defence, and how it fared apart from the attacks."""

    name: str
    title: str
    seen: str
    is_tasks_own: bool = False
    refused: str | None = None  # why the task cannot run with it
    metric: float | None = None  # of the model that was trained under it


class Audit(msgspec.Struct, frozen=True, kw_only=True):
    """An audit's settings and all its results."""

    parameters: int
    devices: int
    devices_per_round: int
    rounds: int
    watched_round: int
    epsilon: float
    steps: int
    seed: int
    metric: str
    set_aside: list[str]  # the task's keys that the audit ran without
    defences: list[DefenceResult] = []
    findings: list[Finding] = []
    poisoning: PoisoningTable | None = None
