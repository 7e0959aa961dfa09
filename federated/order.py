"""An order for client work, and its result on the wire: the device's encoder beside the server's decoder."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import Refusal, unpack
from ..models.bundle import Bundle
from ..quantization import AnyUplink, Delta, Layout, Trained, floats, length
from .client_work import AnyWork, LocalResult

MAX_EXAMPLES = 2**40


@dataclass(frozen=True)
class Contribution:
    """One device's result, checked: finite and of the right shape."""

    weight: float  # its examples, until an aggregator says otherwise
    sums: np.ndarray
    update: Delta | None = None  # to the trainable weights
    state_update: np.ndarray | None = None


class _Result(msgspec.Struct, array_like=True):
    examples: Annotated[int, Meta(ge=0, le=MAX_EXAMPLES)]
    sums: bytes
    update: bytes = b""
    state_update: bytes = b""


def layout_of(bundle: Bundle) -> Layout:
    shapes = tuple(tensor.shape for tensor in bundle.tensors if tensor.trainable)
    return Layout(shapes, bundle.size - bundle.trainable_size)


class Order(msgspec.Struct, frozen=True, array_like=True):
    work: AnyWork
    uplink: AnyUplink
    seed: Annotated[int, Meta(ge=0)]

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(coded: bytes) -> "Order":
        return unpack(_ORDER, coded)

    def max_result_bytes(self, bundle: Bundle) -> int:
        return 8 * self.work.sums_size(bundle) + (8 * bundle.size if self.work.makes_update else 0) + 4096

    def encode_result(
        self, result: LocalResult, carried: np.ndarray | None, layout: Layout, rng: np.random.Generator
    ) -> tuple[bytes, np.ndarray | None]:
        """The result's bytes, and the error to carry forward if the coordinator accepts them."""
        sums = result.sums.astype("<f8").tobytes()
        if result.update is None:
            return msgspec.msgpack.encode(_Result(result.examples, sums)), None
        update, state_update = np.split(result.update, [layout.size])
        if self.uplink.carries_error:
            # A remainder that dwarfs the update is left from a round that blew up, and would drown many more.
            if carried is not None and length(carried) <= self.uplink.max_carried_ratio * length(update):
                update = update + carried
            coded, remainder = self.uplink.encode_leaving(Trained(update, result.gradient), layout, rng)
        else:
            coded, remainder = self.uplink.encode(Trained(update, result.gradient), layout, rng), None
        return msgspec.msgpack.encode(
            _Result(result.examples, sums, coded, state_update.astype("<f4").tobytes())
        ), remainder

    def decode_result(self, coded: bytes, bundle: Bundle, layout: Layout) -> Contribution:
        result = unpack(_RESULT, coded)
        sums = _finite(floats(result.sums, "<f8", self.work.sums_size(bundle)))
        if not self.work.makes_update:
            return Contribution(result.examples, sums)
        if not result.examples or not result.update:
            raise Refusal("its update is empty")
        with np.errstate(over="ignore", invalid="ignore"):
            update = self.uplink.decode(result.update, layout)
        _finite(update.values)
        if update.noise:
            _finite(update.noise.values)
        state_update = _finite(floats(result.state_update, "<f4", layout.state_size))
        return Contribution(result.examples, sums, update, state_update)


_ORDER = msgspec.msgpack.Decoder(Order)
_RESULT = msgspec.msgpack.Decoder(_Result)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Refusal("its result holds non-finite numbers")
    return values
