"""What a device can be asked to do. Only the name and the settings cross the wire, never code."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ..models.bundle import Bundle
from ..models.data import are_moments, feature_moments, moments_size
from ..models.examples import Examples
from ..models.trainer import Fit, Trainer
from ..quantization import Layout, l2_norm
from . import spread


def layout_of(bundle: Bundle) -> Layout:
    shapes = tuple(tensor.shape for tensor in bundle.tensors if tensor.trainable)
    return Layout(shapes, bundle.size - bundle.trainable_size)


@dataclass(frozen=True)
class Client:
    """A device as its work sees it: the model, the device's rows and a source of randomness."""

    trainer: Trainer
    weights: np.ndarray
    train: Examples
    held_out: Examples  # the training rows themselves, when the task holds none out
    rng: np.random.Generator
    cancelled: Callable[[], bool] = lambda: False
    elapsed_s: Callable[[int], float] = lambda _rows: 0.0  # of the work, now that so many rows are done
    given: tuple[np.ndarray, ...] = ()  # what was broadcast beside the model
    hardware: str = ""

    def batches(self, epochs: int = 1, time_s: float | None = None) -> Iterator[np.ndarray]:
        """Shuffled row numbers, until the work is cancelled or, after one batch at least, the time is up."""
        size, rows = self.trainer.bundle.batch_size, 0
        for _ in range(epochs):
            order = self.rng.permutation(len(self.train))
            for start in range(0, len(order), size):
                if self.cancelled() or (rows and time_s is not None and self.elapsed_s(rows) >= time_s):
                    return
                yield (batch := order[start : start + size])
                rows += len(batch)

    def fit(self, batches: Iterable[np.ndarray], learning_rate: float, proximal: float = 0.0) -> Fit:
        """SGD on these batches of its training rows, starting from its `weights`."""
        return self.trainer.fit(
            self.weights, self.train, batches, learning_rate, proximal=proximal, rng=self.rng
        )


@dataclass(frozen=True)
class LocalResult:
    """What work gives on one device, before any of it is coded."""

    examples: int
    sums: np.ndarray  # statistics that add up over devices
    update: np.ndarray | None = None  # the change to all weights
    gradient: Callable[[], np.ndarray] | None = None  # of the loss where training ended, on one batch


class ClientWork(msgspec.Struct, frozen=True, array_like=True):
    """The base of all work that a device can be ordered to do, with that work's settings."""

    @property
    def makes_update(self) -> bool:
        """If so, its first two sums are the loss and the rows that it is over."""
        return False

    def sums_size(self, bundle: Bundle) -> int:
        raise NotImplementedError

    def run(self, client: Client) -> LocalResult:
        raise NotImplementedError

    def could_give(self, sums: np.ndarray, bundle: Bundle, devices: int = 1) -> bool:
        """Whether any data at all, on so many devices, has these sums."""
        return True

    def scheduled(self, factor: float) -> "ClientWork":
        """With its learning rate, if it has one, times `factor`."""
        rate = getattr(self, "learning_rate", None)
        if rate is None or factor == 1:
            return self
        return msgspec.structs.replace(self, learning_rate=rate * factor)


class LocalSgd(ClientWork, frozen=True, tag="sgd"):
    """FedAvg's local work: minibatch SGD. With FedProx's `proximal`, a third sum measures dissimilarity."""

    learning_rate: float
    epochs: Annotated[int, Meta(ge=1)] = 1
    max_steps: Annotated[int, Meta(ge=1)] | None = None
    proximal: float | None = None  # FedProx's mu (Li et al. 2020)
    time_s: float | None = None  # after which the device sends what it has

    @property
    def makes_update(self) -> bool:
        return True

    def sums_size(self, bundle: Bundle) -> int:
        return 3 if self.proximal else 2

    def run(self, client: Client) -> LocalResult:
        batches = itertools.islice(client.batches(self.epochs, self.time_s), self.max_steps)
        fit = client.fit(batches, self.learning_rate, self.proximal or 0.0)

        def gradient() -> np.ndarray:
            rows = client.rng.permutation(len(client.train))[: client.trainer.bundle.batch_size]
            return client.trainer.gradients(fit.weights, client.train.take(rows), client.rng)[0]

        update, sums = fit.weights - client.weights, [fit.loss_sum, fit.rows]
        if self.proximal:
            sums.append(len(client.train) * l2_norm(update[: client.trainer.bundle.trainable_size]) ** 2)
        return LocalResult(len(client.train), np.array(sums), update, gradient)


class FullGradient(ClientWork, frozen=True, tag="gradient"):
    """FedSGD: one step along the gradient over all of the device's rows."""

    learning_rate: float

    @property
    def makes_update(self) -> bool:
        return True

    def sums_size(self, bundle: Bundle) -> int:
        return 2

    def run(self, client: Client) -> LocalResult:
        update, loss_sum, rows = np.zeros_like(client.weights), 0.0, len(client.train)
        for batch in client.batches():
            # A step from the same weights each time, which also moves running statistics and constrains.
            fit = client.fit([batch], self.learning_rate)
            update += (fit.weights - client.weights) * np.float32(len(batch) / rows)
            loss_sum += fit.loss_sum
        return LocalResult(rows, np.array([loss_sum, rows]), update)


class Evaluate(ClientWork, frozen=True, tag="evaluate"):
    """Work that gives the state of the model's Keras metrics on held-out rows."""

    def sums_size(self, bundle: Bundle) -> int:
        return bundle.sums_size

    def run(self, client: Client) -> LocalResult:
        return LocalResult(len(client.held_out), client.trainer.evaluate(client.weights, client.held_out))


class Score(ClientWork, frozen=True, tag="score"):
    """Work that gives a 1 in the bin of this device's own score. Summed, they are the fleet's histogram."""

    metric: str

    def sums_size(self, bundle: Bundle) -> int:
        return spread.BINS

    def could_give(self, sums: np.ndarray, bundle: Bundle, devices: int = 1) -> bool:
        return bool((sums >= 0).all() and not (sums % 1).any() and sums.sum() <= devices)

    def run(self, client: Client) -> LocalResult:
        metrics = client.trainer.metrics(client.trainer.evaluate(client.weights, client.held_out))
        score = metrics.get(self.metric, np.nan) if len(client.held_out) else np.nan
        return LocalResult(len(client.held_out), spread.in_bin(self.metric, score))


class FeatureMoments(ClientWork, frozen=True, tag="moments"):
    """Work that gives the sums from which each feature's mean and deviation follow."""

    def sums_size(self, bundle: Bundle) -> int:
        return moments_size(bundle.signature)

    def could_give(self, sums: np.ndarray, bundle: Bundle, devices: int = 1) -> bool:
        return are_moments(sums, bundle.signature)

    def run(self, client: Client) -> LocalResult:
        return LocalResult(len(client.train), feature_moments(client.train, client.trainer.bundle.signature))


class StoreModel(ClientWork, frozen=True, tag="keep"):
    """An order only to keep the model for the device's application. It needs no data."""

    def sums_size(self, bundle: Bundle) -> int:
        return 0
