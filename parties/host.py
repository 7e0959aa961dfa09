"""The host as a state machine: it turns each step of its plan into an exchange that every party answers."""

import logging
import math
import os

from ..coordinator import OnRound
from ..coordinator.client_registry import Revoked
from ..coordinator.endpoint import ServerEndpoint, VerifiedMessage
from ..coordinator.ledger_writer import LedgerWriter
from ..coordinator.replies import receipt_for
from ..experiment import RoundRecord
from ..foundation import FedlingError, Refusal, pack, unpack
from ..ledger.entries import Receipt
from ..protocol import Identity, Traffic, frames
from ..protocol.exchange import Exchange
from ..protocol.keys import seal
from ..protocol.messages import Decline, Invite, Message, Nudge, Reply, Standing, Status
from ..protocol.node import Action, Connected, Disconnected, Done, Event, Job, Received, Timer
from ..protocol.refusal_log import printable
from .checkpoint import read_checkpoint
from .party import Party
from .plan import Meter, run_plan
from .requests import ANSWERS, Answer, Ask, Numbered, Plan, answer_of, seal_context

log = logging.getLogger(__name__)

QUIET_WAIT_S = 3.0
REMIND_S = 20.0  # an exchange nudges ever more rarely, but here the whole run waits for each answer


class Host:
    def __init__(
        self,
        party: Party,
        identity: Identity,
        revoked: Revoked = frozenset,
        on_round: OnRound | None = None,
    ) -> None:
        kept = read_checkpoint(party.folder.path)
        last = kept.rounds[-1] if kept else None
        self._party, self._on_round, self._run = party, on_round, kept.run if kept else os.urandom(8)
        self._meter = Meter(last.bytes, last.elapsed_s) if last else Meter(Traffic(), 0.0)
        self._endpoint = ServerEndpoint(identity, revoked, self._run, self._meter.traffic, len(party.others))
        self._ledger = LedgerWriter.without_rollback(party.folder, kept.round if kept else 0)
        self._ledger.sign_as(identity, self._endpoint.cards)
        self._receipts: dict[str, Receipt] = {}  # of each party's latest answer
        self._entered_at = 0  # the request before the last entry. The next one carries the head
        self._plan: Plan[None] | None = None
        self._attempt, self._requests_made, self._exchanges, self._pieces = b"", 0, 0, 0
        self._unanswered: dict[str, bytes] = {}  # each party's request
        self._sealed: dict[str, bytes] = {}
        self._answers: dict[str, Answer | None] = {}
        self._exchange: Exchange | None = None
        self._began_s: float | None = None
        self._say_waiting_at_s = self._remind_at_s = math.inf
        self._started = False
        self._jobs: list[Action] = []
        self.address = self._endpoint.address
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        waiting_s = self._exchange.wake_at_s if self._exchange else self._say_waiting_at_s
        return min(self._endpoint.wake_at_s, self._remind_at_s, waiting_s)

    def stop(self) -> None:
        """A step in hand is left to finish."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        endpoint = self._endpoint
        match event:
            case Connected():
                endpoint.announce(now_s)
                if not self._started:
                    self._started = True
                    self._advance(now_s)
            case Disconnected():
                endpoint.announcer.disconnected()
            case Received():
                if (incoming := endpoint.receive(event, self._wanted, now_s)) and self._exchange:
                    self._hear(incoming, self._exchange, now_s)
            case Timer():
                self._tick(now_s)
            case Done(None):
                endpoint.announce(now_s, finished=True)
                self.finished = True
            case Done(requests):
                self._unanswered, self._say_waiting_at_s = requests, now_s + QUIET_WAIT_S
                self._remind_at_s = now_s + REMIND_S
        if self._exchange and now_s >= self._exchange.closes_at_s:
            for name in self._exchange.awaited:
                endpoint.lose(name)
            self._exchange, self._say_waiting_at_s = None, now_s + QUIET_WAIT_S
            if not self._unanswered:
                self._advance(now_s)
        if self._unanswered and not self._exchange:
            self._open(now_s)
        jobs, self._jobs = self._jobs, []
        return [*endpoint.take_outbox(), *jobs]

    def _advance(self, now_s: float) -> None:
        if self._began_s is not None:
            self._meter.elapsed_s = now_s - self._began_s
        answers, self._answers, self._say_waiting_at_s = self._answers, {}, math.inf
        self._jobs.append(Job(lambda: self._next_requests(answers)))

    def _next_requests(self, answers: dict[str, Answer | None]) -> dict[str, bytes] | None:
        """The plan's next step, or None at its end."""
        given = {name: answer for name, answer in answers.items() if answer is not None}
        if restarted := sorted(answers.keys() - given.keys()):
            log.warning(
                "%s started anew. Going back to the last finished round.", ", ".join(map(repr, restarted))
            )
        ask: Ask
        if restarted or self._plan is None:
            self._plan = run_plan(self._party, self._run, self._meter, self._enter)
            self._attempt, self._requests_made, ask = os.urandom(8), 0, next(self._plan)
        else:
            try:
                ask = self._plan.send(given)
            except StopIteration:
                return None
        self._requests_made, self._pieces = self._requests_made + 1, ask.pieces
        return {
            name: pack(Numbered(self._attempt, self._requests_made, r)) for name, r in ask.requests.items()
        }

    def _enter(self, record: RoundRecord) -> bool | None:
        """Put a finished round in the ledger, with the answers by which the parties saved it."""
        kept = read_checkpoint(self._party.folder.path)
        assert kept
        model = self._party.model_hash(kept.rounds[-1])
        self._ledger.enter(self._run, record.round, [model], self._receipts.values())
        self._entered_at = self._requests_made
        return self._on_round and self._on_round(record)

    def _open(self, now_s: float) -> None:
        """A party that was asked before gives its answer again, so a step may take several exchanges."""
        registry = self._endpoint.registry
        if revoked := sorted(self._unanswered.keys() & registry.revoked()):
            raise FedlingError(f"{revoked[0]!r} is revoked, and the run needs it. Finished rounds are kept.")
        if missing := sorted(self._unanswered.keys() - registry.online):
            if now_s >= self._say_waiting_at_s:
                log.info("Waiting for %s.", ", ".join(map(repr, missing)))
                self._say_waiting_at_s = math.inf
            return
        if self._began_s is None:
            self._began_s = now_s - self._meter.elapsed_s
        self._exchanges, self._sealed = self._exchanges + 1, {}
        self._exchange = Exchange(self._exchanges, list(self._unanswered), now_s, math.inf)
        for name in self._exchange.invited:
            self._invite(name, self._exchange, now_s)

    def _invite(self, name: str, exchange: Exchange, now_s: float) -> None:
        endpoint = self._endpoint
        if not exchange.invite(name, now_s):
            return
        # Sealing is random, and chunks that are already there must stay valid.
        if name not in self._sealed:
            context = seal_context(endpoint.topics.down(name), self._run, exchange.number)
            try:
                self._sealed[name] = seal(
                    self._unanswered[name], endpoint.registry.members[name].sealing_key, context
                )
            except Refusal:
                raise FedlingError(
                    f"{name!r} is a device, not a party. Start it with `fedling peer`."
                ) from None
        head = self._ledger.head if self._requests_made <= self._entered_at + 1 else None
        endpoint.send(name, Invite(exchange.number, 0, b"", b"", 0, b"", head=head), [self._sealed[name]])

    def _tick(self, now_s: float) -> None:
        endpoint, exchange = self._endpoint, self._exchange
        endpoint.tick(now_s)
        due = set()
        if exchange:
            for name in (due := set(exchange.due_nudges(now_s))):
                exchange.nudged(name, now_s)
        if now_s >= self._remind_at_s:
            due |= self._unanswered.keys() & endpoint.registry.members.keys()
            self._remind_at_s = now_s + REMIND_S if self._unanswered else math.inf
        for name in sorted(due):
            if not endpoint.transfers.receiving(name):
                endpoint.send(name, Nudge(exchange.number if exchange else 0))

    def _wanted(self, name: str, message: Message) -> int | None:
        exchange = self._exchange
        is_awaited = exchange and name in exchange.awaited and message == Reply(exchange.number)
        return frames.MAX_MESSAGE_BYTES if is_awaited else None

    def _hear(self, incoming: VerifiedMessage, exchange: Exchange, now_s: float) -> None:
        name, endpoint = incoming.name, self._endpoint
        if name not in exchange.awaited:
            return
        exchange.heard(name)
        match incoming.message:
            case frames.Gone():
                exchange.left(name, now_s)
            case Status(standing=Standing(exchange=exchange.number, answered=answered)):
                if answered and not endpoint.transfers.receiving(name):
                    endpoint.send(name, Nudge(exchange.number, repeat=True))
            case Status() as status if status.asked or incoming.reconnected:
                endpoint.transfers.stop_receiving(name, now_s)
                self._invite(name, exchange, now_s)
            case Decline(exchange.number, reason):
                raise FedlingError(f"{name!r} cannot go on. {printable(reason)}")
            case Reply(exchange.number):
                self._answers[name] = self._unsealed(incoming, exchange.number)
                self._receipts[name] = receipt_for(incoming, endpoint.epoch, exchange.number)
                del self._unanswered[name]
                endpoint.transfers.stop_offering(name)
                exchange.answer(name)

    def _unsealed(self, incoming: VerifiedMessage, exchange: int) -> Answer | None:
        endpoint = self._endpoint
        context = frames.seal_context(endpoint.topics.up(incoming.name), endpoint.epoch, exchange)
        with answer_of(incoming.name):
            answer = unpack(ANSWERS, endpoint.identity.keys.unseal(b"".join(incoming.parts), context))
            if answer is not None and len(answer) != self._pieces:
                raise Refusal(f"it has {len(answer)} pieces, not {self._pieces}")
        return answer
