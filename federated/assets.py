"""What a device downloads once for a task: the bundle, the first weights and how to read its data."""

import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np

from ..foundation import Refusal, digest, unpack
from ..models.bundle import Bundle
from ..models.data import Scaling, Schema
from ..models.examples import Examples
from ..models.trainer import Trainer
from ..quantization import ModelBasis, RoundInfo, decode_origin
from . import RoundContext, layout_of
from .personalization import Personalization

ROOMY_BYTES = 256 * 1024 * 1024
MAX_READING_BYTES = 32 * 1024 * 1024


class PreprocessingSpec(msgspec.Struct, frozen=True, array_like=True):
    """How a device reads and scales its data, and which layers it keeps for itself."""

    schema: Schema
    scaling: Scaling | None = None
    personal: Personalization | None = None

    def to_bytes(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 9)

    def scaled(self, examples: Examples) -> Examples:
        return examples if self.scaling is None else self.scaling.apply(examples)


_READING = msgspec.msgpack.Decoder(PreprocessingSpec)


@dataclass(frozen=True)
class Assets:
    """Three blobs, each sent only to a device that lacks it, and what they hold."""

    blobs: tuple[bytes, ...]
    roomy: bool = True  # memory is plentiful here, so interpreters may stay open
    _local: threading.local = field(default_factory=threading.local, init=False, repr=False, compare=False)

    def with_preprocessing(self, preprocessing: PreprocessingSpec) -> "Assets":
        return Assets((*self.blobs[:2], preprocessing.to_bytes()))

    @cached_property
    def digests(self) -> tuple[bytes, ...]:
        return tuple(map(digest, self.blobs))

    def missing_from(self, held: tuple[bytes, ...]) -> list[bytes]:
        """What to send to a device with these digests: nothing, or the blobs with those it has left empty."""
        if held == self.digests:
            return []
        return [b"" if name in held else blob for name, blob in zip(self.digests, self.blobs, strict=True)]

    def name_of(self, model_digest: bytes) -> bytes:
        """One digest for the model and everything that gives it meaning."""
        return digest(*self.digests, model_digest)

    @cached_property
    def bundle(self) -> Bundle:
        return Bundle.from_bytes(self.blobs[0])

    @property
    def trainer(self) -> Trainer:
        """This thread's."""
        if not hasattr(self._local, "trainer"):
            self._local.trainer = Trainer(self.bundle, ROOMY_BYTES) if self.roomy else Trainer(self.bundle)
        return self._local.trainer

    @cached_property
    def basis(self) -> ModelBasis:
        layout = layout_of(self.bundle)
        return ModelBasis(layout, decode_origin(self.blobs[1], layout))

    def metrics(self, weights: np.ndarray, examples: Examples) -> dict[str, float]:
        """The model's Keras metrics on unscaled examples."""
        return self.trainer.metrics(self.trainer.evaluate(weights, self.preprocessing.scaled(examples)))

    def context(self, pace: Callable[[], RoundInfo]) -> RoundContext:
        return RoundContext(self.basis, self._nonnegative, pace)

    @cached_property
    def _nonnegative(self) -> np.ndarray:
        tensors = self.bundle.tensors
        return np.flatnonzero(np.repeat([one.nonnegative for one in tensors], [one.size for one in tensors]))

    @cached_property
    def preprocessing(self) -> PreprocessingSpec:
        try:
            return unpack(_READING, zlib.decompressobj().decompress(self.blobs[2], MAX_READING_BYTES))
        except zlib.error:
            raise Refusal("its description of the data is corrupt") from None
