"""One try at an exchange with devices: inviting them, hearing them, and adding up what they answer."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ..foundation import Refusal
from ..protocol.exchange import Exchange
from ..protocol.frames import Gone
from ..protocol.identity import WORKERS
from ..protocol.messages import LATE, Decline, Invite, Message, Nudge, Reply, Standing, Status
from ..protocol.traffic import most_bytes, room_for_parts
from ..quantization import PatchHistory
from .budget import ByteBudget
from .endpoint import ServerEndpoint, VerifiedMessage
from .ledger_writer import head_for
from .replies import ReplyAccumulator
from .transport import Request
from .workers.shards import Shards
from .workers.worker import Batch

PATCH_SHARE = 0.65  # of a budget that is too small for both directions
WANTS_SHARE = 0.01  # of a budget, for pulling the chunks of an answer
NUDGE_BYTES = 300  # a nudge and the status that answers it, beside their topics
WORKER_PATIENCE = 3  # nudges, after which an answer that has not come through a worker counts against it


@dataclass
class _Sent:
    model: bytes  # what the device will hold
    allowance_bytes: int | None
    wants_bytes: int  # about what pulling the invitation took
    repeats: int = 0  # how often it may have sent its answer again


class OpenExchange:
    def __init__(
        self,
        call: Request,
        exchange: Exchange,
        replies: ReplyAccumulator,
        endpoint: ServerEndpoint,
        history: PatchHistory,
        budget: ByteBudget,
    ) -> None:
        self.call, self.exchange, self.replies = call, exchange, replies
        self.first_download_bytes = 0
        self._endpoint, self._history, self._budget = endpoint, history, budget
        self._order = replies.order.to_bytes()
        self._sent: dict[str, _Sent] = {}
        self._unheard_answers = Counter[str]()
        self._shards = Shards(endpoint, replies, self._invite_all, self._take_batch, self._redirect)

    @property
    def wake_at_s(self) -> float:
        return min(self.exchange.wake_at_s, self._shards.wake_at_s)

    def begin(self, rule: str | None, now_s: float) -> None:
        """Workers that are online take the answers, if they can run the `rule` and no budget holds."""
        cohort = self.exchange.invited
        if rule and self._endpoint.registry.workers and self._budget.most_bytes == math.inf:
            self._shards.assign(cohort, rule, self.call.collect.state, self.call.assets.blobs[0], now_s)
        else:
            self._invite_all(cohort, now_s)

    def tick(self, now_s: float) -> None:
        self._shards.tick(now_s)
        for name in self.exchange.due_nudges(now_s):
            if self._endpoint.transfers.receiving(name) or self._nudge(name, now_s):
                self.exchange.nudged(name, now_s)

    def wanted(self, name: str, message: Message) -> int | None:
        if name in WORKERS:
            return self._shards.wanted(name, message)
        awaited = name in self.exchange.awaited and name not in self._shards.worker_of
        return self.replies.max_result_bytes if awaited and message == Reply(self.exchange.number) else None

    def hear(self, incoming: VerifiedMessage, now_s: float) -> None:
        name, exchange = incoming.name, self.exchange
        if name in WORKERS:
            self._shards.hear(incoming, now_s)
        if name not in exchange.awaited or name not in self._sent:
            return
        exchange.heard(name)
        match incoming.message:
            case Gone():
                exchange.left(name, now_s)
            case Status(standing=Standing(exchange=exchange.number, answered=answered)):
                if answered:
                    self._ask_again(name, now_s)
            case Status() as status if status.asked or incoming.reconnected:
                self._endpoint.transfers.stop_receiving(name, now_s)
                self._invite(name, now_s)
            case Reply(exchange.number) | Decline(exchange.number) if name not in self._shards.worker_of:
                standing = incoming.message.standing if isinstance(incoming.message, Decline) else None
                self._answered(name, self.replies.take(incoming), standing, now_s)
                if standing is None:
                    self._refund(name, sum(map(len, incoming.parts)), now_s)

    def drop(self, names: set[str], why: str) -> None:
        for name in names & self.exchange.awaited.keys():
            self.exchange.answer(name, why)

    @property
    def refusals(self) -> dict[str, str]:
        return self.exchange.refused | dict.fromkeys(self.exchange.awaited, LATE)

    def close(self, now_s: float, *, absent: bool = True) -> None:
        """If those who have not answered are `absent`, they are not drawn again until they send a status."""
        endpoint = self._endpoint
        for name in (*self.exchange.awaited, *endpoint.registry.workers):
            endpoint.transfers.stop_offering(name)
            endpoint.transfers.stop_receiving(name, now_s)
        self._shards.close()
        for name in self._sent.keys() & endpoint.left_bytes.keys():
            self._budget.debit(name, -int(endpoint.left_bytes.pop(name)), now_s)
        for name in self.exchange.awaited if absent else ():
            self._budget.debit(name, self._nudge_bytes(name), now_s)
            endpoint.lose(name)

    def _invite_all(self, names: Sequence[str], now_s: float) -> None:
        for name in names:
            if name in self.exchange.awaited:
                self._invite(name, now_s)

    def _invite(self, name: str, now_s: float) -> None:
        if not self.exchange.invite(name, now_s):
            return
        endpoint, call, topic = self._endpoint, self.call, self._endpoint.topics.down(name)
        member, via = endpoint.registry.members[name], self._shards.via(name)
        assets = call.assets.missing_from(member.assets)
        left_bytes, allowance = self._left_bytes(name, now_s), None
        fixed_bytes = sum(map(len, assets)) + len(self._order)
        least_reply_bytes = most_bytes(topic, self.replies.order.least_result_bytes(self.replies.bundle)) + 16
        room = room_for_parts(topic, (1 - WANTS_SHARE) * left_bytes - least_reply_bytes) - fixed_bytes
        # In round numbers, so that devices at one version share a partial patch.
        patch = self._history.patch_from(
            member.model, room if room == math.inf else PATCH_SHARE * room // 64 * 64
        )
        if left_bytes < math.inf:
            if len(patch.content) > room:
                self._budget.lacks_room(name)
                self._answered(name, "its byte budget has no room for this round", None, now_s, reached=False)
                return
            down_bytes = most_bytes(topic, fixed_bytes + len(patch.content))
            most_useful = least_reply_bytes + (
                self.replies.layout.size if self.replies.order.work.makes_update else 0
            )
            allowance = int(min((1 - WANTS_SHARE) * left_bytes - down_bytes, 2 * most_useful))
            down_bytes += int(WANTS_SHARE * allowance)
            self._budget.debit(name, down_bytes + allowance, now_s)
            endpoint.left_bytes[name] = endpoint.left_bytes.get(name, 0) + down_bytes
        parts = [patch.content, *assets, *([call.script.payload(name)] if call.script else ())]
        if not member.model:
            self.first_download_bytes += len(patch.content) + sum(map(len, assets))
        self._sent[name] = _Sent(patch.result, allowance, int(WANTS_SHARE * sum(map(len, parts))))
        model, accepted_round = call.assets.name_of(patch.result), call.accepted_rounds.get(name, 0)
        invite = Invite(
            self.exchange.number, call.round, patch.base, model, accepted_round, self._order, allowance, via
        )
        endpoint.send(name, msgspec.structs.replace(invite, head=head_for(call, len(self._sent) - 1)), parts)

    def _nudge(self, name: str, now_s: float, *, repeat: bool = False) -> bool:
        """Unless the device's budget has no room for it."""
        if self._left_bytes(name, now_s) < self._nudge_bytes(name):
            return False
        self._budget.debit(name, self._nudge_bytes(name), now_s)
        self._sent[name].repeats += 1
        self._endpoint.send(
            name, Nudge(self.exchange.number, repeat, name not in self._shards.worker_of), paid=True
        )
        return True

    def _nudge_bytes(self, name: str) -> int:
        return NUDGE_BYTES + 2 * len(self._endpoint.topics.down(name))

    def _left_bytes(self, name: str, now_s: float) -> float:
        """One nudge is held back, for asking a device that did not answer whether it is still there."""
        return self._budget.left_bytes(name, now_s) - self._nudge_bytes(name)

    def _ask_again(self, name: str, now_s: float) -> None:
        """The device has answered. MQTT keeps order, so unless a worker has that answer it was lost."""
        self._unheard_answers[name] += 1
        worker = self._shards.worker_of.get(name)
        if worker and self._unheard_answers[name] > WORKER_PATIENCE:
            self._shards.give_up(worker, "answers do not come through it", now_s)
        elif not self._endpoint.transfers.receiving(name) and (not worker or self._unheard_answers[name] > 1):
            self._nudge(name, now_s, repeat=True)

    def _redirect(self, names: Sequence[str], now_s: float) -> None:
        for name in filter(self.exchange.awaited.__contains__, names):
            if name in self._sent:
                self._nudge(name, now_s, repeat=True)
            else:
                self._invite(name, now_s)

    def _take_batch(self, batch: Batch, now_s: float) -> None:
        if not batch.answers.keys() <= self.exchange.awaited.keys() & self._sent.keys():
            raise Refusal("its sum holds an answer that is no longer awaited")
        if not self._endpoint.registry.revoked().isdisjoint(batch.answers):
            raise Refusal("its sum holds a revoked device's answer")
        self.replies.accumulator.merge(batch.sums)
        self._endpoint.traffic.up += batch.traffic.up
        self._endpoint.traffic.down += batch.traffic.down
        for name, refusal in batch.answers.items():
            self._answered(name, refusal, batch.standings.get(name), now_s)

    def _answered(
        self, name: str, refusal: str | None, standing: Standing | None, now_s: float, *, reached: bool = True
    ) -> None:
        if reached:
            self._endpoint.registry.note(
                name, standing or Standing(self.call.assets.digests, self._sent[name].model, 0)
            )
            self._endpoint.transfers.stop_offering(name)
        if refusal:
            self._endpoint.refusals.note(f"{name!r} in round {self.call.round}", refusal, now_s)
        self.exchange.answer(name, refusal)

    def _refund(self, name: str, reply_bytes: int, now_s: float) -> None:
        """Each nudge may have drawn one more copy of the answer."""
        sent = self._sent[name]
        if sent.allowance_bytes is not None:
            most = (1 + sent.repeats) * most_bytes(
                self._endpoint.topics.up(name), reply_bytes + sent.wants_bytes
            )
            self._budget.debit(name, -max(sent.allowance_bytes - most, 0), now_s)
