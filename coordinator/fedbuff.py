"""Buffered asynchronous training (FedBuff, Nguyen et al. 2022).

A fixed number of devices is always at work, each on the model of the round in which it was invited. A
round ends once enough updates have come. One whose staleness is `s` rounds counts `1 / sqrt(1 + s)` times.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from ..federated import Accumulator, Contribution
from ..ledger.entries import Receipt
from .plain_sum import PlainSum, WrapAccumulator
from .rounds import Abandoned, Attempt, Pilot, RoundResult
from .sampling import Cohort, draw
from .transport import ExchangeResult, Request, Transport


class BufferedSum(PlainSum):
    """Takes a round's updates from a buffer. Work that makes no update is asked for in the plain way."""

    def __init__(self, screening: WrapAccumulator, size: int) -> None:
        super().__init__(screening)
        self._size = size
        self._buffer = deque[tuple[str, int, Contribution]]()  # each with its device and round
        self._exchanges: list[ExchangeResult] = []
        self._receipts: dict[str, Receipt] = {}  # of the updates in the buffer
        self._refused: dict[str, str] = {}
        self._invited: set[str] = set()  # for this round; again, they would send the same update

    async def sample(self, transport: Transport, attempt: Attempt, available: Sequence[str]) -> Cohort:
        """As many as are missing from those at work."""
        query, settings, at_work = attempt.query, attempt.query.task.training, self._at_work()
        free = [name for name in available if name not in at_work]
        if not query.aggregation.work.makes_update:
            spares_work = free and query.sampler.needs_quorum  # asking a device ends its work in hand
            return await super().sample(transport, attempt, free if spares_work else available)
        size = self._size_for(transport)
        participation = min(size / len(available), 1)
        if len(self._buffer) >= size:
            return Cohort([], participation)
        buffered = {name for name, _, _ in self._buffer}
        free = [name for name in free if name not in buffered]
        untried = [name for name in free if name not in self._invited]
        if free and not untried and not at_work:
            failed, self._invited = self._invited - buffered, set()
            refused = {name: why for name, why in self._refused.items() if name in failed}
            spare = max(len(failed) + len(buffered) - size, 0)
            raise Abandoned("it cannot fill its buffer", refused, spare)
        missing = settings.devices_per_round - len(at_work)
        return Cohort(
            draw(untried, missing, settings.seed, query.info.round, transport.exchanges), participation
        )

    async def run(self, transport: Transport, attempt: Attempt, cohort: Cohort) -> RoundResult | Pilot | None:
        query, round = attempt.query, attempt.query.info.round
        if not query.aggregation.work.makes_update:
            return await super().run(transport, attempt, cohort)
        order, accumulator = self._open(attempt, cohort)
        if len(self._buffer) >= (size := self._size_for(transport)):
            result = self._drain(size, round, accumulator)
            await transport.in_background()
            return replace(result, aggregate=accumulator.report(), participation=cohort.participation)

        def keep(name: str, contribution: Contribution) -> None:
            self._buffer.append((name, round, contribution))

        if cohort.names:
            self._invited.update(cohort.names)
            request = Request(query, cohort.names, order, keep, draw=0, quorum=1)
            self._exchanges.append(await transport.start(request))
        await transport.next_change()
        return None

    def _size_for(self, transport: Transport) -> int:
        return min(self._size, transport.fleet_size or self._size)

    def _at_work(self) -> set[str]:
        """It also takes over what the started exchanges have found, and forgets those that have closed."""
        for exchange in self._exchanges:
            self._receipts |= exchange.receipts
            exchange.receipts.clear()
            if not exchange.awaited:
                self._refused |= exchange.refused
        self._exchanges = [exchange for exchange in self._exchanges if exchange.awaited]
        return {name for exchange in self._exchanges for name in exchange.awaited}

    def _drain(self, size: int, round: int, accumulator: Accumulator) -> RoundResult:
        accepted = {}
        for _ in range(size):
            name, invited_in, contribution = self._buffer.popleft()
            assert contribution.update is not None and contribution.state_update is not None
            factor = (1 + round - invited_in) ** -0.5
            update, state_update = contribution.update.scaled(factor), factor * contribution.state_update
            accumulator.accumulate(name, replace(contribution, update=update, state_update=state_update))
            accepted[name] = invited_in
        refused = {name: why for name, why in self._refused.items() if name not in accepted}
        self._refused, self._invited = {}, set()
        receipts = {name: self._receipts.pop(name) for name in accepted}
        return RoundResult(None, 1.0, len(accepted) + len(refused), accepted, refused, receipts)
