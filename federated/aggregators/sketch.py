"""A long vector in a few numbers: a count sketch (Charikar et al. 2002), which is linear and keeps angles."""

import functools

import numpy as np

from ...quantization import l2_norm

SIZE = 2048  # a cosine between two sketches is off by about 0.02


@functools.lru_cache(maxsize=2)
def random_signs(size: int) -> np.ndarray:
    return np.random.default_rng(size).integers(0, 2, size, np.int8).astype(np.float32) * 2 - 1


def sketch_of(vector: np.ndarray) -> np.ndarray:
    signs, whole = random_signs(len(vector)), len(vector) // SIZE * SIZE
    with np.errstate(over="ignore", invalid="ignore"):
        sketch = np.einsum("ij,ij->j", vector[:whole].reshape(-1, SIZE), signs[:whole].reshape(-1, SIZE))
        sketch[: len(vector) - whole] += vector[whole:] * signs[whole:]
    return sketch[: len(vector)]


def unit(vector: np.ndarray) -> np.ndarray:
    """Of length 1, or else all zero."""
    size = l2_norm(vector)
    return (vector / np.float64(size) if 0 < size < np.inf else np.zeros(len(vector))).astype(np.float32)
