"""The interface between a run and whatever reaches its devices.

`Coordinator` implements it with signed messages, and the simulator's `DirectTransport` with function calls.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Protocol

from ..experiment import Task
from ..federated import AggregateRequest, Contribution, Order
from ..federated.aggregation import State
from ..federated.assets import Assets
from ..ledger.entries import Head, Receipt
from ..privacy.secagg_messages import Authenticator
from ..protocol import Identity, Traffic
from ..protocol.messages import Card
from ..quantization import RoundInfo
from .client_registry import Member
from .sampling import ClientSampler, share_of


@dataclass(frozen=True)
class Query:
    """An aggregate that the run needs, and whom to ask for it. It may take several exchanges."""

    task: Task
    info: RoundInfo
    assets: Assets
    aggregation: AggregateRequest
    sampler: ClientSampler
    accepted_rounds: Mapping[str, int]  # by device, the last round that holds its update
    head: Head | None  # of the ledger, for devices to keep

    def quorum_of(self, devices: int) -> int:
        return share_of(self.task.training.quorum, devices)


@dataclass(frozen=True)
class Request:
    """One exchange: an order that goes to a cohort with the query's model, and what takes the answers."""

    query: Query
    cohort: Sequence[str]
    order: Order
    accumulate: Callable[[str, Contribution], None]  # it may raise a `Refusal`
    merge: Callable[[State], None] | None = None  # if given, workers may add up the answers instead
    state: State = field(default_factory=dict)  # the aggregator's, for those workers
    payload: Callable[[str], bytes] | None = None  # for each device, in a step of a private sum
    draw: int | None = None  # the attempt's number, from 0; None for a poll, a delivery or a private step
    needed: int = 0  # answers that it waits for, however few `wait_for` asks
    quorum: int = 0  # with fewer answers at its deadline, later deadlines are longer

    @property
    def enough(self) -> int:
        """The accepted answers at which the exchange closes."""
        wait_for = self.query.task.training.wait_for if self.order.is_training else 1
        return max(share_of(wait_for, len(self.cohort)), self.needed)


@dataclass
class ExchangeResult:
    """How the devices of one exchange have answered so far. It is final once nobody is awaited."""

    invited: Sequence[str] = ()
    awaited: set[str] = field(default_factory=set)
    accepted: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)  # why, by device
    receipts: dict[str, Receipt] = field(default_factory=dict)  # of the accepted updates, for the ledger


@dataclass(frozen=True)
class RunCost:
    """What the run has cost since it began."""

    bytes: Traffic
    first_download_bytes: int
    elapsed_s: float


class Transport(Protocol):
    """Reaches a run's devices. It decides nothing about who is asked, or how many must answer."""

    identity: Identity  # which signs the ledger
    authenticator: Authenticator | None  # None without messages, where there is nothing to hide
    members: dict[str, Member]  # what each device is known to hold
    fleet_size: int | None  # known only in a simulation
    exchanges: int  # that this process has opened
    cards: dict[bytes, Card]  # of enrolled devices, by their keys

    @property
    def cost(self) -> RunCost: ...

    @property
    def now_s(self) -> float: ...

    async def available(self, at_least: int, without: Set[str], including: Collection[str]) -> Sequence[str]:
        """Wait for so many devices, those named among them. Returns all that could work now, sorted."""
        ...

    async def exchange(self, request: Request) -> ExchangeResult:
        """Ask those of the cohort that are still online, and wait until the exchange closes."""
        ...

    async def start(self, request: Request) -> ExchangeResult:
        """The same without waiting, for FedBuff. The result fills as answers come."""
        ...

    async def next_change(self, until_s: float = math.inf) -> None:
        """Wait until a device comes online, or one of a started exchange is no longer awaited."""
        ...

    async def in_background(self) -> None:
        """Await this before slow work. The caller then runs beside the network, until its next wait."""
        ...
