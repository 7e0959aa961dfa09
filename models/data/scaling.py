"""Standardizing features from sums over the fleet, so that no one needs the rows themselves."""

from dataclasses import replace
from math import prod

import msgspec
import numpy as np

from ...foundation import FedlingError
from ..examples import Examples, InputSpec, Signature

_BLOCK_VALUES = 2**17


class Scaling(msgspec.Struct, frozen=True):
    """The means and deviations that standardize each input's last axis. None for whole-number inputs."""

    inputs: tuple[tuple[tuple[float, ...], tuple[float, ...]] | None, ...]

    def arrays(self) -> tuple[tuple[np.ndarray, np.ndarray] | None, ...]:
        return tuple(
            None if pair is None else (np.array(pair[0], np.float32), np.array(pair[1], np.float32))
            for pair in self.inputs
        )

    def scaled(self, inputs: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        scaled = []
        for x, pair in zip(inputs, self.arrays(), strict=True):
            if pair is not None:
                x = x - pair[0]
                x /= pair[1]
            scaled.append(x)
        return tuple(scaled)

    def apply(self, examples: Examples) -> Examples:
        return replace(examples, x=self.scaled(examples.x))


def moments_size(signature: Signature) -> int:
    return sum(1 + 2 * width for width in map(_width, signature.inputs) if width)


def feature_moments(examples: Examples, signature: Signature) -> np.ndarray:
    """For each scaled input: a count, then each feature's sum, then each feature's sum of squares."""
    parts = [np.zeros(0)]
    for x, width in zip(examples.x, map(_width, signature.inputs), strict=True):
        if width:
            rows, sums = x.reshape(-1, width), np.zeros((2, width))
            step = max(1, _BLOCK_VALUES // width)
            for start in range(0, len(rows), step):
                block = rows[start : start + step].T.astype(np.float64, order="C")  # sums pairwise
                sums += block.sum(axis=1), np.square(block).sum(axis=1)
            parts += [np.array([len(rows)]), sums.ravel()]
    return np.concatenate(parts)


def are_moments(moments: np.ndarray, signature: Signature) -> bool:
    """Whether some rows of float32 have them."""
    for width in filter(None, map(_width, signature.inputs)):
        (count,), sums, squares, moments = np.split(moments, [1, 1 + width, 1 + 2 * width])
        if not 0 <= count < 2**53 or (squares < 0).any() or (squares > count * 2.0**256).any():
            return False
        if (np.abs(sums) > 1.001 * np.sqrt(count * squares) + 1e-150).any():
            return False
    return True


def scaling_from(moments: np.ndarray, signature: Signature) -> Scaling:
    """The scaling that gives the fleet's features mean 0 and variance 1. A constant one is only centred."""
    inputs, start = [], 0
    for width in map(_width, signature.inputs):
        if not width:
            inputs.append(None)
            continue
        own = np.asarray(moments[start : start + 1 + 2 * width], np.float64)
        start += len(own)
        if not (np.isfinite(own).all() and own[0] >= 1):
            raise FedlingError("`standardize` needs feature sums from a device with data, and got none.")
        mean, square = own[1:].reshape(2, width) / own[0]
        variance = square - mean**2
        # Below this bound, a variance is the rounding error of the subtraction.
        deviation = np.sqrt(np.where(variance > 1e-14 * square + 1e-60, variance, 1))
        inputs.append((tuple(mean.tolist()), tuple(deviation.tolist())))
    return Scaling(tuple(inputs))


def _width(spec: InputSpec) -> int:
    return prod(spec.shape[-1:]) if spec.dtype == "float32" and not spec.ids else 0
