"""What an operator sees of a coordinator. The coordinator only counts; another thread does the looking.

That thread takes no lock. It reads single values, or copies a collection in one step, so what it sees may be
a message out of date but never stalls a round.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..experiment.live import MAX_DEVICE_ROWS, DeviceRow, LiveStatus, RoundProgress
from ..protocol import Traffic
from ..protocol.identity import WORKERS
from ..protocol.messages import Decline, Status
from ..protocol.node import Publish, Received
from .endpoint import ServerEndpoint, VerifiedMessage
from .exchange import OpenExchange
from .training import Training
from .transport import Request

# The call that waits for devices, if any, and the attempts that are open.
Doing = Callable[[], tuple[Request | None, Sequence[OpenExchange]]]


@dataclass(slots=True)
class _DeviceStats:
    hardware: str = ""
    paused: bool = False
    traffic: Traffic = field(default_factory=Traffic)


class StatusCollector:
    _training: Training

    def __init__(self) -> None:
        self.staying = False
        self.trouble: tuple[int, str] = (0, "")  # a round, and why it was last tried again
        self._seen: dict[str, _DeviceStats] = {}
        self._by_topic: dict[str, _DeviceStats] = {}
        self._revoked: Iterable[str] = ()
        self._ask_at_s = -math.inf
        self._endpoint: ServerEndpoint | None = None
        self._doing: Doing = lambda: (None, ())

    def begin(self, training: Training, before: Iterable[DeviceRow]) -> None:
        """`before` is what an earlier process saw in the same folder."""
        self._training = training
        self._seen = {
            row.name: _DeviceStats(row.hardware, traffic=Traffic(row.up_bytes, row.down_bytes or 0))
            for row in before
            if row.up_bytes is not None and training.checkpoint.round
        }

    @property
    def _private(self) -> bool:
        """Even a device's bytes would tell in how many rounds it was drawn."""
        return self._training.task.privacy.hides_participants

    def follow(self, endpoint: ServerEndpoint, doing: Doing) -> None:
        self._endpoint, self._doing, self._ask_at_s = endpoint, doing, -math.inf

    def received(self, event: Received, incoming: VerifiedMessage | None) -> None:
        """Only a verified message opens an account, so strangers cannot fill the memory."""
        if (seen := self._by_topic.get(event.topic)) is None:
            if incoming is None or incoming.name in WORKERS or self._endpoint is None:
                return
            seen = self._seen.setdefault(incoming.name, _DeviceStats())
            self._by_topic[event.topic] = self._by_topic[self._endpoint.topics.down(incoming.name)] = seen
        seen.traffic.count_up(event.topic, len(event.payload))
        if incoming and isinstance(message := incoming.message, Status | Decline):
            seen.paused = message.standing.paused
            seen.hardware = getattr(message, "hardware", "") or seen.hardware

    def sent(self, outbox: Iterable[Publish], now_s: float) -> None:
        if self._endpoint and now_s >= self._ask_at_s:  # the list of revocations is for one thread alone
            self._revoked, self._ask_at_s = self._endpoint.registry.revoked(), now_s + 1
        for publish in outbox:
            if seen := self._by_topic.get(publish.topic):
                seen.traffic.count_down(publish.topic, len(publish.payload))

    def live(self) -> LiveStatus:
        training, private, staying = self._training, self._private, self.staying
        endpoint, number, (troubled, why) = self._endpoint, training.checkpoint.round + 1, self.trouble
        secret = training.task.privacy.hides_sample  # and so is anything that measures its size
        progress = self._progress(min(number, training.settings.rounds))
        progress = RoundProgress(progress.round, progress.doing) if secret else progress
        return LiveStatus(
            state="staying" if staying else "running",
            rounds=training.settings.rounds,
            progress=None if staying else progress,
            trouble=why if troubled == number and not private else "",
            online=endpoint and len(endpoint.registry.online),
            joined=endpoint and len(self._seen),
            bytes=Traffic(endpoint.traffic.up, endpoint.traffic.down) if endpoint and not secret else None,
            private=private,
        )

    def devices(self) -> list[DeviceRow]:
        if self._private:
            return []
        last_rounds, endpoint = self._training.checkpoint.accepted_rounds, self._endpoint
        if endpoint is None and not self._seen:  # devices are called, not messaged
            rounds = itertools.islice(last_rounds.items(), MAX_DEVICE_ROWS)
            return [DeviceRow(name, last_round=number) for name, number in rounds]
        states = dict.fromkeys(endpoint.registry.online.copy() if endpoint else (), "online")
        for attempt in self._doing()[1]:
            states |= dict.fromkeys(attempt.exchange.awaited.copy(), "working")
        states |= dict.fromkeys(self._revoked, "revoked")
        return [
            DeviceRow(
                name,
                states.get(name) or ("paused" if seen.paused else "offline"),
                seen.hardware,
                seen.traffic.up,
                seen.traffic.down,
                last_rounds.get(name),
            )
            for name, seen in itertools.islice(self._seen.copy().items(), MAX_DEVICE_ROWS)
        ]

    def _progress(self, number: int) -> RoundProgress:
        waiting, attempts = self._doing()
        if not attempts:
            is_over = self._training.checkpoint.round >= number
            return RoundProgress(
                number, "waiting for devices" if waiting else "finishing" if is_over else "computing"
            )
        call, exchanges = attempts[0].call, [attempt.exchange for attempt in attempts]
        doing = "training" if call.collect.work.makes_update else "asking devices"
        return RoundProgress(
            number,
            "handing out the model" if call.whom.audience.is_delivery else doing,
            invited=sum(len(exchange.invited) for exchange in exchanges),
            accepted=sum(len(exchange.accepted) for exchange in exchanges),
            refused=sum(len(exchange.refused) for exchange in exchanges),
        )
