"""Large messages in chunks. The receiver pulls them, which paces the sender and resumes a broken transfer.

A chunk is named by its hash, and the hashes are in the signed message, so each chunk is checked as it
arrives and a forged one costs nothing but itself.
"""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..foundation import Refusal
from . import frames
from .frames import CHUNK_BYTES, Part
from .messages import Message
from .node import TimerQueue

FIRST_WINDOW_CHUNKS = 2
WINDOW_CHUNKS = 8
WINDOW_S = 4.0  # what is in flight takes about this long, so that other messages do not wait behind it
# With the window, this keeps what is in flight to one node under Mosquitto's queue of 1,000 messages.
MAX_ACTIVE_TRANSFERS = 64
MAX_COPIES = 16  # of an offer, so that a peer cannot ask for it without end
FIRST_RETRY_S = 40.0  # a chunk takes 13 s on NB-IoT, and longer when packets are lost
LAST_RETRY_S = 160.0

Frames = list[tuple[str, bytes]]  # peer and frame


@dataclass(frozen=True)
class Delivery:
    """A verified message, with all its parts received."""

    message: Message
    parts: tuple[bytes, ...]
    signed: frames.Signed | None = field(default=None, compare=False)


@dataclass
class _Incoming:
    signed: frames.Signed
    chunks: dict[bytes, bytes]
    missing: dict[bytes, None]  # an ordered set
    wanted: set[bytes] = field(default_factory=set)
    retry_s: float = FIRST_RETRY_S
    window: int = FIRST_WINDOW_CHUNKS
    progress_s: float = 0.0  # when a chunk last came, or pulling began

    def delivery(self) -> Delivery:
        signed = self.signed
        parts = (p if isinstance(p, bytes) else b"".join(self.chunks[h] for h in p) for p in signed.parts)
        return Delivery(signed.message, tuple(parts), signed)


@functools.lru_cache(maxsize=4)  # one model goes to many devices
def _split(part: bytes) -> tuple[tuple[bytes, memoryview], ...]:
    pieces = (memoryview(part)[start : start + CHUNK_BYTES] for start in range(0, len(part), CHUNK_BYTES))
    return tuple((frames.chunk_hash(piece), piece) for piece in pieces)


