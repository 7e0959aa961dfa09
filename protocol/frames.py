"""The bytes of one MQTT payload: a version, a kind, and a signed message, a chunk, a want or a will."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ..foundation import Refusal, unpack
from .keys import Keys, seal, verify
from .messages import Announce, Message, Reply

VERSION = 1
CHUNK_BYTES = 32 * 1024
MAX_MESSAGE_BYTES = 128 * 1024 * 1024
MAX_FRAME_BYTES = 112 * 1024  # an inline chunk and the hashes of the largest message

_SIGNED, _CHUNK, _WANT, GONE, _REPLY = (bytes([VERSION, kind]) for kind in range(5))
_SIGNATURE_BYTES = 64

ChunkHash = Annotated[bytes, Meta(min_length=16, max_length=16)]
Part = bytes | tuple[ChunkHash, ...]  # the part itself, or the hashes of its chunks
Parts = Annotated[tuple[Part, ...], Meta(max_length=16)]
_BODY = msgspec.msgpack.Decoder(tuple[Message, Parts])
_HASHES = msgspec.msgpack.Decoder(Annotated[tuple[ChunkHash, ...], Meta(max_length=64)])


@dataclass(frozen=True, slots=True)
class Signed:
    """A message as it arrived. Nothing in it is to be believed before `verify`."""

    message: Message
    parts: tuple[Part, ...]
    signature: bytes
    body: bytes
    body_hash: bytes = b""  # of a reply, whose signature covers this in place of the body

    def verify(self, verifying_key: bytes, context: bytes) -> None:
        if isinstance(self.message, Reply):
            verify(verifying_key, self.signature, pledge(context, self.message.exchange, self.body_hash))
        else:
            verify(verifying_key, self.signature, context + self.body)


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of a large message's part."""

    content: bytes


@dataclass(frozen=True, slots=True)
class Want:
    """A request for the chunks with these hashes."""

    hashes: tuple[bytes, ...]


@dataclass(frozen=True, slots=True)
class Gone:
    """A device's will. The broker sends it, so it is a hint and carries no signature."""


Frame = Signed | Chunk | Want | Gone


def context(topic: str, epoch: bytes = b"", session: bytes = b"") -> bytes:
    """What a signature covers beside the message. The topic names the device and the direction."""
    return msgspec.msgpack.encode(("fedling", VERSION, topic, epoch, session))


def seal_context(topic: str, epoch: bytes, exchange: int) -> bytes:
    """What a sealed result is bound to, so that no other device can pass it off as its own."""
    return msgspec.msgpack.encode(("fedling result", VERSION, topic, epoch, exchange))


def pledge(context: bytes, exchange: int, body_hash: bytes) -> bytes:
    """What a reply's signature covers. The ledger can then check it without holding the update."""
    return msgspec.msgpack.encode(("fedling reply", context, exchange, body_hash))


def chunk_hash(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:16]


def signed_frame(keys: Keys, context: bytes, message: msgspec.Struct, parts: Sequence[Part] = ()) -> bytes:
    body = msgspec.msgpack.encode((message, parts))
    if isinstance(message, Reply):
        return _REPLY + keys.sign(pledge(context, message.exchange, hashlib.sha256(body).digest())) + body
    return _SIGNED + keys.sign(context + body) + body


def chunk_frame(content: bytes | memoryview) -> bytes:
    return _CHUNK + content


def is_chunk(frame: bytes) -> bool:
    return frame.startswith(_CHUNK)


def want_frame(hashes: Sequence[bytes]) -> bytes:
    return _WANT + msgspec.msgpack.encode(hashes)


def parse(frame: bytes, bodies: "msgspec.msgpack.Decoder[Any]" = _BODY) -> Frame:
    """`bodies` decodes a message and its parts, for nodes that have messages of their own."""
    if not 2 <= len(frame) <= MAX_FRAME_BYTES:
        raise Refusal(f"a frame holds 2 to {MAX_FRAME_BYTES} bytes, not {len(frame)}")
    if frame[0] != VERSION:
        raise Refusal(
            f"it is corrupt or of protocol version {frame[0]}, and this node speaks version {VERSION}"
        )
    kind, content = frame[:2], frame[2:]
    if kind in (_SIGNED, _REPLY):
        signature, body = content[:_SIGNATURE_BYTES], content[_SIGNATURE_BYTES:]
        message, parts = unpack(bodies, body)
        if (kind == _REPLY) != isinstance(message, Reply):
            raise Refusal("a reply, and only a reply, is signed by its hash")
        return Signed(
            message, parts, signature, body, hashlib.sha256(body).digest() if kind == _REPLY else b""
        )
    if kind == _CHUNK:
        return Chunk(content)
    if kind == _WANT:
        return Want(unpack(_HASHES, content))
    if frame == GONE:
        return Gone()
    raise Refusal(f"its frame kind {frame[1]} is unknown")


def parse_announcement(topic: str, frame: bytes) -> Announce:
    """An announcement that is signed by the key that it names."""
    signed = parse(frame)
    if not isinstance(signed, Signed) or not isinstance(signed.message, Announce):
        raise Refusal("it is no announcement")
    signed.verify(signed.message.verifying_key, context(topic))
    seal(b"", signed.message.sealing_key, b"")  # refuses a key that nothing can be sealed to
    return signed.message
