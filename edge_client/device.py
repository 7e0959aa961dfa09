"""The device as a state machine: it joins a run, takes invitations and keeps its answer until the next."""

import logging
import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass

from ..foundation import FedlingError, Refusal
from ..protocol import Keys, Topics, frames
from ..protocol.identity import seal
from ..protocol.messages import (
    MAX_REASON_CHARACTERS,
    Announce,
    Decline,
    Dismiss,
    Invite,
    Message,
    Nudge,
    Reply,
    Status,
    Welcome,
)
from ..protocol.node import Action, Connected, Done, Event, Job, Publish, Received, Timer
from ..protocol.refusal_log import RefusalLog, printable
from ..protocol.transfers import Delivery, Transfers
from .allegiance import Allegiance
from .local_work import Declined, LocalWork, OutOfStep

log = logging.getLogger(__name__)

FIRST_RETRY_S = 2.0
HEARTBEAT_S = 900.0
_LEADER = "coordinator"


@dataclass
class _Assignment:
    invite: Invite
    leader: Announce
    parts: tuple[bytes, ...] | None = None  # None while they download
    started: bool = False
    answer: bytes | None = None  # the frame


class Device:
    def __init__(
        self,
        work: LocalWork,
        keys: Keys,
        topics: Topics,
        *,
        once: bool = False,
        rng: random.Random | None = None,
    ) -> None:
        """With `once`, the device finishes when the run that it joined does."""
        self._work, self._keys, self._topics, self._once = work, keys, topics, once
        self._up, self._down = topics.up(work.name), topics.down(work.name)
        self._rng = rng or random.Random()
        self._allegiance, self._transfers, self._refusals = Allegiance(), Transfers(), RefusalLog(log)
        self._epoch = self._session = b""
        self._counter = self._connections = self._latest_exchange = 0
        self._status_at_s, self._retry_s = math.inf, FIRST_RETRY_S
        self._assignment: _Assignment | None = None
        self._working_on: _Assignment | None = None
        self._outbox: list[Action] = []
        self.address = topics.device_address(work.name, keys.verifying_key)
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        return min(self._status_at_s, self._allegiance.switch_at_s, self._transfers.wake_at_s)

    def stop(self) -> None:
        """Give up any work in hand, from any thread."""
        self._assignment = None

    def handle(self, event: Event, now_s: float) -> list[Action]:
        match event:
            case Connected():
                self._connections += 1
                self._greet(now_s)
                self._transfers.resume(_LEADER, now_s)
            case Received():
                try:
                    self._receive(event, now_s)
                except Refusal as refusal:
                    self._refusals.note(f"a message on {event.topic}", refusal, now_s)
            case Timer():
                self._tick(now_s)
            case Done(answer) if answer is not None:
                self._finish_work(answer)
                self._outbox.append(Job(self._work.save))
        self._start_work()
        outbox, self._outbox = self._outbox, []
        return outbox + [Publish(self._up, frame) for _, frame in self._transfers.take_frames()]

    def _tick(self, now_s: float) -> None:
        self._transfers.tick(now_s)
        if now_s >= self._allegiance.switch_at_s:
            self._allegiance.switch()
            self._follow(now_s)
        if now_s >= self._status_at_s:
            self._send_status(asked=False)
            self._status_at_s = now_s + self._retry_s * self._rng.uniform(1, 1.5)
            self._retry_s = min(2 * self._retry_s, HEARTBEAT_S)

    def _greet(self, now_s: float) -> None:
        leader = self._allegiance.leader
        if leader and not leader.finished:
            self._status_at_s = now_s + self._rng.uniform(0, leader.spread_ms / 1000)
            self._retry_s = FIRST_RETRY_S

    def _follow(self, now_s: float) -> None:
        leader = self._allegiance.leader
        assert leader
        if leader.epoch != self._epoch or leader.finished:
            self._assignment, self._status_at_s = None, math.inf
            self._transfers.clear()
        if leader.epoch != self._epoch:
            # A new session makes every message of an earlier one useless to whoever recorded it.
            self._epoch, self._session, self._latest_exchange = leader.epoch, os.urandom(8), 0
        elif leader.finished and self._allegiance.has_answered:
            log.info("The run is finished.")
            self.finished = self._once
        self._greet(now_s)

    def _receive(self, event: Received, now_s: float) -> None:
        leader = self._allegiance.leader
        if event.topic == self._topics.announcement and event.payload:
            if self._allegiance.hear(frames.parse_announcement(event.topic, event.payload), now_s):
                self._follow(now_s)
            else:
                self._send_status(asked=False)
                raise Refusal("it is another coordinator's, which is followed only if this one stays silent")
        elif event.topic == self._down and leader:
            match frame := frames.parse(event.payload):
                case frames.Signed():
                    frame.verify(leader.verifying_key, frames.context(self._down, self._epoch, self._session))
                    self._obey(frame, leader, now_s)
                case frames.Chunk():
                    self._downloaded(self._transfers.add(_LEADER, frame, now_s))
                case frames.Want():
                    self._transfers.serve(_LEADER, frame)

    def _obey(self, signed: frames.Signed, leader: Announce, now_s: float) -> None:
        assignment = self._assignment
        current = assignment.invite.exchange if assignment else 0
        if not self._allegiance.has_answered and not isinstance(signed.message, Dismiss):
            log.info("Joined run %s as %r.", leader.run.hex(), self._work.name)
        match signed.message:
            case Welcome():
                self._allegiance.answered()
                self._status_at_s, self._retry_s = (
                    now_s + HEARTBEAT_S * self._rng.uniform(1, 1.5),
                    FIRST_RETRY_S,
                )
            case Dismiss(reason):
                raise FedlingError(f"The coordinator turned this device away: {printable(reason)}.")
            case Invite(exchange) as invite if exchange >= self._latest_exchange and exchange != current:
                self._allegiance.answered()
                self._assignment, self._latest_exchange = _Assignment(invite, leader), exchange
                self._transfers.stop_offering(_LEADER)
                self._downloaded(self._transfers.begin(_LEADER, signed, frames.MAX_MESSAGE_BYTES, now_s))
            case Invite(exchange) | Nudge(exchange) if (
                exchange == current and assignment and assignment.answer
            ):
                self._outbox.append(Publish(self._up, assignment.answer))
            case Nudge():
                self._send_status(asked=True)

    def _downloaded(self, delivery: Delivery | None) -> None:
        if delivery and self._assignment and delivery.message == self._assignment.invite:
            self._assignment.parts = delivery.parts

    def _start_work(self) -> None:
        assignment = self._assignment
        if self._working_on or not assignment or assignment.started or assignment.parts is None:
            return
        leader, invite, parts = assignment.leader, assignment.invite, assignment.parts
        assignment.started, assignment.parts, self._working_on = True, (), assignment

        def answer() -> bytes | Declined | OutOfStep:
            return self._work.answer(leader.run, invite, parts, lambda: self._assignment is not assignment)

        self._outbox.append(Job(answer))

    def _finish_work(self, answer: bytes | Declined | OutOfStep) -> None:
        assignment, self._working_on = self._working_on, None
        if assignment is None or assignment is not self._assignment:
            return
        exchange, leader = assignment.invite.exchange, assignment.leader
        if isinstance(answer, OutOfStep):
            self._assignment = None
            self._send_status(asked=True)
        elif isinstance(answer, Declined):
            assignment.answer = self._send(Decline(exchange, answer.reason[:MAX_REASON_CHARACTERS]))
        else:
            sealed = seal(answer, leader.sealing_key, frames.seal_context(self._up, self._epoch, exchange))
            assignment.answer = self._send(Reply(exchange), self._transfers.offer(_LEADER, [sealed]))

    def _send_status(self, *, asked: bool) -> None:
        self._counter += 1
        exchange = self._assignment.invite.exchange if self._assignment else 0
        key = self._keys.verifying_key
        self._send(
            Status(key, self._session, self._counter, self._connections, *self._work.held, exchange, asked)
        )

    def _send(self, message: Message, parts: Sequence[frames.Part] = ()) -> bytes:
        context = frames.context(self._up, self._epoch, b"" if isinstance(message, Status) else self._session)
        frame = frames.signed_frame(self._keys, context, message, parts)
        self._outbox.append(Publish(self._up, frame))
        return frame
