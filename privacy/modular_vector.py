"""What a protected sum adds: many narrow integers modulo a small power of two, and a few of 64 bits."""

from dataclasses import dataclass

import numpy as np

from ..foundation import Refusal

MAX_TERMS = 2**20
_LIMB_BITS = 43  # signed, so that MAX_TERMS of them fit a wide lane


@dataclass(frozen=True)
class VectorShape:
    """How many narrow and wide lanes (entries) a `ModularVector` has, and the narrow ones' width."""

    narrow: int
    bits: int  # of a narrow lane: 1 to 32
    wide: int

    @property
    def dtype(self) -> np.dtype:
        """Its modulus is a multiple of the lanes', so its own wrap-around does no harm."""
        return np.dtype("<u1" if self.bits <= 8 else "<u2" if self.bits <= 16 else "<u4")

    @property
    def packed_bytes(self) -> int:
        return 8 * self.wide + -(-self.narrow * self.bits // 8)

    def of(self, narrow: np.ndarray, wide: np.ndarray) -> "ModularVector":
        """From signed integers."""
        return ModularVector(self, narrow.astype(self.dtype), wide.astype("<u8"))

    def zeros(self) -> "ModularVector":
        return ModularVector(self, np.zeros(self.narrow, self.dtype), np.zeros(self.wide, "<u8"))

    def unpack(self, packed: bytes) -> "ModularVector":
        if len(packed) != self.packed_bytes:
            raise Refusal(f"it is misshapen: it has {len(packed)} bytes, not {self.packed_bytes}")
        bits = np.zeros((self.narrow, 8 * self.dtype.itemsize), np.uint8)
        bits[:, : self.bits] = np.unpackbits(
            np.frombuffer(packed, np.uint8)[8 * self.wide :], count=self.narrow * self.bits, bitorder="little"
        ).reshape(self.narrow, self.bits)
        narrow = np.packbits(bits, bitorder="little").view(self.dtype)
        return ModularVector(self, narrow, np.frombuffer(packed, "<u8", self.wide).copy())


@dataclass(frozen=True)
class ModularVector:
    """Integers that wrap around when added: narrow lanes modulo 2**bits, and wide ones modulo 2**64."""

    shape: VectorShape
    narrow: np.ndarray
    wide: np.ndarray

    def add(self, other: "ModularVector", sign: int = 1) -> None:
        operation = np.add if sign > 0 else np.subtract
        operation(self.narrow, other.narrow, out=self.narrow)
        operation(self.wide, other.wide, out=self.wide)

    def signed(self) -> tuple[np.ndarray, np.ndarray]:
        """Each lane's value nearest to zero."""
        half = 1 << (self.shape.bits - 1)
        return ((self.narrow.astype(np.int64) + half) & (2 * half - 1)) - half, self.wide.astype(np.int64)

    def pack(self) -> bytes:
        width = 8 * self.shape.dtype.itemsize
        bits = np.unpackbits(self.narrow.view(np.uint8), bitorder="little").reshape(-1, width)
        return self.wide.tobytes() + np.packbits(bits[:, : self.shape.bits], bitorder="little").tobytes()


@dataclass(frozen=True)
class Limbs:
    """A fixed-point code for real numbers of any scale within a range, as several wide lanes each."""

    count: int
    lowest_exponent: int

    @property
    def _units(self) -> np.ndarray:
        return 2.0 ** (self.lowest_exponent + _LIMB_BITS * np.arange(self.count))

    def split(self, values: np.ndarray) -> np.ndarray:
        """What lies beyond the range is cut to it."""
        most = np.nextafter(self._units[-1] * 2.0**_LIMB_BITS, 0)
        values = np.clip(values.astype(np.float64), -most, most)
        return np.fmod(np.trunc(values[:, None] / self._units), 2.0**_LIMB_BITS).astype(np.int64).ravel()

    def join(self, lanes: np.ndarray) -> np.ndarray:
        return (lanes.reshape(-1, self.count) * self._units).sum(axis=1)
