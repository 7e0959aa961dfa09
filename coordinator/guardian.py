"""Every call of a private run: drawing its cohort, paying for it, checking its sum, and trying again."""

import logging
import math
import os
from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass, replace

import msgspec

from ..experiment.run_folder import PrivacySpent, RoundRecord, RunFolder
from ..experiment.task import Task
from ..federated import Aggregate, Aggregator, WeightedMean
from ..federated.aggregation import State
from ..federated.guard import Cover, Guard
from ..federated.private_mean import FIRST_CLIP, PrivateMean, noise_of_sum
from ..federated.shared_grid import SharedGrid
from ..foundation import FedlingError, digest
from ..privacy import Lanes
from ..privacy.letters import Witness
from ..privacy.neighbours import LEAST_SUMMED, least_summed
from ..privacy.release import Release
from ..privacy.secure_sum import TooFew
from ..privacy.wrapping import Unsound, wrapped_share
from ..protocol import Traffic
from ..quantization import length
from .calls import Audience, Call, Outcome
from .hidden_sums import Gathering
from .quorum import MAX_FAILED_ATTEMPTS, MAX_REFUSED_ATTEMPTS, commonest, is_absence, share_of
from .roster import draw

log = logging.getLogger(__name__)

BITS_A_WEIGHT = 4.0
_LEAST_SCALE = 0.02  # for a model that starts from zeros
BOOKS_FILE = "privacy"


@dataclass(frozen=True)
class Guarded:
    """A call's result, and the share of the fleet that was asked for it."""

    outcome: Outcome
    aggregate: Aggregate | None = None
    participation: float = 1.0


