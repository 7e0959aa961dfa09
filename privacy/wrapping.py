"""How much of a sum wrapped around its modulus, judged from the residues alone (Bonawitz et al. 2019)."""

import math

import numpy as np

MAX_WRAPPED = 0.02


class InvalidSum(Exception):
    """Raised for a sum that honest devices with a fitting quantizer would not give. It is discarded."""


def wrapped_share(residues: np.ndarray, bits: int) -> float:
    """That of the wrapped normal distribution which fits them. Too many at the edge are unsound."""
    if not len(residues):
        return 0.0
    cosines = np.cos(residues * (2 * np.pi / 2**bits))
    deviation = math.sqrt(-2 * math.log(max(float(cosines.mean()), 1e-3)))  # as an angle
    wrapped = math.erfc(math.pi / max(deviation, 1e-9) / math.sqrt(2))
    if wrapped > MAX_WRAPPED or np.mean(cosines < math.cos(7 / 8 * math.pi)) > 2 * MAX_WRAPPED:
        raise InvalidSum("its sum wrapped around, or a device sent noise")
    return wrapped
