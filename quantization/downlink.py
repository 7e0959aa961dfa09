"""How the coordinator's full-precision weights become the model that it publishes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import steps
from .layout import Layout
from .origin import ZERO_ORIGIN, encode_origin
from .published_model import Grid, Model, Space

Memory = dict[str, Any]


@dataclass(frozen=True)
class Pace:
    """Where the run stands."""

    round: int
    rounds: int
    participation: float  # the share of the fleet in a round


class Float32Downlink:
    def origin(
        self, weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
    ) -> tuple[bytes, np.ndarray]:
        """What each device downloads once, and the weights to start from."""
        return ZERO_ORIGIN, weights

    def first(self, weights: np.ndarray, space: Space) -> tuple[Memory, Model]:
        return {}, Model(weights)

    def publish(
        self,
        memory: Memory,
        previous: Model,
        weights: np.ndarray,
        change: np.ndarray,
        space: Space,
        pace: Pace,
    ) -> tuple[Memory, Model]:
        """The next model, now that `change` has brought the coordinator to `weights`."""
        return {}, Model(weights)


@dataclass(frozen=True)
class GridDownlink(Float32Downlink):
    coarseness: float = 8.0

    def origin(
        self, weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
    ) -> tuple[bytes, np.ndarray]:
        return encode_origin(weights, layout, fresh, seed)

    def first(self, weights: np.ndarray, space: Space) -> tuple[Memory, Model]:
        layout = space.layout
        grid = Grid(np.zeros(len(layout.shapes), np.int64), np.zeros(layout.size, np.int32))
        return {}, space.model(grid, weights[layout.size :])

    def publish(
        self,
        memory: Memory,
        previous: Model,
        weights: np.ndarray,
        change: np.ndarray,
        space: Space,
        pace: Pace,
    ) -> tuple[Memory, Model]:
        layout = space.layout
        codes = memory.get(
            "codes", steps.nearest_codes(np.full(len(layout.shapes), self.coarseness * change.std()))
        )
        levels = np.rint((weights[: layout.size] - space.origin) / layout.spread(steps.sizes_of(codes)))
        return {"codes": codes}, space.model(Grid(codes, levels.astype(np.int32)), weights[layout.size :])
