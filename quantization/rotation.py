"""Pruning that keeps the largest entries, and is still unbiased.

Keeping the largest entries of an update is efficient, but always drops the same small, steady pushes. After a
random rotation no entry is small for a reason, so what is kept points the right way on average. A threshold
that follows each group's length gives it the right length too. Groups lie within a row, so quiet rows stay
cheap.
"""

import functools
import hashlib
import math

import numpy as np

from . import rounding
from .layout import Delta, Layout

SEED_BYTES = 4
_GROUP_SIZES = range(64, 15, -1)
_HIGHEST_THRESHOLD = 2.0  # in deviations of the group; few groups of 16 have an entry much beyond it


def rotate_and_prune(values: np.ndarray, layout: Layout, rng: np.random.Generator) -> tuple[bytes, Delta]:
    """The rotations' seed, and whole numbers for values that are measured in steps.

    Tensors whose rows cannot be cut into groups are rounded at random instead.
    """
    seed = rng.bytes(SEED_BYTES)
    turns, indices, levels = _rotations(seed, layout), [], []
    for tensor, part in enumerate(layout.slices):
        if (turn := turns.get(tensor)) is None:
            kept = rounding.stochastic(values[part], rng)
        else:
            groups = values[part].reshape(-1, len(turn)) @ turn
            kept = rounding.sparse_dead_zone(groups, _thresholds(groups, rng)[:, None])
        indices.append(kept.positions + part.start)
        levels.append(kept.values)
    return seed, Delta(np.concatenate(indices), np.concatenate(levels))


def unrotate(values: np.ndarray, seed: bytes, layout: Layout) -> None:
    for tensor, turn in _rotations(seed, layout).items():
        groups = values[layout.slices[tensor]].reshape(-1, len(turn))
        groups[...] = groups @ turn.T


def _rotations(seed: bytes, layout: Layout) -> dict[int, np.ndarray]:
    sizes = {m.tensor: next((n for n in _GROUP_SIZES if m.columns % n == 0), 0) for m in layout.matrices}
    turns = {size: _rotation(seed, size) for size in set(sizes.values()) if size}
    return {tensor: turns[size] for tensor, size in sizes.items() if size}


def _rotation(seed: bytes, size: int) -> np.ndarray:
    """A uniformly random orthogonal matrix: the Q of normal draws, which come from SHAKE by Box-Muller."""
    draws = np.frombuffer(hashlib.shake_128(seed).digest(2 * size * size + 2), "<u2")
    uniform = (draws[: len(draws) // 2 * 2] + np.float32(0.5)) / 2**16
    radii, angles = np.sqrt(-2 * np.log(uniform[::2])), 2 * np.pi * uniform[1::2]
    normal = np.append(radii * np.cos(angles), radii * np.sin(angles))[: size * size]
    q, r = np.linalg.qr(normal.reshape(size, size))
    return q * np.copysign(np.float32(1), r.diagonal())


def _thresholds(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    deviations = np.sqrt(np.einsum("ij,ij->i", groups, groups) / groups.shape[1])
    known, unbiased = _threshold_table(groups.shape[1])
    thresholds = np.interp(deviations, known, unbiased).astype(np.float32)
    # A group too short for any threshold is sampled whole, with probability rising with its length.
    faint = deviations < known[0]
    chosen = rng.random(np.count_nonzero(faint)) * known[0] < deviations[faint]
    thresholds[faint] = np.where(chosen, _HIGHEST_THRESHOLD * deviations[faint], 1)
    return thresholds


@functools.cache
def _threshold_table(size: int) -> tuple[np.ndarray, np.ndarray]:
    """For some deviations of a group, the threshold at which E[level * entry] = E[entry ** 2]."""
    mean = 2 * math.sqrt(size / math.pi) / (size - 1) * math.gamma(size / 2) / math.gamma((size - 1) / 2)

    def tail(z: np.ndarray) -> np.ndarray:
        """E[|x|; |x| > z] for a coordinate x of a random direction, scaled to deviation 1."""
        return mean * np.maximum(1 - z * z / size, 0) ** ((size - 1) / 2)

    deviations = np.geomspace(tail(np.array(_HIGHEST_THRESHOLD)), 2, 48)
    candidates = np.linspace(0, 1, 101)
    reached = tail((candidates[:, None] + np.arange(12)) / deviations[:, None, None]).sum(axis=2)
    pairs = zip(deviations, reached, strict=True)
    return deviations, np.array([np.interp(-wanted, -got, candidates) for wanted, got in pairs])
