"""The default summation: one exchange, in which the task's aggregator sees each device's result."""

from collections.abc import Callable
from dataclasses import replace

from ..federated import Accumulator, Order
from ..quantization import Layout, Model
from .rounds import Attempt, Pilot, RoundResult, Summation, require_quorum
from .sampling import Cohort, draw
from .transport import Request, Transport

MAX_HELD_UPDATES = 64
PILOT_DEVICES = 24  # that go first where a cohort is larger

# Wraps the accumulator of updates to a model, to look for anomalies in them.
WrapAccumulator = Callable[[Accumulator, Layout, Model], Accumulator]


class PlainSum(Summation):
    """Adds up results as they arrive, with no privacy from the coordinator."""

    sees_results = True

    def __init__(self, screening: WrapAccumulator) -> None:
        self._screening = screening

    async def run(self, transport: Transport, attempt: Attempt, cohort: Cohort) -> RoundResult | Pilot | None:
        query, names = attempt.query, cohort.names
        order, accumulator = self._open(attempt, cohort)
        # An aggregator with no bounds yet holds every update. A few devices go first, to give it some.
        needs_bounds = not (accumulator.streams or query.task.aggregation.is_robust or attempt.pilots)
        if is_pilot := needs_bounds and len(names) > MAX_HELD_UPDATES:
            names = draw(names, PILOT_DEVICES, query.task.training.seed, attempt.failures)
        quorum = query.quorum_of(len(names)) if query.sampler.needs_quorum else 0
        request = Request(
            query,
            names,
            order,
            accumulator.accumulate,
            merge=accumulator.merge if order.work.makes_update and accumulator.streams else None,
            state=attempt.state,
            draw=attempt.failures if quorum else None,
            quorum=quorum,
        )
        answers = await transport.exchange(request)
        require_quorum(len(answers.accepted), quorum, len(names), answers.refused, spare=len(names) - quorum)
        if not answers.accepted:
            return RoundResult()
        if is_pilot:
            return Pilot(accumulator.report().state)
        await transport.in_background()
        accepted = dict.fromkeys(answers.accepted, query.info.round)
        return RoundResult(
            accumulator.report(),
            cohort.participation,
            len(names),
            accepted,
            answers.refused,
            answers.receipts,
        )

    def _open(self, attempt: Attempt, cohort: Cohort) -> tuple[Order, Accumulator]:
        """The aggregator's two halves: the devices' order, and the accumulator of their results.

        By default an update passes through `Screening` and `Clipped` on its way to `WeightedMean`.
        """
        query, aggregation = attempt.query, attempt.query.aggregation
        layout = attempt.query.assets.basis.layout
        accumulator = aggregation.aggregator.zero(attempt.state, layout)
        if aggregation.work.makes_update:
            accumulator = self._screening(accumulator, layout, aggregation.model)
        info = replace(query.info, participation=cohort.participation)
        upload = aggregation.aggregator.upload(attempt.state, layout, info)
        return aggregation.order(query.task.training.seed, upload), accumulator
