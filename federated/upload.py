"""The device half of an aggregator: clipping, error feedback and compression of an update."""

from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..quantization import Layout, RawUpdate, UpdateCodec, l2_norm, steps

_Code = Annotated[int, Meta(ge=-steps.LIMIT, le=steps.LIMIT)]


class Upload(msgspec.Struct, frozen=True, array_like=True):
    """How a device is to send its update: the codec, and any caps to clip it to first."""

    codec: UpdateCodec
    caps: tuple[_Code, _Code] | None = None  # of weight, and of weight times L2 norm; see `steps.sizes_of`

    def clipped(self, update: np.ndarray, examples: int) -> np.ndarray:
        """Done before a residual is added, so that one round that blows up is not carried into many."""
        if self.caps is None:
            return update
        max_weight, max_pull = steps.sizes_of(np.array(self.caps)).tolist()
        pull = min(examples, max_weight) * l2_norm(update)
        return update * np.float32(max_pull / pull) if pull > max_pull else update

    def encode(
        self,
        raw: RawUpdate,
        carried: np.ndarray | None,
        layout: Layout,
        rng: np.random.Generator,
        max_bytes: float,
    ) -> tuple[bytes, np.ndarray | None]:
        """The coded update and any new residual. The codec is made coarser until it fits, if it can be."""
        codec = self.codec
        # A residual that dwarfs the update is left from a round that blew up, and would drown many more.
        if (
            codec.carries_error
            and carried is not None
            and l2_norm(carried) <= codec.max_carried_ratio * l2_norm(raw.update)
        ):
            raw = replace(raw, update=raw.update + carried)
        while True:
            if codec.carries_error:
                coded, residual = codec.encode_leaving(raw, layout, rng)
            else:
                coded, residual = codec.encode(raw, layout, rng), None
            if len(coded) <= max_bytes or not (codec := codec.coarser(len(coded) / max(max_bytes, 1))):
                return coded, residual
