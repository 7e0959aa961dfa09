"""Every call of a private run: planning an attempt, gathering its sum under cover, and trying again."""

import logging
import os
from collections.abc import Collection, Generator
from dataclasses import dataclass, replace

import msgspec

from ..experiment.run_folder import PrivacySpent, RoundRecord, RunFolder
from ..experiment.task.task import Task
from ..federated import Aggregate, Aggregator, WeightedMean
from ..federated.aggregation import State
from ..federated.private.spec import PrivacySpec, SumProtocol
from ..foundation import FedlingError
from ..privacy import ModularVector
from ..privacy.neighbours import LEAST_SUMMED
from ..privacy.secagg_messages import Authenticator
from ..privacy.secagg_server import TooFew
from ..privacy.wrapping import InvalidSum
from ..protocol import Traffic
from .client_registry import draw
from .dp import NoisyPlan, NoisyPlanner
from .exact_plan import ExactPlan
from .quorum import MAX_FAILED_ATTEMPTS, MAX_REFUSED_ATTEMPTS, commonest, is_absence, share_of
from .secagg import Gathering
from .transport import Audience, ExchangeResult, Request

log = logging.getLogger(__name__)

Plan = ExactPlan | NoisyPlan


@dataclass(frozen=True)
class Guarded:
    """A call's result, and the share of the fleet that was asked for it."""

    outcome: ExchangeResult
    aggregate: Aggregate | None = None
    participation: float = 1.0


class Guardian:
    def __init__(
        self, task: Task, aggregator: Aggregator, folder: RunFolder | None, finished_rounds: int
    ) -> None:
        self._task, self._settings, self._aggregator = task, task.privacy, aggregator
        self._least = LEAST_SUMMED if task.privacy.hides_updates else 1
        epsilon = task.privacy.epsilon
        self._noisy = NoisyPlanner(task, epsilon, folder, finished_rounds) if epsilon else None
        self.authenticator: Authenticator | None = (
            None  # without one, as with wire = false, lanes are added in the clear
        )

    def spent(self) -> PrivacySpent:
        settings = self._settings
        spent = PrivacySpent(secure_aggregation=settings.secure_aggregation, key_holder=settings.key_holder)
        return self._noisy.with_spending(spent) if self._noisy else spent

    def published(self, record: RoundRecord) -> RoundRecord:
        """With the budget, without names and, where the sample is secret, without a measure of its size."""
        replaced, spent = msgspec.structs.replace, self.spent()
        if self._settings.hides_sample:
            spent = replaced(spent, devices=None, epsilon_if_seen=None)
            record = replaced(
                record, invited=0, updates=0, bytes=Traffic(), first_download_bytes=0, elapsed_s=0.0
            )
        return replaced(
            record, privacy=spent, refused={} if self._settings.hides_participants else record.refused
        )

    def conduct(self, call: Request) -> Generator[Request, ExchangeResult, Guarded]:
        collect, state, refusals = call.collect, call.collect.state, 0
        if collect.aggregator is not self._aggregator and not isinstance(collect.aggregator, WeightedMean):
            raise FedlingError("Under [privacy] no aggregator sees single results. Use the process's own.")
        attempt = 0
        while True:
            attempt += 1
            whom = replace(
                call.whom, least=self._least, must=self.authenticator and self._settings.key_holder
            )
            census = yield replace(call, whom=whom, is_census=True)
            if len(census.online) < self._least:
                return Guarded(census)
            plan = self._plan(call, census.online, attempt, state)
            gathering = self._gathering(call, plan, attempt)
            try:
                aggregate = plan.aggregate(gathering, (yield from self._total(gathering, plan)))
            except (TooFew, InvalidSum) as failure:
                why = f"Round {call.round} was abandoned, as {failure}."
                why += f" {commonest(gathering.refused)}" if gathering.refused else ""
                if call.whom.audience is Audience.POLL:
                    log.warning("%s", why)
                    return Guarded(ExchangeResult((gathering.last or census).spent))
                refusals += self._refusals_in(failure, gathering)
                if refusals >= MAX_REFUSED_ATTEMPTS or attempt >= MAX_FAILED_ATTEMPTS:
                    raise FedlingError(f"{why} Finished rounds are kept.") from None
                log.warning("%s Trying again.", why)
                state = {} if isinstance(failure, InvalidSum) and not self._noisy else state
                continue
            if not plan.is_pilot:
                return Guarded(gathering.outcome(), aggregate, plan.asked / len(census.online))
            state = aggregate.state

    def _refusals_in(self, failure: TooFew | InvalidSum, gathering: Gathering) -> int:
        """How much this failure counts towards giving up."""
        if isinstance(failure, TooFew) and self._least < failure.cohort <= gathering.call.whom.size:
            self._least = failure.cohort  # for which it now waits
            return 0
        if self._noisy and gathering.is_refused:  # trying again might cost budget
            return MAX_REFUSED_ATTEMPTS
        return isinstance(failure, InvalidSum) or not all(map(is_absence, gathering.refused.values()))

    def _plan(self, call: Request, online: Collection[str], attempt: int, state: State) -> Plan:
        size = max(call.whom.size, self._least)
        if self._noisy:
            return self._noisy.plan(call, online, size, self._least, state)
        cohort = draw(online, size, self._task.training.seed, call.round, attempt - 1)
        clips = self._task.aggregation.rule != "mean" and call.collect.aggregator is self._aggregator
        return ExactPlan(self._task, call, cohort, attempt, state, clips=clips)

    def _gathering(self, call: Request, plan: Plan, attempt: int) -> Gathering:
        training, settings = self._task.training, self._settings
        protocol: SumProtocol = "clear"
        if self.authenticator and settings.hides_updates:
            protocol = "masked" if settings.secure_aggregation else "encrypted"
        # Sums that repeat the same work would give away a device that is in only one of them.
        first_sum = 1 if call.collect.state else 2  # a pilot comes before it
        seed = training.seed + 2**31 * (attempt if plan.is_pilot or attempt > first_sum else 0)
        order = call.collect.order(seed, None, PrivacySpec(plan.scheme, protocol, os.urandom(16)))
        needed = self._least
        if settings.hides_sample:  # what comes of a secret sample must not depend on its size
            needed = 0
        elif settings.hides_updates and call.whom.audience is Audience.DRAW:
            needed = max(needed, share_of(training.quorum, len(plan.cohort)))
        shape = plan.scheme.shape(call.collect.work, call.assets.bundle)
        return Gathering(call, order, shape, plan.cohort, needed, plan.before_release)

    def _total(self, gathering: Gathering, plan: Plan) -> Generator[Request, ExchangeResult, ModularVector]:
        settings = self._settings
        if self.authenticator and settings.key_holder:
            total = yield from gathering.encrypted(self.authenticator, settings.key_holder)
        elif self.authenticator and settings.secure_aggregation:
            total = yield from gathering.masked(self.authenticator)
        else:
            total = yield from plan.in_clear(gathering)
        if settings.hides_updates and total.wide[0] != gathering.devices:
            raise InvalidSum("its masks did not cancel")
        return total
