"""Keeping this coordinator's announcement on the broker, and finding out when another leads the fleet."""

import math
import os

from ..foundation import FedlingError, Refusal
from ..protocol import Identity, frames
from ..protocol.identity import COORDINATOR
from ..protocol.messages import Announce
from ..protocol.node import Publish, Received

ECHO_S = 10.0
NEWCOMER_S = 10.0
REANNOUNCE_S = 1.0
STATUSES_A_SECOND = 1000  # when a whole fleet answers an announcement


class Announcer:
    """Publishes the retained message that tells devices which run to join."""

    def __init__(self, identity: Identity, run: bytes) -> None:
        self._identity, self._run, self._topic = identity, run, identity.broker.topics.announcement
        self.epoch = os.urandom(8)
        self.frame = b""
        self._started_s: float | None = None
        self._announced_s = -math.inf
        self._announce_at_s = self._echo_by_s = math.inf
        self._echoed = False

    @property
    def wake_at_s(self) -> float:
        return min(self._announce_at_s, self._echo_by_s)

    def is_due(self, now_s: float) -> bool:
        if now_s >= self._echo_by_s:
            raise FedlingError(
                f"The broker took a message on {self._topic} and did not deliver it. "
                "Check that its access rules allow this topic."
            )
        return now_s >= self._announce_at_s

    def announce(self, devices: int, now_s: float, *, finished: bool = False) -> Publish:
        if self._started_s is None:
            self._started_s = now_s
        if not self._echoed:
            # MQTT 3.1.1 reports success for a publish that the broker discards, so make one round trip.
            self._echo_by_s = now_s + ECHO_S
        keys, card = self._identity.keys, self._identity.card
        uptime_ms = int(1000 * (now_s - self._started_s))
        spread_ms = min(1000 * devices // STATUSES_A_SECOND, 600_000)
        message = Announce(
            self._run, self.epoch, keys.verifying_key, keys.sealing_key, uptime_ms, spread_ms, finished, card
        )
        self.frame = frames.signed_frame(keys, frames.context(self._topic), message)
        self._announced_s, self._announce_at_s = now_s, math.inf
        return Publish(self._topic, self.frame, retain=True)

    def disconnected(self) -> None:
        """No echo can come now."""
        self._announce_at_s = self._echo_by_s = math.inf

    def hear(self, event: Received, now_s: float) -> None:
        """Put ours back when another replaces it, unless we have only just come and the other is older."""
        if self._started_s is None or (event.retained and not self._echoed):
            return  # it may be from a run that died long ago
        if event.payload == self.frame:
            self._echoed, self._echo_by_s = True, math.inf
            return
        due_s = self._announce_at_s
        self._announce_at_s = min(due_s, max(now_s, self._announced_s + REANNOUNCE_S))
        other = frames.parse_announcement(event.topic, event.payload)
        self._identity.check(COORDINATOR, other.verifying_key, other.card)
        if other.epoch == self.epoch and other.verifying_key == self._identity.keys.verifying_key:
            self._announce_at_s = due_s  # an earlier one of ours
        else:
            if not other.finished and now_s - self._started_s < min(NEWCOMER_S, other.uptime_ms / 1000):
                raise FedlingError(
                    f"Another coordinator leads the fleet on {self._topic}. Stop it, or give this run a "
                    "fleet of its own. Without enrolment a prefix does that: mqtt://127.0.0.1:1883/second."
                )
            raise Refusal("it is another coordinator's")
