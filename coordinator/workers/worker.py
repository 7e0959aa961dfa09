"""An aggregation worker: it checks, decodes and adds up one shard's answers, and passes on partial sums.

It keeps nothing between exchanges. If it dies, its devices are asked to answer the coordinator instead.
"""

import logging
import math
import random

import msgspec

from ...federated import RULES, Accumulator, Order, WeightedMean
from ...federated.aggregation import State
from ...foundation import FedlingError, PathLike, Refusal, pack, unpack_arrays
from ...ledger.entries import Receipt
from ...models.bundle import Bundle
from ...protocol import Identity, MqttDriver, Traffic, frames
from ...protocol.identity import WORKERS, worker_name
from ...protocol.keys import seal
from ...protocol.membership import LEADER, Membership, RunEnded
from ...protocol.messages import Assign, Decline, Merged, Message, Nudge, Partial, Reply, Standing
from ...protocol.node import Action, Event, Publish, Received, Timer
from ...protocol.topics import any_sender
from ...protocol.transfers import Delivery, Transfers
from ..endpoint import take_frame
from ..replies import ReplyAccumulator

log = logging.getLogger(__name__)

FLUSH_S = 1.5  # well before the coordinator nudges devices that have answered
RESEND_S = 3.0
MAX_SENDS = 20  # of one batch
HEARTBEAT_S = 5.0  # while devices are awaited, a batch goes even if it is empty


class Shard(msgspec.Struct):
    """What a worker needs to add up the answers of its share of a cohort."""

    order: Order
    rule: str
    state: State  # the rule's
    keys: dict[str, bytes]  # its devices' verifying keys


class Batch(msgspec.Struct):
    """The answers since the last batch."""

    answers: dict[str, str | None] = {}  # by device: why it was refused, if it was
    standings: dict[str, Standing] = {}  # of those that declined
    sums: State = {}
    receipts: dict[str, Receipt] = {}
    traffic: Traffic = msgspec.field(default_factory=Traffic)


class _OpenShard:
    """A worker's part in one exchange."""

    def __init__(self, shard: Shard, identity: Identity, epoch: bytes, exchange: int, bundle: Bundle) -> None:
        self.shard, self.awaited = shard, dict(shard.keys)
        self.replies = ReplyAccumulator(
            identity, epoch, exchange, shard.order, bundle, lambda *answer: self._sum.accumulate(*answer)
        )
        self._sum = self._zero()
        self.batch, self.number = Batch(), 0
        self.in_flight = b""  # the frame of the batch that is not merged yet
        self.sends = 0
        self.send_at_s = -math.inf  # the first batch is empty, and says that the worker is ready

    def take_sums(self) -> State:
        """Of the answers since it was last asked."""
        sums, self._sum = self._sum.partial(), self._zero()
        return sums

    def _zero(self) -> Accumulator:
        return RULES[self.shard.rule](WeightedMean()).zero(self.shard.state, self.replies.layout)

    def wanted(self, _name: str, message: Message) -> int | None:
        return self.replies.max_result_bytes if message == Reply(self.replies.exchange) else None


