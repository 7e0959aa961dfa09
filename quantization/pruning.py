"""Fedling's two update codecs. Both send small integers, mostly zero, times one step per tensor."""

from typing import Annotated, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import unpack
from . import entropy_coding, steps
from .layout import Delta, Layout
from .uplink import Uplink

Density = Annotated[float, Meta(gt=0, le=64)]
_CODED = msgspec.msgpack.Decoder(tuple[steps.Differences, bytes])


class _Stepped(Uplink, frozen=True):
    def decode(self, coded: bytes, layout: Layout) -> Delta:
        differences, packed = unpack(_CODED, coded)
        sizes = steps.sizes_of(steps.from_differences(differences, layout))
        integers = entropy_coding.decode(packed, layout.size)
        assert isinstance(integers.indices, np.ndarray)
        return Delta(
            integers.indices, integers.values.astype(np.float32) * layout.spread(sizes, integers.indices)
        )


def _coded(codes: np.ndarray, integers: Delta) -> bytes:
    return msgspec.msgpack.encode((steps.to_differences(codes), entropy_coding.encode(integers)))


class Sampled(_Stepped, frozen=True, tag=1):
    """For devices seen rarely: an entry is kept with probability rising with its size, and is rescaled.

    The decoded update is unbiased, so nothing needs remembering.
    """

    density: Density

    def encode(self, update: np.ndarray, layout: Layout, rng: np.random.Generator) -> bytes:
        magnitudes = np.abs(update)
        codes = steps.nearest_codes(np.full(len(layout.shapes), magnitudes.mean() / self.density))
        magnitudes /= layout.spread(steps.sizes_of(codes))
        magnitudes += rng.random(layout.size, np.float32)
        kept = np.flatnonzero(magnitudes >= 1)
        return _coded(codes, Delta(kept, np.copysign(magnitudes[kept], update[kept]).astype(np.int32)))


class Carried(_Stepped, frozen=True, tag=2):
    """For devices seen often: the largest entries go now, and the rest is carried forward."""

    density: Density
    carries_error: ClassVar[bool] = True

    def encode(self, update: np.ndarray, layout: Layout, rng: np.random.Generator) -> bytes:
        magnitudes = np.abs(update)
        count = max(1, int(self.density * layout.size))
        kept = np.sort(np.argpartition(magnitudes, -count)[-count:])
        codes = steps.nearest_codes(np.full(len(layout.shapes), magnitudes[kept].mean()))
        integers = np.rint(update[kept] / steps.sizes_of(codes)[0]).astype(np.int32)
        return _coded(codes, Delta(kept[integers != 0], integers[integers != 0]))
