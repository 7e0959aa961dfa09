"""The coordinator's side of every conversation: verifying, signing, chunking and counting."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..foundation import Refusal
from ..protocol import Identity, frames
from ..protocol.identity import WORKERS
from ..protocol.messages import Card, Message, Nudge, Status, Welcome
from ..protocol.node import Publish, Received
from ..protocol.refusal_log import RefusalLog
from ..protocol.traffic import exchange_bytes
from ..protocol.transfers import Delivery, Transfers
from .announcer import Announcer
from .client_registry import ClientRegistry, JoinRefused, Revoked
from .transport import RunCost

log = logging.getLogger(__name__)

# For a sender and its message, the most bytes of parts that are worth pulling, or None for none.
Wanted = Callable[[str, Message], int | None]


@dataclass(frozen=True)
class VerifiedMessage:
    """A member's verified message, its will, or a piece of a transfer, which shows only that it is there."""

    name: str
    message: Message | frames.Frame
    parts: tuple[bytes, ...] = ()
    reconnected: bool = False
    signed: frames.Signed | None = None  # the frame that described the parts
    key: bytes = b""  # which signed it


def take_frame(
    name: str,
    frame: frames.Frame,
    key: bytes,
    context: bytes,
    transfers: Transfers,
    wanted: Wanted,
    now_s: float,
) -> VerifiedMessage:
    """One frame from a member whose key is known."""
    delivery = None
    match frame:
        case frames.Want():
            transfers.serve(name, frame)
        case frames.Chunk():
            delivery = transfers.add(name, frame, now_s)
        case frames.Signed():
            frame.verify(key, context)
            if (max_bytes := wanted(name, frame.message)) is None:
                delivery = Delivery(frame.message, ())
            else:
                delivery = transfers.begin(name, frame, max_bytes, now_s)
    if delivery is None:
        return VerifiedMessage(name, frame)
    return VerifiedMessage(name, delivery.message, delivery.parts, signed=delivery.signed, key=key)


class ServerEndpoint:
    """Turns messages for members into signed frames, and their frames into verified messages."""

    def __init__(
        self, identity: Identity, revoked: Revoked, run: bytes, cost: RunCost, expected_devices: int
    ) -> None:
        self.identity, self.topics = identity, identity.broker.topics
        self.registry = ClientRegistry(identity, revoked)
        self.cards: dict[bytes, Card] = {}  # by verifying key, for the ledger
        self.transfers = Transfers()
        self.traffic = copy.copy(cost.bytes)  # on the devices' links
        self.first_download_bytes = cost.first_download_bytes
        self.refusals = RefusalLog(log)
        self.left_bytes: dict[str, float] = {}  # what a budget still lets this exchange send to each device
        self.announcer = Announcer(identity, run)
        self.epoch = self.announcer.epoch
        self._expected_devices = expected_devices
        self.address = self.topics.coordinator_address(self.epoch)
        self._outbox: list[Publish] = []

    @property
    def wake_at_s(self) -> float:
        return min(self.announcer.wake_at_s, self.transfers.wake_at_s)

    def take_outbox(self) -> list[Publish]:
        for name, frame in self.transfers.take_frames():
            self._publish(name, frame, budgeted=True)
        outbox, self._outbox = self._outbox, []
        return outbox

    def tick(self, now_s: float) -> None:
        self.transfers.tick(now_s)
        if self.announcer.is_due(now_s):
            self.announce(now_s)

    def announce(self, now_s: float, *, finished: bool = False) -> None:
        devices = max(self._expected_devices, len(self.registry.members))
        self._outbox.append(publish := self.announcer.announce(devices, now_s, finished=finished))
        for _ in self.registry.online:
            self.traffic.count_down(publish.topic, len(publish.payload))

    def send(self, name: str, message: Message, parts: Sequence[bytes] = (), *, paid: bool = False) -> None:
        """As part of an exchange: within `left_bytes`, unless it is `paid` for already."""
        described = self.transfers.offer(name, parts) if parts else ()
        frame = self._signed(name, self.registry.members[name].session, message, described)
        self._publish(name, frame, budgeted=not paid)

    def receive(self, event: Received, wanted: Wanted, now_s: float) -> VerifiedMessage | None:
        name = self.topics.sender(event.topic)
        try:
            if event.topic == self.topics.announcement:
                self.announcer.hear(event, now_s)
            elif name is not None:
                return self._receive(name, event, wanted, now_s)
        except Refusal as refusal:
            self.refusals.note(f"a message from {name!r}" if name else "an announcement", refusal, now_s)
        return None

    def lose(self, name: str) -> VerifiedMessage | None:
        if name not in self.registry.online and name not in self.registry.workers:
            return None
        self.registry.online.discard(name)
        self.registry.workers.discard(name)
        # A will may be stale or forged; a node that is there answers this.
        self._publish(name, self._signed(name, self.registry.members[name].session, Nudge(0)))
        return VerifiedMessage(name, frames.Gone())

    def _receive(self, name: str, event: Received, wanted: Wanted, now_s: float) -> VerifiedMessage | None:
        if name not in WORKERS:
            self.traffic.count_up(event.topic, len(event.payload))
        frame, member = frames.parse(event.payload), self.registry.members.get(name)
        context = frames.context(event.topic, self.epoch)
        if isinstance(frame, frames.Signed) and isinstance(frame.message, Status):
            try:
                frame.verify(frame.message.verifying_key, context)
            except Refusal:
                self._publish(name, self.announcer.frame)  # it may be following an earlier epoch
                raise
            return self._admit(name, frame.message, now_s)
        if isinstance(frame, frames.Gone):
            return self.lose(name)
        if member is None:
            raise Refusal("no device of that name has joined")
        if name in self.registry.revoked():
            raise Refusal("it is revoked")
        return take_frame(name, frame, member.verifying_key, context, self.transfers, wanted, now_s)

    def _admit(self, name: str, status: Status, now_s: float) -> VerifiedMessage | None:
        try:
            connections = self.registry.admit(name, status)
        except JoinRefused as refusal:
            self._publish(name, self._signed(name, status.session, refusal.answer))
            raise
        if connections is None:
            return None
        if status.card:
            self.cards.setdefault(status.verifying_key, status.card)  # the first was checked
        if connections:
            self.transfers.resume(name, now_s)
        if connections and name not in WORKERS:
            calls = (self.topics.roll_call,) if self.identity.card else ()
            self.traffic.count_connection(self.topics.member_address(name, status.verifying_key, *calls))
            self.traffic.count_down(self.topics.announcement, len(self.announcer.frame))
        if not status.asked:
            self._publish(name, self._signed(name, status.session, Welcome(status.counter)))
        return VerifiedMessage(name, status, reconnected=connections > 0)

    def _signed(
        self, name: str, session: bytes, message: Message, parts: Sequence[frames.Part] = ()
    ) -> bytes:
        context = frames.context(self.topics.down(name), self.epoch, session)
        return frames.signed_frame(self.identity.keys, context, message, parts)

    def _publish(self, name: str, frame: bytes, *, budgeted: bool = False) -> None:
        topic = self.topics.down(name)
        if budgeted and (left_bytes := self.left_bytes.get(name, math.inf)) < math.inf:
            if (cost := exchange_bytes(topic, len(frame))) > left_bytes:
                return
            self.left_bytes[name] -= cost
        if name not in WORKERS:
            self.traffic.count_down(topic, len(frame))
        self._outbox.append(Publish(topic, frame))