class Guardian:
    def __init__(
        self, task: Task, aggregator: Aggregator, folder: RunFolder | None, finished_rounds: int
    ) -> None:
        self._task, self._settings, self._aggregator = task, task.privacy, aggregator
        self._least = LEAST_SUMMED if task.privacy.hides_updates else 1
        self._accountant, self._silent_rounds = None, 0
        self.witness: Witness | None = None  # without one, as with wire = false, lanes are added in the clear
        if task.privacy.epsilon is None:
            return
        from ..privacy.accounting import Accountant  # whose libraries take a second to load

        books = folder and folder.path / BOOKS_FILE
        if books and finished_rounds and not books.exists():
            raise FedlingError(f"{books} is missing, so what the run has spent is unknown. Restore it.")
        self._accountant = Accountant(
            task.privacy.epsilon,
            task.privacy.delta,
            amplified=task.privacy.hides_sample,
            surveys=not task.data.test,
            path=books,
        )

    def spent(self) -> PrivacySpent:
        settings, books = self._settings, self._accountant
        spent = PrivacySpent(secure_aggregation=settings.secure_aggregation, key_holder=settings.key_holder)
        if books is None:
            return spent
        return msgspec.structs.replace(
            spent,
            epsilon=books.epsilon,
            epsilon_if_seen=books.epsilon_if_seen,
            budget_epsilon=settings.epsilon,
            delta=settings.delta,
            noise=settings.noise_added,
            noise_multiplier=books.multiplier,
            devices=books.devices,
        )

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

    def conduct(self, call: Call) -> Generator[Call, Outcome, Guarded]:
        collect, state, refusals = call.collect, call.collect.state, 0
        if collect.aggregator is not self._aggregator and not isinstance(collect.aggregator, WeightedMean):
            raise FedlingError("Under [privacy] no aggregator sees single results. Use the process's own.")
        attempt = 0
        while True:
            attempt += 1
            whom = replace(call.whom, least=self._least, must=self.witness and self._settings.key_holder)
            census = yield replace(call, whom=whom, is_census=True)
            if len(census.online) < self._least:
                return Guarded(census)
            gathering, release = self._gathering(call, census.online, attempt, state)
            try:
                aggregate = yield from self._gather(gathering, release, state)
            except (TooFew, Unsound) as failure:
                why = f"Round {call.round} was abandoned, as {failure}."
                why += f" {commonest(gathering.refused)}" if gathering.refused else ""
                if call.whom.audience is Audience.POLL:
                    log.warning("%s", why)
                    return Guarded(Outcome((gathering.last or census).spent))
                is_unsound = isinstance(failure, Unsound)
                if not is_unsound and self._least < failure.cohort <= call.whom.size:
                    self._least = failure.cohort  # for which it now waits
                elif self._accountant and gathering.is_refused:  # trying again might cost budget
                    refusals = MAX_REFUSED_ATTEMPTS
                else:
                    refusals += is_unsound or not all(map(is_absence, gathering.refused.values()))
                if refusals >= MAX_REFUSED_ATTEMPTS or attempt >= MAX_FAILED_ATTEMPTS:
                    raise FedlingError(f"{why} Finished rounds are kept.") from None
                log.warning("%s Trying again.", why)
                state = {} if is_unsound and not self._accountant else state
                continue
            if collect.work.makes_update and aggregate.update is None:
                state = aggregate.state
                continue
            assert gathering.last and gathering.summed
            refused = {
                name: why for name, why in gathering.refused.items() if name not in gathering.summed.accepted
            }
            outcome = replace(
                gathering.summed, spent=gathering.last.spent, invited=len(gathering.cohort), refused=refused
            )
            asked = (release and release.expected) or len(gathering.cohort)
            return Guarded(outcome, aggregate, asked / len(census.online))

    def _gathering(
        self, call: Call, online: Collection[str], attempt: int, state: State
    ) -> tuple[Gathering, Release | None]:
        training, settings, books = self._task.training, self._settings, self._accountant
        work, bundle, size = call.collect.work, call.assets.bundle, max(call.whom.size, self._least)
        release, pay = None, _nothing
        if books is None:
            cohort = draw(online, size, training.seed, call.round, attempt - 1)
            scheme = self._grid(call, len(cohort), attempt, state) if work.makes_update else SharedGrid()
        else:
            if work.makes_update:
                release = books.draw(online, size, call.round, training.rounds, self._least)
            else:
                release = books.survey(online, size, self._least)
            cohort, scheme, pay = release.names, self._mean(call, release, state), self._payment(release)
        cover: Cover = "masked" if settings.secure_aggregation else "encrypted"
        cover = cover if self.witness and settings.hides_updates else "clear"
        # Sums that repeat the same work would give away a device that is in only one of them.
        is_pilot = isinstance(scheme, SharedGrid) and work.makes_update and not scheme.step
        seed = training.seed + 2**31 * (attempt if is_pilot or attempt > 2 - bool(call.collect.state) else 0)
        order = call.collect.order(seed, None, Guard(scheme, cover, os.urandom(16)))
        needed = self._least
        if settings.hides_sample:  # what comes of a secret sample must not depend on its size
            needed = 0
        elif settings.hides_updates and call.whom.audience is Audience.DRAW:
            needed = max(needed, share_of(training.quorum, len(cohort)))
        return Gathering(call, order, scheme.shape(work, bundle), cohort, needed, pay), release

    def _grid(self, call: Call, devices: int, attempt: int, state: State) -> SharedGrid:
        compression = self._task.compression
        bits = BITS_A_WEIGHT / compression.coarseness if compression.preset == "auto" else 32
        seed = digest(f"{self._task.training.seed} {call.round} {attempt}".encode())
        clips = self._task.aggregation.rule != "mean" and call.collect.aggregator is self._aggregator
        return SharedGrid.planned(state, call.assets.bundle, devices, bits, seed, clips=clips)

    def _mean(self, call: Call, release: Release, state: State) -> PrivateMean:
        settings = self._settings
        if not call.collect.work.makes_update:
            return PrivateMean(settings.noise_added, release.multiplier)
        devices = round(release.expected or len(release.names))
        # Noise lengthens the updates that the clip follows, and would then feed on itself. So that of all
        # rounds together is held to the size of the first weights.
        noisy = noise_of_sum(settings.noise_added, release.multiplier, devices) / max(devices, 1)
        ceiling = _scale(call, state) / (noisy * math.sqrt(self._task.training.rounds))
        clip = settings.clip or min(state.get("clip", FIRST_CLIP), ceiling)
        size = call.assets.bundle.size
        return PrivateMean.planned(
            settings.noise_added,
            release.multiplier,
            clip,
            not settings.clip,
            size,
            devices,
            settings.hides_updates,
        )

    def _payment(self, release: Release) -> Callable[[Collection[str]], None]:
        """Noise that a device adds in the clear is released by that device, so it is paid for in advance."""
        books = self._accountant
        assert books
        if self._settings.noise_added == "local" and not self._settings.hides_updates:
            books.debit(release, release.names)
            return _nothing
        return lambda names: books.debit(release, names)

    def _gather(
        self, gathering: Gathering, release: Release | None, state: State
    ) -> Generator[Call, Outcome, Aggregate]:
        guard, call, hidden = gathering.order.guard, gathering.call, self._settings.hides_updates
        assert guard
        scheme, bundle = guard.scheme, call.assets.bundle
        total = yield from self._total(gathering, guard)
        devices = len(gathering.summed.accepted) if gathering.summed else 0
        if hidden and total.wide[0] != devices:
            raise Unsound("its masks did not cancel")
        if isinstance(scheme, SharedGrid):
            return scheme.aggregate(call.collect.work, total, devices, len(gathering.cohort), bundle, state)
        self._silent_rounds = self._silent_rounds + 1 if gathering.refused and not devices else 0
        if self._silent_rounds:
            log.warning("Round %d is noise alone. %s", call.round, commonest(gathering.refused))
        if self._silent_rounds == MAX_REFUSED_ATTEMPTS:
            raise FedlingError(f"No device answers. {commonest(gathering.refused)} Finished rounds are kept.")
        narrow, wide = (scheme.with_noise(total) if scheme.noise == "central" else total).signed()
        wrapped = {"wrapped": wrapped_share(narrow, scheme.bits)} if hidden else {}
        divisor = (release and release.expected) or max(devices, 1)
        aggregate = scheme.aggregate(narrow, wide, divisor, bundle.size, call.round)
        after = aggregate.state | {"scale": _scale(call, state)}
        return replace(aggregate, state=after, measurements=aggregate.measurements | wrapped)

    def _total(self, gathering: Gathering, guard: Guard) -> Generator[Call, Outcome, Lanes]:
        scheme, holder = guard.scheme, self._settings.key_holder
        if self.witness and guard.cover != "clear":
            return (
                yield from gathering.encrypted(self.witness, holder)
                if holder
                else gathering.masked(self.witness)
            )
        if isinstance(scheme, PrivateMean) and not self._settings.hides_updates:
            return (yield from gathering.clear(scheme.check, 32))
        total = yield from gathering.clear(lambda _lanes: None, scheme.bits)
        if isinstance(scheme, PrivateMean) and scheme.noise == "shared" and gathering.summed:
            devices = len(gathering.summed.accepted)
            scheme.with_noise(total, least_summed(devices) / devices)  # as the shares would add up
        return total


def _scale(call: Call, state: State) -> float:
    """Of a typical weight when the run began."""
    weights = call.collect.model.weights
    return state.get("scale") or max(length(weights) / math.sqrt(len(weights)), _LEAST_SCALE)


def _nothing(_names: Collection[str]) -> None:
    pass
