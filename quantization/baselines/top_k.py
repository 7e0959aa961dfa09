"""Top-k sparsification with error feedback. The entries' places go through Fedling's entropy coder."""

from typing import Annotated, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from ...foundation import unpack
from .. import entropy_coding
from ..layout import Delta, Layout
from ..update_codec import RawUpdate, TaggedCodec, floats, register

_CODED = msgspec.msgpack.Decoder(tuple[bytes, bytes])


class _Largest(TaggedCodec, frozen=True):
    one_in: Annotated[int, Meta(ge=1)]
    carries_error: ClassVar[bool] = True

    @property
    def max_carried_ratio(self) -> float:
        return max(25.0, 4 * self.one_in**0.5)

    def _largest(self, update: np.ndarray) -> tuple[bytes, np.ndarray]:
        """The coded places and signs of the largest entries, and their magnitudes."""
        magnitudes, count = np.abs(update), max(1, len(update) // self.one_in)
        kept = np.flatnonzero(magnitudes >= max(np.partition(magnitudes, -count)[-count], 1e-30))
        return entropy_coding.encode(Delta(kept, np.sign(update[kept]).astype(np.int32))), magnitudes[kept]


@register
class TopK(_Largest, frozen=True, tag=6):
    """The codec of Stich et al. 2018: the largest entries, each in 8 logarithmic bits instead of 32."""

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        signs, magnitudes = self._largest(raw.update)
        largest = magnitudes.max(initial=1e-30)
        below = np.minimum(np.rint(16 * np.log2(largest / magnitudes)), 255).astype(np.uint8)
        return msgspec.msgpack.encode((signs, largest.astype("<f4").tobytes() + below.tobytes()))

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        packed, sizes = unpack(_CODED, coded)
        signs = entropy_coding.decode(packed, layout.size)
        magnitudes = floats(sizes[:4], "<f4", 1) * np.exp2(
            floats(sizes[4:], "u1", len(signs.values)) / np.float32(-16)
        )
        return Delta(signs.indices, signs.values.astype(np.float32) * magnitudes)


@register
class SparseTernary(_Largest, frozen=True, tag=7):
    """The codec of Sattler et al. 2019: the largest entries' signs, and their mean magnitude."""

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        signs, magnitudes = self._largest(raw.update)
        return np.array(magnitudes.sum() / max(len(magnitudes), 1), "<f4").tobytes() + signs

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        signs = entropy_coding.decode(coded[4:], layout.size)
        return Delta(signs.indices, signs.values.astype(np.float32) * floats(coded[:4], "<f4", 1))
