"""The host's node: it leads the run, and turns each step into exchanges until every party has answered."""

import logging
import math
import os
from collections.abc import Mapping, Set

import msgspec

from ..coordinator.client_registry import Revoked
from ..coordinator.endpoint import VerifiedMessage
from ..coordinator.exchange import OpenExchange
from ..coordinator.node import QUIET_WAIT_S, NodeState, ServerNode, Wait
from ..coordinator.replies import receipt_for, unsealed
from ..coordinator.transport import RunCost
from ..experiment import OnRound
from ..federated import Schedule
from ..foundation import FedlingError, Refusal, pack, unpack
from ..ledger.entries import Head, Receipt
from ..ledger.writer import LedgerRound, LedgerWriter
from ..protocol import Identity, frames
from ..protocol.keys import seal
from ..protocol.messages import Decline, Invite, Nudge
from ..protocol.refusal_log import printable
from . import transfer, vertical
from .checkpoint import PartyCheckpoint, PartyRound, read_checkpoint
from .party import Party
from .plan import align, predict
from .requests import ANSWERS, Answer, Finish, Numbered, Open, PartyRequest, Save, answer_of, seal_context
from .results import PartyRecorder, round_record

log = logging.getLogger(__name__)

REMIND_S = 20.0  # a coordinator nudges ever more rarely, but here the whole run waits for each answer


class _PartyRestarted(Exception):
    """Ends the plan, which is then begun again."""


class _SealedExchange(OpenExchange):
    """Sends each party its own sealed request, with no deadline."""

    max_reply_bytes = frames.MAX_MESSAGE_BYTES

    def __init__(self, host: "Host", number: int, requests: Mapping[str, bytes], head: Head | None) -> None:
        super().__init__(host.endpoint, number, list(requests), len(requests), host.now_s, math.inf)
        self.answers: dict[str, Answer | None] = {}
        self.nudged_s: dict[str, float] = {}  # when each party last was
        self._invite = Invite(number, 0, b"", b"", 0, b"", head=head)
        # Sealed once, since sealing is random and chunks that are already there must stay valid.
        self._sealed = {name: self._seal(name, request, host.run) for name, request in requests.items()}

    def _seal(self, name: str, request: bytes, run: bytes) -> bytes:
        context = seal_context(self._endpoint.topics.down(name), run, self._number)
        try:
            return seal(request, self._endpoint.registry.members[name].sealing_key, context)
        except Refusal:
            raise FedlingError(f"{name!r} is a device, not a party. Start it with `fedling peer`.") from None

    def _send_invitation(self, name: str, now_s: float) -> None:
        self._endpoint.send(name, self._invite, [self._sealed[name]])

    def _nudge(self, name: str, now_s: float, *, repeat: bool = False) -> bool:
        self.nudged_s[name] = now_s
        return super()._nudge(name, now_s, repeat=repeat)

    def _take_answer(self, incoming: VerifiedMessage, now_s: float) -> None:
        name, endpoint = incoming.name, self._endpoint
        if isinstance(incoming.message, Decline):
            raise FedlingError(f"{name!r} cannot go on. {printable(incoming.message.reason)}")
        with answer_of(name):
            answer = unsealed(incoming, endpoint.identity, endpoint.epoch, self._number)
            self.answers[name] = unpack(ANSWERS, answer)
        self.result.receipts[name] = receipt_for(incoming, endpoint.epoch, self._number)
        endpoint.transfers.stop_offering(name)
        self._answered(name)


