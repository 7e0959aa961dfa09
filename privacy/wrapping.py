"""How much of a sum wrapped around its modulus, judged from the residues alone (Bonawitz et al. 2019)."""

import math

import numpy as np

MAX_WRAPPED = 0.02


class Unsound(Exception):
    """A sum that honest devices on a fitting grid would not have given. It is discarded."""


def fit_wrapped_normal(residues: np.ndarray, bits: int) -> tuple[float, float]:
    """The entries' deviation before they wrapped, and the share that did. Too large a share is unsound."""
    if not len(residues):
        return 0.0, 0.0
    concentration = float(np.cos(residues * (2 * np.pi / 2**bits)).mean())
    deviation = 2**bits / (2 * np.pi) * math.sqrt(-2 * math.log(max(concentration, 1e-3)))
    wrapped = math.erfc(2 ** (bits - 1) / max(deviation, 1e-9) / math.sqrt(2))
    if wrapped > MAX_WRAPPED:
        raise Unsound(f"{wrapped:.0%} of its sum wrapped around, or a device sent noise")
    return deviation, wrapped
