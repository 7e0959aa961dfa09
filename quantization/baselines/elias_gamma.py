"""Mitchell et al. 2022: stochastic rounding with one fixed step, then run lengths in Elias gamma codes.

The codes' unary and binary halves travel apart. That is the same number of bits, and it vectorises.
"""

from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ...foundation import Refusal, unpack
from .. import bit_packing, rounding
from ..layout import Delta, Layout
from ..update_codec import RawUpdate, TaggedCodec, register

_CODED = msgspec.msgpack.Decoder(tuple[bytes, bytes, bytes])
_ONE = np.uint64(1)


@register
class EliasGamma(TaggedCodec, frozen=True, tag=8):
    """A codec that rounds to multiples of `step` at random, and writes them in Elias gamma codes."""

    step: Annotated[float, Meta(ge=1e-20, le=1e20)]

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        integers = rounding.stochastic(raw.update / np.float32(self.step), rng)
        distances = np.diff(integers.positions, prepend=-1)
        numbers = np.append(distances, np.abs(integers.values)).astype(np.uint64)
        widths = (np.frexp(numbers)[1] - 1).astype(np.uint64)
        unary = bit_packing.pack(_ONE << widths, widths + _ONE)
        binary = bit_packing.pack(numbers ^ (_ONE << widths), widths)
        return msgspec.msgpack.encode((unary, binary, np.packbits(integers.values < 0).tobytes()))

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        unary, binary, signs = unpack(_CODED, coded)
        if len(unary) > 8 * layout.size + 8:
            raise Refusal("its coded integers are too long")
        ends = np.flatnonzero(np.unpackbits(np.frombuffer(unary, np.uint8), bitorder="little").view(bool))
        widths, count = (np.diff(ends, prepend=-1) - 1).astype(np.uint64), len(ends) // 2
        well_formed = len(ends) % 2 == 0 and len(signs) == (count + 7) // 8 and widths.max(initial=0) <= 26
        if not well_formed:
            raise Refusal("its coded integers are corrupt")
        numbers = (bit_packing.unpack(binary, widths)[0] | (_ONE << widths)).astype(np.int64)
        indices = np.cumsum(numbers[:count]) - 1
        if count and indices[-1] >= layout.size:
            raise Refusal(f"it is misshapen: it has entry {indices[-1]}, and the model has {layout.size}")
        negative = np.unpackbits(np.frombuffer(signs, np.uint8), count=count)
        levels = numbers[count:] * (1 - 2 * negative.astype(np.int64))
        return Delta(indices, levels.astype(np.float32) * np.float32(self.step))
