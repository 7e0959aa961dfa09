"""What nodes say to each other. On the wire each is a MessagePack array that begins with its tag."""

from typing import Annotated

import msgspec
from msgspec import Meta

MAX_REASON_CHARACTERS = 400
MAX_HARDWARE_CHARACTERS = 80
OUT_OF_TIME = "it ran out of time"  # a reason to decline that is no fault
LATE = "it did not answer in time"

Key = Annotated[bytes, Meta(min_length=32, max_length=32)]
Nonce = Annotated[bytes, Meta(min_length=8, max_length=8)]
Digest = Annotated[bytes, Meta(max_length=8)]  # empty for "none"
Count = Annotated[int, Meta(ge=0, lt=2**48)]
Spread = Annotated[int, Meta(ge=0, le=600_000)]  # devices answer at a random time within it
Reason = Annotated[str, Meta(max_length=MAX_REASON_CHARACTERS)]


class _Message(msgspec.Struct, frozen=True, array_like=True):
    pass


class Card(_Message, frozen=True):
    """The enrolment key's signature on a name and its keys."""

    sealing_key: Key
    serial: Count  # rises with each renewal of the name
    signature: Annotated[bytes, Meta(min_length=64, max_length=64)]


class Announce(_Message, frozen=True, tag=0):
    """Coordinator to all, retained: who runs this fleet."""

    run: Nonce  # the same across restarts
    epoch: Nonce  # new at every start; every later signature covers it
    verifying_key: Key
    sealing_key: Key
    uptime_ms: Count
    spread_ms: Spread
    finished: bool
    card: Card | None = None


class Standing(_Message, frozen=True):
    """What a node holds and is doing."""

    assets: Annotated[tuple[Digest, ...], Meta(max_length=8)]
    model: Digest
    exchange: Count  # the one that it is working on or has answered, else 0
    answered: bool = False
    paused: bool = False  # its policy allows no work now


class Status(_Message, frozen=True, tag=1):
    """Device to coordinator: on connecting, when nudged, when paused or resumed, and as a heartbeat."""

    verifying_key: Key
    session: Nonce  # new for every process and epoch; every signature of the coordinator covers it
    counter: Count
    connections: Count
    standing: Standing
    asked: bool  # it answers a nudge or an invitation that it could not use, and needs no welcome
    card: Card | None = None  # until the coordinator has answered
    hardware: Annotated[str, Meta(max_length=MAX_HARDWARE_CHARACTERS)] = ""  # likewise; for the operator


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
    allowance_bytes: Count | None = None  # the most that the device may send for this exchange
    via: tuple[Reason, Key] | None = None  # the worker that takes the answer, and its sealing key
    head: tuple[Count, Annotated[bytes, Meta(max_length=32)]] | None = None  # of the ledger, to keep


class Reply(_Message, frozen=True, tag=4):
    """Device to coordinator: the result of an invitation's work, sealed in its one part."""

    exchange: Count


class Decline(_Message, frozen=True, tag=5):
    """Device to coordinator: why it gives no result for this exchange."""

    exchange: Count
    reason: Reason
    standing: Standing


class Nudge(_Message, frozen=True, tag=6):
    """Coordinator to device: send your status or, if it is short or `repeat` is set, your answer again."""

    exchange: Count
    repeat: bool = False
    direct: bool = False  # answer the coordinator, not the worker


class Dismiss(_Message, frozen=True, tag=7):
    """Coordinator to device: you cannot take part."""

    reason: Reason


class Assign(_Message, frozen=True, tag=8):
    """Coordinator to worker: add up these devices' answers. Its parts are the shard and the bundle."""

    exchange: Count


class Partial(_Message, frozen=True, tag=9):
    """Worker to coordinator: the sum of the answers since the last such message, sealed in its one part."""

    exchange: Count
    number: Count


class Merged(_Message, frozen=True, tag=10):
    """Coordinator to worker: that partial sum arrived."""

    exchange: Count
    number: Count


class RollCall(_Message, frozen=True, tag=11):
    """Operator to all: report."""

    verifying_key: Key
    card: Card
    nonce: Nonce
    spread_ms: Spread


class Report(_Message, frozen=True, tag=12):
    """Device to operator: its answer to a roll call."""

    verifying_key: Key
    card: Card
    hardware: Reason
    version: Reason
    activity: Reason
    up_bytes: Count  # since its process started
    down_bytes: Count
    last_error: Reason


class Rejoin(_Message, frozen=True, tag=13):
    """Coordinator to device: a status of another session came after yours, so begin a new one."""


Message = (
    Announce | Status | Welcome | Invite | Reply | Decline | Nudge | Dismiss | Assign | Partial | Merged
) | (RollCall | Report | Rejoin)
