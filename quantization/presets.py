"""The named ways to compress a run, both directions together."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from .importance import IMPORTANCE
from .layout import Layout
from .model_publisher import ModelPublisher, RoundInfo
from .pruning import Carried, Sampled
from .tracking import TrackingPublisher, precision_for
from .update_codec import Float32Codec, UpdateCodec


@dataclass(frozen=True)
class Compression:
    """A run's compression in both directions: each round's update codec, and the model's publisher."""

    uplink: Callable[[Layout, RoundInfo], UpdateCodec]
    downlink: ModelPublisher


def auto(coarseness: float = 1.0, importance: str | None = None, dropout: float = 0.0) -> Compression:
    """Chooses the codec by how often devices return, and each step by the scale of what it codes."""

    def uplink(layout: Layout, info: RoundInfo) -> UpdateCodec:
        often = info.often
        step = coarseness * (4 if often else 4.75 if info.adaptive else 16) * precision_for(layout, info)
        score = list(IMPORTANCE).index(importance or ("magnitude" if often else "attention"))
        return (Carried if often else Sampled)(round(4 * math.log2(step)), importance=score)

    return Compression(uplink, TrackingPublisher(coarseness, dropout))


PRESETS = {
    "auto": auto(),
    "none": Compression(lambda _layout, _info: Float32Codec(), ModelPublisher()),
}
