"""A node's side of belonging to a run: following announcements, sending statuses, verifying and signing."""

import logging
import math
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..foundation import FedlingError, Refusal
from . import frames
from .identity import COORDINATOR, Identity
from .leader_tracker import LeaderTracker
from .messages import MAX_HARDWARE_CHARACTERS, Announce, Dismiss, Message, Rejoin, Standing, Status, Welcome
from .node import Connected, Event, Publish, Received, Timer
from .refusal_log import RefusalLog, printable
from .transfers import Delivery, Transfers

FIRST_RETRY_S = 2.0
HEARTBEAT_S = 900.0
LEADER = "coordinator"  # its name in `transfers`


@dataclass(frozen=True)
class RunEnded:
    """Notice that the run finished, or that its coordinator started anew. Work in hand is void."""

    finished: bool  # and this node took part


class Membership:
    """A device's or worker's session with its coordinator: it joins, sends heartbeats and verifies."""

    def __init__(
        self,
        identity: Identity,
        standing: Callable[[], Standing],
        rng: random.Random,
        log: logging.Logger,
        hardware: str = "",
    ) -> None:
        self.transfers, self.refusals = Transfers(), RefusalLog(log)
        self.outbox: list[Publish] = []
        self._identity, self._standing, self._rng, self._log = identity, standing, rng, log
        self._topics, self._hardware = identity.broker.topics, hardware[:MAX_HARDWARE_CHARACTERS]
        self.up, self._down = self._topics.up(identity.name), self._topics.down(identity.name)
        self._leader_tracker = LeaderTracker()
        self.epoch = self._session = b""
        self._counter = self._connections = self._greeted_after = 0
        self._status_at_s, self._retry_s = math.inf, FIRST_RETRY_S

    @property
    def leader(self) -> Announce | None:
        return self._leader_tracker.leader

    @property
    def wake_at_s(self) -> float:
        return min(self._status_at_s, self._leader_tracker.switch_at_s, self.transfers.wake_at_s)

    def handle(self, event: Event, now_s: float) -> RunEnded | frames.Signed | Delivery | None:
        """Returns a verified message of the coordinator, or one whose last chunk has now come."""
        match event:
            case Connected():
                self._connections += 1
                self.greet(now_s)
                self.transfers.resume(LEADER, now_s)
            case Received():
                try:
                    return self._receive(event, now_s)
                except Refusal as refusal:
                    self.refusals.note(f"a message on {event.topic}", refusal, now_s)
            case Timer():
                return self._tick(now_s)
        return None

    def greet(self, now_s: float) -> None:
        """Send statuses until one of them is welcomed."""
        leader = self.leader
        if leader and not leader.finished:
            self._status_at_s = now_s + self._rng.uniform(0, leader.spread_ms / 1000)
            self._retry_s, self._greeted_after = FIRST_RETRY_S, self._counter

    def status(self, *, asked: bool) -> bytes:
        self._counter += 1
        introduction = (
            (None, "") if self._leader_tracker.has_answered else (self._identity.card, self._hardware)
        )
        key = self._identity.keys.verifying_key
        return self.signed(
            Status(
                key, self._session, self._counter, self._connections, self._standing(), asked, *introduction
            )
        )

    def signed(self, message: Message, parts: Sequence[frames.Part] = ()) -> bytes:
        return frames.signed_frame(self._identity.keys, frames.context(self.up, self.epoch), message, parts)

    def take_outbox(self) -> list[Publish]:
        outbox, self.outbox = self.outbox, []
        return outbox

    def _tick(self, now_s: float) -> RunEnded | None:
        self.transfers.tick(now_s)
        if now_s >= self._leader_tracker.switch_at_s:
            self._leader_tracker.switch()
            return self._follow(now_s)
        if now_s >= self._status_at_s:
            self.outbox.append(Publish(self.up, self.status(asked=False)))
            self._status_at_s = now_s + self._retry_s * self._rng.uniform(1, 1.5)
            self._retry_s = min(2 * self._retry_s, HEARTBEAT_S)
        return None

    def _follow(self, now_s: float) -> RunEnded | None:
        leader, ended = self.leader, None
        assert leader
        if leader.epoch != self.epoch or leader.finished:
            ended = RunEnded(leader.epoch == self.epoch and self._leader_tracker.has_answered)
            self._status_at_s = math.inf
            self.transfers.clear()
        if leader.epoch != self.epoch:
            # A new session makes every message of an earlier one useless to whoever recorded it.
            self.epoch, self._session = leader.epoch, os.urandom(8)
        self.greet(now_s)
        return ended

    def _receive(self, event: Received, now_s: float) -> RunEnded | frames.Signed | Delivery | None:
        leader = self.leader
        if event.topic == self._topics.announcement and event.payload:
            return self._hear_announcement(event.payload, now_s)
        if event.topic != self._down or leader is None:
            return None
        match frame := frames.parse(event.payload):
            case frames.Signed(Announce()):
                return self._hear_announcement(event.payload, now_s)
            case frames.Signed():
                frame.verify(leader.verifying_key, frames.context(self._down, self.epoch, self._session))
                return self._hear_leader(frame, leader, now_s)
            case frames.Chunk():
                return self.transfers.add(LEADER, frame, now_s)
            case frames.Want():
                self.transfers.serve(LEADER, frame)
        return None

    def _hear_announcement(self, frame: bytes, now_s: float) -> RunEnded | None:
        if frame[0] != frames.VERSION:
            self.outbox.append(Publish(self.up, frames.GONE))  # so that the other end can name both too
        announce = frames.parse_announcement(self._topics.announcement, frame)
        self._identity.check(COORDINATOR, announce.verifying_key, announce.card)
        was_on_probation = self._leader_tracker.switch_at_s < math.inf
        if self._leader_tracker.hear(announce, now_s):
            return self._follow(now_s)
        if was_on_probation:
            return None
        self.outbox.append(Publish(self.up, self.status(asked=False)))
        raise Refusal("it is another coordinator's, which is followed only if this one stays silent")

    def _hear_leader(self, signed: frames.Signed, leader: Announce, now_s: float) -> frames.Signed | None:
        if isinstance(signed.message, Dismiss):
            raise FedlingError(
                f"The coordinator turned this device away: {printable(signed.message.reason)}."
            )
        if isinstance(signed.message, Rejoin):
            self._session = os.urandom(8)
            self.greet(now_s)
            return None
        if not self._leader_tracker.has_answered:
            self._log.info("Joined run %s as %r.", leader.run.hex(), self._identity.name)
            self._leader_tracker.answered()
        if isinstance(signed.message, Welcome) and signed.message.counter > self._greeted_after:
            self._leader_tracker.answered()
            self._status_at_s, self._retry_s = now_s + HEARTBEAT_S * self._rng.uniform(1, 1.5), FIRST_RETRY_S
        return None if isinstance(signed.message, Welcome) else signed
