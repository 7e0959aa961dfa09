"""The policy of a round: wait for devices, sample a cohort, add up its results, and retry if too few answer.

Training, evaluation and statistics all go through `collect`, on every transport and under every summation.
"""

import abc
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..experiment.run_folder import PrivacySpent
from ..federated import Aggregate
from ..federated.aggregation import State
from ..foundation import FedlingError
from ..ledger.entries import Receipt
from ..protocol.messages import LATE, OUT_OF_TIME
from .sampling import Cohort, draw
from .transport import Query, Transport

log = logging.getLogger(__name__)

MAX_FAILURES = 1000
MAX_STRIKES = 5  # failures whose cause is not likely to pass


@dataclass(frozen=True)
class Attempt:
    """One try at a query."""

    query: Query
    state: State  # the aggregator's, or what a pilot has made of it
    failures: int = 0  # before this try
    pilots: int = 0


@dataclass(frozen=True)
class RoundResult:
    """The aggregate that a query asked for, and who took part in it."""

    aggregate: Aggregate | None = None  # None when nobody answered
    participation: float = 1.0
    invited: int = 0
    accepted: Mapping[str, int] = field(default_factory=dict)  # the round that each was invited for
    refused: Mapping[str, str] = field(default_factory=dict)  # why, by device
    receipts: Mapping[str, Receipt] = field(default_factory=dict)


@dataclass(frozen=True)
class Pilot:
    """What a trial sum gives in place of a result: the state, such as clipping bounds, for the real one."""

    state: State


class Abandoned(Exception):
    """An attempt gave no sum. It is a strike if over `spare` devices refused for reasons that will last."""

    def __init__(self, why: str, refused: Mapping[str, str], spare: int = 0) -> None:
        lasting = {name: reason for name, reason in refused.items() if not is_absence(reason)}
        self.strikes = int(len(lasting) > spare)
        super().__init__(
            f"{why}. {commonest(lasting if self.strikes else refused)}" if refused else f"{why}."
        )
        self.forgets_state = False


class Summation(abc.ABC):
    """A way to add up a cohort's results: plain, buffered, masked, encrypted or with noise."""

    min_devices = 1
    key_holder: str | None = None  # a device that must be online too
    sees_results = False  # those of single devices, so any aggregator may be used
    spends_budget = False  # each sum is noisy and costs privacy, so the run asks for few

    async def sample(self, transport: Transport, attempt: Attempt, available: Sequence[str]) -> Cohort:
        query = attempt.query
        size, seed = max(query.sampler.size, self.min_devices), query.task.training.seed
        names = draw(available, size, seed, query.info.round, attempt.failures)
        return Cohort(names, len(names) / len(available))

    @abc.abstractmethod
    async def run(self, transport: Transport, attempt: Attempt, cohort: Cohort) -> RoundResult | Pilot | None:
        """Returns None while it wants more devices, and raises `Abandoned` if it fails."""

    def privacy_spent(self) -> PrivacySpent | None:
        return None


async def collect(
    transport: Transport, query: Query, summation: Summation, on_retry: Callable[[str], None]
) -> RoundResult:
    """Get the query's aggregate from the fleet, in as many attempts as it takes."""
    attempt, strikes = Attempt(query, query.aggregation.state), 0
    while True:
        available = await wait_for_devices(transport, query, summation.min_devices, summation.key_holder)
        if len(available) < summation.min_devices:
            return RoundResult()
        try:
            cohort = await summation.sample(transport, attempt, available)
            result = await summation.run(transport, attempt, cohort)
        except Abandoned as failure:
            why = f"Round {query.info.round} was abandoned, as {failure}"
            if not query.sampler.needs_quorum:
                log.warning("%s", why)
                return RoundResult()
            state = {} if failure.forgets_state else attempt.state
            attempt = replace(attempt, state=state, failures=attempt.failures + 1)
            strikes += failure.strikes
            if strikes >= MAX_STRIKES or attempt.failures >= MAX_FAILURES:
                raise FedlingError(f"{why} Finished rounds are kept.") from None
            log.warning("%s Trying again.", why)
            on_retry(why)
            continue
        if isinstance(result, RoundResult):
            return result
        if isinstance(result, Pilot):
            attempt = replace(attempt, state=result.state, pilots=attempt.pilots + 1)


async def wait_for_devices(
    transport: Transport, query: Query, least: int = 1, key_holder: str | None = None
) -> Sequence[str]:
    """Wait until a quorum is possible, unless `least` is 0. Returns the devices that may be sampled."""
    settings, simulated, dropped = query.task.training, transport.fleet_size, query.sampler.without
    if simulated and simulated < least:
        raise FedlingError(f"A sum that hides its parts needs {least} devices, and there are {simulated}.")
    all_will_come = not (simulated and query.task.simulation.is_modelled)  # modelled devices sleep
    if not least or (transport.exchanges and not query.sampler.needs_quorum):
        needed = 0
    elif transport.exchanges or query.info.round > 1 or not all_will_come:
        left = len(query.accepted_rounds) - len(dropped) if dropped else simulated
        cohort = settings.devices_per_round if left is None else min(settings.devices_per_round, left)
        needed = max(query.quorum_of(cohort), least)
    else:  # a new run begins with its whole fleet
        needed = max(simulated or settings.wait_for_devices or settings.devices_per_round, least)
    names = await transport.available(needed, dropped, [key_holder] if key_holder and needed else [])
    return list(filter(query.sampler.among, names)) if query.sampler.among else names


def require_quorum(accepted: int, needed: int, invited: int, refused: Mapping[str, str], spare: int) -> None:
    if accepted < needed:
        raise Abandoned(f"it needs {needed} of its {invited} devices and got {accepted}", refused, spare)


def is_absence(reason: str) -> bool:
    """A device that is gone, slow or paused may do better next time."""
    return reason in (LATE, OUT_OF_TIME) or reason.startswith("it paused")


def commonest(refused: Mapping[str, str]) -> str:
    reason, count = Counter(refused.values()).most_common(1)[0]
    name = min(name for name, why in refused.items() if why == reason)
    return f"{name!r}{f' and {count - 1} more' if count > 1 else ''}: {reason.rstrip('.')}."
