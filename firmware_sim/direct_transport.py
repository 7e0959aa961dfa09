"""The transport of `wire = false`: devices are called, not messaged, and exist only once they are drawn.

Work, codecs and aggregation are the real ones, and so is the resulting model. There are no signatures,
sealing or frames, so its bytes are payloads alone.
"""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Collection, Mapping, Sequence, Set

from ..coordinator import Training
from ..coordinator.client_registry import Member
from ..coordinator.transport import ExchangeResult, Query, Request, RunCost
from ..edge_client.client_state import ClientState
from ..edge_client.client_update import ClientTask, Declined, client_update
from ..edge_client.hardware import hardware_class
from ..foundation import Refusal
from ..ledger.entries import Receipt
from ..models.data import Source
from ..privacy.secagg_messages import Authenticator
from ..protocol import Identity
from ..protocol.identity import COORDINATOR
from ..protocol.messages import LATE, Card
from ..quantization import PatchHistory
from .attacks.adversary import Adversary
from .executor import Executor
from .virtual_network import IN_MEMORY

AT_ONCE = 16  # devices, so that memory stays flat in the cohort's size


class DirectTransport:
    """A `Transport` whose devices are all online and answer at once, so that no coroutine ever waits."""

    def __init__(self, training: Training, sources: Mapping[str, Source], executor: Executor) -> None:
        self._training, self._sources, self._executor = training, sources, executor
        adversary = Adversary.of(training.task, sources)
        self._update_fn = (
            adversary.among(executor.update_fn) if adversary else executor.update_fn or client_update
        )
        self._names, self._history = sorted(sources), PatchHistory(training.assets.basis)
        self._held: dict[str, tuple[tuple[bytes, ...], bytes]] = {}  # the digests of assets and model
        self._states: dict[str, ClientState] = {}  # of the devices that carry anything
        start = training.stored_cost
        self._bytes, self._first_bytes = copy.copy(start.bytes), start.first_download_bytes
        self._began_s = self.now_s - start.elapsed_s
        identity = Identity.unenrolled(COORDINATOR, IN_MEMORY)
        self.identity = training.folder.lasting(identity) if training.folder else identity
        self.authenticator: Authenticator | None = None
        self.members: dict[str, Member] = {}  # no device has an application to hand the model to
        self.cards: dict[bytes, Card] = {}
        self.fleet_size: int | None = len(sources)
        self.exchanges = 0

    def run(self) -> None:
        with contextlib.suppress(StopIteration):
            self._training.run(self).send(None)

    @property
    def now_s(self) -> float:
        return time.monotonic()

    @property
    def cost(self) -> RunCost:
        return RunCost(copy.copy(self._bytes), self._first_bytes, self.now_s - self._began_s)

    async def available(self, at_least: int, without: Set[str], including: Collection[str]) -> Sequence[str]:
        return [name for name in self._names if name not in without] if without else self._names

    async def exchange(self, request: Request) -> ExchangeResult:
        query, cohort, enough = request.query, request.cohort, request.enough
        result, self.exchanges = ExchangeResult(cohort), self.exchanges + 1
        self._history.advance(query.aggregation.model, (model for _, model in self._held.values()))
        for start in range(0, len(cohort), AT_ONCE):
            names = cohort[start : start + AT_ONCE]
            answers = self._executor.run([functools.partial(self._work, request, name) for name in names])
            for name, answer in zip(names, answers, strict=True):
                self._count_download(name, query)
                try:
                    if len(result.accepted) >= enough:
                        raise Refusal(LATE)
                    if isinstance(answer, Declined):
                        raise Refusal(answer.reason)
                    coded, receipt = answer
                    self._bytes.up += len(coded)
                    assets = query.assets
                    request.accumulate(
                        name, request.order.decode_result(coded, assets.bundle, assets.basis.layout)
                    )
                    result.accepted.append(name)
                    result.receipts[name] = receipt
                except Refusal as refusal:
                    result.refused[name] = str(refusal)
        return result

    async def start(self, request: Request) -> ExchangeResult:
        return await self.exchange(request)

    async def next_change(self, until_s: float = math.inf) -> None:
        """There is nothing to wait for."""

    async def in_background(self) -> None:
        """There is no network to keep clear of."""

    def _work(self, request: Request, name: str) -> tuple[bytes, Receipt] | Declined:
        query, state = request.query, self._states.get(name) or ClientState()
        examples = self._sources[name].read(query.assets.preprocessing.schema, query.assets.bundle.signature)
        weights, run = query.aggregation.model.weights, self._training.checkpoint.run
        task = ClientTask(name, query.info.round, request.order, weights, examples, hardware_class())
        result = state.update(run, query.accepted_rounds.get(name, 0), task, query.assets, self._update_fn)
        if state:
            self._states[name] = state
        if isinstance(result, Declined):
            return result
        return result.coded, Receipt.unsigned(name, result.coded, result.examples)  # hashed on all cores

    def _count_download(self, name: str, query: Query) -> None:
        assets, model = self._held.get(name, ((), b""))
        count = len(self._history.patch_from(model).content) + sum(
            map(len, query.assets.missing_from(assets))
        )
        self._bytes.down += count
        self._first_bytes += 0 if model else count
        self._held[name] = query.assets.digests, query.aggregation.model.digest
