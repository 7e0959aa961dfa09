"""Asking a fleet who is there, with or without a coordinator: the operator's half and the device's."""

import logging
import math
import os
import random
from collections import deque
from collections.abc import Callable, Container

from ..foundation import Refusal
from . import frames
from .identity import OPERATOR, Identity
from .messages import Report, RollCall
from .node import Action, Address, Connected, Event, Publish, Received, Timer
from .refusal_log import RefusalLog
from .topics import any_sender

log = logging.getLogger(__name__)

REPORTS_A_SECOND = 1000


class Caller:
    """The operator's node. It ends when all `expected` report, or `wait_s` after the last came or was due."""

    def __init__(
        self, identity: Identity, expected: set[str], revoked: Container[str], wait_s: float
    ) -> None:
        self._identity, self._topics, self._revoked = identity, identity.broker.topics, revoked
        self._missing, self._wait_s, self._nonce = set(expected), wait_s, os.urandom(8)
        self._spread_ms = min(1000 * len(expected) // REPORTS_A_SECOND, 600_000)
        self._refusals = RefusalLog(log)
        self.reports: dict[str, Report] = {}
        self.address = Address(f"caller{self._nonce.hex()}", (any_sender(self._topics.report("_")),))
        self.wake_at_s, self.finished = math.inf, False

    def stop(self) -> None:
        """It has no jobs."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        match event:
            case Connected():
                identity, topic = self._identity, self._topics.roll_call
                assert identity.card
                self.wake_at_s = min(self.wake_at_s, now_s + self._spread_ms / 1000 + self._wait_s)
                call = RollCall(identity.keys.verifying_key, identity.card, self._nonce, self._spread_ms)
                return [Publish(topic, frames.signed_frame(identity.keys, frames.context(topic), call))]
            case Received(topic, payload) if name := self._topics.sender(topic, self._topics.report):
                try:
                    self._take(name, topic, payload, now_s)
                except Refusal as refusal:
                    self._refusals.note(f"a report of {name!r}", refusal, now_s)
            case Timer():
                self.finished = True
        return []

    def _take(self, name: str, topic: str, payload: bytes, now_s: float) -> None:
        signed = frames.parse(payload)
        if name in self._revoked or not (
            isinstance(signed, frames.Signed) and isinstance(signed.message, Report)
        ):
            return
        try:
            signed.verify(signed.message.verifying_key, frames.context(topic, self._nonce))
        except Refusal:
            return  # most likely a late answer to an earlier call
        self._identity.check(name, signed.message.verifying_key, signed.message.card)
        if name not in self.reports:  # a busy fleet is heard out
            self.wake_at_s = max(self.wake_at_s, now_s + self._wait_s)
        self.reports[name] = signed.message
        self._missing.discard(name)
        if not self._missing:  # a moment more, for devices that another copy of the fleet enrolled
            self.wake_at_s = min(self.wake_at_s, now_s + 0.3)


class Respondent:
    """A device's half of a roll call: it checks the call, and reports after a random delay."""

    def __init__(self, identity: Identity, report: Callable[[], Report], rng: random.Random) -> None:
        self._identity, self._report, self._rng = identity, report, rng
        self._nonces = deque[bytes](maxlen=16)
        self.wake_at_s = math.inf

    def hear(self, event: Received, now_s: float) -> None:
        signed = frames.parse(event.payload)
        if not isinstance(signed, frames.Signed) or not isinstance(call := signed.message, RollCall):
            raise Refusal("it is no roll call")
        signed.verify(call.verifying_key, frames.context(event.topic))
        self._identity.check(OPERATOR, call.verifying_key, call.card)
        if call.nonce not in self._nonces:
            self._nonces.append(call.nonce)
            self.wake_at_s = now_s + self._rng.uniform(0, call.spread_ms / 1000)

    def due(self, now_s: float) -> list[Publish]:
        if now_s < self.wake_at_s:
            return []
        self.wake_at_s, topic = math.inf, self._identity.broker.topics.report(self._identity.name)
        context = frames.context(topic, self._nonces[-1])
        return [Publish(topic, frames.signed_frame(self._identity.keys, context, self._report()))]
