"""The server's state machine, which runs one coroutine: a coordinator's training, or a vertical host's plan.

| State | The coroutine | The state ends |
|---|---|---|
| CONNECTING | has not begun | at the first connection to the broker |
| COMPUTING | runs as a job, away from the network's thread | when it next waits, or returns |
| WAITING | is suspended | when enough devices are online |
| EXCHANGING | is suspended | when its exchange closes |
| FINISHED | has returned | never |

When a wait ends, the coroutine goes on within `handle`, so that it samples and invites before the next event.
Before anything slow it awaits `in_background`. No event loop is involved.
"""

import abc
import copy
import enum
import math
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..protocol import Identity
from ..protocol.messages import Message
from ..protocol.node import Action, Connected, Disconnected, Done, Event, Job, Received, Timer
from .client_registry import Revoked
from .endpoint import ServerEndpoint, VerifiedMessage
from .exchange import OpenExchange
from .transport import ExchangeResult, RunCost

E = TypeVar("E", bound=OpenExchange)
QUIET_WAIT_S = 3.0  # before it says whom it waits for


class NodeState(enum.Enum):
    """What a server is doing. The table above says how each state ends."""

    CONNECTING = enum.auto()
    COMPUTING = enum.auto()
    WAITING = enum.auto()
    EXCHANGING = enum.auto()
    FINISHED = enum.auto()


@dataclass(frozen=True)
class Wait:
    """Awaiting it suspends the coroutine in a state, until the condition holds or the time comes."""

    state: NodeState
    until: Callable[[], bool] = lambda: False
    until_s: float = math.inf

    def __await__(self) -> Generator["Wait", None, None]:
        yield self


class ServerNode(abc.ABC, Generic[E]):
    """Announces a run, admits its devices, and hosts the exchanges that its coroutine opens."""

    def __init__(self, identity: Identity, revoked: Revoked, run: bytes, cost: RunCost, devices: int) -> None:
        """`cost` is that of the run before this process, and `devices` about how many will join."""
        self.identity, self.cost = identity, cost  # as of when the coroutine last went into the background
        self.endpoint = ServerEndpoint(identity, revoked, run, cost, devices)
        self.address = self.endpoint.address
        self.open_exchanges: list[E] = []
        self._exchange_of: dict[str, E] = {}  # by invited node
        self.exchanges, self.now_s = 0, 0.0
        self._wait = Wait(NodeState.CONNECTING)
        self._coroutine: Coroutine[Wait, None, None] | None = None
        self._began_s: float | None = None  # the run's start on this process's clock, once it has invited
        self._jobs: list[Action] = []

    @abc.abstractmethod
    async def lead(self) -> None:
        """The whole run. It begins in the background."""

    @property
    def state(self) -> NodeState:
        return self._wait.state

    @property
    def finished(self) -> bool:
        return self.state is NodeState.FINISHED

    @property
    def wake_at_s(self) -> float:
        return min(
            self.endpoint.wake_at_s, self._wait.until_s, *(one.wake_at_s for one in self.open_exchanges)
        )

    def stop(self) -> None:
        """A job in hand, such as a commit, is left to finish."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        self.now_s = now_s
        match event:
            case Connected():
                self.endpoint.announce(now_s)
                if self.state is NodeState.CONNECTING:
                    self._enter(Wait(NodeState.COMPUTING))
            case Disconnected():
                self.endpoint.announcer.disconnected()
            case Received():
                self._receive(event)
            case Timer():
                self.endpoint.tick(now_s)
                for exchange in self.open_exchanges:
                    exchange.tick(now_s)
            case Done(wait):
                self._enter(wait)
        for exchange in [one for one in self.open_exchanges if now_s >= one.closes_at_s]:
            self._close(exchange)
        while self._wait.until() or now_s >= self._wait.until_s:
            self._enter(self._resume())
        jobs, self._jobs = self._jobs, []
        return [*self.endpoint.take_outbox(), *jobs]

    async def in_background(self) -> None:
        if self.state is not NodeState.COMPUTING:
            await Wait(NodeState.COMPUTING)

    async def _in_foreground(self) -> None:
        """Only the network's thread may touch the endpoint and the exchanges."""
        if self.state is NodeState.COMPUTING:
            await Wait(NodeState.WAITING, lambda: True)

    def _next_number(self) -> int:
        """Of an exchange that is about to open."""
        if self._began_s is None:
            self._began_s = self.now_s - self.cost.elapsed_s
        self.exchanges += 1
        return self.exchanges

    def _open(self, exchange: E) -> ExchangeResult:
        self.open_exchanges.append(exchange)
        self._exchange_of |= dict.fromkeys(exchange.result.invited, exchange)
        exchange.begin(self.now_s)
        return exchange.result

    def _close(self, exchange: E, *, cancelled: bool = False) -> None:
        self.open_exchanges.remove(exchange)
        for name in exchange.result.invited:
            if self._exchange_of.get(name) is exchange:
                del self._exchange_of[name]
        exchange.close(self.now_s, cancelled=cancelled)

    def _compute(self) -> Wait:
        """The job, whose result comes back as the event `Done`."""
        return self._resume()

    def _resume(self) -> Wait:
        self._coroutine = self._coroutine or self.lead()
        try:
            return self._coroutine.send(None)
        except StopIteration:
            return Wait(NodeState.FINISHED)

    def _enter(self, wait: Wait) -> None:
        endpoint, self._wait = self.endpoint, wait
        if wait.state is NodeState.FINISHED:
            endpoint.announce(self.now_s, finished=True)
        elif wait.state is NodeState.COMPUTING:
            self._jobs.append(Job(self._compute))
        else:
            return
        elapsed_s = self.cost.elapsed_s if self._began_s is None else self.now_s - self._began_s
        self.cost = RunCost(copy.copy(endpoint.traffic), endpoint.first_download_bytes, elapsed_s)

    def _receive(self, event: Received) -> VerifiedMessage | None:
        incoming = self.endpoint.receive(event, self._wanted, self.now_s)
        if incoming and (exchange := self._exchange_for(incoming.name)):
            exchange.hear(incoming, self.now_s)
        return incoming

    def _wanted(self, name: str, message: Message) -> int | None:
        exchange = self._exchange_for(name)
        return exchange and exchange.wanted(name, message)

    def _exchange_for(self, name: str) -> E | None:
        """Workers are not invited, and serve the latest."""
        return self._exchange_of.get(name) or next(reversed(self.open_exchanges), None)
