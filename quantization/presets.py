"""The named ways to compress a run, both directions together."""

from collections.abc import Callable
from dataclasses import dataclass

from .downlink import Float32Downlink, GridDownlink, Pace
from .layout import Layout
from .pruning import Carried, Sampled
from .uplink import Float32Uplink, Uplink

AnyUplink = Float32Uplink | Sampled | Carried


@dataclass(frozen=True)
class Compression:
    uplink: Callable[[Layout, Pace], Uplink]
    downlink: Float32Downlink


def _auto_uplink(layout: Layout, pace: Pace) -> Uplink:
    return Sampled(0.05)


PRESETS = {
    "auto": Compression(_auto_uplink, GridDownlink()),
    "none": Compression(lambda _layout, _pace: Float32Uplink(), Float32Downlink()),
}
