"""A round of learning as four replaceable stages, and the algorithms that are recipes of them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from ..foundation import FedlingError
from ..models.optimizers import Adam, ServerOptimizer, Sgd
from ..quantization import (
    PRESETS,
    Compression,
    Model,
    ModelBasis,
    ModelPublisher,
    RoundInfo,
    ServerStep,
    l2_norm,
)
from .aggregation import Aggregate, Aggregator, Compressed, State, WeightedMean
from .aggregators.clipping import Clipped
from .operators import AtClients, federated_aggregate, federated_broadcast, federated_map, federated_value
from .schedules import Schedule
from .work import ClientWork, FullGradient, LocalSgd


class LearningState(msgspec.Struct, frozen=True):
    """All that a learning process carries from one round to the next."""

    weights: np.ndarray  # at full precision; what publishing rounds away is thereby carried forward
    model: Model  # as devices hold it
    distributor: State
    aggregator: State
    finalizer: State
    own: State = {}  # for an algorithm's own use

    def with_own(self, **values: Any) -> "LearningState":
        return msgspec.structs.replace(self, own=self.own | values)


@dataclass(frozen=True)
class RoundContext:
    """What a process needs to know of the model and the run."""

    basis: ModelBasis
    nonnegative: np.ndarray  # the entries that are variances
    pace: Callable[[], RoundInfo]  # a function, since participation is known only after sampling


Output = tuple[LearningState, dict[str, Any]]  # and measurements
Algorithm = Callable[["LearningProcess", LearningState, RoundContext], Awaitable[Output]]


async def one_round(process: "LearningProcess", state: LearningState, setting: RoundContext) -> Output:
    """Distribute, work, aggregate, finalize."""
    pace = setting.pace()
    work = process.client_work.scheduled(process.client_schedule.factor(pace.round, pace.rounds))
    results = federated_map(work, process.distribute(state, setting))
    aggregate = await federated_aggregate(results, process.aggregator, state.aggregator)
    return process.finalize(state, aggregate.value, setting)


@dataclass(frozen=True)
class LearningProcess:
    """An iterative process: `initialize` gives a state, and each `next` a new one with measurements."""

    distributor: ModelPublisher
    client_work: ClientWork
    aggregator: Aggregator
    finalizer: ServerOptimizer
    algorithm: Algorithm = one_round
    client_schedule: Schedule = Schedule()  # noqa: RUF009 (frozen)
    server_schedule: Schedule = Schedule()  # noqa: RUF009
    weight_decay: float = 0.0  # decoupled, as in AdamW (Loshchilov and Hutter 2019)

    def initialize(self, weights: np.ndarray, setting: RoundContext) -> LearningState:
        memory, model = self.distributor.first(weights, setting.basis)
        return LearningState(weights, model, memory, {}, {})

    async def next(self, state: LearningState, setting: RoundContext) -> Output:
        """LearningState@SERVER -> (LearningState, measurements)@SERVER"""
        output = await self.algorithm(self, state, setting)
        if not (isinstance(output, tuple) and list(map(type, output)) == [LearningState, dict]):
            raise FedlingError("An algorithm must return its next state and a dict of measurements.")
        return output

    def distribute(self, state: LearningState, setting: RoundContext) -> AtClients:
        """LearningState@SERVER -> Model@CLIENTS"""
        sent = self.distributor.for_training(state.model, setting.pace(), setting.basis)
        return federated_broadcast(federated_value(sent))

    def finalize(self, state: LearningState, aggregate: Aggregate, setting: RoundContext) -> Output:
        """Step the weights by the aggregate's update, and quantize them for the next invitations."""
        if aggregate.update is None:
            raise FedlingError("Only work that makes an update can be finalized.")
        pace = setting.pace()
        # Running statistics are averaged as they are: an optimizer's momentum has no meaning for them.
        update, state_update = np.split(aggregate.update.astype(np.float32), [setting.basis.layout.size])
        with np.errstate(over="ignore", invalid="ignore"):
            finalizer, change = self.finalizer.step(state.finalizer, update)
            if self.weight_decay:
                shrinking = np.float32(self.weight_decay * self.finalizer.learning_rate)
                change = change - shrinking * state.weights[: len(change)]
            change = change * np.float32(self.server_schedule.factor(pace.round, pace.rounds))
            weights = state.weights + np.append(change, state_update)
        if not np.abs(weights).max() < 1e15:
            raise FedlingError(
                "The model diverged, so this round was not kept. Lower learning_rate or server_learning_rate."
            )
        weights[setting.nonnegative] = np.maximum(weights[setting.nonnegative], 0)

        progress = ServerStep(weights, change, update, pace)
        memory, model = self.distributor.publish(state.distributor, state.model, progress, setting.basis)
        loss_sum, rows, *more = aggregate.sums.tolist()
        measurements = {"train_loss": loss_sum / max(rows, 1), **aggregate.measurements}
        if getattr(self.client_work, "proximal", None) and more and (common := l2_norm(update)):
            # Li et al.'s B, with updates for gradients: 1 where devices agree, and more the less they do.
            measurements["dissimilarity"] = max(more[0] / aggregate.examples, 0) ** 0.5 / common
        return LearningState(weights, model, memory, aggregate.state, finalizer, state.own), measurements


def fed_avg(
    local: ClientWork,
    server: ServerOptimizer = Sgd(),  # noqa: B008 (frozen)
    rule: Aggregator = Clipped(WeightedMean()),  # noqa: B008
    compression: Compression = PRESETS["auto"],
) -> LearningProcess:
    """FedAvg (McMahan et al. 2017): local SGD, then the mean of the updates, weighted by examples."""
    return LearningProcess(compression.downlink, local, Compressed(rule, compression.uplink), server)


def fed_sgd(learning_rate: float, **stages: Any) -> LearningProcess:
    """FedAvg with one step on all of each device's rows."""
    return fed_avg(FullGradient(learning_rate), **stages)


def fed_prox(local: LocalSgd, mu: float, **stages: Any) -> LearningProcess:
    """Li et al. 2020: FedAvg with a pull towards the broadcast model."""
    return fed_avg(msgspec.structs.replace(local, proximal=mu), **stages)


def fed_adam(
    local: LocalSgd, server_learning_rate: float = Adam.learning_rate, **stages: Any
) -> LearningProcess:
    """Reddi et al. 2021: FedAvg with Adam on the server."""
    return fed_avg(local, Adam(server_learning_rate), **stages)
