"""The device as a state machine: it takes invitations, and keeps its answer until the next."""

import logging
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from ..foundation import Refusal
from ..protocol import Identity, Traffic, frames
from ..protocol.keys import seal
from ..protocol.membership import LEADER, Membership, RunEnded
from ..protocol.messages import (
    MAX_REASON_CHARACTERS,
    Announce,
    Decline,
    Invite,
    Nudge,
    Reply,
    Report,
    Standing,
)
from ..protocol.node import Action, Done, Event, Job, Paused, Publish, Received
from ..protocol.roll_call import Respondent
from ..protocol.traffic import exchange_bytes, room_for_parts
from ..protocol.transfers import Delivery
from .client_update import Declined
from .hardware import describe_hardware, installed_version
from .local_work import StaleBase

log = logging.getLogger(__name__)

# A longer answer may still be on its way up a slow link, so it is repeated only when it is known to be lost.
SHORT_ANSWER_BYTES = 512


class Work(Protocol):
    """What a device does with its invitations. `LocalWork` trains on its data."""

    @property
    def held(self) -> tuple[tuple[bytes, ...], bytes]: ...

    def act_as(self, identity: Identity, /) -> None: ...

    def answer(
        self,
        run: bytes,
        invite: Invite,
        parts: tuple[bytes, ...],
        cancelled: Callable[[], bool],
        max_bytes: float,
        /,
    ) -> bytes | Declined | StaleBase: ...

    def save(self) -> None: ...


@dataclass
class _Assignment:
    invite: Invite
    leader: Announce
    via: tuple[str, bytes] | None
    left_bytes: float
    parts: tuple[bytes, ...] | None = None  # None while they download
    started: bool = False
    answer: bytes | Declined | None = None
    sealed: tuple[bytes, bytes] = (b"", b"")  # the recipient's key, and the answer for it


