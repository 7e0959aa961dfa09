"""The coordinator as a state machine: for each call of the training it waits, draws and retries."""

import dataclasses
import logging
import math
from collections import Counter

from ..foundation import FedlingError
from ..protocol import Identity, Traffic
from ..protocol.exchange import Exchange
from ..protocol.node import Action, Connected, Disconnected, Done, Event, Job, Received, Timer
from ..quantization import PatchHistory
from .attempt import Attempt
from .roster import Revoked, draw
from .switchboard import Switchboard
from .tally import Tally
from .training import Audience, Call, Outcome, Spent, Training

log = logging.getLogger(__name__)

SETTLE_S = 1.5  # devices that start together all get into the first draw
MAX_SETTLE_S = 15.0
QUIET_WAIT_S = 3.0
REVISIT_S = 600.0  # between tries at handing the final model to a device that did not take it
MAX_SURVEY = 1000  # of a larger fleet a survey takes a sample, and a delivery goes in turns
MAX_HELD_UPDATES = 64  # a larger cohort is preceded by a pilot, if its aggregator would hold every update
PILOT_DEVICES = 24
MAX_REFUSED_ATTEMPTS = 5
MAX_DEADLINE_GROWTH = 16


class Coordinator:
    def __init__(
        self,
        training: Training,
        identity: Identity,
        fleet_size: int | None = None,
        revoked: Revoked = frozenset,
    ) -> None:
        """`fleet_size` is the number of devices to wait for, where the caller knows it."""
        self._training, self._settings = training, training.settings
        self._fleet_size = fleet_size or self._settings.wait_for_devices
        self._all_come = not (fleet_size and training.is_modelled)  # modelled devices sleep
        self._cohort_size = min(self._settings.devices_per_round, fleet_size or math.inf)
        start = training.checkpoint
        expected = max(self._fleet_size or 0, len(start.accepted_rounds), self._settings.devices_per_round)
        self._board = Switchboard(
            identity, revoked, start.run, Traffic(start.bytes.up, start.bytes.down), expected
        )
        self._history, self._budget = PatchHistory(training.assets.space), training.budget()
        self._first_download_bytes, self._elapsed_s = start.first_download_bytes, start.elapsed_s
        self._began_s: float | None = None  # the first exchange of this process
        self._enough_since_s = self._last_join_s = math.inf
        self._call: Call | None = None  # waiting for devices
        self._attempt: Attempt | None = None
        self._is_pilot = self._piloted = False
        self._visited: set[tuple[str, bytes, int]] = set()  # by the delivery in hand
        self._revisit_at_s = -math.inf
        self._exchanges = self._failed_attempts = self._refused_attempts = self._late_attempts = 0
        self._jobs: list[Action] = []
        self._look_at_s = self._say_waiting_at_s = math.inf
        self._started = False
        self.address = self._board.address
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        waiting_s = min(self._look_at_s, self._say_waiting_at_s)
        return min(self._board.wake_at_s, self._attempt.wake_at_s if self._attempt else waiting_s)

    @property
    def round(self) -> int:
        return self._training.checkpoint.round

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
            case Disconnected():
                self._board.announcer.disconnected()
            case Received():
                self._receive(event, now_s)
            case Timer():
                self._board.tick(now_s)
                if self._attempt:
                    self._attempt.drop(set(self._board.roster.revoked()), "it is revoked")
                    self._attempt.tick(now_s)
            case Done(None):
                self._board.announce(now_s, finished=True)
                self.finished = True
            case Done(call):
                self._piloted, self._visited = False, set()
                self._wait(call, now_s)
        if self._attempt and now_s >= self._attempt.exchange.closes_at_s:
            self._close(self._attempt, now_s)
        if self._call and now_s >= min(self._look_at_s, self._say_waiting_at_s):
            self._open_if_ready(self._call, now_s)
        jobs, self._jobs = self._jobs, []
        outbox = self._board.take_outbox()
        if outbox:
            self._budget.flush()
        return [*outbox, *jobs]

    def _receive(self, event: Received, now_s: float) -> None:
        attempt, online = self._attempt, len(self._board.roster.online)
        heard = self._board.receive(event, attempt.wanted if attempt else lambda _name, _message: None, now_s)
        if len(self._board.roster.online) > online:
            self._last_join_s = now_s
            if self._call and len(self._board.roster.online) >= self._devices_needed(self._call):
                self._look_at_s = now_s
        if heard and attempt:
            attempt.hear(heard, now_s)

    def _advance(self, outcome: Outcome | None) -> None:
        self._jobs.append(Job(lambda: self._training.advance(outcome)))

    def _wait(self, call: Call, now_s: float) -> None:
        self._call, self._look_at_s = call, now_s
        self._say_waiting_at_s = math.inf if call.audience is Audience.NEWCOMERS else now_s + QUIET_WAIT_S

    def _quorum_of(self, count: float) -> int:
        return math.ceil(round(self._settings.quorum * count, 6))

    def _devices_needed(self, call: Call) -> int:
        if call.audience is Audience.NEWCOMERS:
            return 1
        if call.audience is Audience.ALL and self._exchanges:
            return 0
        if self._exchanges or self.round or not self._all_come:
            return self._quorum_of(self._cohort_size)
        return self._fleet_size or self._settings.devices_per_round

    def _settled_at_s(self, now_s: float) -> float:
        self._enough_since_s = min(self._enough_since_s, now_s)
        if self._exchanges or len(self._board.roster.online) >= (self._fleet_size or math.inf):
            return -math.inf
        return min(self._last_join_s + SETTLE_S, self._enough_since_s + MAX_SETTLE_S)

    def _open_if_ready(self, call: Call, now_s: float) -> None:
        roster, needed = self._board.roster, self._devices_needed(call)
        roster.online -= roster.revoked()
        roster.workers -= roster.revoked()
        able = self._budget.able(roster.online, self._training.least_budget_bytes, now_s)
        if len(able) < needed:
            self._look_at_s = self._budget.next_hour_s(now_s)
            if now_s >= self._say_waiting_at_s:
                spent = (
                    f", but {len(roster.online) - len(able)} have spent the day's budget"
                    if able != roster.online
                    else ""
                )
                log.info("Waiting for %d devices; %d online%s.", needed, len(roster.online), spent)
                self._say_waiting_at_s = math.inf
            return
        self._say_waiting_at_s, self._look_at_s = math.inf, self._settled_at_s(now_s)
        if now_s < self._look_at_s:
            return
        self._look_at_s = math.inf
        if call.audience is Audience.NEWCOMERS and now_s >= self._revisit_at_s:
            self._visited, self._revisit_at_s = set(), now_s + REVISIT_S
        if cohort := self._cohort(call, able):
            self._open(call, cohort, now_s)
        elif call.audience is Audience.ALL:
            self._call = None
            self._advance(Outcome(None, 0, [], {}, self.spent()))
        else:
            self._look_at_s = self._revisit_at_s

    def _cohort(self, call: Call, able: set[str]) -> list[str]:
        if not call.audience.is_delivery:
            size = MAX_SURVEY if call.audience is Audience.SURVEY else self._settings.devices_per_round
            return draw(able, size, self._settings.seed, call.round, self._failed_attempts)
        wanted, members = (call.assets.digests, call.collect.model.digest), self._board.roster.members
        lacking = {name for name in able if (members[name].assets, members[name].model) != wanted}
        # A budget's short patch changes what a device holds, and so earns it another turn.
        visits = {(name, members[name].model, members[name].connections) for name in lacking}
        turn = sorted(visits - self._visited)[:MAX_SURVEY]
        self._visited.update(turn)
        return [name for name, *_ in turn]

    def _open(self, call: Call, cohort: list[str], now_s: float) -> None:
        board, training = self._board, self._training
        order, accumulator = training.open(call, len(cohort) / len(board.roster.online))
        self._is_pilot = not accumulator.streams and len(cohort) > MAX_HELD_UPDATES and not self._piloted
        if self._is_pilot:
            cohort = draw(cohort, PILOT_DEVICES, self._settings.seed, self._failed_attempts)
        self._history.advance(call.collect.model, {member.model for member in board.roster.members.values()})
        self._exchanges += 1
        self._budget.begin(
            self._exchanges if call.audience.is_delivery else (call.round, self._failed_attempts)
        )
        deadline_s = self._settings.deadline_s * min(2**self._late_attempts, MAX_DEADLINE_GROWTH)
        exchange = Exchange(self._exchanges, cohort, now_s, deadline_s)
        tally = Tally(board.identity, board.epoch, exchange.number, order, call.assets.bundle, accumulator)
        self._call, self._attempt = None, Attempt(call, exchange, tally, board, self._history, self._budget)
        if self._began_s is None:
            self._began_s = now_s - self._elapsed_s
        self._attempt.begin(training.rule if order.work.makes_update and accumulator.streams else None, now_s)

    def _close(self, attempt: Attempt, now_s: float) -> None:
        call, exchange, accumulator, self._attempt = (
            attempt.call,
            attempt.exchange,
            attempt.tally.accumulator,
            None,
        )
        attempt.close(now_s)
        self._first_download_bytes += attempt.first_download_bytes
        self._elapsed_s = now_s - (self._began_s or 0)
        refused = exchange.refused | dict.fromkeys(exchange.awaited, "it did not answer in time")
        quorum = self._quorum_of(len(exchange.invited))
        if call.audience.is_delivery:
            self._wait(call, now_s)
        elif len(exchange.accepted) < quorum:
            self._retry(attempt, quorum, refused, now_s)
        elif self._is_pilot:
            self._piloted = True
            collect = dataclasses.replace(call.collect, state=accumulator.report().state)
            self._wait(dataclasses.replace(call, collect=collect), now_s)
        else:
            self._failed_attempts = self._refused_attempts = 0
            self._advance(
                Outcome(accumulator, len(exchange.invited), exchange.accepted, refused, self.spent())
            )

    def _retry(self, attempt: Attempt, quorum: int, refused: dict[str, str], now_s: float) -> None:
        exchange = attempt.exchange
        self._wait(attempt.call, now_s)
        self._failed_attempts += 1
        self._late_attempts += exchange.timed_out(now_s)
        # A device that has paused is not drawn again, and is no reason to stop.
        unable = exchange.refused.keys() & self._board.roster.online
        self._refused_attempts += len(exchange.invited) - len(unable) < quorum
        shortfall = (
            f"Round {attempt.call.round} needs {quorum} of its {len(exchange.invited)} devices "
            f"and got {len(exchange.accepted)}. {_commonest(refused)}"
        )
        if self._refused_attempts == MAX_REFUSED_ATTEMPTS:
            raise FedlingError(f"{shortfall} Finished rounds are kept.")
        log.warning("%s Trying again.", shortfall)


def _commonest(refused: dict[str, str]) -> str:
    reason, count = Counter(refused.values()).most_common(1)[0]
    name = min(name for name, why in refused.items() if why == reason)
    return f"{name!r}{f' and {count - 1} more' if count > 1 else ''}: {reason.rstrip('.')}."
