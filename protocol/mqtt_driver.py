"""Runs nodes over MQTT: one thread for all their sockets and timers, another for their jobs.

paho's own threads are not used. They do not resubscribe, die silently of an exception, and stop
working at a few hundred clients in one process.
"""

import contextlib
import itertools
import logging
import math
import os
import queue
import random
import resource
import selectors
import socket
import ssl
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion

from ..foundation import FedlingError
from .broker import Broker
from .node import Connected, Disconnected, Done, Event, Job, Node, Received, Timer, TimerQueue, Write

log = logging.getLogger(__name__)

FIRST_CONNECTION_S = 5.0
HANDSHAKE_S = 10.0
LATER_HANDSHAKE_S = 40.0  # once the address is known to be right, a slow link is waited for
FIRST_BACKOFF_S = 0.25
LAST_BACKOFF_S = 30.0
FLUSH_S = 5.0
STEADY_S = 5.0  # a connection that is lost sooner does not reset the backoff

_CLOSED = "the connection was closed"
_CLOSED_ON_LOGIN = (
    "it closed the connection, as it does when a certificate is revoked, expired or another fleet's"
)


class _Link:
    """One node's connection. Each attempt gets a new paho client, so nothing stale is ever resent."""

    def __init__(self, node: Node, broker: Broker, siblings: list["_Link"]) -> None:
        self.node, self.broker = node, broker
        self.siblings, self.number = siblings, len(siblings)  # all of the node's links, and this one's place
        siblings.append(self)
        self.tls = broker.tls_context() if broker.uses_tls else None
        self.ready_since_s = math.inf
        self.client: paho.Client | None = None
        self.socket: Any = None
        self.ready = False
        self.ever_ready = False
        self.unacknowledged = 0
        self.failures = 0
        self.trouble = ""


