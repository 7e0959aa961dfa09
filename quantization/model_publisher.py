"""How the coordinator's full-precision weights become the model that it publishes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .grid import ModelBasis
from .layout import Layout
from .origin import ZERO_ORIGIN
from .published_model import Model

Memory = dict[str, Any]


@dataclass(frozen=True)
class RoundInfo:
    """What codecs and schedules may know of a run: its round, its length and how often devices return."""

    round: int
    rounds: int
    participation: float  # the share of the fleet in a round
    # The server's optimizer rescales each weight, and so magnifies noise in quiet ones.
    adaptive: bool = False

    @property
    def often(self) -> bool:
        """Whether a device comes back before the model has moved far."""
        return self.participation >= 0.3


@dataclass(frozen=True)
class ServerStep:
    """One step of the server's optimizer, from which the next model is published."""

    weights: np.ndarray  # where it ended
    change: np.ndarray  # of the trainable ones
    update: np.ndarray  # the devices' mean, from which the server's optimizer made that change
    info: RoundInfo


@dataclass(frozen=True)
class ModelPublisher:
    """Turns the coordinator's weights into the model that devices get. This base sends them as they are."""

    def origin(
        self, weights: np.ndarray, layout: Layout, fresh: tuple[bool, ...], seed: int
    ) -> tuple[bytes, np.ndarray]:
        """What each device downloads once, and the weights to start from."""
        return ZERO_ORIGIN, weights

    def first(self, weights: np.ndarray, basis: ModelBasis) -> tuple[Memory, Model]:
        return {}, Model(weights)

    def publish(
        self, memory: Memory, previous: Model, stepped: ServerStep, basis: ModelBasis
    ) -> tuple[Memory, Model]:
        return self.first(stepped.weights, basis)

    def for_training(self, model: Model, info: RoundInfo, basis: ModelBasis) -> Model:
        """What this round's devices get of the published model."""
        return model
