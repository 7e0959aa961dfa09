"""The part of a matrix that a few products of an integer column and an integer row describe cheaply.

Changes to a layer's weights are sums of such products, one for each example, and a few directions carry
most of them. A term costs rows + columns numbers and moves rows * columns weights. It is used only when
it removes more error for its bits than coding single entries would.
"""

from dataclasses import dataclass

import numpy as np

from .rounding import dead_zone

MAX_FACTOR = 2**14
MAX_SHIFT = 16
THRESHOLD = 0.6
# The squared error, in squared steps, that one more bit removes from a uniform quantizer: 2 ln 2 / 12.
_ERROR_PER_BIT = 0.115
_POWER_ITERATIONS = 2


@dataclass(frozen=True)
class LowRankFactors:
    """A matrix as the sum over j of outer(left[j], right[j]) / 2**shifts[j], all in whole numbers."""

    left: np.ndarray
    right: np.ndarray
    shifts: np.ndarray

    def product(self, dtype: type = np.float32) -> np.ndarray:
        """In float64 this is exact within the limits above, so every processor gets the same bits."""
        return np.dot(self.left.astype(dtype).T, np.ldexp(self.right.astype(dtype), -self.shifts[:, None]))

    def only(self, chosen: np.ndarray) -> "LowRankFactors":
        return LowRankFactors(self.left[chosen], self.right[chosen], self.shifts[chosen])


def rounded_factor(values: np.ndarray, threshold: float = THRESHOLD) -> np.ndarray:
    return np.clip(dead_zone(values, threshold), -MAX_FACTOR, MAX_FACTOR)


def find_terms(matrix: np.ndarray, rank: int, rng: np.random.Generator) -> LowRankFactors:
    """Up to `rank` terms that are worth their bits, for a matrix that is measured in steps."""
    strengths, directions = _strongest_directions(matrix, rank, rng)
    # At this length, one unit of either factor moves the matrix by about one step.
    right = rounded_factor(directions * np.minimum(strengths, MAX_FACTOR)[:, None])
    right = right[right.any(axis=1)]
    shifts = np.clip(np.rint(np.log2(np.linalg.norm(right, axis=1))), 0, MAX_SHIFT).astype(np.int32)
    basis = np.ldexp(right, -shifts[:, None])
    gram, along = basis @ basis.T, basis @ matrix.T
    left = rounded_factor(np.linalg.solve(gram + 1e-4 * np.eye(len(gram), dtype=np.float32), along))
    removed = 2 * (left * along).sum(axis=1) - (left * left).sum(axis=1) * gram.diagonal()
    worth = removed > _ERROR_PER_BIT * (_bits(left) + _bits(right) + 8)
    return LowRankFactors(left, right, shifts).only(worth)


def _strongest_directions(
    matrix: np.ndarray, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Singular values and right singular vectors, by subspace iteration (Halko et al. 2011)."""
    basis = rng.standard_normal((matrix.shape[1], rank + 2), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(matrix.T @ (matrix @ basis))[0]
    image = matrix @ basis
    energies, turn = np.linalg.eigh(image.T @ image)
    return np.sqrt(np.maximum(energies[::-1][:rank], 0)), (basis @ turn[:, ::-1][:, :rank]).T


def _bits(factors: np.ndarray) -> np.ndarray:
    """Roughly what the entropy coder will spend on each row."""
    count, size = np.maximum(np.count_nonzero(factors, axis=1), 1), factors.shape[1]
    places_and_signs = count * (2.4 + np.log2(size / count) - count / size)
    return places_and_signs + 2 * np.log2(np.maximum(np.abs(factors), 1)).sum(axis=1)