class Transfers:
    """One node's messages in flight: at most one to each peer and one from each peer."""

    def __init__(self) -> None:
        self._offers: dict[str, dict[bytes, memoryview]] = {}
        self._active: dict[str, _Incoming] = {}
        self._queued: dict[str, _Incoming] = {}
        self._timers = TimerQueue()
        self._outbox: Frames = []
        self._served = Counter[str]()  # chunks of each offer

    @property
    def wake_at_s(self) -> float:
        return self._timers.next_s

    def take_frames(self) -> Frames:
        outbox, self._outbox = self._outbox, []
        return outbox

    def offer(self, peer: str, parts: Sequence[bytes]) -> list[Part]:
        """The parts as they stand in the message: inline while they fit one chunk, else as hashes."""
        offer: dict[bytes, memoryview] = {}
        described: list[Part] = []
        room = CHUNK_BYTES
        for part in parts:
            if len(part) <= room:
                room -= len(part)
                described.append(part)
            else:
                pieces = _split(part)
                offer.update(pieces)
                described.append(tuple(digest for digest, _ in pieces))
        self._offers[peer] = offer
        del self._served[peer]
        return described

    def serve(self, peer: str, want: frames.Want) -> None:
        offer = self._offers.get(peer, {})
        wanted = [digest for digest in dict.fromkeys(want.hashes) if digest in offer][:WINDOW_CHUNKS]
        if wanted and self._served[peer] < MAX_COPIES * len(offer):
            self._served[peer] += len(wanted)
            self._outbox += [(peer, frames.chunk_frame(offer[digest])) for digest in wanted]

    def begin(self, peer: str, signed: frames.Signed, max_bytes: int, now_s: float) -> Delivery | None:
        """Start on a verified message, keeping the chunks that it shares with the one it replaces."""
        hashes = [digest for part in signed.parts if not isinstance(part, bytes) for digest in part]
        if len(hashes) > max_bytes // CHUNK_BYTES + len(signed.parts):
            raise Refusal(f"it is larger than the {max_bytes} bytes allowed")
        earlier = self._active.get(peer) or self._queued.get(peer)
        if earlier and (earlier.signed.message, earlier.signed.parts) == (signed.message, signed.parts):
            return None
        chunks = {h: earlier.chunks[h] for h in hashes if h in earlier.chunks} if earlier else {}
        incoming = _Incoming(signed, chunks, {h: None for h in hashes if h not in chunks})
        self.stop_receiving(peer, now_s)
        if not incoming.missing:
            return incoming.delivery()
        self._queued[peer] = incoming
        self._admit(now_s)
        return None

    def add(self, peer: str, chunk: frames.Chunk, now_s: float) -> Delivery | None:
        incoming = self._active.get(peer)
        digest = frames.chunk_hash(chunk.content)
        if incoming is None or digest in incoming.chunks:
            return None  # late or repeated
        if digest not in incoming.missing or len(chunk.content) > CHUNK_BYTES:
            raise Refusal("its chunk is no part of the signed message")
        incoming.chunks[digest] = chunk.content
        del incoming.missing[digest]
        incoming.wanted.discard(digest)
        gap_s, incoming.progress_s = now_s - incoming.progress_s, now_s
        incoming.retry_s = min(max(FIRST_RETRY_S, 3 * gap_s), LAST_RETRY_S)
        incoming.window = max(1, min(incoming.window + 2, WINDOW_CHUNKS, int(WINDOW_S / max(gap_s, 1e-3))))
        if incoming.missing:
            self._pull(peer, incoming, now_s)
            return None
        self.stop_receiving(peer, now_s)
        return incoming.delivery()

    def receiving(self, peer: str) -> Message | None:
        incoming = self._active.get(peer) or self._queued.get(peer)
        return incoming.signed.message if incoming else None

    def resume(self, peer: str, now_s: float) -> None:
        """Ask again for what is outstanding, as after a reconnection."""
        if incoming := self._active.get(peer):
            incoming.wanted.clear()
            incoming.progress_s = now_s
            self._pull(peer, incoming, now_s)

    def tick(self, now_s: float) -> None:
        for peer in self._timers.pop_due(now_s):
            incoming = self._active.pop(peer)
            incoming.retry_s = min(2 * incoming.retry_s, LAST_RETRY_S)
            incoming.wanted.clear()
            incoming.window = 1
            self._queued[peer] = incoming  # at the back, so that a stalled peer cannot hold a place
            self._admit(now_s)

    def stop_offering(self, peer: str) -> None:
        self._offers.pop(peer, None)

    def stop_receiving(self, peer: str, now_s: float) -> None:
        self._queued.pop(peer, None)
        self._timers.set(peer, math.inf)
        if self._active.pop(peer, None):
            self._admit(now_s)

    def clear(self) -> None:
        self._offers, self._active, self._queued, self._timers = {}, {}, {}, TimerQueue()
        self._outbox, self._served = [], Counter()

    def _admit(self, now_s: float) -> None:
        while self._queued and len(self._active) < MAX_ACTIVE_TRANSFERS:
            peer = next(iter(self._queued))
            self._active[peer] = self._queued.pop(peer)
            self._active[peer].progress_s = now_s
            self._pull(peer, self._active[peer], now_s)

    def _pull(self, peer: str, incoming: _Incoming, now_s: float) -> None:
        self._timers.set(peer, now_s + incoming.retry_s)
        if len(incoming.wanted) > incoming.window // 2:
            return
        window = itertools.islice(incoming.missing, incoming.window)
        if fresh := [digest for digest in window if digest not in incoming.wanted]:
            incoming.wanted.update(fresh)
            self._outbox.append((peer, frames.want_frame(fresh)))
