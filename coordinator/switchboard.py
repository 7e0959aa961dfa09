"""The coordinator's side of every conversation: announcing, verifying, signing, chunking and counting."""

import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..foundation import FedlingError, Refusal
from ..protocol import Keys, Topics, Traffic, frames
from ..protocol.exchange import Exchange
from ..protocol.messages import Announce, Decline, Dismiss, Message, Nudge, Reply, Status, Welcome
from ..protocol.node import Publish, Received
from ..protocol.refusal_log import RefusalLog
from ..protocol.transfers import Delivery, Transfers
from .roster import NameTaken, Roster

log = logging.getLogger(__name__)

ECHO_S = 10.0
NEWCOMER_S = 10.0
REANNOUNCE_S = 1.0


@dataclass(frozen=True)
class Heard:
    """A member's verified message, its will, or a piece of a transfer, which shows only that it is there."""

    name: str
    message: Status | Reply | Decline | frames.Frame
    parts: tuple[bytes, ...] = ()
    reconnected: bool = False


@dataclass(frozen=True)
class Awaited:
    """The only replies whose chunks are worth pulling."""

    exchange: Exchange
    max_bytes: int


class Switchboard:
    def __init__(
        self, keys: Keys, topics: Topics, run: bytes, traffic: Traffic, expected_devices: int
    ) -> None:
        self.roster = Roster()
        self.transfers = Transfers()
        self.traffic = traffic
        self.refusals = RefusalLog(log)
        self._keys, self._topics, self._run = keys, topics, run
        self._expected_devices = expected_devices
        self._epoch = os.urandom(8)
        self.address = topics.coordinator_address(self._epoch)
        self._outbox: list[Publish] = []
        self._announcement = b""
        self._started_s: float | None = None
        self._announced_s = -math.inf
        self._announce_at_s = self._echo_by_s = math.inf

    @property
    def wake_at_s(self) -> float:
        return min(self._announce_at_s, self._echo_by_s, self.transfers.wake_at_s)

    def take_outbox(self) -> list[Publish]:
        for name, frame in self.transfers.take_frames():
            self._publish(name, frame)
        outbox, self._outbox = self._outbox, []
        return outbox

    def tick(self, now_s: float) -> None:
        self.transfers.tick(now_s)
        if now_s >= self._announce_at_s:
            self.announce(now_s)
        if now_s >= self._echo_by_s:
            raise FedlingError(
                f"The broker took a message on {self._topics.announcement} and did not deliver it. "
                "Check that its access rules allow this topic."
            )

    def announce(self, now_s: float, *, finished: bool = False) -> None:
        if self._started_s is None:
            # MQTT 3.1.1 reports success for a publish that the broker discards, so make one round trip.
            self._started_s, self._echo_by_s = now_s, now_s + ECHO_S
        keys, topic = self._keys, self._topics.announcement
        uptime_ms = int(1000 * (now_s - self._started_s))
        spread_ms = min(max(self._expected_devices, len(self.roster.members)) // 2, 600_000)
        message = Announce(
            self._run, self._epoch, keys.verifying_key, keys.sealing_key, uptime_ms, spread_ms, finished
        )
        self._announcement = frames.signed_frame(keys, frames.context(topic), message)
        self._outbox.append(Publish(topic, self._announcement, retain=True))
        self._announced_s, self._announce_at_s = now_s, math.inf
        for _ in self.roster.online:
            self.traffic.count_down(topic, len(self._announcement))

    def send(
        self, name: str, message: Message, parts: Sequence[bytes] = (), session: bytes | None = None
    ) -> None:
        context = frames.context(
            self._topics.down(name), self._epoch, session or self.roster.members[name].session
        )
        described = self.transfers.offer(name, parts) if parts else ()
        self._publish(name, frames.signed_frame(self._keys, context, message, described))

    def unseal(self, heard: Heard) -> bytes:
        assert isinstance(heard.message, Reply)
        if len(heard.parts) != 1:
            raise Refusal("its update is empty")
        context = frames.seal_context(self._topics.up(heard.name), self._epoch, heard.message.exchange)
        return self._keys.unseal(heard.parts[0], context)

    def receive(self, event: Received, awaited: Awaited | None, now_s: float) -> Heard | None:
        if event.topic == self._topics.announcement:
            self._check_announcement(event, now_s)
            return None
        if (name := self._topics.sender(event.topic)) is None:
            return None
        self.traffic.count_up(event.topic, len(event.payload))
        try:
            return self._receive(name, event, awaited, now_s)
        except Refusal as refusal:
            self.refusals.note(f"a message from {name!r}", refusal, now_s)
            return None

    def _receive(self, name: str, event: Received, awaited: Awaited | None, now_s: float) -> Heard | None:
        frame, member = frames.parse(event.payload), self.roster.members.get(name)
        if isinstance(frame, frames.Signed) and isinstance(frame.message, Status):
            frame.verify(frame.message.verifying_key, frames.context(event.topic, self._epoch))
            return self._admit(name, frame.message, now_s)
        delivery = None
        if isinstance(frame, frames.Gone):
            return self.lose(name)
        if member is None:
            raise Refusal("no device of that name has joined")
        if isinstance(frame, frames.Want):
            self.transfers.serve(name, frame)
        elif isinstance(frame, frames.Chunk):
            delivery = self.transfers.add(name, frame, now_s)
        else:
            frame.verify(member.verifying_key, frames.context(event.topic, self._epoch, member.session))
            if (
                awaited
                and name in awaited.exchange.awaited
                and frame.message == Reply(awaited.exchange.number)
            ):
                delivery = self.transfers.begin(name, frame, awaited.max_bytes, now_s)
            else:
                delivery = Delivery(frame.message, ())
        if delivery and isinstance(delivery.message, Reply | Decline):
            return Heard(name, delivery.message, delivery.parts)
        return Heard(name, frame)

    def _admit(self, name: str, status: Status, now_s: float) -> Heard | None:
        try:
            connections = self.roster.admit(name, status)
        except NameTaken as refusal:
            self.send(name, Dismiss(str(refusal)), session=status.session)
            raise
        if connections is None:
            return None
        if connections:
            self.traffic.count_connection(self._topics.device_address(name, status.verifying_key))
            self.traffic.count_down(self._topics.announcement, len(self._announcement))
            self.transfers.resume(name, now_s)
        if not status.asked:
            self.send(name, Welcome(status.counter))
        return Heard(name, status, reconnected=connections > 0)

    def lose(self, name: str) -> Heard | None:
        if name not in self.roster.online:
            return None
        self.roster.online.discard(name)
        self.send(name, Nudge(0))  # a will may be stale or forged; a device that is there answers this
        return Heard(name, frames.Gone())

    def _check_announcement(self, event: Received, now_s: float) -> None:
        """Put ours back when another replaces it, unless we have only just come and the other is older."""
        if event.retained or self._started_s is None:
            return
        try:
            other = frames.parse_announcement(event.topic, event.payload)
        except Refusal as refusal:
            self.refusals.note("an announcement", refusal, now_s)
        else:
            if event.payload == self._announcement:
                self._echo_by_s = math.inf
                return
            if other.verifying_key != self._keys.verifying_key:
                if now_s - self._started_s < min(NEWCOMER_S, other.uptime_ms / 1000):
                    raise FedlingError(
                        f"Another coordinator leads the fleet on {self._topics.announcement}. Stop it, or "
                        "give this fleet a prefix of its own, as in mqtt://127.0.0.1:1883/second."
                    )
                self.refusals.note("an announcement", "it is another coordinator's", now_s)
            elif other.epoch == self._epoch and not other.finished:
                return  # one of ours that was still under way
        self._announce_at_s = min(self._announce_at_s, max(now_s, self._announced_s + REANNOUNCE_S))

    def _publish(self, name: str, frame: bytes) -> None:
        topic = self._topics.down(name)
        self.traffic.count_down(topic, len(frame))
        self._outbox.append(Publish(topic, frame))
