"""The coordinator as a state machine: for each call of the training it waits, draws and retries."""

import dataclasses
import functools
import logging
import math
from typing import Any

from ..federated import Order
from ..foundation import FedlingError
from ..protocol import Identity, Traffic
from ..protocol.exchange import Exchange
from ..protocol.messages import OUT_OF_TIME, Message
from ..protocol.node import Action, Connected, Disconnected, Done, Event, Job, Received, Timer
from ..quantization import PatchHistory
from .budget import ByteBudget
from .client_registry import ClientRegistry, Revoked, draw
from .delivery import REVISIT_S, Visits
from .endpoint import ServerEndpoint
from .exchange import OpenExchange
from .fedbuff import Buffer
from .quorum import (
    MAX_FAILED_ATTEMPTS,
    MAX_REFUSED_ATTEMPTS,
    commonest,
    lacking,
    share_of,
    shortfall,
    waiting,
)
from .replies import ReplyAccumulator
from .status import StatusCollector
from .training import PILOT_DEVICES, Training
from .transport import Audience, ClientSampler, ExchangeResult, Request, RunCost

log = logging.getLogger(__name__)

SETTLE_S = 1.5  # devices that start together all get into the first draw
MAX_SETTLE_S = 15.0
QUIET_WAIT_S = 3.0
MAX_IDLE_CALLS = 64
MAX_DEADLINE_GROWTH = 16


