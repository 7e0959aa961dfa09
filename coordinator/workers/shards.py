"""The coordinator's side of its workers: who adds up whose answers, and when a worker is given up."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...federated.aggregation import State
from ...foundation import Refusal, pack, unpack_arrays
from ...protocol import frames
from ...protocol.messages import Assign, Merged, Message, Nudge, Partial, Status
from ..endpoint import Heard, Switchboard
from ..replies import Tally
from .worker import Batch, Shard

log = logging.getLogger(__name__)

READY_S = 5.0
SILENCE_S = 15.0


@dataclass
class _Post:
    devices: Sequence[str]
    owed: int  # answers
    heard_by_s: float
    merged: int = 0  # batches


class Shards:
    def __init__(
        self,
        board: Switchboard,
        tally: Tally,
        on_ready: Callable[[Sequence[str], float], None],
        on_batch: Callable[[Batch, float], None],
        on_loss: Callable[[Sequence[str], float], None],
    ) -> None:
        """`on_batch` may refuse a batch, which is then not merged."""
        self._board, self._tally = board, tally
        self._on_ready, self._on_batch, self._on_loss = on_ready, on_batch, on_loss
        self._posts: dict[str, _Post] = {}
        self.worker_of: dict[str, str] = {}

    @property
    def wake_at_s(self) -> float:
        return min((post.heard_by_s for post in self._posts.values()), default=math.inf)

    def assign(self, cohort: Sequence[str], rule: str, state: State, bundle: bytes, now_s: float) -> None:
        roster = self._board.roster
        workers = sorted(roster.workers)[: len(cohort)]
        for index, worker in enumerate(workers):
            devices = cohort[index :: len(workers)]
            self._posts[worker] = _Post(devices, len(devices), now_s + READY_S)
            self.worker_of |= dict.fromkeys(devices, worker)
            keys = {name: roster.members[name].verifying_key for name in devices}
            shard = pack(Shard(self._tally.order, rule, state, keys))
            self._board.send(worker, Assign(self._tally.exchange), [shard, bundle])

    def via(self, name: str) -> tuple[str, bytes] | None:
        worker = self.worker_of.get(name)
        return (worker, self._board.roster.members[worker].sealing_key) if worker else None

    def wanted(self, worker: str, message: Message) -> int | None:
        post = self._posts.get(worker)
        return (
            frames.MAX_MESSAGE_BYTES
            if post and message == Partial(self._tally.exchange, post.merged)
            else None
        )

    def hear(self, heard: Heard, now_s: float) -> None:
        worker, post = heard.name, self._posts.get(heard.name)
        match heard.message:
            case Partial(exchange, number) if (
                post and exchange == self._tally.exchange and number <= post.merged
            ):
                if number == post.merged:
                    self._merge(post, heard, now_s)
                self._board.send(worker, Merged(exchange, number))
            case frames.Chunk() if post:
                post.heard_by_s = now_s + SILENCE_S
            case frames.Gone():
                self.give_up(worker, "it has gone", now_s)
            case Status() as status if heard.reconnected and status.standing.exchange != self._tally.exchange:
                self.give_up(worker, "it has restarted", now_s)

    def tick(self, now_s: float) -> None:
        for worker in [worker for worker, post in self._posts.items() if now_s >= post.heard_by_s]:
            self.give_up(worker, "it does not answer", now_s)

    def close(self) -> None:
        for worker, post in self._posts.items():
            if post.owed:
                self._board.send(worker, Nudge(0))

    def give_up(self, worker: str, why: str, now_s: float) -> None:
        """Nothing more of this worker's counts in this exchange, so its devices can safely answer again."""
        if post := self._posts.pop(worker, None):
            log.warning("Going on without %s, as %s.", worker, why)
            for name in post.devices:
                del self.worker_of[name]
            self._board.transfers.stop_receiving(worker, now_s)
            self._board.lose(worker)
            self._on_loss(post.devices, now_s)

    def _merge(self, post: _Post, heard: Heard, now_s: float) -> None:
        try:
            batch = unpack_arrays(Batch, self._tally.unseal(heard))
            if any(self.worker_of.get(name) != heard.name for name in batch.answers):
                raise Refusal("it answered for a device of another shard")
            self._on_batch(batch, now_s)
        except Refusal as refusal:
            self.give_up(heard.name, str(refusal), now_s)
            return
        self._tally.receipts |= {name: one for name, one in batch.receipts.items() if name in batch.answers}
        post.merged += 1
        post.owed -= len(batch.answers)
        post.heard_by_s = now_s + SILENCE_S if post.owed else math.inf
        if post.merged == 1:
            self._on_ready(post.devices, now_s)
