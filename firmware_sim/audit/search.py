"""Searching a model's inputs, with what anyone knows of such data as the prior."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...models.data import Schema
from ...models.examples import Signature
from .findings import NotApplicable

_SMALLEST_IMAGE_SIDE = 8


def check_searchable(signature: Signature) -> None:
    if any(spec.ids or spec.dtype != "float32" for spec in signature.inputs):
        raise NotApplicable(
            "the model takes whole numbers, such as words, and those have no gradient to follow"
        )
    if len(signature.inputs) > 1:
        raise NotApplicable("the model has several inputs, and the search is over one")


def image_shape(shape: tuple[int, ...], schema: Schema) -> tuple[int, ...] | None:
    """Height, width and channels, if rows of this shape look like pictures."""
    if schema.window or (schema.features and len(shape) > 1):
        return None
    if len(shape) == 1 and math.isqrt(shape[0]) ** 2 == shape[0]:
        shape = (math.isqrt(shape[0]),) * 2
    if len(shape) == 2 and shape[0] == shape[1]:
        shape = (*shape, 1)
    return shape if len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= _SMALLEST_IMAGE_SIDE else None


@dataclass(frozen=True)
class SearchSpace:
    """The range in which an attack searches for inputs. Moves are in `spread`, so units do not matter."""

    mean: np.ndarray
    spread: np.ndarray
    low: np.ndarray
    high: np.ndarray
    grid: tuple[int, ...] | None  # a shape in which neighbours along all axes but the last are alike
    seed: int
    rate: float = 0.3
    scatter: float = 0.1  # of the starting points
    smoothing: float = 0.0  # the weight of total variation
    shrinking: float = 0.0  # the weight of the squared distance from the mean

    @classmethod
    def around(cls, x: np.ndarray, schema: Schema, seed: int) -> "SearchSpace":
        """From some rows like the ones that are sought."""
        shape, image = x.shape[1:], image_shape(x.shape[1:], schema)
        axes = None if image else tuple(range(max(x.ndim - 1, 1)))
        spread = np.asarray(x.std(axes))
        grid = image or (shape if len(shape) > 1 else None)
        return cls(x.mean(0), np.where(spread > 0, spread, 1), x.min(axes), x.max(axes), grid, seed)

    def matches(self, rows: np.ndarray, guesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, its greatest correlation with a guess, and that guess.

        A window may be rolled in time to fit, since a model that pools over time forgets when things happen.
        """
        ours, theirs = self._departures(rows), self._departures(guesses)
        if not (self.grid and len(self.grid) == 2):
            alike = ours.reshape(len(ours), -1) @ theirs.reshape(len(theirs), -1).T
            return alike.max(axis=1), guesses[alike.argmax(axis=1)]
        spectra, best, fitted = np.fft.rfft(theirs, axis=1).conj().transpose(1, 0, 2).copy(), [], []
        for spectrum in np.fft.rfft(ours, axis=1):
            alike = np.fft.irfft((spectra @ spectrum[..., None])[..., 0], rows.shape[1], axis=0)
            shift, guess = np.unravel_index(alike.argmax(), alike.shape)
            best.append(alike[shift, guess])
            fitted.append(np.roll(guesses[guess], shift, axis=0))
        return np.array(best), np.array(fitted)

    def _departures(self, x: np.ndarray) -> np.ndarray:
        """What sets each row apart from the mean, with length 1."""
        apart = (x - self.mean) / self.spread
        lengths = np.sqrt(np.square(apart).sum(axis=tuple(range(1, x.ndim)), keepdims=True))
        return apart / np.maximum(lengths, 1e-12)


def descend(
    slope: Callable[[np.ndarray], np.ndarray], space: SearchSpace, rows: int, steps: int
) -> np.ndarray:
    """Adam with a falling rate, inside the space's bounds."""
    noise = np.random.default_rng(space.seed).standard_normal((rows, *space.mean.shape), np.float32)
    x = (space.mean + space.scatter * space.spread * noise).astype(np.float32)
    mean, squares = np.zeros_like(x), np.zeros_like(x)
    for step in range(1, steps + 1):
        pull = np.nan_to_num(slope(x)) * space.spread
        if space.smoothing and space.grid:
            pull += space.smoothing / x.size * _variation_slope(x, space.grid)
        if space.shrinking:
            pull += 2 * space.shrinking / x.size * (x - space.mean) / space.spread
        mean += 0.1 * (pull - mean)
        squares += 0.01 * (pull * pull - squares)
        rate = space.rate * (1 - (step - 1) / steps) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        x -= rate * space.spread * mean / (np.sqrt(squares) + 1e-15)
        np.clip(x, space.low, space.high, out=x)
    return x


def _variation_slope(x: np.ndarray, grid: tuple[int, ...]) -> np.ndarray:
    """Of the sum of absolute differences between neighbours."""
    rows = x.reshape(len(x), *grid)
    slope = np.zeros_like(rows)
    for axis in range(1, len(grid)):
        along, total = np.moveaxis(rows, axis, 0), np.moveaxis(slope, axis, 0)
        signs = np.sign(along[1:] - along[:-1])
        total[1:] += signs
        total[:-1] -= signs
    return slope.reshape(x.shape)
