"""The seam between a protocol and its driver: events go in, actions come out, and no I/O happens between."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Connected:
    """The node is connected and subscribed. Anything sent before may have been lost."""

    broker: int = 0  # which, for a node that has several


@dataclass(frozen=True, slots=True)
class Disconnected:
    """The connection is lost. The driver is making another."""

    broker: int = 0


@dataclass(frozen=True, slots=True)
class Received:
    """An MQTT message has come."""

    topic: str
    payload: bytes
    retained: bool = False
    broker: int = 0


@dataclass(frozen=True, slots=True)
class Timer:
    """The node's `wake_at_s` has come."""


@dataclass(frozen=True, slots=True)
class Done:
    """A job of the node returned. Its jobs run one at a time, in order."""

    result: Any


@dataclass(frozen=True, slots=True)
class Paused:
    """Why the device's policy allows no work now, or None once it does again."""

    reason: str | None


@dataclass(frozen=True, slots=True)
class Publish:
    """An MQTT message to send, at QoS 1."""

    topic: str
    payload: bytes
    retain: bool = False
    broker: int = 0


@dataclass(frozen=True, slots=True)
class Job:
    """Slow work, which the driver keeps away from the network loop."""

    run: Callable[[], Any]


@dataclass(frozen=True, slots=True)
class Write:
    """A short write to disk, which the driver finishes before it takes the actions that follow."""

    run: Callable[[], None]


Event = Connected | Disconnected | Received | Timer | Done | Paused
Action = Publish | Job | Write


@dataclass(frozen=True)
class Address:
    """How a node connects to a broker."""

    client_id: str
    subscriptions: tuple[str, ...]
    will: Publish | None = None


class Node(Protocol):
    """A state machine that a driver runs: a coordinator, a device, a worker or a peer."""

    @property
    def address(self) -> Address: ...

    @property
    def wake_at_s(self) -> float:
        """When the node next wants a `Timer`, on the driver's clock; infinity for never."""
        ...

    @property
    def finished(self) -> bool: ...

    def handle(self, event: Event, now_s: float) -> list[Action]: ...

    def stop(self) -> None:
        """The driver is ending: have a running job return soon, if it can."""


class TimerQueue:
    """The earliest wake-up of each of many keys, in time order."""

    def __init__(self) -> None:
        self._due_s: dict[Any, float] = {}
        self._heap: list[tuple[float, int, Any]] = []
        self._order = itertools.count()

    def set(self, key: Any, at_s: float) -> None:
        if self._due_s.get(key, math.inf) == at_s:
            return
        if at_s == math.inf:
            del self._due_s[key]
            return
        self._due_s[key] = at_s
        heapq.heappush(self._heap, (at_s, next(self._order), key))
        if len(self._heap) > 2 * len(self._due_s) + 64:  # mostly alarms that were moved since
            self._heap = [(due_s, next(self._order), k) for k, due_s in self._due_s.items()]
            heapq.heapify(self._heap)

    @property
    def next_s(self) -> float:
        while self._heap and self._due_s.get(self._heap[0][2]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now_s: float) -> Iterator[Any]:
        while self.next_s <= now_s:
            key = heapq.heappop(self._heap)[2]
            del self._due_s[key]
            yield key