class Coordinator:
    def __init__(
        self,
        training: Training,
        identity: Identity,
        fleet_size: int | None = None,
        revoked: Revoked = frozenset,
        watch: StatusCollector | None = None,
    ) -> None:
        """`fleet_size` is the number of devices to wait for, where the caller knows it."""
        self._training, self._settings = training, training.settings
        self._fleet_size = fleet_size or self._settings.wait_for_devices
        self._simulated_size = fleet_size
        self._all_come = not (fleet_size and training.task.simulation.is_modelled)  # modelled devices sleep
        self._cohort_size = min(
            self._settings.devices_per_round, fleet_size or self._settings.devices_per_round
        )
        start = training.checkpoint
        expected = max(self._fleet_size or 0, len(start.accepted_rounds), self._settings.devices_per_round)
        self._endpoint = ServerEndpoint(
            identity, revoked, start.run, Traffic(start.bytes.up, start.bytes.down), expected
        )
        training.sign_as(identity, self._endpoint.cards)
        self._history = PatchHistory(training.assets.basis)
        self._budget = ByteBudget.of(training.task.compression, training.assets, training.folder)
        self._buffer = (
            Buffer(min(self._settings.buffer, self._cohort_size)) if self._settings.buffer else None
        )
        self._first_download_bytes, self._elapsed_s = start.first_download_bytes, start.elapsed_s
        self._began_s: float | None = None  # the first exchange of this process
        self._enough_since_s = self._last_join_s = math.inf
        self._call: Request | None = None  # waiting for devices
        self._attempt: OpenExchange | None = None
        self._is_pilot = self._piloted = False
        self._visits = Visits()
        self._moved_on_s = -math.inf
        self._idle_calls = 0
        self._last_refusals: dict[str, str] = {"a device": "none answered"}
        self._exchanges = self._failed_attempts = self._refused_attempts = self._late_attempts = 0
        self._jobs: list[Action] = []
        self._look_at_s = self._say_waiting_at_s = math.inf
        self._started = False
        self.address = self._endpoint.address
        self.finished = False
        self._watch = watch or StatusCollector()
        self._watch.follow(self._endpoint, lambda: (self._call, self._open_attempts()))

    @property
    def wake_at_s(self) -> float:
        waiting_s = min(self._look_at_s, self._say_waiting_at_s)
        buffer_s = self._buffer.wake_at_s if self._buffer else math.inf
        return min(
            self._endpoint.wake_at_s, self._attempt.wake_at_s if self._attempt else waiting_s, buffer_s
        )

    @property
    def round(self) -> int:
        return self._training.checkpoint.round

    def spent(self) -> RunCost:
        traffic = self._endpoint.traffic
        return RunCost(Traffic(traffic.up, traffic.down), self._first_download_bytes, self._elapsed_s)

    def stop(self) -> None:
        """A commit in hand is left to finish."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        match event:
            case Connected():
                self._endpoint.announce(now_s)
                if not self._started:
                    self._started = True
                    self._advance(None)
            case Disconnected():
                self._endpoint.announcer.disconnected()
            case Received():
                self._receive(event, now_s)
            case Timer():
                self._endpoint.tick(now_s)
                for attempt in self._open_attempts():
                    attempt.drop(set(self._endpoint.registry.revoked()), "it is revoked")
                    attempt.tick(now_s)
            case Done(None):
                self._endpoint.announce(now_s, finished=True)
                self.finished = True
            case Done(call):
                self._piloted = False
                self._visits.begin(call)
                self._wait(call, now_s)
        if self._attempt and now_s >= self._attempt.exchange.closes_at_s:
            self._close(self._attempt, now_s)
        if self._buffer:
            self._sweep(self._buffer, now_s)
        if self._call and now_s >= min(self._look_at_s, self._say_waiting_at_s):
            self._open_if_ready(self._call, now_s)
        jobs, self._jobs = self._jobs, []
        outbox = self._endpoint.take_outbox()
        self._watch.sent(outbox, now_s)
        if outbox:
            self._budget.flush()
        return [*outbox, *jobs]

    def _receive(self, event: Received, now_s: float) -> None:
        online = len(self._endpoint.registry.online)
        incoming = self._endpoint.receive(event, self._wanted, now_s)
        self._watch.received(event, incoming)
        if len(self._endpoint.registry.online) > online:
            self._last_join_s = now_s
            if self._call and len(self._endpoint.registry.online) >= self._devices_needed(self._call):
                self._look_at_s = now_s
        if incoming and (attempt := self._attempt_of(incoming.name)):
            attempt.hear(incoming, now_s)

    def _open_attempts(self) -> list[OpenExchange]:
        return list(filter(None, (self._attempt, *(self._buffer.attempts if self._buffer else ()))))

    def _attempt_of(self, name: str) -> OpenExchange | None:
        return (self._buffer and self._buffer.attempt_of.get(name)) or self._attempt

    def _wanted(self, name: str, message: Message) -> int | None:
        attempt = self._attempt_of(name)
        return attempt.wanted(name, message) if attempt else None

    def _advance(self, outcome: ExchangeResult | None) -> None:
        self._call, self._look_at_s, self._say_waiting_at_s = None, math.inf, math.inf
        self._jobs.append(Job(lambda: self._training.advance(outcome)))

    def _wait(self, call: Request, now_s: float) -> None:
        self._call, self._look_at_s = call, now_s
        self._say_waiting_at_s = (
            math.inf if call.whom.audience is Audience.NEWCOMERS else now_s + QUIET_WAIT_S
        )

    def _devices_needed(self, call: Request) -> int:
        if call.whom.audience is Audience.NEWCOMERS:
            return 1
        if call.script or (call.whom.audience is not Audience.DRAW and self._exchanges):
            return 0
        if self._exchanges or self.round or not self._all_come:
            left = len(call.accepted_rounds) - len(call.dropped) if call.dropped else self._cohort_size
            return max(share_of(self._settings.quorum, max(min(self._cohort_size, left), 1)), call.whom.least)
        return max(self._fleet_size or self._settings.devices_per_round, call.whom.least)

    def _settled_at_s(self, now_s: float) -> float:
        self._enough_since_s = min(self._enough_since_s, now_s)
        if self._exchanges or len(self._endpoint.registry.online) >= (self._fleet_size or math.inf):
            return -math.inf
        return min(self._last_join_s + SETTLE_S, self._enough_since_s + MAX_SETTLE_S)

    def _open_if_ready(self, call: Request, now_s: float) -> None:
        registry, needed, whom = self._endpoint.registry, self._devices_needed(call), call.whom
        registry.online -= registry.revoked()
        registry.workers -= registry.revoked()
        online = registry.online - call.dropped if call.dropped else registry.online
        able = self._budget.able(online, now_s)
        absent = whom.must if needed and whom.must not in able else None
        if len(able) < needed or absent:
            if len(online) >= (self._simulated_size or math.inf) and (absent or len(online) < whom.least):
                raise FedlingError(lacking(whom.least, len(online), absent))
            self._look_at_s = self._budget.next_hour_s(now_s)
            if now_s >= self._say_waiting_at_s:
                log.info("%s", waiting(needed, len(online), len(able), absent))
                self._say_waiting_at_s = math.inf
            return
        self._say_waiting_at_s, self._look_at_s = math.inf, self._settled_at_s(now_s)
        if now_s < self._look_at_s:
            return
        self._look_at_s = math.inf
        candidates = set(filter(whom.among, able)) if whom.among else able
        if call.is_census:
            self._advance(ExchangeResult(self.spent(), online=frozenset(candidates)))
        elif self._buffer and call.collect.work.makes_update:
            self._top_up(self._buffer, call, candidates, now_s)
        elif cohort := self._cohort(call, candidates, now_s):
            self._open(call, cohort, len(candidates), now_s)
        else:
            self._go_without(call.whom, now_s)

    def _go_without(self, whom: ClientSampler, now_s: float) -> None:
        """Nobody suits the call. Only newcomers and a run's first draw are waited for."""
        if whom.audience is not Audience.NEWCOMERS and (
            whom.audience is not Audience.DRAW or self._exchanges
        ):
            self._idle_calls += 1
            if self._idle_calls > MAX_IDLE_CALLS:  # nobody suits any call, so there is no hurry
                self._idle_calls, self._look_at_s = 0, now_s + SETTLE_S
            else:
                self._advance(ExchangeResult(self.spent()))
        elif whom.among and now_s >= self._moved_on_s + SETTLE_S:
            self._moved_on_s = now_s
            self._advance(ExchangeResult(self.spent()))  # to the next cluster
        else:
            self._look_at_s = now_s + (SETTLE_S if whom.among else REVISIT_S)

    def _cohort(self, call: Request, candidates: set[str], now_s: float) -> list[str]:
        whom = call.whom
        if self._buffer and whom.audience is Audience.DRAW and candidates - self._buffer.attempt_of.keys():
            candidates = candidates - self._buffer.attempt_of.keys()
        elif self._buffer:
            self._buffer.sweep(now_s, abandon=True)
        if not whom.audience.is_delivery:
            return draw(candidates, whom.size, self._settings.seed, call.round, self._failed_attempts)
        return self._visits.next_turn(call, candidates, self._endpoint.registry.members, now_s)

    def _open(self, call: Request, cohort: list[str], candidates: int, now_s: float) -> None:
        order, accumulator = self._training.open(call, len(cohort) / candidates)
        self._is_pilot = self._training.needs_pilot(accumulator, len(cohort)) and not self._piloted
        if self._is_pilot:
            cohort = draw(cohort, PILOT_DEVICES, self._settings.seed, self._failed_attempts)
        least = call.script.needed if call.script else 0
        enough = max(share_of(self._settings.wait_for, len(cohort)), least) if order.is_training else None
        self._call, self._attempt = None, self._new_attempt(call, cohort, order, accumulator, now_s, enough)
        by_workers = order.work.makes_update and accumulator.streams
        self._attempt.begin(self._training.task.workers_rule if by_workers else None, now_s)

    def _new_attempt(
        self,
        call: Request,
        cohort: list[str],
        order: Order,
        accumulator: Any,
        now_s: float,
        enough: int | None = None,
    ) -> OpenExchange:
        endpoint = self._endpoint
        self._history.advance(call.collect.model, _Held(endpoint.registry, self._buffer))
        self._exchanges, self._idle_calls = self._exchanges + 1, 0
        self._budget.begin(
            self._exchanges
            if call.whom.audience is not Audience.DRAW
            else (call.round, self._failed_attempts)
        )
        if self._began_s is None:
            self._began_s = now_s - self._elapsed_s
        deadline_s = self._settings.deadline_s * min(2**self._late_attempts, MAX_DEADLINE_GROWTH)
        exchange = Exchange(self._exchanges, cohort, now_s, deadline_s, enough)
        replies = ReplyAccumulator(
            endpoint.identity, endpoint.epoch, exchange.number, order, call.assets.bundle, accumulator
        )
        return OpenExchange(call, exchange, replies, endpoint, self._history, self._budget)

    def _close(self, attempt: OpenExchange, now_s: float) -> None:
        call, exchange, accumulator = attempt.call, attempt.exchange, attempt.replies.accumulator
        self._attempt = None
        attempt.close(now_s, absent=len(exchange.accepted) < exchange.enough)
        self._account(attempt, now_s)
        quorum = share_of(self._settings.quorum, len(exchange.invited))
        if call.whom.audience.is_delivery:
            self._wait(call, now_s)
        elif len(exchange.accepted) < quorum and call.whom.audience is Audience.DRAW:
            self._retry(attempt, quorum, now_s)
        elif self._is_pilot:
            self._piloted = True
            collect = dataclasses.replace(call.collect, state=accumulator.report().state)
            self._wait(dataclasses.replace(call, collect=collect), now_s)
        else:
            self._failed_attempts = self._refused_attempts = 0
            self._late_attempts += (
                bool(call.script) and len(exchange.accepted) < quorum and exchange.timed_out(now_s)
            )
            accepted = dict.fromkeys(exchange.accepted, call.round)
            self._advance(
                ExchangeResult(
                    self.spent(),
                    accumulator if accepted else None,
                    len(exchange.invited),
                    accepted,
                    attempt.refusals,
                    attempt.replies.receipts,
                )
            )

    def _account(self, attempt: OpenExchange, now_s: float) -> None:
        self._first_download_bytes += attempt.first_download_bytes
        attempt.first_download_bytes, self._elapsed_s = 0, now_s - (self._began_s or 0)

    def _retry(self, attempt: OpenExchange, quorum: int, now_s: float) -> None:
        exchange = attempt.exchange
        self._wait(attempt.call, now_s)
        self._failed_attempts += 1
        self._late_attempts += exchange.timed_out(now_s)
        # A device that has paused or ran out of time is no reason to stop.
        unable = {
            name for name, why in exchange.refused.items() if why != OUT_OF_TIME
        } & self._endpoint.registry.online
        self._refused_attempts += len(exchange.invited) - len(unable) < quorum
        why = shortfall(attempt.call.round, self._settings.quorum, len(exchange.invited), attempt.refusals)
        if self._refused_attempts == MAX_REFUSED_ATTEMPTS or self._failed_attempts == MAX_FAILED_ATTEMPTS:
            raise FedlingError(f"{why} Finished rounds are kept.")
        self._watch.trouble = attempt.call.round, why
        log.warning("%s Trying again.", why)

    def _sweep(self, buffer: Buffer, now_s: float) -> None:
        at_work = len(buffer.attempt_of)
        for attempt in buffer.sweep(now_s):
            self._account(attempt, now_s)
            self._late_attempts += attempt.exchange.timed_out(now_s) and not attempt.exchange.accepted
            self._last_refusals = attempt.refusals or self._last_refusals
        if self._call and len(buffer.attempt_of) < at_work:
            self._look_at_s = now_s

    def _top_up(self, buffer: Buffer, call: Request, candidates: set[str], now_s: float) -> None:
        """End the round if the buffer is full, and else invite as many as are missing from those at work."""
        order, accumulator = self._training.open(call, min(buffer.size / max(len(candidates), 1), 1))
        if buffer.is_full:
            for attempt in buffer.attempts:
                self._account(attempt, now_s)
            self._refused_attempts, self._elapsed_s = 0, now_s - (self._began_s or 0)
            self._advance(buffer.drain(call.round, accumulator, self.spent()))
            return
        free = candidates - buffer.engaged
        if free and free <= buffer.invited and not buffer.attempts:  # all have had their try at this round
            self._refused_attempts, buffer.invited = self._refused_attempts + 1, set()
            if self._refused_attempts == MAX_REFUSED_ATTEMPTS:
                why = commonest(self._last_refusals)
                raise FedlingError(
                    f"Round {call.round} cannot fill its buffer. {why} Finished rounds are kept."
                )
        missing = self._settings.devices_per_round - len(buffer.attempt_of)
        if cohort := draw(free - buffer.invited, missing, self._settings.seed, call.round, self._exchanges):
            buffer.add(attempt := self._new_attempt(call, cohort, order, buffer.inbox(call.round), now_s))
            attempt.begin(None, now_s)


@dataclasses.dataclass(frozen=True)
class _Held:
    """The models that devices hold, or will once they have answered. It is gathered only if it is asked."""

    registry: ClientRegistry
    buffer: Buffer | None

    @functools.cached_property
    def _digests(self) -> set[bytes]:
        at_work = (
            {attempt.call.collect.model.digest for attempt in self.buffer.attempts} if self.buffer else set()
        )
        return {member.model for member in self.registry.members.values()} | at_work

    def __contains__(self, digest: object) -> bool:
        return digest in self._digests
