"""Summation under [privacy]: devices turn their results into integer vectors, and only the total is used."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ..experiment import Task
from ..experiment.run_folder import PrivacySpent
from ..federated import Aggregate, Aggregator, WeightedMean
from ..federated.private.dp_mean import DpMean
from ..federated.private.secagg_quantizer import SecAggQuantizer
from ..federated.private.spec import PrivacySpec
from ..foundation import FedlingError, digest
from ..privacy import ModularVector
from ..privacy.neighbours import LEAST_SUMMED
from ..privacy.secagg_server import TooFew
from ..privacy.wrapping import InvalidSum
from .rounds import MAX_STRIKES, Abandoned, Attempt, Pilot, RoundResult, Summation
from .sampling import Cohort
from .secagg import ClearSum, HomomorphicSum, SecAggSum
from .transport import Transport

BITS_A_WEIGHT = 4.0


class PrivateSum(Summation):
    """A masked or encrypted sum without noise, on a quantizer that the cohort shares."""

    def __init__(self, task: Task, aggregator: Aggregator) -> None:
        """`aggregator` is the learning process's own, for which the devices' clipping stands in."""
        self._settings, self._aggregator = task.privacy, aggregator
        self.min_devices = LEAST_SUMMED if task.privacy.hides_updates else 1
        self.key_holder = task.privacy.key_holder
        self._protocol = (
            SecAggSum if task.privacy.secure_aggregation else HomomorphicSum if self.key_holder else ClearSum
        )

    def privacy_spent(self) -> PrivacySpent:
        return PrivacySpent(secure_aggregation=self._settings.secure_aggregation, key_holder=self.key_holder)

    async def sample(self, transport: Transport, attempt: Attempt, available: Sequence[str]) -> Cohort:
        await transport.in_background()
        return await super().sample(transport, replace(attempt, failures=_sums_before(attempt)), available)

    async def run(self, transport: Transport, attempt: Attempt, cohort: Cohort) -> RoundResult | Pilot | None:
        query, state, devices = attempt.query, attempt.state, len(cohort.names)
        task, work, bundle = query.task, query.aggregation.work, query.assets.bundle
        scheme = SecAggQuantizer()
        if work.makes_update:
            bits = BITS_A_WEIGHT / task.compression.coarseness if task.compression.preset == "auto" else 32
            seed = digest(f"{task.training.seed} {query.info.round} {_sums_before(attempt) + 1}".encode())
            clips = task.aggregation.rule != "mean" and query.aggregation.aggregator is self._aggregator
            scheme = SecAggQuantizer.planned(state, bundle, devices, bits, seed, clips=clips)

        def decode(total: ModularVector, summed: int, _refused: object) -> Aggregate:
            return scheme.aggregate(work, total, summed, devices, bundle, state)

        is_pilot = work.makes_update and not scheme.step
        result = await self._add_up(transport, attempt, cohort, scheme, decode, is_pilot=is_pilot)
        return Pilot(result.aggregate.state) if is_pilot and result.aggregate else result

    async def _add_up(
        self,
        transport: Transport,
        attempt: Attempt,
        cohort: Cohort,
        scheme: SecAggQuantizer | DpMean,
        decode: Callable[[ModularVector, int, dict[str, str]], Aggregate],
        before_release: Callable[[Collection[str]], None] = lambda _names: None,
        *,
        is_pilot: bool = False,
    ) -> RoundResult:
        """`decode` is given the total, the number of devices in it, and why others are not."""
        query, aggregation, number = attempt.query, attempt.query.aggregation, _sums_before(attempt) + 1
        aggregator = aggregation.aggregator
        if aggregator is not self._aggregator and not isinstance(aggregator, WeightedMean):
            raise FedlingError("Under [privacy] no aggregator sees single results. Use the process's own.")
        # Sums that repeat the same work would give away a device that is in only one of them.
        first_sum = 1 if aggregation.state else 2  # a pilot comes before it
        seed = query.task.training.seed + 2**31 * (number if is_pilot or number > first_sum else 0)
        needed = self.min_devices
        if self._settings.hides_sample:  # what comes of a secret sample must not depend on its size
            needed = 0
        elif self._settings.hides_updates and query.sampler.needs_quorum:
            needed = max(needed, query.quorum_of(len(cohort.names)))
        protocol = self._protocol if transport.authenticator else ClearSum
        order = aggregation.order(seed, None, PrivacySpec(scheme, protocol.name, os.urandom(16)))
        adding = protocol(transport, query, order, cohort.names, needed, before_release)
        try:
            total = await adding.total()
            if self._settings.hides_updates and total.wide[0] != len(adding.summed.accepted):
                raise InvalidSum("its masks did not cancel")
            aggregate = decode(total, len(adding.summed.accepted), adding.refused)
        except (Abandoned, TooFew, InvalidSum) as cause:
            raise self._failure(cause, adding, query.sampler.size) from None
        accepted = dict.fromkeys(adding.summed.accepted, query.info.round)
        refused = {name: why for name, why in adding.refused.items() if name not in accepted}
        return RoundResult(
            aggregate, cohort.participation, len(cohort.names), accepted, refused, adding.summed.receipts
        )

    def _failure(self, cause: Abandoned | TooFew | InvalidSum, adding: ClearSum, size: int) -> Abandoned:
        failure = cause if isinstance(cause, Abandoned) else Abandoned(str(cause), adding.refused)
        if isinstance(cause, TooFew) and self.min_devices < cause.cohort <= size:
            self.min_devices, failure.strikes = cause.cohort, 0  # its floors ask for so many: wait for them
        elif self.spends_budget and adding.is_refused:  # trying again might cost budget
            failure.strikes = MAX_STRIKES
        elif isinstance(cause, InvalidSum):  # perhaps the quantizer no longer fits
            failure.strikes, failure.forgets_state = 1, not self.spends_budget
        return failure


def _sums_before(attempt: Attempt) -> int:
    """Each sum, a pilot's too, has its own cohort and seeds."""
    return attempt.failures + attempt.pilots
