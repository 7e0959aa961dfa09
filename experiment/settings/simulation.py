"""[simulation]: what virtual devices are like."""

from typing import Annotated

from msgspec import Meta

from .table import Table

CHOICES = {("simulation", "attack"): ["none"], ("simulation", "attackers"): [0.0]}


class SimulationSettings(Table, frozen=True, kw_only=True):
    hardware: str | tuple[str, ...] = ()
    links: str | tuple[str, ...] = ()
    lost_messages: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    crashes: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    day_s: Annotated[float, Meta(ge=10, le=86_400)] = 86_400.0
    stragglers: Annotated[float, Meta(ge=0, le=1)] = 0.0
    speed_range: Annotated[float, Meta(ge=1, le=1e6)] = 1.0
    wire: bool = True
    attack: str = "none"
    attackers: float = 0.0

    @property
    def is_modelled(self) -> bool:
        return bool(self.hardware or self.links or self.lost_messages or self.crashes or self.stragglers)
