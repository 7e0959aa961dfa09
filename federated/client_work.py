"""What a device can be asked to do. Only the name and the settings cross the wire, never code."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from ..models.bundle import Bundle
from ..models.data import are_moments, feature_moments, moments_size
from ..models.examples import Examples
from ..models.trainer import Trainer


@dataclass(frozen=True)
class Client:
    """What work may use on a device."""

    trainer: Trainer
    weights: np.ndarray
    train: Examples
    held_out: Examples  # the training rows themselves, when the task holds none out
    rng: np.random.Generator
    cancelled: Callable[[], bool] = lambda: False


@dataclass(frozen=True)
class LocalResult:
    examples: int
    sums: np.ndarray  # statistics that add up over devices
    update: np.ndarray | None = None  # the change to all weights
    gradient: Callable[[], np.ndarray] | None = None  # of the loss where training ended, on one batch


class ClientWork(msgspec.Struct, frozen=True, array_like=True):
    makes_update: ClassVar[bool] = False

    def sums_size(self, bundle: Bundle) -> int: ...

    def run(self, client: Client) -> LocalResult: ...

    def could_give(self, sums: np.ndarray, bundle: Bundle) -> bool:
        """Whether any data at all has these sums."""
        return True


class LocalSgd(ClientWork, frozen=True, tag="sgd"):
    """Minibatch SGD from the broadcast model. Its sums are the loss and the rows that it is over."""

    learning_rate: float
    epochs: Annotated[int, Meta(ge=1)] = 1
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    proximal: float | None = None  # FedProx's mu (Li et al. 2020)

    makes_update: ClassVar[bool] = True

    def sums_size(self, bundle: Bundle) -> int:
        return 2

    def run(self, client: Client) -> LocalResult:
        batches = itertools.islice(self._batches(client), self.max_steps)
        fit = client.trainer.fit(
            client.weights,
            client.train,
            batches,
            self.learning_rate,
            proximal=self.proximal or 0.0,
            rng=client.rng,
        )

        def gradient() -> np.ndarray:
            rows = client.rng.permutation(len(client.train))[: client.trainer.bundle.batch_size]
            return client.trainer.gradients(fit.weights, client.train.take(rows), client.rng)[0]

        return LocalResult(
            len(client.train), np.array([fit.loss_sum, fit.rows]), fit.weights - client.weights, gradient
        )

    def _batches(self, client: Client) -> Iterator[np.ndarray]:
        batch_size = client.trainer.bundle.batch_size
        for _ in range(self.epochs):
            order = client.rng.permutation(len(client.train))
            for start in range(0, len(order), batch_size):
                if client.cancelled():
                    return
                yield order[start : start + batch_size]


class Evaluate(ClientWork, frozen=True, tag="evaluate"):
    """The state of the model's Keras metrics on held-out rows."""

    def sums_size(self, bundle: Bundle) -> int:
        return bundle.sums_size

    def run(self, client: Client) -> LocalResult:
        return LocalResult(len(client.held_out), client.trainer.evaluate(client.weights, client.held_out))


class FeatureMoments(ClientWork, frozen=True, tag="moments"):
    """The sums from which each feature's mean and deviation follow."""

    def sums_size(self, bundle: Bundle) -> int:
        return moments_size(bundle.signature)

    def could_give(self, sums: np.ndarray, bundle: Bundle) -> bool:
        return are_moments(sums, bundle.signature)

    def run(self, client: Client) -> LocalResult:
        return LocalResult(len(client.train), feature_moments(client.train, client.trainer.bundle.signature))


class Keep(ClientWork, frozen=True, tag="keep"):
    """Nothing but to hold the model for the device's application. It needs no data."""

    def sums_size(self, bundle: Bundle) -> int:
        return 0


AnyWork = LocalSgd | Evaluate | FeatureMoments | Keep
