"""One part of a model that is cut between parties: activations go forward, and gradients come back."""

from dataclasses import dataclass

import numpy as np

from .examples import Examples
from .trainer import Trainer


@dataclass(frozen=True)
class Backward:
    """What one backward pass through an encoder or a head gives."""

    gradient: np.ndarray  # of the trainable tensors, flat
    state: np.ndarray  # the rest of the weight vector, after this batch
    input_gradient: np.ndarray | None  # of a head
    loss: float


class SplitTrainer(Trainer):
    """Runs an encoder or a head.

    An encoder's loss is the sum of its outputs times its targets. With the head's input gradient as the
    target, its gradient is the chain rule's.
    """

    def forward(self, weights: np.ndarray, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An encoder's outputs while training. `backward` draws the same dropout from an equal `rng`."""
        session = self._session("forward", len(x))
        session.run([*self.bundle.split(weights), x, *session.draw(rng)])
        return session.outputs[0]().copy()

    def backward(self, weights: np.ndarray, batch: Examples, rng: np.random.Generator) -> Backward:
        is_head = "backward" in self.bundle.graphs
        session = self._session("backward" if is_head else "train", len(batch))
        session.run([*self.bundle.split(weights), *self._columns(batch), *session.draw(rng), np.ones(())])
        tensors, size = len(self.bundle.tensors), self.bundle.trainable_size
        flat = np.concatenate([output().ravel() for output in session.outputs[:tensors]])
        input_gradient = session.outputs[tensors]().copy() if is_head else None
        return Backward(flat[:size], flat[size:], input_gradient, float(session.outputs[-1]()[0]))

    def constrained(self, weights: np.ndarray) -> np.ndarray:
        if "constrain" not in self.bundle.graphs:
            return weights
        session = self._session("constrain", 1)
        session.run(self.bundle.split(weights)[: self._trainable])
        trainable = [output().ravel() for output in session.outputs]
        return np.concatenate([*trainable, weights[self.bundle.trainable_size :]])
