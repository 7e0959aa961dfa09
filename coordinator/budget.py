"""Byte budgets: how much each device may still move in this round and in these 24 hours.

Bytes are debited, and for a day's budget stored, before they can be spent. What a device might have sent
stays debited unless its answer shows otherwise.
"""

import math
from collections import Counter

import msgspec

from ..experiment import RunFolder
from ..experiment.task.settings.task_settings import CompressionSettings
from ..federated.assets import Assets
from ..foundation import FedlingError, StoredFormat

HOUR_S = 3600
_HOURS_KEPT = 25  # so that any 24 hours lie within them


class BytesSpent(msgspec.Struct):
    """The `budget` file: what each device has moved in the last day."""

    clock_s: float = 0.0  # stands still while no coordinator runs
    hours: dict[int, dict[str, int]] = {}  # by hour and device


_ACCOUNTS = StoredFormat("budget", 1, BytesSpent)


class ByteBudget:
    """Each device's account against the limits for a round and for a day."""

    def __init__(self, limits: CompressionSettings, assets: Assets, folder: RunFolder | None) -> None:
        self._round_bytes = limits.round_budget_bytes or math.inf
        self._day_bytes = limits.day_budget_bytes or math.inf
        self._file, self.is_unsaved = folder and folder.path / "budget", False
        self._accounts = _ACCOUNTS.read(self._file) if self._file and self._file.exists() else BytesSpent()
        self._offset_s: float | None = None
        self._turn: object = None
        self._in_turn = Counter[str]()
        self._usual: dict[str, float] = {}  # what each device's last round cost
        # A blank device's first round: the assets, running statistics both ways, and headers.
        assets_bytes = int(1.06 * sum(map(len, assets.blobs)))
        self._first_bytes = assets_bytes + 9 * assets.basis.layout.state_size + 1900
        if self.most_bytes < self._first_bytes:
            raise FedlingError(
                f"A budget of {self.most_bytes} bytes cannot hold a device's first download of this task. "
                f"Raise the budgets in [compression] to {self._first_bytes} or more."
            )

    @property
    def most_bytes(self) -> float:
        return min(self._round_bytes, self._day_bytes)

    def begin(self, turn: object) -> None:
        """Exchanges of the same turn, such as an evaluation and the next round, share one round's budget."""
        if turn != self._turn:
            self._usual |= self._in_turn
            self._turn, self._in_turn = turn, Counter()

    def left_bytes(self, name: str, now_s: float) -> float:
        return min(self._round_bytes - self._in_turn[name], self._left_today(name, now_s))

    def able(self, names: set[str], now_s: float) -> set[str]:
        """Those whose day has room for a round like their last."""
        if self._day_bytes == math.inf:
            return names
        needs = (
            (name, 1.25 * max(self._in_turn[name], self._usual.get(name, self._first_bytes)))
            for name in names
        )
        return {name for name, need in needs if self._left_today(name, now_s) >= min(need, self.most_bytes)}

    def lacks_room(self, name: str) -> None:
        """Its need was judged too low, so it waits until its day has room for any round."""
        self._usual[name] = self.most_bytes

    def next_hour_s(self, now_s: float) -> float:
        if self._day_bytes == math.inf:
            return math.inf
        return now_s + HOUR_S - self._clock_s(now_s) % HOUR_S + 1

    def debit(self, name: str, count: int, now_s: float) -> None:
        """A negative count is a refund."""
        self._in_turn[name] += count
        if self._day_bytes == math.inf:
            return
        hours, hour = self._accounts.hours, int(self._clock_s(now_s) // HOUR_S)
        if count < 0:  # to the hour that holds the debit, so that both expire together
            hour = max((held for held, spent in hours.items() if name in spent), default=hour)
        spent = hours.setdefault(hour, {})
        spent[name] = max(spent.get(name, 0) + count, 0)
        self.is_unsaved |= count > 0  # a refund can wait for the next debit

    def save(self) -> None:
        if self._file:
            _ACCOUNTS.write(self._file, self._accounts)
        self.is_unsaved = False

    def _left_today(self, name: str, now_s: float) -> float:
        if self._day_bytes == math.inf:
            return math.inf
        hours, oldest = self._accounts.hours, self._clock_s(now_s) // HOUR_S - _HOURS_KEPT
        for hour in [hour for hour in hours if hour < oldest]:
            del hours[hour]
        return self._day_bytes - sum(spent.get(name, 0) for spent in hours.values())

    def _clock_s(self, now_s: float) -> float:
        if self._offset_s is None:
            self._offset_s = self._accounts.clock_s - now_s
        self._accounts.clock_s = now_s + self._offset_s
        return self._accounts.clock_s
