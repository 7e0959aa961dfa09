"""A party other than the host. On the link it is a device, and this is its work."""

import copy
import logging
import random
from collections.abc import Sequence
from functools import cached_property

import msgspec
import numpy as np

from ..edge_client import Device
from ..edge_client.client_update import Declined
from ..experiment import OnRound
from ..foundation import FedlingError, Refusal, pack, unpack
from ..ledger.file import keep_head
from ..protocol import Identity
from ..protocol.messages import Invite
from ..quantization import floats
from .alignment import IntersectionServer
from .checkpoint import ModelPart, PartyCheckpoint, PartyRound, read_checkpoint
from .coding import Coding, finite
from .party import CLASSES, Party
from .requests import (
    REQUESTS,
    Align,
    Answer,
    BatchStep,
    Encode,
    Finish,
    Intersect,
    Merge,
    Numbered,
    Open,
    PartyRequest,
    Save,
    Train,
    seal_context,
)
from .results import PartyRecorder, round_record
from .transfer import TransferRound
from .vertical import EncoderRound, embed

log = logging.getLogger(__name__)


def member_node(
    party: Party, identity: Identity, on_round: OnRound | None = None, rng: random.Random | None = None
) -> Device:
    return Device(_Work(party, identity, on_round), identity, once=True, rng=rng)


class _Work:
    held = ((), b"")  # no assets and no model come from the host

    def __init__(self, party: Party, identity: Identity, on_round: OnRound | None) -> None:
        self._party, self._identity, self._on_round = party, identity, on_round
        self._attempt: _Attempt | None = None
        self._last: tuple[bytes, int, bytes] = (b"", 0, b"")  # the attempt, the request's number, its answer

    def answer(self, run: bytes, invite: Invite, parts: Sequence[bytes], *_: object) -> bytes | Declined:
        context = seal_context(self._identity.broker.topics.down(self._identity.name), run, invite.exchange)
        if invite.head:
            keep_head(self._party.folder.path, invite.head, run)
        try:
            if invite.order:
                raise FedlingError(f"It is a party to a {self._party.task.topology.kind} task, not a device.")
            return self._answer(unpack(REQUESTS, self._identity.keys.unseal(b"".join(parts), context)))
        except Refusal as refusal:
            reason = f"The host's request is unusable: {refusal}."
        except FedlingError as error:
            reason = str(error)
        log.warning("Declined. %s", reason)
        self._attempt, self._last = None, (b"", 0, b"")
        return Declined(reason)

    def act_as(self, identity: Identity) -> None:
        self._identity = identity

    def save(self) -> None:
        """A round is saved when the host asks, so that the answer vouches for it."""

    def _answer(self, numbered: Numbered) -> bytes:
        attempt, number, answer = self._last
        if (attempt, number) == (numbered.attempt, numbered.number):
            return answer
        if isinstance(numbered.request, Open):
            self._attempt, answer = _Attempt(self._party, numbered.request, self._on_round), pack(())
        elif self._attempt and (attempt, number + 1) == (numbered.attempt, numbered.number):
            answer = pack(self._attempt.answer(numbered.request))
        else:
            return pack(None)
        self._last = numbered.attempt, numbered.number, answer
        return answer


class _Attempt:
    """All that the party holds in memory since the host last opened."""

    def __init__(self, party: Party, request: Open, on_round: OnRound | None) -> None:
        self._party, self._run, self._recorder = party, request.run, PartyRecorder(party, on_round)
        if differing := [key for key, value in party.terms.items() if request.terms.get(key, value) != value]:
            fix = "Make them the same."
            if CLASSES in differing:
                fix += " Every party, even one without labels, must list the same classes in the same order."
            raise FedlingError(f"Its task and the host's differ in: {', '.join(differing)}. {fix}")
        self._kept: PartyCheckpoint | None = None
        self._progress = PartyRound()
        self._aligned = np.zeros(0, np.int32)
        self._has_intersected = False  # since the last alignment
        self._round: EncoderRound | TransferRound | None = None
        kept = read_checkpoint(party.folder.path)
        if kept and kept.round and kept.run != request.run:
            raise FedlingError("Its folder holds another run. Give it a new folder, or the host its old one.")
        if request.round:
            rounds = tuple(p for p in kept.rounds if p.round == request.round) if kept else ()
            if not (kept and rounds):
                raise FedlingError(
                    f"Its folder does not hold round {request.round}. "
                    "Give it the folder that it trained in, or every party a new one."
                )
            party.check_resumes(kept, trains=request.trains)
            self._adopt(msgspec.structs.replace(kept, rounds=rounds))
            # Those are rows of the table that it trained on, which may have been replaced since.
            self._aligned = self._aligned if request.trains else self._aligned[:0]

    @cached_property
    def _answering(self) -> IntersectionServer:
        return IntersectionServer(self._party)

    def answer(self, request: PartyRequest) -> Answer:
        party, kept, progress = self._party, self._kept, self._progress
        match request:
            case Intersect():
                self._has_intersected = True
                return self._answering.answer(request)
            case Align() if self._has_intersected:
                self._align(self._answering.rows(request.places), request)
            case BatchStep() if kept and party.is_vertical:
                self._round = self._round or EncoderRound(party, kept, progress, progress.round + 1)
                assert isinstance(self._round, EncoderRound)
                return self._round.answer(request)
            case Encode(start, stop) if kept and party.is_vertical and start < stop <= len(self._aligned):
                embeddings = embed(party, progress, party.x[self._aligned[start:stop]])
                return (Coding(party.task.compression, None).encode(embeddings, party.rng()),)
            case Train(rate) if kept and not party.is_vertical:
                self._round = TransferRound(party, kept, progress)
                return self._round.train(rate)
            case Merge() if isinstance(self._round, TransferRound):
                self._round.merge(request)
            case Save(traffic, elapsed_s) if kept and self._round:
                progress.round, progress.bytes, progress.elapsed_s = progress.round + 1, traffic, elapsed_s
                kept = msgspec.structs.replace(kept, rounds=(kept.rounds[-1], progress))
                self._adopt(self._recorder.finish_round(round_record(party, progress), kept))
                self._recorder.report()
            case Finish(traffic, elapsed_s) if kept:
                progress.bytes, progress.elapsed_s = traffic, elapsed_s
                self._keep(kept, progress)
            case _:
                raise Refusal("it is out of order")
        return ()

    def _align(self, rows: np.ndarray, request: Align) -> None:
        self._aligned, self._has_intersected = rows, False
        if request.training is None:
            log.info("%r helps to predict %s people.", self._party.name, f"{len(rows):,}")
            return
        if self._kept or not 0 < request.training <= len(rows):
            raise Refusal("it is out of order")
        log.info(
            "%r shares %s of its %s people.", self._party.name, f"{len(rows):,}", f"{len(self._party.x):,}"
        )
        kept = self._party.begin(self._run, rows, request.training)
        if head := self._party.head:
            kept.rounds[0].head = ModelPart(finite(floats(request.head, "<f4", head.export.bundle.size)))
        self._keep(kept, *kept.rounds)

    def _keep(self, kept: PartyCheckpoint, *rounds: PartyRound) -> None:
        kept = msgspec.structs.replace(kept, rounds=rounds)
        kept.write(self._party.folder.path)
        self._adopt(kept)

    def _adopt(self, kept: PartyCheckpoint) -> None:
        self._kept, self._progress = kept, copy.copy(kept.rounds[-1])
        self._aligned, self._round = kept.shared, None