class MqttDriver:
    """Gives nodes their events from real brokers and a real clock, and carries out their actions."""

    def __init__(
        self,
        broker: Broker | Sequence[Broker],
        nodes: Sequence[Node],
        *,
        wait: bool = False,
        job_niceness: int = 0,
    ) -> None:
        """A first connection must come soon, unless it may `wait`. One that was made is retried for ever.

        Nodes with logins of their own each have their own `broker`. A node that is listed several times
        is connected to each of its brokers, and one of them is enough.
        """
        brokers = [broker] * len(nodes) if isinstance(broker, Broker) else broker
        links_of: dict[int, list[_Link]] = {}
        self._links = [
            _Link(node, own, links_of.setdefault(id(node), []))
            for node, own in zip(nodes, brokers, strict=True)
        ]
        self._running = {links[0] for links in links_of.values() if not links[0].node.finished}
        self._dialled: deque[tuple[_Link, paho.Client, str]] = deque()
        self._patience_s = math.inf if wait else FIRST_CONNECTION_S
        self._job_niceness = job_niceness
        self._events: deque[tuple[_Link, Event]] = deque()
        self._jobs: queue.SimpleQueue[tuple[_Link, Job] | None] = queue.SimpleQueue()
        self._job_error: BaseException | None = None
        self._wakeups, self._upkeep = TimerQueue(), TimerQueue()
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = socket.socketpair()
        self._stopped = False
        self._started_s = time.monotonic()

    def stop(self) -> None:
        """End `run`, from any thread."""
        self._stopped = True
        self._ring()

    def tell(self, event: Event) -> None:
        """Give every node an event, from any thread."""
        self._events.extend([(link, event) for link in self._links if link.number == 0])
        self._ring()

    def run(self) -> None:
        """Drive the nodes until all have finished. An exception in a node or a job ends it too."""
        allow_open_files(len(self._links) + 256)
        self._started_s = time.monotonic()
        self._selector.register(self._bell, selectors.EVENT_READ)
        worker = threading.Thread(target=self._work, name="fedling-jobs", daemon=True)
        worker.start()
        for link in self._links:
            self._upkeep.set(link, self._started_s)
        try:
            while self._running and not self._stopped:
                self._turn(math.inf)
            flushed_by_s = time.monotonic() + FLUSH_S
            while time.monotonic() < flushed_by_s and any(link.unacknowledged for link in self._links):
                self._turn(flushed_by_s)
        finally:
            self._stopped = True
            self._jobs.put(None)
            for link in self._links:
                link.node.stop()
                if link.client and link.ready and not link.node.address.will:  # which this would cancel
                    link.client.disconnect()
                self._close(link)
            worker.join(FLUSH_S)
            for closable in (self._selector, self._bell, self._ringer):
                closable.close()

    def _turn(self, until_s: float) -> None:
        wait_s = min(self._wakeups.next_s, self._upkeep.next_s, until_s) - time.monotonic()
        for key, ready in self._selector.select(0 if self._events else min(max(wait_s, 0), 60)):
            if key.data is None:
                self._bell.recv(4096)
            else:
                self._pump(key.data, ready)
        if self._job_error:
            raise self._job_error
        while self._dialled:
            self._greet(*self._dialled.popleft())
        now_s = time.monotonic()
        for link in itertools.islice(self._upkeep.pop_due(now_s), 100):  # so that connecting starves nobody
            self._keep_up(link)
        self._events.extend((link, Timer()) for link in self._wakeups.pop_due(now_s))
        for _ in range(len(self._events)):
            self._dispatch(*self._events.popleft())

    def _dispatch(self, link: _Link, event: Event) -> None:
        links, link = link.siblings, link.siblings[0]
        if link not in self._running:
            return
        for action in link.node.handle(event, time.monotonic()):
            if isinstance(action, Job):
                self._jobs.put((link, action))
            elif isinstance(action, Write):
                action.run()
            elif (via := links[action.broker]).client and via.ready:  # else nodes resynchronise on connecting
                via.client.publish(action.topic, action.payload, qos=1, retain=action.retain)
                via.unacknowledged += 1
        for via in links:
            self._pump(via, 0)
        self._wakeups.set(link, link.node.wake_at_s)
        if link.node.finished:
            self._running.discard(link)

    def _work(self) -> None:
        os.nice(self._job_niceness)  # on Linux, of this thread alone
        while (item := self._jobs.get()) and not self._stopped:
            link, job = item
            try:
                self._events.append((link, Done(job.run())))
            except BaseException as error:
                self._job_error = error
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):  # the loop has ended
            self._ringer.send(b"\0")

    def _pump(self, link: _Link, ready: int) -> None:
        """Let paho read and write, then watch for what it waits on."""
        client = link.client
        if client is None:
            return
        if ready & selectors.EVENT_READ:
            client.loop_read()
            # TLS hands over whole records, so the rest of one is no longer on the socket.
            while link.tls and link.socket is not None and link.socket.pending():
                client.loop_read()
        if client.want_write():
            client.loop_write()
        if client.socket() is None or link.socket is None:
            self._lose(link, _CLOSED if link.ready or not link.tls else _CLOSED_ON_LOGIN)
            return
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if client.want_write() else 0)
        self._selector.modify(link.socket, wanted, link)

    def _keep_up(self, link: _Link) -> None:
        if link.client is None:
            self._connect(link)
        elif not link.ready:
            self._lose(link, "it does not answer as an MQTT broker")
        else:
            self._upkeep.set(link, time.monotonic() + link.broker.keepalive_s / 4)
            link.client.loop_misc()
            self._pump(link, 0)

    def _connect(self, link: _Link) -> None:
        address, broker = link.node.address, link.broker
        transport = "websockets" if broker.path else "tcp"
        client = paho.Client(
            CallbackAPIVersion.VERSION2, address.client_id, userdata=link, transport=transport
        )
        client.max_inflight_messages = 0
        client.connect_timeout = LATER_HANDSHAKE_S if link.ever_ready else HANDSHAKE_S
        client.ws_set_options(broker.path)
        client.username_pw_set(broker.login.username, broker.login.password)
        if link.tls:
            client.tls_set_context(link.tls)
        if address.will:
            client.will_set(address.will.topic, address.will.payload, qos=1, retain=address.will.retain)
        client.on_connect, client.on_subscribe = self._on_connect, self._on_subscribe
        client.on_message, client.on_publish = self._on_message, self._on_publish
        if len(link.siblings) == 1:
            self._greet(link, client, _dial(client, broker))
            return

        def dial() -> None:  # apart, since a host that is switched off must not stall the other brokers
            self._dialled.append((link, client, _dial(client, broker)))
            self._ring()

        threading.Thread(target=dial, name="fedling-dial", daemon=True).start()

    def _greet(self, link: _Link, client: paho.Client, trouble: str) -> None:
        if trouble:
            self._lose(link, trouble)
            return
        client.on_socket_close = lambda _client, _link, _socket: self._unwatch(link)
        link.client, link.socket = client, client.socket()
        if link.socket is not None:
            with socket.socket(fileno=os.dup(link.socket.fileno())) as tcp:  # beneath any TLS or WebSocket
                tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._selector.register(link.socket, selectors.EVENT_READ, link)
        self._upkeep.set(link, time.monotonic() + client.connect_timeout)
        self._pump(link, 0)

    def _unwatch(self, link: _Link) -> None:
        if link.socket is not None:
            self._selector.unregister(link.socket)
            link.socket = None

    def _close(self, link: _Link) -> None:
        if (open_socket := link.socket) is not None:
            self._unwatch(link)
            open_socket.close()
        if link.client:
            link.client.on_socket_close = None
        link.client, link.ready, link.unacknowledged = None, False, 0

    def _lose(self, link: _Link, why: str) -> None:
        if link.ready:
            self._events.append((link, Disconnected(link.number)))
        self._close(link)
        now_s = time.monotonic()
        if not any(one.ever_ready for one in link.siblings) and now_s - self._started_s >= self._patience_s:
            raise FedlingError(f"Cannot reach the broker at {link.broker}: {why}.")
        if now_s - link.ready_since_s >= STEADY_S:
            link.failures = 0
        link.ready_since_s = math.inf
        if why != link.trouble and link.siblings[0] is self._links[0]:
            log.warning("No connection to %s (%s). Trying again.", link.broker, why)
        link.trouble = why
        backoff_s = min(
            FIRST_BACKOFF_S * 2 ** min(link.failures, 16), LAST_BACKOFF_S if link.ever_ready else 2
        )
        link.failures += 1
        self._upkeep.set(link, now_s + backoff_s * random.uniform(0.5, 1))

    def _on_connect(
        self, client: paho.Client, link: _Link, _flags: Any, reason: Any, _properties: Any
    ) -> None:
        if not reason.is_failure:
            client.subscribe([(topic, 1) for topic in link.node.address.subscriptions])
        elif not link.ever_ready:
            raise FedlingError(f"The broker at {link.broker} refused the connection: {reason}.")

    def _on_subscribe(
        self, _client: paho.Client, link: _Link, _id: int, reasons: Any, _properties: Any
    ) -> None:
        if any(reason.is_failure for reason in reasons):
            topics = " and ".join(link.node.address.subscriptions)
            raise FedlingError(f"The broker at {link.broker} refused a subscription to {topics}.")
        if link.ever_ready and link.siblings[0] is self._links[0]:
            log.info("Connected to %s again.", link.broker)
        link.ready = link.ever_ready = True
        link.ready_since_s, link.trouble = time.monotonic(), ""
        self._upkeep.set(link, link.ready_since_s + link.broker.keepalive_s / 4)
        self._events.append((link, Connected(link.number)))

    def _on_message(self, _client: paho.Client, link: _Link, message: paho.MQTTMessage) -> None:
        received = Received(message.topic, bytes(message.payload), bool(message.retain), link.number)
        self._events.append((link, received))

    def _on_publish(self, _client: paho.Client, link: _Link, *_details: Any) -> None:
        link.unacknowledged -= 1


def _dial(client: paho.Client, broker: Broker) -> str:
    """Open the connection, or say why not."""
    try:
        client.connect(broker.host, broker.port, broker.keepalive_s)
    except ssl.SSLCertVerificationError as error:
        return f"its certificate is not accepted ({error.verify_message.rstrip('.')})"
    except OSError as error:
        return error.strerror or str(error) or "it cannot be reached"
    return ""


def allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard < 0 else min(needed, hard), hard))
