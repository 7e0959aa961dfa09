"""Models between neighbours: those that this peer follows, and those that follow it.

Each peer asks for what it wants, so two peers need not agree that they are neighbours.
"""

import math
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np

from ...federated import FeatureMoments
from ...foundation import Refusal, unpack
from ...ledger.entries import Entry
from ...protocol import frames
from ...protocol.keys import seal
from ...protocol.transfers import Delivery, Transfers
from ...quantization import Model, PatchHistory, apply_patch, floats
from .endpoint import PeerEndpoint, VerifiedPeerMessage
from .learner import SCALING_ROUNDS, GossipPlan, NeighbourModel
from .messages import Follow, Pending, Share, Unfollow
from .replica import Replica

MAX_UNANSWERED = 3  # requests, after which a neighbour counts as gone
MAX_WAITING_SHARES = 8
FOLLOWERS_A_NEIGHBOUR = 4  # so that nobody can make this peer serve the whole fleet
MAX_WEIGHT = 1e15

_CONTENT = msgspec.msgpack.Decoder(tuple[bytes, bytes])  # a patch, and any feature sums


class _PatchHeader(msgspec.Struct, array_like=True):
    """Allows floats or a change of quantized weights. A list of updates could take very long to decode."""

    kind: Literal[0, 1]


_PATCH_HEADER = msgspec.msgpack.Decoder(_PatchHeader)


@dataclass(frozen=True)
class IncomingPatch:
    """A neighbour's model that has arrived, still sealed and not yet decoded."""

    entry: Entry
    base: bytes
    sealed: bytes


Taken = dict[str, tuple[NeighbourModel | None, list[IncomingPatch]]]  # by neighbour


@dataclass
class Feed:
    """The models that arrive from one followed neighbour, and when to ask it again."""

    session: bytes
    held: NeighbourModel | None = None
    waiting: deque[IncomingPatch] = field(default_factory=deque)  # not yet decoded
    newest: Entry | None = None
    ask_at_s: float = math.inf
    asked: int = 0  # in this round
    unanswered: int = 0

    @property
    def round(self) -> int:
        return self.newest.round if self.newest else -1

    @property
    def holds(self) -> bytes:
        return self.newest.models[0] if self.newest else b""


@dataclass
class _Follower:
    session: bytes
    wants: Follow


