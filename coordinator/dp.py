"""Summation with differential privacy: the accountant samples each cohort, and each sum is paid for."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import msgspec

from ..experiment import Task
from ..experiment.run_folder import PrivacySpent, RunFolder
from ..federated import Aggregate, Aggregator
from ..federated.private.dp_mean import FIRST_CLIP, DpMean, noise_of_sum
from ..foundation import FedlingError
from ..privacy import ModularVector
from ..privacy.release import Release
from ..privacy.wrapping import wrapped_share
from ..quantization import l2_norm
from .private_sum import PrivateSum
from .rounds import MAX_STRIKES, Attempt, RoundResult, commonest
from .sampling import Cohort
from .transport import Transport

log = logging.getLogger(__name__)

_LEAST_SCALE = 0.02  # for a model that starts from zeros


@dataclass(frozen=True)
class DpCohort(Cohort):
    """A cohort, with the noise that the accountant has planned for its sum."""

    release: Release


class DpSum(PrivateSum):
    """A clear, masked or encrypted sum, with clipping and Gaussian noise (DP-FedAvg)."""

    spends_budget = True

    def __init__(self, task: Task, aggregator: Aggregator, folder: RunFolder | None, round: int) -> None:
        """`round` is the last finished one."""
        from ..privacy.accounting import Accountant  # whose libraries take a second to load

        super().__init__(task, aggregator)
        settings, file = task.privacy, folder and folder.path / "privacy"
        if file and round and not file.exists():
            raise FedlingError(f"{file} is missing, so what the run has spent is unknown. Restore it.")
        assert settings.epsilon
        self._accountant = Accountant(
            settings.epsilon,
            settings.delta,
            amplified=settings.hides_sample,
            surveys=not task.data.test,
            path=file,
        )
        self._silent_rounds = 0

    def privacy_spent(self) -> PrivacySpent:
        settings, accountant = self._settings, self._accountant
        return msgspec.structs.replace(
            super().privacy_spent(),
            epsilon=accountant.epsilon,
            epsilon_if_seen=accountant.epsilon_if_seen,
            budget_epsilon=settings.epsilon,
            delta=settings.delta,
            noise=settings.noise_added,
            noise_multiplier=accountant.multiplier,
            devices=accountant.devices,
        )

    async def sample(self, transport: Transport, attempt: Attempt, available: Sequence[str]) -> Cohort:
        await transport.in_background()
        query, least = attempt.query, self.min_devices
        size = max(query.sampler.size, least)
        if query.aggregation.work.makes_update:
            release = self._accountant.draw(available, size, query.info.round, query.info.rounds, least)
        else:
            release = self._accountant.survey(available, size, least)
        return DpCohort(release.names, (release.expected or len(release.names)) / len(available), release)

    async def run(self, transport: Transport, attempt: Attempt, cohort: Cohort) -> RoundResult:
        assert isinstance(cohort, DpCohort)
        settings, query, release = self._settings, attempt.query, cohort.release
        weights = query.aggregation.model.weights
        # Of a typical weight when the run began.
        scale = attempt.state.get("scale") or max(l2_norm(weights) / math.sqrt(len(weights)), _LEAST_SCALE)
        scheme = self._scheme(attempt, release, scale)
        # Noise that a device adds in the clear is released by that device, so it is paid for in advance.
        if is_prepaid := settings.noise_added == "local" and not settings.hides_updates:
            self._accountant.debit(release, release.names)

        def before_release(names: Collection[str]) -> None:
            if not is_prepaid:
                self._accountant.debit(release, names)

        def decode(total: ModularVector, summed: int, refused: dict[str, str]) -> Aggregate:
            self._check_answered(query.info.round, summed, refused)
            narrow, wide = (scheme.with_noise(total) if scheme.noise == "central" else total).signed()
            wrapped = {"wrapped": wrapped_share(narrow, scheme.bits)} if settings.hides_updates else {}
            divisor = release.expected or max(summed, 1)
            mean = scheme.aggregate(narrow, wide, divisor, query.assets.bundle.size, query.info.round)
            return replace(
                mean, state=mean.state | {"scale": scale}, measurements=mean.measurements | wrapped
            )

        return await self._add_up(transport, attempt, cohort, scheme, decode, before_release)

    def _scheme(self, attempt: Attempt, release: Release, scale: float) -> DpMean:
        settings, query, multiplier = self._settings, attempt.query, release.multiplier
        if not query.aggregation.work.makes_update:
            return DpMean(settings.noise_added, multiplier)
        devices = round(release.expected or len(release.names))
        # Noise lengthens the updates that the clip follows, and would then feed on itself. So that of all
        # rounds together is held to the size of the first weights.
        noisy = noise_of_sum(settings.noise_added, multiplier, devices) / max(devices, 1)
        ceiling = scale / (noisy * math.sqrt(query.info.rounds))
        return DpMean.planned(
            settings.noise_added,
            multiplier,
            clip=settings.clip or min(attempt.state.get("clip", FIRST_CLIP), ceiling),
            adaptive=not settings.clip,
            size=query.assets.bundle.size,
            devices=devices,
            hidden=settings.hides_updates,
        )

    def _check_answered(self, round: int, summed: int, refused: dict[str, str]) -> None:
        """A sum of nobody is released like any other, but not for ever."""
        self._silent_rounds = self._silent_rounds + 1 if refused and not summed else 0
        if self._silent_rounds:
            log.warning("Round %d is noise alone. %s", round, commonest(refused))
        if self._silent_rounds == MAX_STRIKES:
            raise FedlingError(f"No device answers. {commonest(refused)} Finished rounds are kept.")
