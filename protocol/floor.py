"""The least protection that a device's owner accepts. It stands in the identity file."""

from typing import Annotated

import msgspec
from msgspec import Meta


class Floor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The least privacy that a device requires of any work: secure aggregation, local noise or both."""

    secure_aggregation: bool = False
    min_summed: Annotated[int, Meta(ge=3, le=50)] = 5  # devices in any secure sum that it joins
    epsilon: Annotated[float, Meta(gt=0, le=100)] | None = None  # over its life, by noise that it adds itself
    delta: Annotated[float, Meta(ge=1e-12, le=0.1)] = 1e-6

    def __bool__(self) -> bool:
        return self.secure_aggregation or self.epsilon is not None
