"""An exchange with devices: each gets a patch to the model within its byte budget, and workers may help."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..foundation import Refusal
from ..protocol.identity import WORKERS
from ..protocol.messages import Decline, Invite, Message, Nudge, Standing
from ..protocol.traffic import most_bytes, room_for_parts
from ..quantization import PatchHistory
from .budget import ByteBudget
from .endpoint import ServerEndpoint, VerifiedMessage
from .exchange import OpenExchange
from .replies import ReplyAccumulator
from .transport import Request
from .workers.shards import Shards
from .workers.worker import Batch

PATCH_SHARE = 0.65  # of a budget that is too small for both directions
WANTS_SHARE = 0.01  # of a budget, for pulling the chunks of an answer
NUDGE_BYTES = 300  # a nudge and the status that answers it, beside their topics
WORKER_PATIENCE = 3  # nudges, after which an answer that has not come through a worker counts against it
HEAD_EVERY = 8  # rounds, between the ledger's heads that a device which is always drawn is sent


@dataclass
class _Sent:
    model: bytes  # what the device will hold
    allowance_bytes: int | None
    wants_bytes: int  # about what pulling the invitation took
    repeats: int = 0  # how often it may have sent its answer again


class ModelExchange(OpenExchange):
    """Carries out one `Request` with messages."""

    def __init__(
        self,
        endpoint: ServerEndpoint,
        number: int,
        request: Request,
        now_s: float,
        deadline_s: float,
        history: PatchHistory,
        budget: ByteBudget,
    ) -> None:
        super().__init__(endpoint, number, request.cohort, request.enough, now_s, deadline_s)
        self.request, self._query, self._history, self._budget = request, request.query, history, budget
        self._replies = ReplyAccumulator(
            endpoint.identity,
            endpoint.epoch,
            number,
            request.order,
            request.query.assets.bundle,
            request.accumulate,
        )
        self.result.receipts, self.max_reply_bytes = self._replies.receipts, self._replies.max_result_bytes
        self._order = request.order.to_bytes()
        self._sent: dict[str, _Sent] = {}
        self._unheard_answers = Counter[str]()
        self._shards = Shards(endpoint, self._replies, self._invite_all, self._take_batch, self._redirect)

    @property
    def wake_at_s(self) -> float:
        return min(super().wake_at_s, self._shards.wake_at_s)

    def begin(self, now_s: float) -> None:
        """Workers that are online take the answers, if they can run the rule and no budget holds."""
        rule, workers = self._query.task.workers_rule, self._endpoint.registry.workers
        if self.request.merge and rule and workers and self._budget.most_bytes == math.inf:
            bundle = self._query.assets.blobs[0]
            self._shards.assign(self.result.invited, rule, self.request.state, bundle, now_s)
        else:
            super().begin(now_s)

    def tick(self, now_s: float) -> None:
        self._shards.tick(now_s)
        super().tick(now_s)

    def wanted(self, name: str, message: Message) -> int | None:
        if name in WORKERS:
            return self._shards.wanted(name, message)
        return None if name in self._shards.worker_of else super().wanted(name, message)

    def hear(self, incoming: VerifiedMessage, now_s: float) -> None:
        (self._shards if incoming.name in WORKERS else super()).hear(incoming, now_s)

    def close(self, now_s: float, *, cancelled: bool = False) -> None:
        endpoint = self._endpoint
        for name in (*self.result.awaited, *endpoint.registry.workers):
            endpoint.transfers.stop_offering(name)
            endpoint.transfers.stop_receiving(name, now_s)
        self._shards.close()
        for name in self._sent.keys() & endpoint.left_bytes.keys():
            self._budget.debit(name, -int(endpoint.left_bytes.pop(name)), now_s)
        super().close(now_s, cancelled=cancelled)

    def _send_invitation(self, name: str, now_s: float) -> None:
        endpoint, query, request, replies = self._endpoint, self._query, self.request, self._replies
        member, topic = endpoint.registry.members[name], endpoint.topics.down(name)
        assets = query.assets.missing_from(member.assets)
        left_bytes, allowance = self._left_bytes(name, now_s), None
        fixed_bytes = sum(map(len, assets)) + len(self._order)
        least_reply_bytes = most_bytes(topic, request.order.least_result_bytes(replies.bundle)) + 16
        room = room_for_parts(topic, (1 - WANTS_SHARE) * left_bytes - least_reply_bytes) - fixed_bytes
        # In round numbers, so that devices at one version share a partial patch.
        patch = self._history.patch_from(
            member.model, room if room == math.inf else PATCH_SHARE * room // 64 * 64
        )
        if left_bytes < math.inf:
            if len(patch.content) > room:
                self._budget.lacks_room(name)
                self._count(name, "its byte budget has no room for this round", now_s)
                return
            down_bytes = most_bytes(topic, fixed_bytes + len(patch.content))
            most_useful = least_reply_bytes + (replies.layout.size if request.order.work.makes_update else 0)
            allowance = int(min((1 - WANTS_SHARE) * left_bytes - down_bytes, 2 * most_useful))
            down_bytes += int(WANTS_SHARE * allowance)
            self._budget.debit(name, down_bytes + allowance, now_s)
            endpoint.left_bytes[name] = endpoint.left_bytes.get(name, 0) + down_bytes
        parts = [patch.content, *assets, *([request.payload(name)] if request.payload else ())]
        if not member.model:
            endpoint.first_download_bytes += len(patch.content) + sum(map(len, assets))
        self._sent[name] = _Sent(patch.result, allowance, int(WANTS_SHARE * sum(map(len, parts))))
        round, place = query.info.round, len(self._sent) - 1
        # Of a drawn cohort one always gets the ledger's head, and the others now and then.
        head = query.head if request.draw is None or place == 0 or (round + place) % HEAD_EVERY == 0 else None
        model, accepted_round = query.assets.name_of(patch.result), query.accepted_rounds.get(name, 0)
        via = self._shards.via(name)
        invite = Invite(
            self._number, round, patch.base, model, accepted_round, self._order, allowance, via, head
        )
        endpoint.send(name, invite, parts)

    def _take_answer(self, incoming: VerifiedMessage, now_s: float) -> None:
        if (name := incoming.name) not in self._shards.worker_of:
            standing = incoming.message.standing if isinstance(incoming.message, Decline) else None
            self._reached(name, self._replies.take(incoming), standing, now_s)
            if standing is None:
                self._refund(name, sum(map(len, incoming.parts)), now_s)

    def _take_batch(self, batch: Batch, now_s: float) -> None:
        if not batch.answers.keys() <= self.result.awaited & self._sent.keys():
            raise Refusal("its sum holds an answer that is no longer awaited")
        if not self._endpoint.registry.revoked().isdisjoint(batch.answers):
            raise Refusal("its sum holds a revoked device's answer")
        assert self.request.merge
        self.request.merge(batch.sums)
        self._endpoint.traffic += batch.traffic
        for name, refusal in batch.answers.items():
            self._reached(name, refusal, batch.standings.get(name), now_s)

    def _reached(self, name: str, refusal: str | None, standing: Standing | None, now_s: float) -> None:
        """Unless the device says otherwise, it now holds what it was sent."""
        standing = standing or Standing(self._query.assets.digests, self._sent[name].model, 0)
        self._endpoint.registry.note(name, standing)
        self._endpoint.transfers.stop_offering(name)
        self._count(name, refusal, now_s)

    def _count(self, name: str, refusal: str | None, now_s: float) -> None:
        if refusal:
            self._endpoint.refusals.note(f"{name!r} in round {self._query.info.round}", refusal, now_s)
        self._answered(name, refusal)

    def _nudge(self, name: str, now_s: float, *, repeat: bool = False) -> bool:
        """Unless the device's budget has no room for it."""
        if self._left_bytes(name, now_s) < self._nudge_bytes(name):
            return False
        self._budget.debit(name, self._nudge_bytes(name), now_s)
        self._sent[name].repeats += 1
        self._endpoint.send(name, Nudge(self._number, repeat, name not in self._shards.worker_of), paid=True)
        return True

    def _ask_again(self, name: str, now_s: float) -> None:
        """A worker may hold the answer still, so it is given some time."""
        self._unheard_answers[name] += 1
        worker = self._shards.worker_of.get(name)
        if worker and self._unheard_answers[name] > WORKER_PATIENCE:
            self._shards.give_up(worker, "answers do not come through it", now_s)
        elif not worker or self._unheard_answers[name] > 1:
            super()._ask_again(name, now_s)

    def _redirect(self, names: Sequence[str], now_s: float) -> None:
        for name in filter(self.result.awaited.__contains__, names):
            if name in self._sent:
                self._nudge(name, now_s, repeat=True)
            else:
                self._invite_all([name], now_s)

    def _lose(self, name: str, now_s: float) -> None:
        self._budget.debit(name, self._nudge_bytes(name), now_s)
        super()._lose(name, now_s)

    def _nudge_bytes(self, name: str) -> int:
        return NUDGE_BYTES + 2 * len(self._endpoint.topics.down(name))

    def _left_bytes(self, name: str, now_s: float) -> float:
        """One nudge is held back, for asking a device that did not answer whether it is still there."""
        return self._budget.left_bytes(name, now_s) - self._nudge_bytes(name)

    def _refund(self, name: str, reply_bytes: int, now_s: float) -> None:
        """Each nudge may have drawn one more copy of the answer."""
        sent = self._sent[name]
        if sent.allowance_bytes is not None:
            most = (1 + sent.repeats) * most_bytes(
                self._endpoint.topics.up(name), reply_bytes + sent.wants_bytes
            )
            self._budget.debit(name, -max(sent.allowance_bytes - most, 0), now_s)
