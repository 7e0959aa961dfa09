"""What a device keeps for itself: layers that never leave it, and a copy of the model tuned to its data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..foundation import FedlingError, did_you_mean
from ..models.bundle import Bundle
from .work import Client, LocalResult


class Personalization(msgspec.Struct, frozen=True, array_like=True):
    """How a device adapts the shared model: with layers of its own, with fine-tuning, or both."""

    tensors: tuple[int, ...]  # that stay on the device
    epochs: Annotated[int, Meta(ge=0, le=10_000)]  # of fine-tuning
    learning_rate: float

    def with_own(self, bundle: Bundle, weights: np.ndarray, own: np.ndarray | None) -> np.ndarray:
        """The shared weights, with the local layers of the device's `own`."""
        return weights if own is None or not self.tensors else np.where(self._is_local(bundle), own, weights)

    def shared(self, bundle: Bundle, result: LocalResult) -> LocalResult:
        """The result as it may leave the device."""
        if result.update is None or not self.tensors:
            return result
        return replace(result, update=np.where(self._is_local(bundle), np.float32(0), result.update))

    def tuned(self, client: Client) -> np.ndarray:
        if not self.epochs:
            return client.weights
        weights = client.fit(client.batches(self.epochs), self.learning_rate).weights
        return weights if np.isfinite(weights).all() else client.weights

    def _is_local(self, bundle: Bundle) -> np.ndarray:
        local = [number in self.tensors for number in range(len(bundle.tensors))]
        return np.repeat(local, [tensor.size for tensor in bundle.tensors])


def tensors_of(layers: Sequence[str], bundle: Bundle) -> tuple[int, ...]:
    paths = [tensor.name.split("/")[:-1] for tensor in bundle.tensors]
    known = dict.fromkeys(path[-1] for path in paths if path)
    for layer in layers:
        if not any(layer in path for path in paths):
            raise FedlingError(
                f"The model has no trainable layer called {layer!r}. {did_you_mean(layer, known)}"
            )
    chosen = tuple(number for number, path in enumerate(paths) if set(layers) & set(path))
    if all(number in chosen or not tensor.trainable for number, tensor in enumerate(bundle.tensors)):
        raise FedlingError(
            "local_layers names every layer, which leaves the fleet nothing to learn together."
        )
    return chosen
