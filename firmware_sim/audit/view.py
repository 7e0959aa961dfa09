"""What an observer has of a round, beside the truth that attacks on it are scored by."""

from dataclasses import dataclass

import numpy as np

from ...federated.assets import Assets
from ...models.examples import Examples
from ...quantization.projection import Projection, padded_size


@dataclass(frozen=True)
class Rotation:
    """The public rotation of a private round. Only some coordinates are sent, which an attack allows for."""

    projection: Projection
    size: int  # of the vectors that it turns

    @property
    def share_sent(self) -> float:
        return self.projection.kept / padded_size(self.size)

    def sent_part(self, vector: np.ndarray) -> np.ndarray:
        coordinates = self.projection.apply(np.pad(vector, (0, self.size - len(vector))))
        return self.projection.restore(coordinates * np.float32(self.share_sent), self.size)[: len(vector)]


@dataclass(frozen=True)
class ObservedUpdate:
    """An update or a cohort's sum as an attacker sees it, with the true rows that score the attack."""

    assets: Assets
    weights: np.ndarray  # that the round began with
    update: np.ndarray  # of one device or of the cohort, as the coordinator decodes it
    victims: dict[str, Examples]  # scaled, as the model takes them
    others: tuple[Examples, ...] = ()  # of the other devices in a sum
    steps: int = 1  # of SGD
    rotation: Rotation | None = None

    @property
    def is_sum(self) -> bool:
        return len(self.victims) + len(self.others) > 1

    @property
    def middle(self) -> np.ndarray:
        """Several steps are much like one that is taken from the middle of their path (Zhu et al. 2023)."""
        trusted = self.rotation.share_sent if self.rotation else 1
        return self.weights + np.float32(trusted * (self.steps - 1) / (2 * self.steps)) * self.update