class Worker:
    """The node that takes some devices' answers in the coordinator's place."""

    def __init__(self, identity: Identity, *, once: bool = False) -> None:
        self._identity, self._topics, self._once = identity, identity.broker.topics, once
        self._member = Membership(identity, self._standing, random.Random(), log)
        self._uploads = Transfers()
        self._current: _OpenShard | None = None
        self._latest_exchange = 0
        answers = any_sender(self._via("_"))
        self.address = self._topics.member_address(identity.name, identity.keys.verifying_key, answers)
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        send_at_s = self._current.send_at_s if self._current else math.inf
        return min(self._member.wake_at_s, self._uploads.wake_at_s, send_at_s)

    def stop(self) -> None:
        """It has no jobs."""

    def handle(self, event: Event, now_s: float) -> list[Action]:
        member = self._member
        try:
            self._obey(member.handle(event, now_s), now_s)
            if isinstance(event, Received) and (name := self._topics.sender(event.topic, self._via)):
                self._receive(name, event, now_s)
        except Refusal as refusal:
            member.refusals.note(f"a message on {getattr(event, 'topic', '')}", refusal, now_s)
        if isinstance(event, Timer):
            self._uploads.tick(now_s)
        if self._current and now_s >= self._current.send_at_s:
            self._pass_on(self._current, now_s)
        wants = [Publish(self._topics.down(name), frame) for name, frame in self._uploads.take_frames()]
        for want in wants:
            assert self._current
            self._current.batch.traffic.count_down(want.topic, len(want.payload))
        return [
            *member.take_outbox(),
            *wants,
            *(Publish(member.up, f) for _, f in member.transfers.take_frames()),
        ]

    def _obey(self, incoming: RunEnded | frames.Signed | Delivery | None, now_s: float) -> None:
        member, current = self._member, self._current
        match incoming:
            case RunEnded(finished):
                self._current, self._latest_exchange, self.finished = None, 0, finished and self._once
                self._uploads.clear()
            case frames.Signed(Assign(exchange)) if exchange > self._latest_exchange:
                self._current, self._latest_exchange = None, exchange
                self._uploads.clear()
                self._obey(member.transfers.begin(LEADER, incoming, frames.MAX_MESSAGE_BYTES, now_s), now_s)
            case Delivery(Assign(exchange), (packed, bundle)):
                shard, model = unpack_arrays(Shard, packed), Bundle.from_bytes(bundle)
                if shard.rule not in RULES:
                    raise Refusal(f"this worker has no rule called {shard.rule!r}")
                self._current = _OpenShard(shard, self._identity, member.epoch, exchange, model)
            case frames.Signed(Merged(exchange, number)) if current and current.in_flight:
                if (exchange, number) == (current.replies.exchange, current.number - 1):
                    current.in_flight = b""
                    current.send_at_s = now_s + HEARTBEAT_S if current.awaited else math.inf
                    self._plan(current, now_s)
            case frames.Signed(Nudge()):
                self._current = None  # the coordinator wants no more of this shard
                self._uploads.clear()
                member.outbox.append(Publish(member.up, member.status(asked=True)))

    def _receive(self, name: str, event: Received, now_s: float) -> None:
        if (current := self._current) is None:
            return
        current.batch.traffic.count_up(event.topic, len(event.payload))
        if name not in current.awaited:
            return
        context = frames.context(self._topics.up(name), self._member.epoch)
        frame = frames.parse(event.payload)
        incoming = take_frame(
            name, frame, current.awaited[name], context, self._uploads, current.wanted, now_s
        )
        if (
            isinstance(incoming.message, Reply | Decline)
            and incoming.message.exchange == current.replies.exchange
        ):
            del current.awaited[name]
            current.batch.answers[name] = current.replies.take(incoming)
            if isinstance(incoming.message, Decline):
                current.batch.standings[name] = incoming.message.standing
            self._plan(current, now_s)

    def _plan(self, current: _OpenShard, now_s: float) -> None:
        if current.batch.answers and not current.in_flight:
            current.send_at_s = min(current.send_at_s, now_s + FLUSH_S if current.awaited else now_s)

    def _pass_on(self, current: _OpenShard, now_s: float) -> None:
        member, replies = self._member, current.replies
        assert member.leader
        if not current.in_flight:
            current.batch.sums = current.take_sums()
            current.batch.receipts, replies.receipts = replies.receipts, {}
            context = frames.seal_context(member.up, member.epoch, replies.exchange)
            sealed = seal(pack(current.batch), member.leader.sealing_key, context)
            current.in_flight = member.signed(
                Partial(replies.exchange, current.number), member.transfers.offer(LEADER, [sealed])
            )
            current.batch, current.number, current.sends = Batch(), current.number + 1, 0
        member.outbox.append(Publish(member.up, current.in_flight))
        current.sends += 1
        current.send_at_s = now_s + RESEND_S if current.sends < MAX_SENDS else math.inf

    def _via(self, name: str) -> str:
        return self._topics.via(self._identity.name, name)

    def _standing(self) -> Standing:
        return Standing((), b"", self._current.replies.exchange if self._current else 0)


def run_worker(
    *,
    identity: PathLike | None = None,
    broker: str | None = None,
    number: int | None = None,
    once: bool = False,
    wait: bool = False,
) -> None:
    """Add up a shard of each round. Give an `identity` file or, on loopback, a `broker` and a `number`."""
    usage = "Give a worker either its identity file, or a broker and a number."
    who = Identity.given(identity, broker, worker_name(number) if number else None, usage).with_card()
    if who.name not in WORKERS:
        raise FedlingError(
            f"{who.name!r} is not a worker. `fedling fleet enroll DIR --workers N` enrols them."
        )
    MqttDriver(who.broker, [Worker(who, once=once)], wait=wait).run()
