"""What an order says when its results are to be hidden in a sum, or noised, or both."""

import hashlib
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from ...models.bundle import Bundle
from ...privacy.secagg_client import StepName
from ...privacy.secagg_messages import bound
from ..work import ClientWork
from .dp_mean import DpMean
from .secagg_quantizer import SecAggQuantizer

SumProtocol = Literal["clear", "masked", "encrypted"]


class PrivacySpec(msgspec.Struct, frozen=True, array_like=True):
    """The private part of an order: how a result becomes integers, and which protocol adds them."""

    scheme: SecAggQuantizer | DpMean
    protocol: SumProtocol
    nonce: Annotated[bytes, Meta(max_length=16)]  # no two exchanges have the same


class ProtocolStep(ClientWork, frozen=True, tag="step"):
    """An order for one step of SecAgg or of an encrypted sum. It needs no data, and trades payloads."""

    name: Literal[StepName, "lock", "unlock"]
    most_bytes: int  # of the answer

    @property
    def makes_update(self) -> bool:
        return self.name == "mask"

    def sums_size(self, bundle: Bundle) -> int:
        return 0


def terms_of(order: bytes, assets: Sequence[bytes], weights: np.ndarray) -> bytes:
    """What a cohort must agree on. A model's short name will not do, since two can be made to share one."""
    contents = (*assets, np.ascontiguousarray(weights, "<f4").data)
    return bound(order, [hashlib.sha256(content).digest() for content in contents])