class Neighbours:
    """A peer's exchange of models: it follows its neighbours', and sends its own to its followers."""

    def __init__(self, plan: GossipPlan, endpoint: PeerEndpoint, replica: Replica) -> None:
        self._plan, self._endpoint, self._replica = plan, endpoint, replica
        self.feeds: dict[str, Feed] = {}
        self.silent: set[str] = set()  # present, as the brokers have it, but not answering
        self.transfers = Transfers()
        self.patience_s = min(10.0, plan.task.training.deadline_s / 12)
        self._followers: dict[str, _Follower] = {}
        self._history = PatchHistory(plan.assets.basis)
        self._recent = deque[bytes](maxlen=3)
        self._entry: Entry | None = None
        self._moments = b""
        self._wanted = 0

    @property
    def wake_at_s(self) -> float:
        return min((self.transfers.wake_at_s, *(feed.ask_at_s for feed in self.feeds.values())))

    def follow(self, names: Collection[str], round: int, now_s: float) -> None:
        """Wait for these peers' models of that round."""
        endpoint, is_new, self._wanted = self._endpoint, round != self._wanted, round
        for name, feed in list(self.feeds.items()):
            if name not in names or feed.session != endpoint.contacts[name].hello.session:
                del self.feeds[name]
                self.transfers.stop_receiving(name, now_s)
                if name not in names:
                    endpoint.send(name, Unfollow())
            elif feed.round < round and (is_new or feed.ask_at_s == math.inf):
                feed.asked, feed.ask_at_s = 0, now_s + self.patience_s
        for name in names:
            if name not in self.feeds:
                self.feeds[name] = Feed(endpoint.contacts[name].hello.session)
                self._ask(name, now_s)

    def ask_again(self, now_s: float) -> None:
        """A broker has gone or come back, and messages with it."""
        for name, feed in self.feeds.items():
            self.transfers.resume(name, now_s)
            if feed.round < self._wanted:
                feed.unanswered = 0
                self._ask(name, now_s)

    def tick(self, now_s: float) -> None:
        self.transfers.tick(now_s)
        for name, feed in self.feeds.items():
            if now_s >= feed.ask_at_s and feed.unanswered >= MAX_UNANSWERED:
                feed.ask_at_s = math.inf
                self.silent.add(name)
            elif now_s >= feed.ask_at_s:
                feed.asked, feed.unanswered = feed.asked + 1, feed.unanswered + 1
                self._ask(name, now_s)

    def publish(self, entry: Entry, model: Model, moments: np.ndarray | None) -> None:
        self._history.advance(model, self._recent)
        self._recent.append(model.digest)
        self._entry, self._moments = entry, b"" if moments is None else moments.astype("<f8").tobytes()
        self._forget_followers()
        for name in self._followers:
            self._share(name)

    def hear(self, incoming: VerifiedPeerMessage, now_s: float) -> None:
        name, feed = incoming.name, self.feeds.get(incoming.name)
        if feed and (incoming.message or isinstance(incoming.frame, frames.Chunk)):
            feed.unanswered = 0
        if incoming.message:
            self.silent.discard(name)
        match incoming.message, incoming.frame:
            case Follow() as wants, _:
                self._forget_followers()
                has_room = len(self._followers) < FOLLOWERS_A_NEIGHBOUR * self._plan.task.gossip.neighbours
                if has_room or feed or name in self._followers:
                    self._followers[name] = _Follower(self._endpoint.contacts[name].hello.session, wants)
                    if not self._share(name):
                        self._endpoint.send(name, Pending())
            case Unfollow(), _:
                self._followers.pop(name, None)
                self.transfers.stop_offering(name)
            case Share(), frames.Signed() as signed if feed:
                most_bytes = 8 * self._plan.assets.bundle.size + len(self._moments) + frames.CHUNK_BYTES
                self._arrive(name, self.transfers.begin(name, signed, most_bytes, now_s), now_s)
            case Share(), _:
                self._endpoint.send(name, Unfollow())
            case None, frames.Chunk() as chunk:
                self._arrive(name, self.transfers.add(name, chunk, now_s), now_s)
            case None, frames.Want() as want:
                self.transfers.serve(name, want)

    def take(self, round: int) -> Taken:
        """For each neighbour, what it held and what leads from there to that round, or as near as can be."""
        taken = {}
        for name, feed in self.feeds.items():
            arrivals, reached = [], feed.held.round if feed.held else -1
            while feed.waiting and (reached < round or len(feed.waiting) > 1):
                arrivals.append(feed.waiting.popleft())
                reached = arrivals[-1].entry.round
            taken[name], feed.ask_at_s = (feed.held, arrivals), math.inf
        return taken

    def decoded(
        self, name: str, held: NeighbourModel | None, arrivals: list[IncomingPatch]
    ) -> NeighbourModel | None:
        """Slow, and changes nothing, so it may run as a job."""
        plan, endpoint = self._plan, self._endpoint
        for arrival in arrivals:
            context = endpoint.context(endpoint.identity.name, name, endpoint.session) + arrival.entry.hash
            patch, sums = unpack(_CONTENT, endpoint.identity.keys.unseal(arrival.sealed, context))
            if patch:
                unpack(_PATCH_HEADER, patch)
            base, named = held.model if held and arrival.base else None, arrival.entry.models[0]
            model = plan.models.get(named) or (apply_patch(base, patch, plan.assets.basis) if patch else base)
            if model is None or model.digest != named:
                raise Refusal("its model is not the one that its entry names")
            if not np.abs(model.weights).max() < MAX_WEIGHT:
                raise Refusal("its model holds non-finite or enormous numbers")
            plan.models[named], moments = model, held.moments if held else None
            if sums:
                moments = floats(sums, "<f8", FeatureMoments().sums_size(plan.assets.bundle))
                if not (
                    np.isfinite(moments).all() and FeatureMoments().could_give(moments, plan.assets.bundle)
                ):
                    raise Refusal("no data has the sums that it sent")
            held = NeighbourModel(arrival.entry.round, model, moments)
        return held

    def settle(self, name: str, theirs: NeighbourModel | None, now_s: float) -> None:
        """Keep what was decoded. Where that failed, start again from a snapshot."""
        if feed := self.feeds.get(name):
            feed.held = theirs
            if theirs is None:
                feed.waiting.clear()
                feed.newest = None
                self._ask(name, now_s)

    def _arrive(self, name: str, delivery: Delivery | None, now_s: float) -> None:
        if delivery is None or not isinstance(share := delivery.message, Share) or name not in self.feeds:
            return
        feed, chain = self.feeds[name], self._replica.chain_of(self._endpoint.contacts[name].signer)
        entry = self._replica.add(chain, share.entry)
        if len(delivery.parts) != 1:
            raise Refusal("it sent no model")
        if feed.newest and entry.number <= feed.newest.number:
            return
        if share.base not in (b"", feed.holds):
            if not feed.asked:  # one was lost. At once, but not again and again
                feed.asked = 1
                self._ask(name, now_s)
        elif len(feed.waiting) < MAX_WAITING_SHARES:
            feed.waiting.append(IncomingPatch(entry, share.base, delivery.parts[0]))
            feed.newest = entry
            if entry.round >= self._wanted:
                feed.ask_at_s = math.inf

    def _ask(self, name: str, now_s: float) -> None:
        feed = self.feeds[name]
        feed.ask_at_s = now_s + self.patience_s * 2 ** min(feed.asked, 3)
        wants = Follow(self._wanted, feed.newest.number if feed.newest else 0, feed.holds)
        if self.transfers.receiving(name):  # which has retries of its own
            feed.unanswered = min(feed.unanswered, MAX_UNANSWERED - 1) if feed.asked < 8 else feed.unanswered
        else:
            self._endpoint.send(name, wants, everywhere=feed.unanswered > 0)

    def _forget_followers(self) -> None:
        endpoint = self._endpoint
        for name, follower in list(self._followers.items()):
            contact = endpoint.contacts[name]
            is_barred = name in endpoint.revoked() or contact.signer.key in self._replica.exposed
            if is_barred or name not in endpoint.present or follower.session != contact.hello.session:
                del self._followers[name]
                self.transfers.stop_offering(name)

    def _share(self, name: str) -> bool:
        endpoint, follower, entry = self._endpoint, self._followers[name], self._entry
        wants = follower.wants
        if entry is None or entry.number <= wants.number or entry.round < wants.round:
            return False
        patch, hello = self._history.patch_from(wants.holds), endpoint.contacts[name].hello
        moments = self._moments if entry.round < SCALING_ROUNDS or not patch.base else b""
        context = endpoint.context(name, endpoint.identity.name, hello.session) + entry.hash
        sealed = seal(msgspec.msgpack.encode((patch.content, moments)), hello.sealing_key, context)
        endpoint.send(name, Share(entry.packed, patch.base), self.transfers.offer(name, [sealed]))
        follower.wants = Follow(0, entry.number, patch.result)
        return True
