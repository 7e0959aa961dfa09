"""One device's part in an aggregate."""

from dataclasses import dataclass

import numpy as np

from ..quantization import Delta


@dataclass(frozen=True)
class Contribution:
    """One device's result, checked: finite and of the right shape."""

    weight: float  # its examples, until an aggregator says otherwise
    sums: np.ndarray
    update: Delta | None = None  # to the trainable weights
    state_update: np.ndarray | None = None  # to the others, such as BatchNorm's running statistics
    examples: int = 0  # as claimed
    opaque: bytes = b""  # in a private sum, the answer as it came, in place of all the rest
