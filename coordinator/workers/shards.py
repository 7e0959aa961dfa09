"""The coordinator's side of its workers: who adds up whose answers, and when a worker is given up."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...federated.aggregation import State
from ...foundation import Refusal, pack, unpack_arrays
from ...protocol import frames
from ...protocol.messages import Assign, Merged, Message, Nudge, Partial, Status
from ..endpoint import ServerEndpoint, VerifiedMessage
from ..replies import ReplyAccumulator
from .worker import Batch, Shard

log = logging.getLogger(__name__)

READY_S = 5.0
SILENCE_S = 15.0


@dataclass
class _AssignedShard:
    devices: Sequence[str]
    owed: int  # answers
    heard_by_s: float
    merged: int = 0  # batches


class Shards:
    """One exchange's cohort, divided among the workers."""

    def __init__(
        self,
        endpoint: ServerEndpoint,
        replies: ReplyAccumulator,
        on_ready: Callable[[Sequence[str], float], None],
        on_batch: Callable[[Batch, float], None],
        on_loss: Callable[[Sequence[str], float], None],
    ) -> None:
        """`on_batch` may refuse a batch, which is then not merged."""
        self._endpoint, self._replies = endpoint, replies
        self._on_ready, self._on_batch, self._on_loss = on_ready, on_batch, on_loss
        self._shards: dict[str, _AssignedShard] = {}
        self.worker_of: dict[str, str] = {}

    @property
    def wake_at_s(self) -> float:
        return min((shard.heard_by_s for shard in self._shards.values()), default=math.inf)

    def assign(self, cohort: Sequence[str], rule: str, state: State, bundle: bytes, now_s: float) -> None:
        registry = self._endpoint.registry
        workers = sorted(registry.workers)[: len(cohort)]
        for index, worker in enumerate(workers):
            devices = cohort[index :: len(workers)]
            self._shards[worker] = _AssignedShard(devices, len(devices), now_s + READY_S)
            self.worker_of |= dict.fromkeys(devices, worker)
            keys = {name: registry.members[name].verifying_key for name in devices}
            packed = pack(Shard(self._replies.order, rule, state, keys))
            self._endpoint.send(worker, Assign(self._replies.exchange), [packed, bundle])

    def via(self, name: str) -> tuple[str, bytes] | None:
        worker = self.worker_of.get(name)
        return (worker, self._endpoint.registry.members[worker].sealing_key) if worker else None

    def wanted(self, worker: str, message: Message) -> int | None:
        shard = self._shards.get(worker)
        return (
            frames.MAX_MESSAGE_BYTES
            if shard and message == Partial(self._replies.exchange, shard.merged)
            else None
        )

    def hear(self, incoming: VerifiedMessage, now_s: float) -> None:
        worker, shard = incoming.name, self._shards.get(incoming.name)
        match incoming.message:
            case Partial(exchange, number) if (
                shard and exchange == self._replies.exchange and number <= shard.merged
            ):
                if number == shard.merged:
                    self._merge(shard, incoming, now_s)
                self._endpoint.send(worker, Merged(exchange, number))
            case frames.Chunk() if shard:
                shard.heard_by_s = now_s + SILENCE_S
            case frames.Gone():
                self.give_up(worker, "it has gone", now_s)
            case Status() as status if (
                incoming.reconnected and status.standing.exchange != self._replies.exchange
            ):
                self.give_up(worker, "it has restarted", now_s)

    def tick(self, now_s: float) -> None:
        for worker in [worker for worker, shard in self._shards.items() if now_s >= shard.heard_by_s]:
            self.give_up(worker, "it does not answer", now_s)

    def close(self) -> None:
        for worker, shard in self._shards.items():
            if shard.owed:
                self._endpoint.send(worker, Nudge(0))

    def give_up(self, worker: str, why: str, now_s: float) -> None:
        """Nothing more of this worker's counts in this exchange, so its devices can safely answer again."""
        if shard := self._shards.pop(worker, None):
            log.warning("Going on without %s, as %s.", worker, why)
            for name in shard.devices:
                del self.worker_of[name]
            self._endpoint.transfers.stop_receiving(worker, now_s)
            self._endpoint.lose(worker)
            self._on_loss(shard.devices, now_s)

    def _merge(self, shard: _AssignedShard, incoming: VerifiedMessage, now_s: float) -> None:
        try:
            batch = unpack_arrays(Batch, self._replies.unseal(incoming))
            if any(self.worker_of.get(name) != incoming.name for name in batch.answers):
                raise Refusal("it answered for a device of another shard")
            self._on_batch(batch, now_s)
        except Refusal as refusal:
            self.give_up(incoming.name, str(refusal), now_s)
            return
        self._replies.receipts |= {name: one for name, one in batch.receipts.items() if name in batch.answers}
        shard.merged += 1
        shard.owed -= len(batch.answers)
        shard.heard_by_s = now_s + SILENCE_S if shard.owed else math.inf
        if shard.merged == 1:
            self._on_ready(shard.devices, now_s)
