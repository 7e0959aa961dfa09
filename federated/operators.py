"""Placed values and the operators between them, after TensorFlow Federated.

A computation is an `async def` that runs on the server. A value at the clients is a plan, not data;
awaiting its aggregate hands an `AggregateRequest` to `execute`, whose caller (`Training._next_state`) asks
the devices. No event loop is involved.
"""

import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar, cast, overload

import numpy as np

from ..foundation import FedlingError
from ..quantization import Model
from .aggregation import Aggregate, Aggregator, State, WeightedMean
from .order import AnyWork, Order
from .private.spec import PrivacySpec
from .upload import Upload
from .work import ClientWork

T = TypeVar("T")
U = TypeVar("U")

SERVER = "SERVER"
CLIENTS = "CLIENTS"
MAX_GIVEN = 8192  # numbers that travel beside the model, uncompressed


class PlacementError(FedlingError):
    """A value is at the server where an operator wants it at the clients, or the reverse."""


@dataclass(frozen=True)
class AtServer(Generic[T]):
    """A value that the server holds."""

    value: T
    placement = SERVER


@dataclass(frozen=True)
class AtClients:
    """What was broadcast to each client or, once work is mapped over it, that work's result."""

    model: Model | None
    work: ClientWork | None = None
    given: tuple[np.ndarray, ...] = ()
    placement = CLIENTS

    @property
    def value(self) -> Any:
        raise PlacementError("A value at CLIENTS cannot be read on the server. Aggregate it first.")


@dataclass(frozen=True)
class AggregateRequest:
    """What a computation awaits: the `Aggregate` of some work on a model."""

    model: Model
    work: ClientWork
    aggregator: Aggregator
    state: State = field(default_factory=dict)
    given: tuple[np.ndarray, ...] = ()

    def order(self, seed: int, upload: Upload | None, privacy: PrivacySpec | None = None) -> Order:
        given, grid = tuple(values.astype("<f4").tobytes() for values in self.given), self.model.grid
        return Order(cast(AnyWork, self.work), upload, seed, grid.sub_model if grid else None, given, privacy)

    def __await__(self) -> Generator["AggregateRequest", Aggregate, Aggregate]:
        return (yield self)


async def execute(
    computation: Coroutine[Any, Any, T], aggregate: Callable[[AggregateRequest], Awaitable[Aggregate]]
) -> T:
    """Run a computation to its end, with `aggregate` to answer each of its requests."""
    answer = None
    with contextlib.closing(computation):
        while True:
            try:
                request = computation.send(answer)
            except StopIteration as end:
                return end.value
            if not isinstance(request, AggregateRequest):
                raise FedlingError("An algorithm may await only Fedling's federated operators.")
            answer = await aggregate(request)


def _expect(value: Any, placement: str, operator: str) -> None:
    found = getattr(value, "placement", None)
    if found != placement:
        given = f"one at {found}" if found else f"an unplaced {type(value).__name__}"
        raise PlacementError(f"{operator} takes a value at {placement}, but was given {given}.")


def federated_value(value: T) -> AtServer[T]:
    """T -> T@SERVER"""
    return AtServer(value)


def federated_broadcast(value: AtServer[Any]) -> AtClients:
    """T@SERVER -> T@CLIENTS, for a model, a number or a vector. Work finds the last two in `client.given`."""
    _expect(value, SERVER, "federated_broadcast")
    if isinstance(value.value, Model):
        return AtClients(value.value)
    if (numbers := np.asarray(value.value)).dtype.kind not in "biuf":
        raise PlacementError(f"Only a model or numbers can be broadcast, not a {type(value.value).__name__}.")
    return AtClients(None, given=(numbers.ravel(),))


@overload
def federated_zip(values: Sequence[AtClients]) -> AtClients: ...
@overload
def federated_zip(values: Sequence[AtServer[Any]]) -> AtServer[tuple[Any, ...]]: ...
def federated_zip(values: Sequence[Any]) -> Any:
    """(T@P, U@P, ...) -> (T, U, ...)@P"""
    placement = CLIENTS if values and isinstance(values[0], AtClients) else SERVER
    for value in values:
        _expect(value, placement, f"federated_zip, whose first value is at {placement},")
    if placement == SERVER:
        return AtServer(tuple(value.value for value in values))
    models = [v.model for v in values if v.model]
    given = tuple(numbers for v in values for numbers in v.given)
    if len(models) > 1 or any(value.work for value in values):
        raise PlacementError("At CLIENTS, zip one broadcast model with broadcast numbers, and then map work.")
    if sum(map(len, given)) > MAX_GIVEN:
        raise PlacementError(f"At most {MAX_GIVEN:,} numbers can be broadcast beside the model.")
    return AtClients(models[0] if models else None, given=given)


@overload
def federated_map(function: ClientWork, value: AtClients) -> AtClients: ...
@overload
def federated_map(function: Callable[[T], U], value: AtServer[T]) -> AtServer[U]: ...
def federated_map(function: Any, value: Any) -> Any:
    """(T -> U), T@SERVER -> U@SERVER, or ClientWork, Model@CLIENTS -> result@CLIENTS"""
    if isinstance(function, ClientWork):
        _expect(value, CLIENTS, "federated_map of client work")
        if value.model is None:
            raise PlacementError("Client work needs a model. Zip these values with a broadcast one.")
        if value.work is not None:
            raise PlacementError("Client work starts from a broadcast model, not from other work's result.")
        return replace(value, work=function)
    if isinstance(value, AtClients):
        raise PlacementError("No Python crosses the wire: only a ClientWork can be mapped at CLIENTS.")
    _expect(value, SERVER, "federated_map of a function")
    return AtServer(function(value.value))


async def federated_aggregate(
    results: AtClients, aggregator: Aggregator, state: State | None = None
) -> AtServer[Aggregate]:
    """result@CLIENTS -> Aggregate@SERVER"""
    _expect(results, CLIENTS, "An aggregation")
    if results.work is None or results.model is None:
        raise PlacementError("There is nothing to aggregate yet. Map client work over the broadcast model.")
    return AtServer(
        await AggregateRequest(results.model, results.work, aggregator, state or {}, results.given)
    )


async def federated_sum(results: AtClients) -> AtServer[np.ndarray]:
    """result@CLIENTS -> the total of their sums@SERVER"""
    return federated_map(lambda aggregate: aggregate.sums, await federated_aggregate(results, WeightedMean()))


async def federated_mean(results: AtClients) -> AtServer[np.ndarray]:
    """result@CLIENTS -> the mean of their updates, weighted by examples@SERVER"""
    update = (await federated_aggregate(results, WeightedMean())).value.update
    if update is None:
        raise PlacementError("This client work makes no update to average. Use federated_sum for its sums.")
    return AtServer(update)
