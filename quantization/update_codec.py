"""The interface of update codecs, the table of those that this process has loaded, and the float32 one.

A codec is a `TaggedCodec` with a tag of its own and `@register`. Importing its module makes it known.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self, TypeVar

import msgspec
import numpy as np

from ..foundation import Refusal
from .layout import Delta, Layout


@dataclass(frozen=True)
class RawUpdate:
    """A device's update before it is compressed."""

    update: np.ndarray
    gradient: Callable[[], np.ndarray] | None = None  # costs one more step, so it is computed on demand


class UpdateCodec:
    """A way to compress an update, with its settings. The coordinator sends it to the device."""

    __slots__ = ()

    # Error feedback: the device keeps the residual that a coded update left out, and adds it to its next one.
    carries_error: ClassVar[bool] = False

    @staticmethod
    def from_wire(fields: object) -> "UpdateCodec":
        """The codec that `[tag, *settings]` stands for."""
        if not (isinstance(fields, list) and fields and type(fields[0]) is int):
            raise ValueError("Expected a codec's number and its settings")
        if fields[0] not in CODECS:
            raise Refusal(f"it has not loaded update codec {fields[0]}")
        return msgspec.convert(fields, CODECS[fields[0]])

    @property
    def max_carried_ratio(self) -> float:
        """How many times longer than an update its residual can be while all is well."""
        return 25.0

    def coarser(self, excess: float) -> Self | None:
        """The codec to try next, after a result that was `excess` times too long. Both decode alike."""
        return None

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        raise NotImplementedError

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        raise NotImplementedError

    def encode_leaving(
        self, raw: RawUpdate, layout: Layout, rng: np.random.Generator
    ) -> tuple[bytes, np.ndarray]:
        """The coded update, and what decoding it will lack."""
        coded = self.encode(raw, layout, rng)
        return coded, raw.update - self.decode(coded, layout).to_dense(layout.size)


class TaggedCodec(UpdateCodec, msgspec.Struct, frozen=True, array_like=True):
    """The base of every codec: a struct that crosses the wire as its tag and then its fields."""


CODECS: dict[object, type[TaggedCodec]] = {}  # by tag
_Codec = TypeVar("_Codec", bound=TaggedCodec)


def register(codec: type[_Codec]) -> type[_Codec]:
    """Let orders and patches name this codec, in this process."""
    if (holder := CODECS.setdefault(codec.__struct_config__.tag, codec)) is not codec:
        raise TypeError(f"{codec.__name__} has the same tag as {holder.__name__}")
    return codec


def floats(coded: bytes, dtype: str, size: int) -> np.ndarray:
    """Exactly `size` little-endian floats."""
    expected_bytes = size * np.dtype(dtype).itemsize
    if len(coded) != expected_bytes:
        raise Refusal(f"it is misshapen: it has {len(coded)} bytes of numbers, not {expected_bytes}")
    return np.frombuffer(coded, dtype)


@register
class Float32Codec(TaggedCodec, frozen=True, tag=0):
    """The codec that does not compress: four bytes for each entry."""

    def encode(self, raw: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        return raw.update.astype("<f4", copy=False).tobytes()

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        return Delta.dense(floats(coded, "<f4", layout.size))
