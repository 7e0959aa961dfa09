"""What the host asks of the other parties. Each request is sealed, and is the one part of an invitation."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Protocol

import msgspec
from msgspec import Meta

from ..foundation import FedlingError, Refusal
from ..protocol import Traffic
from ..protocol.messages import Count, Nonce

VERSION = 1
_Rate = Annotated[float, Meta(ge=0, le=1e6)]


class _Request(msgspec.Struct, frozen=True, array_like=True):
    pass


class Open(_Request, frozen=True, tag=0):
    """Go back to the end of this round."""

    run: Nonce
    round: Count
    terms: dict[str, str]  # what all parties' tasks must agree on
    trains: bool  # more rounds will follow


class Intersect(_Request, frozen=True, tag=1):
    """Answered by the tags of these blinded ids, and the party's own."""

    points: bytes


class Align(_Request, frozen=True, tag=2):
    """The people whom all parties hold, as int32 places among the party's blinded ids."""

    places: bytes
    training: Count | None  # the first so many are trained on. None when they are only to be predicted
    head: bytes = b""  # transfer: the first weights of the shared part


class BatchStep(_Request, frozen=True, tag=3):
    """Vertical: descend by the gradient of the last batch. Answered by the next one's activations."""

    gradient: bytes | None
    rate: _Rate
    batch: Count | None  # None ends the round
    rows: bytes  # a digest of the batch's row numbers, which each party draws for itself


class Encode(_Request, frozen=True, tag=4):
    """Vertical: answered by the activations of these aligned people, outside training."""

    start: Count
    stop: Count


class Train(_Request, frozen=True, tag=5):
    """Transfer: answered by the head's change, the shared people's embeddings and a count of labels."""

    rate: _Rate


class Merge(_Request, frozen=True, tag=6):
    """Transfer: the means of those answers."""

    head: bytes
    anchors: bytes


class Save(_Request, frozen=True, tag=7):
    """The round is over."""

    bytes: Traffic
    elapsed_s: float


class Finish(_Request, frozen=True, tag=8):
    """The run is over."""

    bytes: Traffic
    elapsed_s: float


PartyRequest = Open | Intersect | Align | BatchStep | Encode | Train | Merge | Save | Finish
Answer = tuple[bytes, ...]


class Numbered(_Request, frozen=True):
    """A party that has not answered the attempt's previous request answers None, and the host opens anew."""

    attempt: Nonce
    number: Count
    request: PartyRequest


REQUESTS = msgspec.msgpack.Decoder(Numbered)
_Pieces = Annotated[Answer, Meta(max_length=4)]
ANSWERS = msgspec.msgpack.Decoder(_Pieces | None)


class Ask(Protocol):
    """Sends a request to each other party, and returns their answers, which must have so many pieces."""

    async def __call__(self, requests: Mapping[str, PartyRequest], pieces: int = 0) -> dict[str, Answer]: ...


def seal_context(topic: str, run: bytes, exchange: int) -> bytes:
    return msgspec.msgpack.encode(("fedling request", VERSION, topic, run, exchange))


@contextmanager
def answer_of(name: str) -> Iterator[None]:
    """No run can go on without one of its parties, so a bad answer ends it."""
    try:
        yield
    except Refusal as refusal:
        raise FedlingError(
            f"The answer of {name!r} is unusable: {refusal}. Finished rounds are kept."
        ) from None