class Device:
    """A federated client as a state machine: it joins a run, does the work that it is sent, and replies."""

    def __init__(
        self,
        work: Work,
        identity: Identity,
        *,
        once: bool = False,
        rng: random.Random | None = None,
        hardware: str = "",
    ) -> None:
        """With `once`, the device finishes when the run that it joined does."""
        rng = rng or random.Random()
        self._work, self._identity, self._topics, self._once = work, identity, identity.broker.topics, once
        work.act_as(identity)
        self._member = Membership(identity, self._standing, rng, log, hardware or describe_hardware())
        self._respondent = Respondent(identity, self._report, rng)
        self._latest_exchange = 0
        self._assignment: _Assignment | None = None
        self._working_on: _Assignment | None = None
        self._pause: str | None = None
        self._traffic, self._last_error = Traffic(), ""
        self._jobs: list[Action] = []
        calls = (self._topics.roll_call,) if identity.card else ()
        self.address = self._topics.member_address(identity.name, identity.keys.verifying_key, *calls)
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        return min(self._member.wake_at_s, self._respondent.wake_at_s)

    def stop(self) -> None:
        """Give up any work in hand, from any thread."""
        self._assignment = None

    def handle(self, event: Event, now_s: float) -> list[Action]:
        member = self._member
        match member.handle(event, now_s):
            case RunEnded(finished):
                self._assignment, self._latest_exchange = None, 0
                if finished:
                    log.info("The run is finished.")
                    self.finished = self._once
            case frames.Signed() as signed:
                self._obey(signed, now_s)
            case Delivery() as delivery:
                self._downloaded(delivery)
        match event:
            case Received():
                self._note(event, now_s)
            case Paused(reason):
                self._heed_policy(reason, now_s)
            case Done(answer) if answer is not None:
                self._finish_work(answer)
                self._jobs.append(Job(self._work.save))
        self._start_work()
        for _, frame in member.transfers.take_frames():
            self._send(frame, is_answer=frames.is_chunk(frame))
        if member.refusals.latest:
            self._last_error, member.refusals.latest = member.refusals.latest, ""
        outbox, jobs, self._jobs = member.take_outbox() + self._respondent.due(now_s), self._jobs, []
        for publish in outbox:
            self._traffic.count_up(publish.topic, len(publish.payload))
        return [*outbox, *jobs]

    def _note(self, event: Received, now_s: float) -> None:
        self._traffic.count_down(event.topic, len(event.payload))
        if event.topic == self._topics.roll_call and self._identity.card:
            try:
                self._respondent.hear(event, now_s)
            except Refusal as refusal:
                self._member.refusals.note("a roll call", refusal, now_s)

    def _heed_policy(self, reason: str | None, now_s: float) -> None:
        if reason != self._pause:
            log.info(*(("Paused, as %s.", reason) if reason else ("Ready to train again.",)))
        if bool(reason) != bool(self._pause):
            self._member.greet(now_s)
        self._pause = reason
        if reason and self._assignment and self._assignment.answer is None:
            self._member.transfers.stop_receiving(LEADER, now_s)
            self._answer(self._assignment, Declined(f"it paused, as {reason}"))

    def _obey(self, signed: frames.Signed, now_s: float) -> None:
        assignment, leader = self._assignment, self._member.leader
        current = assignment.invite.exchange if assignment else 0
        assert leader
        match signed.message:
            case Invite(exchange) as invite if exchange >= self._latest_exchange and exchange != current:
                allowance = math.inf if invite.allowance_bytes is None else invite.allowance_bytes
                self._assignment = _Assignment(invite, leader, invite.via, allowance)
                self._latest_exchange = exchange
                self._member.transfers.stop_offering(LEADER)
                if self._pause:
                    self._answer(self._assignment, Declined(f"it paused, as {self._pause}"))
                else:
                    self._download(signed, now_s)
            case Invite(exchange) if exchange == current and assignment and assignment.answer is not None:
                self._answer(assignment, assignment.answer)
            case Nudge(exchange, repeat, direct):
                if assignment is None or exchange != current or not self._repeats(assignment, repeat, direct):
                    # Whoever nudges has paid for this, so it is not of the allowance.
                    self._member.outbox.append(Publish(self._member.up, self._member.status(asked=True)))

    def _repeats(self, assignment: _Assignment, asked: bool, direct: bool) -> bool:
        assignment.via, answer = None if direct else assignment.via, assignment.answer
        if answer is None or not (asked or isinstance(answer, Declined) or len(answer) < SHORT_ANSWER_BYTES):
            return False
        self._answer(assignment, answer)
        return True

    def _download(self, signed: frames.Signed, now_s: float) -> None:
        try:
            self._downloaded(self._member.transfers.begin(LEADER, signed, frames.MAX_MESSAGE_BYTES, now_s))
        except Refusal as refusal:
            self._member.refusals.note("an invitation", refusal, now_s)

    def _downloaded(self, delivery: Delivery | None) -> None:
        if delivery and self._assignment and delivery.message == self._assignment.invite:
            self._assignment.parts = delivery.parts

    def _start_work(self) -> None:
        assignment = self._assignment
        if self._working_on or not assignment or assignment.started or assignment.parts is None:
            return
        parts, room = assignment.parts, room_for_parts(self._answer_topic(assignment), assignment.left_bytes)
        assignment.started, assignment.parts, self._working_on = True, (), assignment

        def cancelled() -> bool:
            return self._assignment is not assignment or assignment.answer is not None

        run, invite = assignment.leader.run, assignment.invite
        self._jobs.append(Job(lambda: self._work.answer(run, invite, parts, cancelled, room)))

    def _finish_work(self, answer: bytes | Declined | StaleBase) -> None:
        assignment, self._working_on = self._working_on, None
        if assignment is None or assignment is not self._assignment or assignment.answer is not None:
            return
        if isinstance(answer, StaleBase):
            self._assignment = None
            self._send(self._member.status(asked=True))
            return
        if isinstance(answer, Declined):
            self._last_error = f"Declined round {assignment.invite.round}: {answer.reason}"
        self._answer(assignment, answer)

    def _answer(self, assignment: _Assignment, answer: bytes | Declined) -> None:
        member, exchange, assignment.answer = self._member, assignment.invite.exchange, answer
        if isinstance(answer, Declined):
            frame = member.signed(Decline(exchange, answer.reason[:MAX_REASON_CHARACTERS], self._standing()))
        else:
            key = assignment.via[1] if assignment.via else assignment.leader.sealing_key
            # Sealing is random, and chunks that are already there must stay valid.
            if assignment.sealed[0] != key:
                context = frames.seal_context(member.up, member.epoch, exchange)
                assignment.sealed = key, seal(answer, key, context)
            frame = member.signed(Reply(exchange), member.transfers.offer(LEADER, [assignment.sealed[1]]))
        self._send(frame, is_answer=True)

    def _answer_topic(self, assignment: _Assignment) -> str:
        return self._topics.via(assignment.via[0], self._identity.name) if assignment.via else self._member.up

    def _send(self, frame: bytes, *, is_answer: bool = False) -> None:
        """As part of the exchange in hand, and so only within its allowance."""
        assignment = self._assignment
        topic = self._answer_topic(assignment) if assignment and is_answer else self._member.up
        if assignment:
            if (cost := exchange_bytes(topic, len(frame))) > assignment.left_bytes:
                return
            assignment.left_bytes -= cost
        self._member.outbox.append(Publish(topic, frame))

    def _standing(self) -> Standing:
        exchange, answered = 0, False
        if assignment := self._assignment:
            exchange, answered = assignment.invite.exchange, assignment.answer is not None
        return Standing(*self._work.held, exchange, answered, bool(self._pause))

    @property
    def activity(self) -> str:
        assignment, leader = self._assignment, self._member.leader
        if self._pause:
            return f"paused, as {self._pause}"
        if assignment:
            verb = "working on" if assignment.answer is None else "answered"
            return f"{verb} round {assignment.invite.round}"
        return "waiting for a round" if leader and not leader.finished else "waiting for a run"

    def _report(self) -> Report:
        identity = self._identity
        assert identity.card
        texts = describe_hardware(), installed_version(), self.activity
        return Report(
            identity.keys.verifying_key,
            identity.card,
            *(text[:MAX_REASON_CHARACTERS] for text in texts),
            up_bytes=self._traffic.up,
            down_bytes=self._traffic.down,
            last_error=self._last_error[:MAX_REASON_CHARACTERS],
        )
