"""A round of learning as four replaceable stages, and the algorithms that are recipes of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from ..foundation import FedlingError
from ..quantization import PRESETS, Compression, Downlink, Model, Pace, Progress, Space
from .aggregation import Aggregator, Compressed, State, WeightedMean
from .client_work import ClientWork, LocalSgd
from .clipping import Clipped
from .operators import federated_aggregate, federated_broadcast, federated_map, federated_value
from .server_optimizers import Adam, ServerOptimizer, Sgd

RULES: dict[str, Aggregator] = {"clipped_mean": Clipped(WeightedMean()), "mean": WeightedMean()}


class LearningState(msgspec.Struct, frozen=True):
    weights: np.ndarray  # at full precision; what publishing rounds away is thereby carried forward
    model: Model  # as devices hold it
    distributor: State
    aggregator: State
    finalizer: State


@dataclass(frozen=True)
class Setting:
    """What a process needs to know of the model and the run."""

    space: Space
    nonnegative: np.ndarray  # the entries that are variances
    pace: Callable[[], Pace]


@dataclass(frozen=True)
class LearningProcess:
    distributor: Downlink
    client_work: ClientWork
    aggregator: Aggregator
    finalizer: ServerOptimizer

    def initialize(self, weights: np.ndarray, setting: Setting) -> LearningState:
        memory, model = self.distributor.first(weights, setting.space)
        return LearningState(weights, model, memory, {}, {})

    async def next(self, state: LearningState, setting: Setting) -> tuple[LearningState, dict[str, Any]]:
        """LearningState@SERVER -> (LearningState, measurements)@SERVER"""
        sent = self.distributor.for_training(state.model, setting.pace(), setting.space)
        results = federated_map(self.client_work, federated_broadcast(federated_value(sent)))
        aggregate = (await federated_aggregate(results, self.aggregator, state.aggregator)).value
        assert aggregate.update is not None

        # Running statistics are averaged as they are: an optimizer's momentum has no meaning for them.
        update, state_update = np.split(aggregate.update, [setting.space.layout.size])
        with np.errstate(over="ignore", invalid="ignore"):
            finalizer, change = self.finalizer.step(state.finalizer, update)
            weights = state.weights + np.append(change, state_update)
        if not np.abs(weights).max() < 1e15:
            raise FedlingError(
                "The model diverged, so this round was not kept. Lower learning_rate or server_learning_rate."
            )
        weights[setting.nonnegative] = np.maximum(weights[setting.nonnegative], 0)

        progress = Progress(weights, change, update, setting.pace())
        memory, model = self.distributor.publish(state.distributor, state.model, progress, setting.space)
        loss_sum, rows = aggregate.sums[:2]
        measurements = {"train_loss": float(loss_sum / max(rows, 1)), **aggregate.measurements}
        return LearningState(weights, model, memory, aggregate.state, finalizer), measurements


def fed_avg(
    local: LocalSgd,
    server: ServerOptimizer = Sgd(),  # noqa: B008 (frozen)
    rule: Aggregator = RULES["clipped_mean"],
    compression: Compression = PRESETS["auto"],
) -> LearningProcess:
    """McMahan et al. 2017: local SGD, then the mean of the updates, weighted by examples."""
    return LearningProcess(compression.downlink, local, Compressed(rule, compression.uplink), server)


def fed_adam(
    local: LocalSgd, server_learning_rate: float = Adam.learning_rate, **stages: Any
) -> LearningProcess:
    """Reddi et al. 2021: FedAvg with Adam on the server."""
    return fed_avg(local, Adam(server_learning_rate), **stages)
