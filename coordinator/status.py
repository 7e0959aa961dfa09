"""What an operator sees of a coordinator. The coordinator only counts; another thread does the looking.

That thread takes no lock. It reads single values, or copies a collection in one step, so what it sees may be
a message out of date but never stalls a round.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ..experiment.live import MAX_DEVICE_ROWS, DeviceRow, Live, Progress
from ..protocol import Traffic
from ..protocol.identity import WORKERS
from ..protocol.messages import Decline, Status
from ..protocol.node import Publish, Received
from .endpoint import Heard, Switchboard
from .exchange import Attempt
from .training import Training
from .transport import Call

# The call that waits for devices, if any, and the attempts that are open.
Doing = Callable[[], tuple[Call | None, Sequence[Attempt]]]


@dataclass(slots=True)
class _Seen:
    hardware: str = ""
    paused: bool = False
    traffic: Traffic = field(default_factory=Traffic)


class Watch:
    _training: Training

    def __init__(self) -> None:
        self.staying = False
        self.trouble: tuple[int, str] = (0, "")  # a round, and why it was last tried again
        self._seen: dict[str, _Seen] = {}
        self._by_topic: dict[str, _Seen] = {}
        self._revoked: Iterable[str] = ()
        self._ask_at_s = -math.inf
        self._board: Switchboard | None = None
        self._doing: Doing = lambda: (None, ())

    def begin(self, training: Training, before: Iterable[DeviceRow]) -> None:
        """`before` is what an earlier process saw in the same folder."""
        self._training = training
        self._seen = {
            row.name: _Seen(row.hardware, traffic=Traffic(row.up_bytes, row.down_bytes or 0))
            for row in before
            if row.up_bytes is not None and training.checkpoint.round
        }

    @property
    def _private(self) -> bool:
        """Even a device's bytes would tell in how many rounds it was drawn."""
        return self._training.task.privacy.hides_participants

    def follow(self, board: Switchboard, doing: Doing) -> None:
        self._board, self._doing, self._ask_at_s = board, doing, -math.inf

    def received(self, event: Received, heard: Heard | None) -> None:
        """Only a verified message opens an account, so strangers cannot fill the memory."""
        if (seen := self._by_topic.get(event.topic)) is None:
            if heard is None or heard.name in WORKERS or self._board is None:
                return
            seen = self._seen.setdefault(heard.name, _Seen())
            self._by_topic[event.topic] = self._by_topic[self._board.topics.down(heard.name)] = seen
        seen.traffic.count_up(event.topic, len(event.payload))
        if heard and isinstance(message := heard.message, Status | Decline):
            seen.paused = message.standing.paused
            seen.hardware = getattr(message, "hardware", "") or seen.hardware

    def sent(self, outbox: Iterable[Publish], now_s: float) -> None:
        if self._board and now_s >= self._ask_at_s:  # the list of revocations is for one thread alone
            self._revoked, self._ask_at_s = self._board.roster.revoked(), now_s + 1
        for publish in outbox:
            if seen := self._by_topic.get(publish.topic):
                seen.traffic.count_down(publish.topic, len(publish.payload))

    def live(self) -> Live:
        training, private, staying = self._training, self._private, self.staying
        board, number, (troubled, why) = self._board, training.checkpoint.round + 1, self.trouble
        secret = training.task.privacy.hides_sample  # and so is anything that measures its size
        progress = self._progress(min(number, training.settings.rounds))
        progress = Progress(progress.round, progress.doing) if secret else progress
        return Live(
            state="staying" if staying else "running",
            rounds=training.settings.rounds,
            progress=None if staying else progress,
            trouble=why if troubled == number and not private else "",
            online=board and len(board.roster.online),
            joined=board and len(self._seen),
            bytes=Traffic(board.traffic.up, board.traffic.down) if board and not secret else None,
            private=private,
        )

    def devices(self) -> list[DeviceRow]:
        if self._private:
            return []
        last_rounds, board = self._training.checkpoint.accepted_rounds, self._board
        if board is None and not self._seen:  # devices are called, not messaged
            rounds = itertools.islice(last_rounds.items(), MAX_DEVICE_ROWS)
            return [DeviceRow(name, last_round=number) for name, number in rounds]
        states = dict.fromkeys(board.roster.online.copy() if board else (), "online")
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

    def _progress(self, number: int) -> Progress:
        waiting, attempts = self._doing()
        if not attempts:
            is_over = self._training.checkpoint.round >= number
            return Progress(
                number, "waiting for devices" if waiting else "finishing" if is_over else "computing"
            )
        call, exchanges = attempts[0].call, [attempt.exchange for attempt in attempts]
        doing = "training" if call.collect.work.makes_update else "asking devices"
        return Progress(
            number,
            "handing out the model" if call.whom.audience.is_delivery else doing,
            invited=sum(len(exchange.invited) for exchange in exchanges),
            accepted=sum(len(exchange.accepted) for exchange in exchanges),
            refused=sum(len(exchange.refused) for exchange in exchanges),
        )
