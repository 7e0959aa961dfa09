"""QSGD (Alistarh et al. 2017), with a bucket for each tensor and Fedling's entropy coder."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from .. import entropy_coding, rounding
from ..layout import Delta, Layout
from ..update_codec import RawUpdate, TaggedCodec, floats, register


@register
class Qsgd(TaggedCodec, frozen=True, tag=5):
    """A codec that rounds each entry at random to one of `levels` fractions of its tensor's L2 norm."""

    levels: Annotated[int, Meta(ge=1, le=2**20)]  # between zero and the bucket's length

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        lengths = layout.rms(raw.update) * np.sqrt(layout.sizes)
        steps = np.maximum(lengths / self.levels, 1e-30).astype("<f4")
        return steps.tobytes() + entropy_coding.encode(
            rounding.stochastic(raw.update / layout.spread(steps), rng)
        )

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        head = 4 * len(layout.shapes)
        integers = entropy_coding.decode(coded[head:], layout.size)
        steps = layout.spread(floats(coded[:head], "<f4", len(layout.shapes)), integers.positions)
        return Delta(integers.indices, integers.values.astype(np.float32) * steps)
