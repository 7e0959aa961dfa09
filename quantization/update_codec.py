"""What every way of coding an update has in common, and the uncompressed one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import msgspec
import numpy as np

from ..foundation import Refusal
from .layout import Delta, Layout


@dataclass(frozen=True)
class RawUpdate:
    """What a device knows after training."""

    update: np.ndarray
    gradient: Callable[[], np.ndarray] | None = None  # costs one more step, so it is computed on demand


class UpdateCodec(msgspec.Struct, frozen=True, array_like=True):
    """A codec with its settings. The coordinator sends it to the device, so both hold the same one."""

    # Whether the device keeps what a coded update left out, and adds it to its next one.
    carries_error: ClassVar[bool] = False

    @property
    def max_carried_ratio(self) -> float:
        """How many times longer than an update its remainder can be while all is well."""
        return 25.0

    def coarser(self, excess: float) -> Self | None:
        """The codec to try next, after a result that was `excess` times too long. Both decode alike."""
        return None

    def encode(self, trained: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        raise NotImplementedError

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        raise NotImplementedError

    def encode_leaving(
        self, trained: RawUpdate, layout: Layout, rng: np.random.Generator
    ) -> tuple[bytes, np.ndarray]:
        """The coded update, and what decoding it will lack."""
        coded = self.encode(trained, layout, rng)
        return coded, trained.update - self.decode(coded, layout).to_dense(layout.size)


def floats(coded: bytes, dtype: str, size: int) -> np.ndarray:
    """Exactly `size` little-endian floats."""
    expected_bytes = size * np.dtype(dtype).itemsize
    if len(coded) != expected_bytes:
        raise Refusal(f"it is misshapen: it has {len(coded)} bytes of numbers, not {expected_bytes}")
    return np.frombuffer(coded, dtype)


class Float32Codec(UpdateCodec, frozen=True, tag=0):
    def encode(self, trained: RawUpdate, layout: Layout, rng: np.random.Generator) -> bytes:
        return trained.update.astype("<f4", copy=False).tobytes()

    def decode(self, coded: bytes, layout: Layout) -> Delta:
        return Delta.dense(floats(coded, "<f4", layout.size))
