"""An update's direction in a few numbers: a count sketch (Charikar et al. 2002), which keeps angles."""

import functools

import numpy as np

from ..quantization import length

SIZE = 2048  # a cosine between two sketches is off by about 0.02


@functools.lru_cache(maxsize=2)
def random_signs(size: int) -> np.ndarray:
    return np.random.default_rng(size).integers(0, 2, size, np.int8).astype(np.float32) * 2 - 1


def direction_of(update: np.ndarray) -> np.ndarray:
    """Of length 1, or else all zero."""
    signs, whole = random_signs(len(update)), len(update) // SIZE * SIZE
    with np.errstate(over="ignore", invalid="ignore"):
        sketch = np.einsum("ij,ij->j", update[:whole].reshape(-1, SIZE), signs[:whole].reshape(-1, SIZE))
        sketch[: len(update) - whole] += update[whole:] * signs[whole:]
    return unit(sketch[: len(update)])


def unit(vector: np.ndarray) -> np.ndarray:
    size = length(vector)
    return (vector.astype(np.float64) / size if 0 < size < np.inf else np.zeros(len(vector))).astype(
        np.float32
    )
