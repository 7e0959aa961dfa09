"""An order for client work, and its result on the wire: the device's encoder beside the server's decoder."""

import math
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import Refusal, unpack
from ..models.bundle import Bundle
from ..quantization import AnyUplink, Delta, Layout, Trained, floats, length, steps
from .client_work import AnyWork, LocalResult

MAX_EXAMPLES = 2**40

_Code = Annotated[int, Meta(ge=-steps.LIMIT, le=steps.LIMIT)]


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


class Upload(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """The device half of an aggregator."""

    codec: AnyUplink
    caps: tuple[_Code, _Code] | None = None  # of the weight, and of weight times length, as step codes

    def clipped(self, update: np.ndarray, examples: int) -> np.ndarray:
        """Done before a remainder is added, so that one round that blows up is not carried into many."""
        if self.caps is None:
            return update
        max_weight, max_pull = steps.sizes_of(np.array(self.caps)).tolist()
        pull = min(examples, max_weight) * length(update)
        return update * np.float32(max_pull / pull) if pull > max_pull else update


class Order(msgspec.Struct, frozen=True, array_like=True):
    work: AnyWork
    upload: Upload
    seed: Annotated[int, Meta(ge=0)]

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(coded: bytes) -> "Order":
        return unpack(_ORDER, coded)

    def max_result_bytes(self, bundle: Bundle) -> int:
        return 8 * self.work.sums_size(bundle) + (8 * bundle.size if self.work.makes_update else 0) + 4096

    def encode_result(
        self,
        result: LocalResult,
        carried: np.ndarray | None,
        layout: Layout,
        rng: np.random.Generator,
        max_bytes: float = math.inf,
    ) -> tuple[bytes, np.ndarray | None]:
        """The result's bytes, and the error to carry forward if the coordinator accepts them.

        The codec is made coarser until they fit `max_bytes`, or it can be no coarser.
        """
        sums = result.sums.astype("<f8").tobytes()
        if result.update is None:
            return msgspec.msgpack.encode(_Result(result.examples, sums)), None
        update, state_update = np.split(result.update, [layout.size])
        codec, update = self.upload.codec, self.upload.clipped(update, result.examples)
        # A remainder that dwarfs the update is left from a round that blew up, and would drown many more.
        if (
            codec.carries_error
            and carried is not None
            and length(carried) <= codec.max_carried_ratio * length(update)
        ):
            update = update + carried
        trained, state = Trained(update, result.gradient), state_update.astype("<f4").tobytes()
        while True:
            if codec.carries_error:
                coded, remainder = codec.encode_leaving(trained, layout, rng)
            else:
                coded, remainder = codec.encode(trained, layout, rng), None
            packed = msgspec.msgpack.encode(_Result(result.examples, sums, coded, state))
            if len(packed) <= max_bytes or not (codec := codec.coarser(len(packed) / max(max_bytes, 1))):
                return packed, remainder

    def decode_result(self, coded: bytes, bundle: Bundle, layout: Layout) -> Contribution:
        result = unpack(_RESULT, coded)
        sums = _finite(floats(result.sums, "<f8", self.work.sums_size(bundle)))
        if not self.work.makes_update:
            return Contribution(result.examples, sums)
        if not result.examples or not result.update:
            raise Refusal("its update is empty")
        with np.errstate(over="ignore", invalid="ignore"):
            update = self.upload.codec.decode(result.update, layout)
        _finite(update.values)
        state_update = _finite(floats(result.state_update, "<f4", layout.state_size))
        return Contribution(result.examples, sums, update, state_update)


_ORDER = msgspec.msgpack.Decoder(Order)
_RESULT = msgspec.msgpack.Decoder(_Result)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Refusal("its result holds non-finite numbers")
    return values
