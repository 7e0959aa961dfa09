"""Attempts under differential privacy: the accountant draws each cohort, and each sum is paid for."""

import logging
import math
from collections.abc import Collection, Generator
from dataclasses import replace

import msgspec

from ..experiment.run_folder import PrivacySpent, RunFolder
from ..experiment.task.task import Task
from ..federated import Aggregate
from ..federated.aggregation import State
from ..federated.private.dp_mean import FIRST_CLIP, DpMean, noise_of_sum
from ..foundation import FedlingError
from ..privacy import ModularVector
from ..privacy.neighbours import least_summed
from ..privacy.release import Release
from ..privacy.wrapping import wrapped_share
from ..quantization import l2_norm
from .quorum import MAX_REFUSED_ATTEMPTS, commonest
from .secagg import Gathering
from .transport import ExchangeResult, Request

log = logging.getLogger(__name__)

BOOKS_FILE = "privacy"
_LEAST_SCALE = 0.02  # for a model that starts from zeros


class NoisyPlanner:
    """What lasts from one attempt to the next."""

    def __init__(self, task: Task, epsilon: float, folder: RunFolder | None, finished_rounds: int) -> None:
        from ..privacy.accounting import Accountant  # whose libraries take a second to load

        books = folder and folder.path / BOOKS_FILE
        if books and finished_rounds and not books.exists():
            raise FedlingError(f"{books} is missing, so what the run has spent is unknown. Restore it.")
        self.task, self._silent_rounds = task, 0
        self.accountant = Accountant(
            epsilon,
            task.privacy.delta,
            amplified=task.privacy.hides_sample,
            surveys=not task.data.test,
            path=books,
        )

    def plan(
        self, call: Request, online: Collection[str], size: int, least: int, state: State
    ) -> "NoisyPlan":
        if call.collect.work.makes_update:
            release = self.accountant.draw(online, size, call.round, self.task.training.rounds, least)
        else:
            release = self.accountant.survey(online, size, least)
        return NoisyPlan(self, call, release, state)

    def with_spending(self, spent: PrivacySpent) -> PrivacySpent:
        settings, accountant = self.task.privacy, self.accountant
        return msgspec.structs.replace(
            spent,
            epsilon=accountant.epsilon,
            epsilon_if_seen=accountant.epsilon_if_seen,
            budget_epsilon=settings.epsilon,
            delta=settings.delta,
            noise=settings.noise_added,
            noise_multiplier=accountant.multiplier,
            devices=accountant.devices,
        )

    def check_answered(self, gathering: Gathering) -> None:
        """A sum of nobody is released like any other, but not for ever."""
        self._silent_rounds = self._silent_rounds + 1 if gathering.refused and not gathering.devices else 0
        if self._silent_rounds:
            log.warning("Round %d is noise alone. %s", gathering.call.round, commonest(gathering.refused))
        if self._silent_rounds == MAX_REFUSED_ATTEMPTS:
            raise FedlingError(f"No device answers. {commonest(gathering.refused)} Finished rounds are kept.")


class NoisyPlan:
    is_pilot = False

    def __init__(self, planner: NoisyPlanner, call: Request, release: Release, state: State) -> None:
        self._planner, self._call, self._release = planner, call, release
        self._settings = planner.task.privacy
        self.cohort = release.names
        self.asked = release.expected or len(release.names)
        weights = call.collect.model.weights
        # Of a typical weight when the run began.
        self._scale = state.get("scale") or max(l2_norm(weights) / math.sqrt(len(weights)), _LEAST_SCALE)
        self.scheme = self._scheme(state)
        # Noise that a device adds in the clear is released by that device, so it is paid for in advance.
        self._is_prepaid = self._settings.noise_added == "local" and not self._settings.hides_updates
        if self._is_prepaid:
            planner.accountant.debit(release, release.names)

    def before_release(self, names: Collection[str]) -> None:
        if not self._is_prepaid:
            self._planner.accountant.debit(self._release, names)

    def in_clear(self, gathering: Gathering) -> Generator[Request, ExchangeResult, ModularVector]:
        """Where the task hides its sums, this stands in for them in a simulation without messages."""
        if not self._settings.hides_updates:
            return (yield from gathering.clear(32, self.scheme.check))
        total = yield from gathering.clear(self.scheme.bits)
        if self.scheme.noise == "shared":  # as the shares would add up
            self.scheme.with_noise(total, least_summed(gathering.devices) / gathering.devices)
        return total

    def aggregate(self, gathering: Gathering, total: ModularVector) -> Aggregate:
        self._planner.check_answered(gathering)
        scheme, call = self.scheme, self._call
        narrow, wide = (scheme.with_noise(total) if scheme.noise == "central" else total).signed()
        wrapped = {"wrapped": wrapped_share(narrow, scheme.bits)} if self._settings.hides_updates else {}
        divisor = self._release.expected or max(gathering.devices, 1)
        aggregate = scheme.aggregate(narrow, wide, divisor, call.assets.bundle.size, call.round)
        state = aggregate.state | {"scale": self._scale}
        return replace(aggregate, state=state, measurements=aggregate.measurements | wrapped)

    def _scheme(self, state: State) -> DpMean:
        settings, multiplier = self._settings, self._release.multiplier
        if not self._call.collect.work.makes_update:
            return DpMean(settings.noise_added, multiplier)
        devices = round(self.asked)
        # Noise lengthens the updates that the clip follows, and would then feed on itself. So that of all
        # rounds together is held to the size of the first weights.
        noisy = noise_of_sum(settings.noise_added, multiplier, devices) / max(devices, 1)
        ceiling = self._scale / (noisy * math.sqrt(self._planner.task.training.rounds))
        return DpMean.planned(
            settings.noise_added,
            multiplier,
            clip=settings.clip or min(state.get("clip", FIRST_CLIP), ceiling),
            adaptive=not settings.clip,
            size=self._call.assets.bundle.size,
            devices=devices,
            hidden=settings.hides_updates,
        )
