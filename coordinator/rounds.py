"""The coordinator as a state machine: it turns each call of the training into an exchange with devices."""

import logging
import math
from collections import Counter
from dataclasses import dataclass

from ..federated import Accumulator, Order
from ..foundation import FedlingError, Refusal
from ..protocol import Keys, Topics, Traffic
from ..protocol.exchange import Exchange
from ..protocol.frames import Gone
from ..protocol.messages import Decline, Invite, Nudge, Reply, Status
from ..protocol.node import Action, Connected, Done, Event, Job, Received, Timer
from ..protocol.refusal_log import printable
from ..quantization import PatchHistory
from .switchboard import Awaited, Heard, Switchboard
from .training import Call, Outcome, Spent, Training

log = logging.getLogger(__name__)

SETTLE_S = 1.5  # devices that start together all get into the first draw
MAX_SETTLE_S = 15.0
QUIET_WAIT_S = 3.0
MAX_SURVEY = 1000  # "everyone" is a sample of this size in a larger fleet
MAX_REFUSED_ATTEMPTS = 5
MAX_DEADLINE_GROWTH = 16


@dataclass(frozen=True)
class _Attempt:
    call: Call
    exchange: Exchange
    order: Order
    accumulator: Accumulator
    quorum: int


class Coordinator:
    def __init__(self, training: Training, keys: Keys, topics: Topics, fleet_size: int | None = None) -> None:
        """`fleet_size` is the number of devices to wait for, where the caller knows it."""
        self._training, self._settings = training, training.settings
        self._fleet_size = fleet_size or self._settings.wait_for_devices
        self._cohort_size = min(self._settings.devices_per_round, fleet_size or math.inf)
        start = training.checkpoint
        expected = max(self._fleet_size or 0, len(start.accepted_rounds))
        self._board = Switchboard(
            keys, topics, start.run, Traffic(start.bytes.up, start.bytes.down), expected
        )
        self._history = PatchHistory(training.assets.space)
        self._first_download_bytes = start.first_download_bytes
        self._elapsed_s = start.elapsed_s
        self._began_s: float | None = None  # the first exchange of this process
        self._enough_since_s = self._last_join_s = math.inf
        self._call: Call | None = None  # waiting for devices
        self._attempt: _Attempt | None = None
        self._exchanges = self._failed_attempts = self._refused_attempts = self._late_attempts = 0
        self._jobs: list[Action] = []
        self._say_waiting_at_s = math.inf
        self._started = False
        self.address = self._board.address
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        return min(
            self._board.wake_at_s,
            self._attempt.exchange.wake_at_s if self._attempt else self._waits_until_s(),
        )

    def spent(self) -> Spent:
        traffic = self._board.traffic
        return Spent(Traffic(traffic.up, traffic.down), self._first_download_bytes, self._elapsed_s)

    def stop(self) -> None:
        """A commit in hand is left to finish."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        match event:
            case Connected():
                self._board.announce(now_s)
                if not self._started:
                    self._started = True
                    self._advance(None)
            case Received():
                self._receive(event, now_s)
            case Timer():
                self._board.tick(now_s)
                self._nudge(now_s)
            case Done(None):
                self._board.announce(now_s, finished=True)
                self.finished = True
            case Done(call):
                self._call, self._say_waiting_at_s = call, now_s + QUIET_WAIT_S
        if self._attempt and now_s >= self._attempt.exchange.closes_at_s:
            self._close(self._attempt, now_s)
        if self._call:
            self._open_if_ready(self._call, now_s)
        jobs, self._jobs = self._jobs, []
        return [*self._board.take_outbox(), *jobs]

    def _advance(self, outcome: Outcome | None) -> None:
        self._jobs.append(Job(lambda: self._training.advance(outcome)))

    def _quorum_of(self, count: float) -> int:
        return math.ceil(round(self._settings.quorum * count, 6))

    def _devices_needed(self) -> int:
        if self._exchanges or self._training.checkpoint.round:
            return self._quorum_of(self._cohort_size)
        return self._fleet_size or self._settings.devices_per_round

    def _waits_until_s(self) -> float:
        online = len(self._board.roster.online)
        if self._call is None or online < self._devices_needed():
            return self._say_waiting_at_s
        if self._exchanges or (self._fleet_size and online >= self._fleet_size):
            return -math.inf
        return min(self._last_join_s + SETTLE_S, self._enough_since_s + MAX_SETTLE_S)

    def _open_if_ready(self, call: Call, now_s: float) -> None:
        roster = self._board.roster
        if len(roster.online) < self._devices_needed():
            if now_s >= self._say_waiting_at_s:
                log.info("Waiting for %d devices; %d online.", self._devices_needed(), len(roster.online))
                self._say_waiting_at_s = math.inf
            return
        self._enough_since_s = min(self._enough_since_s, now_s)
        if now_s < self._waits_until_s():
            return
        size = MAX_SURVEY if call.everyone else self._settings.devices_per_round
        cohort = roster.draw(size, self._settings.seed, call.round, self._failed_attempts)
        order, accumulator = self._training.open(call, len(cohort) / len(roster.online))
        self._history.advance(call.collect.model, {member.model for member in roster.members.values()})
        self._exchanges += 1
        deadline_s = self._settings.deadline_s * min(2**self._late_attempts, MAX_DEADLINE_GROWTH)
        exchange = Exchange(self._exchanges, cohort, now_s, deadline_s)
        self._attempt = _Attempt(call, exchange, order, accumulator, self._quorum_of(len(cohort)))
        self._call, self._say_waiting_at_s = None, math.inf
        if self._began_s is None:
            self._began_s = now_s - self._elapsed_s
        for name in cohort:
            self._invite(self._attempt, name, now_s)

    def _invite(self, attempt: _Attempt, name: str, now_s: float) -> None:
        if not attempt.exchange.invite(name, now_s):
            return
        member, call = self._board.roster.members[name], attempt.call
        base, patch = self._history.patch_from(member.model)
        parts = [patch, *call.assets.missing_from(member.assets)]
        if not member.model:
            self._first_download_bytes += sum(map(len, parts))
        accepted_round = self._training.checkpoint.accepted_rounds.get(name, 0)
        model = call.assets.name_of(call.collect.model)
        invite = Invite(
            attempt.exchange.number, call.round, base, model, accepted_round, attempt.order.to_bytes()
        )
        self._board.send(name, invite, parts)

    def _nudge(self, now_s: float) -> None:
        if self._attempt:
            exchange = self._attempt.exchange
            for name in exchange.due_nudges(now_s):
                if not self._board.transfers.receiving(name):
                    self._board.send(name, Nudge(exchange.number))

    def _receive(self, event: Received, now_s: float) -> None:
        attempt, online = self._attempt, len(self._board.roster.online)
        awaited = attempt and Awaited(
            attempt.exchange, attempt.order.max_result_bytes(attempt.call.assets.bundle)
        )
        heard = self._board.receive(event, awaited, now_s)
        if len(self._board.roster.online) > online:
            self._last_join_s = now_s
        if heard and attempt and heard.name in attempt.exchange.awaited:
            self._hear(attempt, heard, now_s)

    def _hear(self, attempt: _Attempt, heard: Heard, now_s: float) -> None:
        name, exchange = heard.name, attempt.exchange
        exchange.heard(name)
        match heard.message:
            case Gone():
                exchange.left(name, now_s)
            case Status() as status:
                if status.exchange == exchange.number:
                    if heard.reconnected:
                        self._board.send(name, Nudge(exchange.number))
                elif status.asked or heard.reconnected:
                    self._board.transfers.stop_receiving(name, now_s)
                    self._invite(attempt, name, now_s)
            case Reply(number) | Decline(number) if number == exchange.number:
                member, call = self._board.roster.members[name], attempt.call
                member.assets, member.model = call.assets.digests, call.collect.model.digest
                self._board.roster.online.add(name)
                self._board.transfers.stop_offering(name)
                refusal = self._take(attempt, heard)
                if refusal:
                    self._board.refusals.note(f"{name!r} in round {call.round}", refusal, now_s)
                exchange.answer(name, refusal)

    def _take(self, attempt: _Attempt, heard: Heard) -> str | None:
        """Add a device's answer to the sum, or say why not."""
        if isinstance(heard.message, Decline):
            return printable(heard.message.reason) or "it declined"
        assets = attempt.call.assets
        try:
            contribution = attempt.order.decode_result(
                self._board.unseal(heard), assets.bundle, assets.space.layout
            )
            attempt.accumulator.accumulate(heard.name, contribution)
        except Refusal as refusal:
            return str(refusal)
        return None

    def _close(self, attempt: _Attempt, now_s: float) -> None:
        exchange, self._attempt = attempt.exchange, None
        self._board.transfers.clear()
        self._elapsed_s = now_s - (self._began_s or 0)
        for name in exchange.awaited:
            # Not drawn again until it answers, which a device that is merely slow does at once.
            self._board.lose(name)
        refused = exchange.refused | dict.fromkeys(exchange.awaited, "it did not answer in time")
        if len(exchange.accepted) >= attempt.quorum:
            self._failed_attempts = self._refused_attempts = 0
            self._advance(
                Outcome(attempt.accumulator, len(exchange.invited), exchange.accepted, refused, self.spent())
            )
            return
        self._call, self._say_waiting_at_s = attempt.call, now_s + QUIET_WAIT_S
        self._failed_attempts += 1
        self._late_attempts += exchange.timed_out(now_s)
        self._refused_attempts += len(exchange.invited) - len(exchange.refused) < attempt.quorum
        shortfall = (
            f"Round {attempt.call.round} needs {attempt.quorum} of its {len(exchange.invited)} devices "
            f"and got {len(exchange.accepted)}. {_commonest(refused)}"
        )
        if self._refused_attempts == MAX_REFUSED_ATTEMPTS:
            raise FedlingError(f"{shortfall} Finished rounds are kept.")
        log.warning("%s Trying again.", shortfall)


def _commonest(refused: dict[str, str]) -> str:
    reason, count = Counter(refused.values()).most_common(1)[0]
    name = min(name for name, why in refused.items() if why == reason)
    return f"{name!r}{f' and {count - 1} more' if count > 1 else ''}: {reason.rstrip('.')}."
