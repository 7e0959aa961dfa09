"""Doing one order on one device's data. It holds no state, so a simulation may run it anywhere."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..federated import Client, ClientWork, LocalResult, Order, StoreModel
from ..federated.assets import Assets
from ..federated.order import NO_RESULT
from ..federated.private.dp_mean import DpMean
from ..foundation import digest
from ..models.data import split_holdout
from ..models.examples import Examples
from ..protocol.messages import OUT_OF_TIME

DIVERGED = "its training gave non-finite numbers. Lower learning_rate, or set standardize = true"

Perform = Callable[[ClientWork, Client], LocalResult]


@dataclass(frozen=True)
class Declined:
    """Why a device gives no result. The coordinator is told."""

    reason: str


@dataclass(frozen=True)
class ClientTask:
    """All that one device's work in one round depends on."""

    name: str
    round: int
    order: Order
    weights: np.ndarray
    examples: Examples  # unscaled
    hardware: str
    max_bytes: float = math.inf
    carried: np.ndarray | None = None  # the residual of error feedback
    own: np.ndarray | None = None  # its personal weights


@dataclass(frozen=True)
class EncodedResult:
    """A result as it is sent, beside what the device keeps of the work."""

    coded: bytes
    examples: int
    residual: np.ndarray | None = None
    own: np.ndarray | None = None  # new personal weights


ClientUpdateFn = Callable[[ClientTask, Assets], EncodedResult | Declined]


def client_update(
    client_task: ClientTask,
    assets: Assets,
    perform: Perform = lambda work, client: work.run(client),
    cancelled: Callable[[], bool] = lambda: False,
) -> EncodedResult | Declined:
    order, preprocessing, bundle = client_task.order, assets.preprocessing, assets.bundle
    began_s = time.monotonic()
    train, held_out = map(preprocessing.scaled, split_holdout(client_task.examples, preprocessing.schema))
    if not len(train):
        return Declined("it has no data yet")
    personal = preprocessing.personal
    rng = np.random.default_rng((order.seed, client_task.round, *digest(client_task.name.encode())))
    client = Client(
        assets.trainer,
        personal.with_own(bundle, client_task.weights, client_task.own) if personal else client_task.weights,
        train,
        held_out if preprocessing.schema.holdout else train,
        rng,
        cancelled,
        lambda _rows: time.monotonic() - began_s,
        tuple(np.frombuffer(values, "<f4", len(values) // 4) for values in order.given),
        client_task.hardware,
    )
    with np.errstate(over="ignore", invalid="ignore"):
        if personal and not order.work.makes_update:
            client = replace(client, weights=personal.tuned(client))
        if isinstance(order.work, StoreModel):
            return EncodedResult(NO_RESULT, len(train), own=client.weights)
        result = perform(order.work, client)
        if cancelled():
            return Declined(OUT_OF_TIME)
        # Far short of overflow, so that a run that blows up is stopped before it poisons the residual.
        if not np.isfinite(result.sums).all() or not (result.update is None or _peak(result.update) < 1e15):
            if not (order.privacy and isinstance(order.privacy.scheme, DpMean)):
                return Declined(DIVERGED)
            result = LocalResult(1, np.zeros(len(result.sums)))  # to say so would tell of its data
    own = (
        client.weights + result.update
        if personal and personal.tensors and result.update is not None
        else None
    )
    shared = personal.shared(bundle, result) if personal else result
    if order.privacy:
        lanes = order.privacy.scheme.lanes(order.work, shared, bundle, rng)
        return EncodedResult(lanes.pack(), result.examples, None, own)
    coded, residual = order.encode_result(
        shared, client_task.carried, assets.basis.layout, rng, client_task.max_bytes
    )
    if len(coded) > client_task.max_bytes:
        return Declined("its answer does not fit its byte budget")
    return EncodedResult(coded, result.examples, residual, own)


def _peak(values: np.ndarray) -> float:
    return float(np.maximum(values.max(), -values.min()))
