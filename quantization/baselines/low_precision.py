"""Every entry, in fewer bits."""

import numpy as np

from ..layout import Delta, Layout
from ..update_codec import RawUpdate, TaggedCodec, floats, register


@register
class Float16(TaggedCodec, frozen=True, tag=3):
    """A codec that sends every entry as a half-precision float."""

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        with np.errstate(over="ignore"):  # the coordinator refuses what overflows
            return raw.update.astype("<f2").tobytes()

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        return Delta.dense(floats(coded, "<f2", layout.size).astype(np.float32))


@register
class EightBit(TaggedCodec, frozen=True, tag=4):
    """TensorFlow Federated's codec: 256 even levels over each tensor's range, rounded at random.

    TFF leaves tensors of up to 20,000 entries as they are. Here all are quantized, which is cheaper.
    """

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        low = np.minimum.reduceat(raw.update, layout.starts)
        step = np.maximum((np.maximum.reduceat(raw.update, layout.starts) - low) / 255, 1e-30)
        exact = (raw.update - layout.spread(low)) / layout.spread(step)
        levels = np.minimum(exact + rng.random(layout.size, np.float32), 255).astype(np.uint8)
        return np.append(low, step).astype("<f4").tobytes() + levels.tobytes()

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        tensors = len(layout.shapes)
        low, step = floats(coded[: 8 * tensors], "<f4", 2 * tensors).reshape(2, -1)
        return Delta.dense(
            floats(coded[8 * tensors :], "u1", layout.size) * layout.spread(step) + layout.spread(low)
        )
