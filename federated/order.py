"""An order for client work, and its result on the wire: the device's encoder beside the server's decoder."""

import math
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import Refusal, decoder_of, unpack
from ..models.bundle import Bundle
from ..quantization import Delta, Layout, RawUpdate, SubModel, cut, floats
from .clustering import DataSketch, HardwareClass
from .contribution import Contribution
from .own_work import OwnWork
from .private.dp_mean import Scores
from .private.spec import PrivacySpec, ProtocolStep
from .upload import Upload
from .work import Evaluate, FeatureMoments, FullGradient, LocalResult, LocalSgd, Score, StoreModel

MAX_EXAMPLES = 2**40


AnyWork = (
    LocalSgd
    | FullGradient
    | Evaluate
    | Score
    | FeatureMoments
    | StoreModel
    | DataSketch
    | HardwareClass
    | OwnWork
) | (Scores | ProtocolStep)


class _Result(msgspec.Struct, array_like=True):
    examples: Annotated[int, Meta(ge=0, le=MAX_EXAMPLES)]
    sums: bytes
    update: bytes = b""
    state_update: bytes = b""


NO_RESULT = msgspec.msgpack.encode(_Result(0, b""))


class Order(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a round asks of a device: the work, and how its result is to be coded or protected."""

    work: AnyWork
    upload: Upload | None  # None in a private sum and its steps, whose invitations end with a payload
    seed: Annotated[int, Meta(ge=0)]
    sub_model: SubModel | None = None  # an update is to this part alone
    given: tuple[bytes, ...] = ()  # float32 vectors that were broadcast beside the model
    privacy: PrivacySpec | None = None

    @property
    def is_training(self) -> bool:
        return self.work.makes_update and not isinstance(self.work, ProtocolStep)

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @staticmethod
    def from_bytes(coded: bytes) -> "Order":
        order = unpack(_ORDER, coded)
        if (order.upload is None) != bool(order.privacy or isinstance(order.work, ProtocolStep)):
            raise Refusal("its order must have either an upload or privacy settings")
        if order.privacy and order.privacy.scheme.projection and not order.work.makes_update:
            raise Refusal("its order rotates an update that its work does not make")
        return order

    def max_result_bytes(self, bundle: Bundle) -> int:
        if isinstance(self.work, ProtocolStep):
            return self.work.most_bytes + 4096
        if self.privacy:
            packed_bytes = self.privacy.scheme.shape(self.work, bundle).packed_bytes
            return 16 * packed_bytes + 2**20 if self.privacy.protocol == "encrypted" else packed_bytes + 4096
        return 8 * self.work.sums_size(bundle) + (8 * bundle.size if self.work.makes_update else 0) + 4096

    def least_result_bytes(self, bundle: Bundle) -> int:
        """Room for a result whose update says next to nothing."""
        update_bytes = 4 * (bundle.size - bundle.trainable_size) + 3 * len(bundle.tensors) + 64
        return 8 * self.work.sums_size(bundle) + (update_bytes if self.work.makes_update else 0) + 24

    def encode_result(
        self,
        result: LocalResult,
        carried: np.ndarray | None,
        layout: Layout,
        rng: np.random.Generator,
        max_bytes: float = math.inf,
    ) -> tuple[bytes, np.ndarray | None]:
        """The result's bytes, and the residual for error feedback to keep if the coordinator accepts them."""
        assert self.upload
        sums = result.sums.astype("<f8").tobytes()
        if result.update is None:
            return msgspec.msgpack.encode(_Result(result.examples, sums)), None
        update, state_update = np.split(result.update, [layout.size])
        state = state_update.astype("<f4").tobytes()
        room = max_bytes - len(msgspec.msgpack.encode(_Result(result.examples, sums, b"", state))) - 3
        raw = RawUpdate(self.upload.clipped(update, result.examples), result.gradient)
        if self.sub_model is None:
            coded, residual = self.upload.encode(raw, carried, layout, rng, room)
        else:
            part = cut(self.sub_model, layout)
            whole = np.zeros_like(update) if carried is None else carried.copy()
            gradient = result.gradient
            raw = RawUpdate(part.taken(raw.update), gradient and (lambda: gradient()[part.indices]))
            coded, residual = self.upload.encode(raw, whole[part.indices], part.layout, rng, room)
            residual = None if residual is None else part.placed(residual, whole)
        return msgspec.msgpack.encode(_Result(result.examples, sums, coded, state)), residual

    def decode_result(self, coded: bytes, bundle: Bundle, layout: Layout) -> Contribution:
        if self.upload is None:
            return Contribution(0, np.zeros(0), opaque=coded)
        result = unpack(_RESULT, coded)
        sums = _finite(floats(result.sums, "<f8", self.work.sums_size(bundle)))
        if not self.work.could_give(sums, bundle):
            raise Refusal("no data has the sums that it sent")
        if not self.work.makes_update:
            return Contribution(result.examples, sums)
        if not result.examples or not result.update:
            raise Refusal("its update is empty")
        part = self.sub_model and cut(self.sub_model, layout)
        with np.errstate(over="ignore", invalid="ignore"):
            update = self.upload.codec.decode(result.update, part.layout if part else layout)
        if part:
            update = Delta(part.indices[update.indices], update.values)
        _finite(np.array(update.peak))
        state_update = _finite(floats(result.state_update, "<f4", layout.state_size))
        return Contribution(result.examples, sums, update, state_update, result.examples)


_ORDER = decoder_of(Order)
_RESULT = msgspec.msgpack.Decoder(_Result)


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise Refusal("its result holds non-finite numbers")
    return values
