"""[simulation]: what virtual devices are like."""

from typing import Annotated

from msgspec import Meta

from .table import Table

_UNTARGETED = ["label_flip", "sign_flip", "scale", "noise", "collude", "inflate", "straggler", "garbage"]
CHOICES = {("simulation", "attack"): ["none", *_UNTARGETED, "backdoor", "edge_case", "sybil"]}
WITHOUT_STRENGTH = ("straggler", "garbage")


class SimulationSettings(Table, frozen=True, kw_only=True):
    """The [simulation] table: virtual devices' hardware, links, faults and attacks."""

    hardware: str | tuple[str, ...] = ()
    links: str | tuple[str, ...] = ()
    lost_messages: Annotated[float, Meta(ge=0, le=0.5)] = 0.0
    crashes: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    day_s: Annotated[float, Meta(ge=10, le=86_400)] = 86_400.0
    stragglers: Annotated[float, Meta(ge=0, le=1)] = 0.0
    speed_range: Annotated[float, Meta(ge=1, le=1e6)] = 1.0
    wire: bool = True
    attack: str = "none"
    attackers: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    attack_strength: Annotated[float, Meta(gt=0, le=1e12)] | None = None

    def __post_init__(self) -> None:
        if self.attack == "none" and (self.attackers or self.attack_strength):
            raise ValueError('attackers need an attack, such as attack = "sign_flip"')
        if self.attack != "none" and not self.attackers:
            raise ValueError("attack needs attackers, their share of the devices, such as attackers = 0.3")
        if self.attack_strength and self.attack in WITHOUT_STRENGTH:
            raise ValueError(f"the {self.attack} attack has no attack_strength. Remove it")

    @property
    def is_modelled(self) -> bool:
        return bool(self.hardware or self.links or self.lost_messages or self.crashes or self.stragglers)