class Host(ServerNode[_SealedExchange]):
    """The party that holds the labels and leads the others."""

    def __init__(
        self, party: Party, identity: Identity, revoked: Revoked = frozenset, on_round: OnRound | None = None
    ) -> None:
        kept = read_checkpoint(party.folder.path)
        last = kept.rounds[-1] if kept else PartyRound()
        self._party, self.run = party, kept.run if kept else os.urandom(8)
        cost = RunCost(last.bytes, 0, last.elapsed_s)
        super().__init__(identity, revoked, self.run, cost, len(party.others))
        ledger = LedgerWriter(party.folder.path, last.round, kept and kept.head)
        self.recorder = PartyRecorder(party, on_round, ledger)
        self._receipts: dict[str, Receipt] = {}  # of each party's latest answer
        self._attempt, self._requests_made, self._remind_at_s = b"", 0, math.inf
        self._entered_at = 0  # the request before the last entry. The next one carries the head

    async def lead(self) -> None:
        while True:
            self._attempt, self._requests_made = os.urandom(8), 0
            try:
                return await self._run_plan()
            except _PartyRestarted as names:
                log.warning("%s started anew. Going back to the last finished round.", names)

    async def _run_plan(self) -> None:
        """It begins at the last checkpoint, so after any party's restart it is simply begun again."""
        party = self._party
        training, kept = party.task.training, read_checkpoint(party.folder.path)
        done, ask = kept.round if kept else 0, self._ask
        await ask(dict.fromkeys(party.others, Open(self.run, done, party.terms, done < training.rounds)))
        if not (kept and done):
            kept = await align(party, ask, self.run)
        progress = kept.rounds[-1]
        noisy = vertical.noisy_labels(party) if progress.decoy and done < training.rounds else party.people.y
        for round in range(done + 1, training.rounds + 1):
            rate = training.learning_rate * Schedule(training.schedule).factor(round, training.rounds)
            if party.is_vertical:
                await vertical.train_round(party, ask, kept, progress, rate, noisy)
            else:
                await transfer.train_round(party, ask, kept, progress, rate)
            progress.round, progress.bytes, progress.elapsed_s = round, self.cost.bytes, self.cost.elapsed_s
            await ask(dict.fromkeys(party.others, Save(progress.bytes, progress.elapsed_s)))
            kept = self._finish_round(msgspec.structs.replace(kept, rounds=(progress,)))
            if self.recorder.report():
                break
        if party.newcomers:
            await predict(party, ask, progress)
        progress.bytes, progress.elapsed_s = self.cost.bytes, self.cost.elapsed_s
        await ask(dict.fromkeys(party.others, Finish(progress.bytes, progress.elapsed_s)))
        msgspec.structs.replace(kept, rounds=(progress,)).write(party.folder.path)

    async def _ask(self, requests: Mapping[str, PartyRequest], pieces: int = 0) -> dict[str, Answer]:
        """A party that was asked before gives its answer again, so a step may take several exchanges."""
        self._requests_made += 1
        packed = {
            name: pack(Numbered(self._attempt, self._requests_made, one)) for name, one in requests.items()
        }
        head = self.recorder.head if self._requests_made <= self._entered_at + 1 else None
        answers: dict[str, Answer | None] = {}
        await self._in_foreground()
        self._remind_at_s = self.now_s + REMIND_S
        while unanswered := {name: request for name, request in packed.items() if name not in answers}:
            await self._until_online(unanswered.keys())
            self._open(exchange := _SealedExchange(self, self._next_number(), unanswered, head))
            while exchange in self.open_exchanges:
                await Wait(NodeState.EXCHANGING, lambda: not self.open_exchanges, self._remind_at_s)
                just_nudged = {name for name, at_s in exchange.nudged_s.items() if at_s == self.now_s}
                self._remind(exchange.result.awaited - just_nudged, self.exchanges)
            answers |= exchange.answers
            self._receipts |= exchange.result.receipts
        await self.in_background()
        given = {name: answer for name, answer in answers.items() if answer is not None}
        if restarted := sorted(answers.keys() - given.keys()):
            raise _PartyRestarted(", ".join(map(repr, restarted)))
        for name, answer in given.items():
            with answer_of(name):
                if len(answer) != pieces:
                    raise Refusal(f"it has {len(answer)} pieces, not {pieces}")
        return given

    def _finish_round(self, checkpoint: PartyCheckpoint) -> PartyCheckpoint:
        """Its entry in the ledger holds the answers by which the other parties saved it."""
        model, self._entered_at = self._party.model_hash(checkpoint.rounds[-1]), self._requests_made
        entry = LedgerRound(self.identity, self.endpoint.cards, [model], list(self._receipts.values()))
        return self.recorder.finish_round(round_record(self._party, checkpoint.rounds[-1]), checkpoint, entry)

    async def _until_online(self, names: Set[str]) -> None:
        registry, say_at_s = self.endpoint.registry, self.now_s + QUIET_WAIT_S
        while True:
            if revoked := sorted(names & registry.revoked()):
                raise FedlingError(
                    f"{revoked[0]!r} is revoked, and the run needs it. Finished rounds are kept."
                )
            if not (missing := sorted(names - registry.online)):
                return
            if self.now_s >= say_at_s:
                say_at_s = math.inf
                log.info("Waiting for %s.", ", ".join(map(repr, missing)))
            await Wait(NodeState.WAITING, lambda: names <= registry.online, min(say_at_s, self._remind_at_s))
            self._remind(names, 0)

    def _remind(self, names: Set[str], exchange: int) -> None:
        if self.now_s >= self._remind_at_s:
            self._remind_at_s = self.now_s + REMIND_S
            for name in sorted(names & self.endpoint.registry.members.keys()):
                if not self.endpoint.transfers.receiving(name):
                    self.endpoint.send(name, Nudge(exchange))
