"""What nodes say to each other. On the wire each is a MessagePack array that begins with its tag."""

from typing import Annotated

import msgspec
from msgspec import Meta

MAX_REASON_CHARACTERS = 400

Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Nonce = Annotated[bytes, Meta(min_length=8, max_length=8)]
Digest = Annotated[bytes, Meta(max_length=8)]  # empty for "none"
Count = Annotated[int, Meta(ge=0, lt=2**48)]
Reason = Annotated[str, Meta(max_length=MAX_REASON_CHARACTERS)]


class _Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Announce(_Message, frozen=True, tag=0):
    """Coordinator to all, retained: who runs this fleet."""

    run: Nonce  # the same across restarts
    epoch: Nonce  # new at every start; every later signature covers it
    verifying_key: Key
    sealing_key: Key
    uptime_ms: Count
    spread_ms: Annotated[int, Meta(ge=0, le=600_000)]  # devices answer at a random time within this
    finished: bool


class Status(_Message, frozen=True, tag=1):
    """Device to coordinator: on connecting, when nudged, and as a heartbeat."""

    verifying_key: Key
    session: Nonce  # new for every process and epoch; every later signature covers it
    counter: Count
    connections: Count
    assets: Annotated[tuple[Digest, ...], Meta(max_length=8)]
    model: Digest
    exchange: Count  # the one that it is working on or has answered, else 0
    asked: bool  # it answers a nudge or an invitation that it could not use, and needs no welcome


class Welcome(_Message, frozen=True, tag=2):
    """Coordinator to device: the status with this counter arrived."""

    counter: Count


class Invite(_Message, frozen=True, tag=3):
    """Coordinator to device: do this work on this model. Its parts are the patch, then missing assets."""

    exchange: Count
    round: Count
    base: Digest  # the model that the patch applies to
    model: Digest  # the result, assets included
    accepted_round: Count  # the last round whose model includes an update of this device
    order: bytes


class Reply(_Message, frozen=True, tag=4):
    """Device to coordinator. Its one part is the sealed result."""

    exchange: Count


class Decline(_Message, frozen=True, tag=5):
    exchange: Count
    reason: Reason


class Nudge(_Message, frozen=True, tag=6):
    """Coordinator to device: repeat your answer to this exchange, or send your status."""

    exchange: Count


class Dismiss(_Message, frozen=True, tag=7):
    """Coordinator to device: you cannot take part."""

    reason: Reason


Message = Announce | Status | Welcome | Invite | Reply | Decline | Nudge | Dismiss
