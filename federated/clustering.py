"""Grouping devices for a model each: what a device tells, and what the server makes of it."""

import hashlib
import itertools

import numpy as np

from ..foundation import digest
from ..models.bundle import Bundle
from ..quantization import Layout, l2_norm
from .aggregation import Accumulator, Aggregate, State, WeightedMean
from .contribution import Contribution
from .work import Client, ClientWork, LocalResult

SKETCH_SIZE = 256
SKETCH_STEPS = 50
MAX_CLUSTERS = 16
LEAST_SILHOUETTE = 0.15  # below it, the devices are one group


class DataSketch(ClientWork, frozen=True, tag="sketch"):
    """Work that gives a count sketch of the direction in which a few steps move the first model."""

    learning_rate: float

    def sums_size(self, bundle: Bundle) -> int:
        return SKETCH_SIZE

    def could_give(self, sums: np.ndarray, bundle: Bundle, devices: int = 1) -> bool:
        return l2_norm(sums) < 1.001 * devices

    def run(self, client: Client) -> LocalResult:
        batches = itertools.islice(client.batches(epochs=SKETCH_STEPS), SKETCH_STEPS)
        fit = client.fit(batches, self.learning_rate)
        update = (fit.weights - client.weights)[: client.trainer.bundle.trainable_size]
        draws = np.frombuffer(hashlib.shake_128(b"sketch").digest(2 * len(update)), "<u2")
        sketch = np.bincount(draws % SKETCH_SIZE, np.where(draws >> 15, update, -update), SKETCH_SIZE)
        return LocalResult(len(client.train), sketch / (l2_norm(sketch) or 1))


class HardwareClass(ClientWork, frozen=True, tag="hardware"):
    """Work that gives a number which devices with the same board, cores and memory share."""

    def sums_size(self, bundle: Bundle) -> int:
        return 1

    def run(self, client: Client) -> LocalResult:
        return LocalResult(
            len(client.train), np.array([int.from_bytes(digest(client.hardware.encode())[:6])], float)
        )


class ByDevice(WeightedMean):
    """An aggregator that hides nothing: its measurements are each device's own sums."""

    def zero(self, state: State, layout: Layout) -> Accumulator:
        return SumsByDevice()


class SumsByDevice:
    """An accumulator that keeps each device's sums apart."""

    streams = True

    def __init__(self) -> None:
        self._sums: State = {}

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self._sums[name] = contribution.sums

    def partial(self) -> State:
        return self._sums

    def merge(self, partial: State) -> None:
        self._sums |= partial

    def report(self) -> Aggregate:
        return Aggregate(len(self._sums), np.zeros(0), None, measurements=dict(sorted(self._sums.items())))


def find_centres(sketches: np.ndarray, count: int | None) -> np.ndarray:
    """Of Ward's clusters, largest first. Without a `count`, as many as give the best silhouette."""
    from scipy.cluster import hierarchy
    from scipy.spatial import distance

    labels = np.zeros(len(sketches), int)
    if len(sketches) > 1:
        distances = distance.pdist(sketches)
        tree, square = hierarchy.ward(distances), distance.squareform(distances)
        best = -np.inf if count else LEAST_SILHOUETTE
        for groups in [count] if count else range(2, min(MAX_CLUSTERS, len(sketches) // 2) + 1):
            tried = np.asarray(hierarchy.fcluster(tree, groups, "maxclust")) - 1
            if (score := _silhouette(square, tried)) > best:
                labels, best = tried, score
    by_size = np.argsort(-np.bincount(labels), kind="stable")
    return np.array([sketches[labels == label].mean(axis=0) for label in by_size])


def _silhouette(distances: np.ndarray, labels: np.ndarray) -> float:
    members = np.eye(labels.max() + 1)[labels]
    if members.shape[1] < 2:
        return 0.0
    totals, sizes, own = distances @ members, members.sum(axis=0), members.astype(bool)
    inside = totals[own] / np.maximum(sizes[labels] - 1, 1)
    outside = np.where(own, np.inf, totals / sizes).min(axis=1)
    return float(
        np.mean((sizes[labels] > 1) * (outside - inside) / np.maximum(np.maximum(inside, outside), 1e-30))
    )
