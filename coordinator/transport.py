"""What the training asks of whoever reaches the devices, and what it gets back."""

import enum
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field

from ..federated import Accumulator, AggregateRequest, Contribution, Order
from ..federated.assets import Assets
from ..ledger.entries import Head, Receipt
from ..protocol import Traffic

MAX_SURVEY = 1000  # of a larger fleet a survey takes a sample, and a delivery goes in turns


class Audience(enum.Enum):
    DRAW = enum.auto()  # a random sample, drawn again until its quorum answers
    POLL = enum.auto()  # a random sample, asked once
    NAMED = enum.auto()  # those of `among` that are online, asked once
    ALL = enum.auto()  # each online device that lacks the model; none need answer
    NEWCOMERS = enum.auto()  # the same, for ever, as they come

    @property
    def is_delivery(self) -> bool:
        return self in (Audience.ALL, Audience.NEWCOMERS)


@dataclass(frozen=True)
class ClientSampler:
    audience: Audience
    size: int = MAX_SURVEY
    among: Callable[[str], bool] | None = None  # if so, nobody at all may be there
    least: int = 0  # devices that a draw waits for, whatever the quorum
    must: str | None = None  # and one that it waits for by name


@dataclass(frozen=True)
class Script:
    """An exchange of a private run, in place of the aggregator's. It stands in for the accumulator too."""

    order: Order
    take: Callable[[str, bytes], None]  # an answer, which it may refuse
    payload: Callable[[str], bytes]  # for each device
    needed: int  # answers, however few `wait_for` asks
    streams = False

    def accumulate(self, name: str, contribution: Contribution) -> None:
        self.take(name, contribution.opaque)


@dataclass(frozen=True)
class Request:
    """One exchange that the computation waits for."""

    round: int
    collect: AggregateRequest
    assets: Assets
    whom: ClientSampler
    accepted_rounds: Mapping[str, int]
    head: Head | None = None  # of the ledger
    dropped: Set[str] = frozenset()  # devices that are not to be asked
    is_census: bool = False  # nobody is asked: the outcome lists those who could be
    script: Script | None = None


@dataclass(frozen=True)
class RunCost:
    """What the run has cost since it began."""

    bytes: Traffic
    first_download_bytes: int
    elapsed_s: float


@dataclass(frozen=True)
class ExchangeResult:
    spent: RunCost
    accumulator: Accumulator | None = None  # None when nobody answered, or nobody had to
    invited: int = 0
    accepted: Mapping[str, int] = field(default_factory=dict)  # the round that each was invited for
    refused: Mapping[str, str] = field(default_factory=dict)
    receipts: Mapping[str, Receipt] = field(default_factory=dict)  # of the accepted updates
    online: Set[str] = frozenset()  # in a census


class NobodyAnswered(Exception):
    """Raised in the computation, where it awaits an aggregate of no devices."""
