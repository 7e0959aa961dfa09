"""The other driver: nodes exchange the same bytes as over MQTT, in memory and in virtual time."""

import dataclasses
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..protocol import Broker
from ..protocol.node import (
    Connected,
    Disconnected,
    Done,
    Event,
    Job,
    Node,
    Publish,
    Received,
    Timer,
    TimerQueue,
    Write,
)
from ..protocol.topics import any_sender

# What becomes of a message on its way to one node: a delay in seconds for each copy that arrives.
Route = Callable[[Node, Publish, Node], Iterable[tuple[float, bytes]]]
RunJobs = Callable[[Sequence[Callable[[], Any]]], Iterable[Any]]
JOBS_AT_ONCE = 64
IN_MEMORY = Broker("127.0.0.1", 1883)  # only its topics are used


class _VirtualBroker:
    """One broker."""

    def __init__(self) -> None:
        self.subscribers: dict[str, dict[Node, None]] = {}
        self.retained: dict[str, bytes] = {}
        self.connected: dict[Node, None] = {}


class VirtualNetwork:
    """Brokers and a clock in memory, with links that a test or a simulation can break."""

    def __init__(self, route: Route | None = None, run_jobs: RunJobs | None = None) -> None:
        """`run_jobs` is given the jobs of different nodes that are due together."""
        self._run_jobs = run_jobs
        self.now_s = 0.0
        self._route = route
        self._relays = defaultdict[int, _VirtualBroker](_VirtualBroker)
        self._events: deque[tuple[Node, Event | Job]] = deque()
        self._delayed: dict[int, tuple[Node, Event]] = {}
        self._numbers = itertools.count()
        self._timers = TimerQueue()

    def connect(self, node: Node, broker: int = 0) -> None:
        relay = self._relays[broker]
        relay.connected[node] = None
        self._events.append((node, Connected(broker)))
        for wanted in node.address.subscriptions:
            relay.subscribers.setdefault(wanted, {})[node] = None
            self._events.extend(
                (node, Received(topic, payload, True, broker))
                for topic, payload in relay.retained.items()
                if wanted in (topic, any_sender(topic))
            )

    def disconnect(self, node: Node, broker: int = 0) -> None:
        """The link breaks. The node goes on running."""
        relay = self._relays[broker]
        if node.address.will:
            self.publish(node, dataclasses.replace(node.address.will, broker=broker))
        relay.connected.pop(node, None)
        self.tell(node, Disconnected(broker))
        for topic in node.address.subscriptions:
            relay.subscribers.get(topic, {}).pop(node, None)

    def kill(self, node: Node) -> None:
        for broker in list(self._relays):
            self.disconnect(node, broker)
        self._timers.set(node, math.inf)
        self._events = deque(item for item in self._events if item[0] is not node)

    def stop_broker(self, broker: int = 0) -> Callable[[], None]:
        """All are cut off, with no wills, and retained messages are lost. Returns what starts it again."""
        nodes, self._relays[broker] = self._relays[broker].connected, _VirtualBroker()
        for node in nodes:
            self.tell(node, Disconnected(broker))

        def start() -> None:
            for node in nodes:
                self.connect(node, broker)

        return start

    def tell(self, node: Node, event: Event) -> None:
        self._events.append((node, event))

    def publish(self, sender: Node, message: Publish) -> None:
        topic, broker, relay = message.topic, message.broker, self._relays[message.broker]
        if sender not in relay.connected:
            return
        if message.retain:
            relay.retained[topic] = message.payload
        wildcard, received = any_sender(topic), Received(topic, message.payload, False, broker)
        for node in (*relay.subscribers.get(topic, ()), *relay.subscribers.get(wildcard, ())):
            if self._route is None:
                self._events.append((node, received))
                continue
            for delay_s, payload in self._route(sender, message, node):
                number = next(self._numbers)
                self._delayed[number] = (node, Received(topic, payload, False, broker))
                self._timers.set(number, self.now_s + delay_s)

    def run(self, until: Callable[[], bool], until_s: float = math.inf) -> None:
        """Go on until the condition holds, the time comes, or nothing more can happen."""
        while not until():
            if self._events and self._run_jobs and isinstance(self._events[0][1], Job):
                self._run_leading_jobs(self._run_jobs)
                continue
            if self._events:
                self._dispatch(*self._events.popleft())
                continue
            if self._timers.next_s >= until_s:
                self.now_s = until_s if until_s < math.inf else self.now_s
                return
            self.now_s = max(self.now_s, self._timers.next_s)
            for key in self._timers.pop_due(self.now_s):
                self._events.append(self._delayed.pop(key) if isinstance(key, int) else (key, Timer()))

    def _run_leading_jobs(self, run_jobs: RunJobs) -> None:
        """Each is followed by its node's answer, just as if they ran one by one."""
        jobs: dict[Node, Job] = {}
        while self._events and len(jobs) < JOBS_AT_ONCE:
            node, job = self._events[0]
            if not isinstance(job, Job) or node in jobs:
                break
            jobs[self._events.popleft()[0]] = job
        for node, result in zip(jobs, list(run_jobs([job.run for job in jobs.values()])), strict=True):
            self._dispatch(node, Done(result))

    def _dispatch(self, node: Node, event: Event | Job) -> None:
        if node.finished or (
            isinstance(event, Received) and node not in self._relays[event.broker].connected
        ):
            return
        for action in node.handle(Done(event.run()) if isinstance(event, Job) else event, self.now_s):
            if isinstance(action, Job):
                self._events.append((node, action))
            elif isinstance(action, Write):
                action.run()
            else:
                self.publish(node, action)
        self._timers.set(node, math.inf if node.finished else node.wake_at_s)
