"""A run's differential privacy budget: whom a release may draw, how much noise it needs, and what is spent.

Neighbouring runs differ by one device contributing zero. Where the coordinator alone knows the sample,
Poisson sampling amplifies privacy and all devices share one account. Elsewhere each device has its own.
"""

import functools
import math
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

import dp_accounting
import msgspec
import numpy as np
from dp_accounting.pld import privacy_loss_distribution as pld

from ..foundation import StoredFormat
from .noise import poisson_sample
from .release import BudgetSpent, Release

SURVEY_SHARE = 0.1  # of the budget, kept for one evaluation on the devices
MAX_MULTIPLIER = 1000.0  # a release that needs more noise says nothing
_DRIFT = 1.25  # of the number of devices online, beyond which the remaining rounds are planned anew
_MAX_RISE = 4.0  # of the noise by a new plan; more would undo what has been learned
_SLACK = 1 + 1e-9  # so that a plan's last release is not refused for a rounding error


class _NoisePlan(msgspec.Struct, frozen=True):
    online: int
    rounds: int
    rate: float
    multiplier: float


class _Spending(msgspec.Struct):
    releases: list[tuple[float, float, int]] = []  # sampling rate, multiplier and how many
    spent: dict[str, float] = {}  # by device, the sum of 1 / multiplier**2
    plan: _NoisePlan | None = None


_FILE = StoredFormat("privacy", 1, _Spending)


class Accountant:
    """The differential privacy accountant: it plans each release's noise, and tracks the epsilon spent."""

    def __init__(
        self, epsilon: float, delta: float, *, amplified: bool, surveys: bool, path: Path | None = None
    ) -> None:
        """With `surveys`, training leaves room for one. Spending kept at `path` is never undone."""
        self._epsilon, self._delta, self._amplified, self._path = epsilon, delta, amplified, path
        self._spending = _FILE.read(path) if path and path.exists() else _Spending()
        self._whole = dp_accounting.get_sigma_gaussian(epsilon, delta) ** -2 * (1 - 1e-6)
        self._reserve = SURVEY_SHARE * self._whole * surveys
        self._missed = Counter[str]()  # turns that a device was given and did not take
        self._loss = functools.reduce(
            lambda loss, release: loss.compose(self._loss_of(*release)),
            self._spending.releases,
            pld.identity(self._resolution),
        )

    @property
    def epsilon(self) -> float:
        return (
            float(self._loss.get_epsilon_for_delta(self._delta)) if self._amplified else self.epsilon_if_seen
        )

    @property
    def epsilon_if_seen(self) -> float:
        """Against someone who knows which devices took part in which round."""
        most = max(self._spending.spent.values(), default=0)
        return float(dp_accounting.get_epsilon_gaussian(most**-0.5, self._delta)) if most else 0.0

    @property
    def multiplier(self) -> float | None:
        return self._spending.plan.multiplier if self._spending.plan else None

    @property
    def devices(self) -> int:
        return len(self._spending.spent)

    def draw(self, online: Collection[str], size: int, round: int, rounds: int, least: int = 1) -> Release:
        """That round's cohort, of about `size` devices."""
        size = min(size, len(online))
        plan = self._spending.plan = self._planned(online, size, rounds - round + 1, rounds)
        rate, multiplier = plan.rate, plan.multiplier
        if self._amplified:
            if not self._affords(self._loss_of(rate, multiplier), self._reserve):
                raise BudgetSpent
            return Release(poisson_sample(sorted(online), rate), multiplier, rate, rate * len(online))
        able = self._able(online, multiplier**-2 + self._reserve, max(least, size // 2))
        secrets.SystemRandom().shuffle(able)
        able.sort(key=lambda name: self._spending.spent.get(name, 0) + self._missed[name] * multiplier**-2)
        self._missed.update(able[:size])
        return Release(sorted(able[:size]), multiplier, expected=size)

    def survey(self, online: Collection[str], most: int, least: int = 1) -> Release:
        """The evaluation that training left room for."""
        multiplier = (SURVEY_SHARE * self._whole) ** -0.5
        if self._amplified and not self._affords(self._loss_of(1.0, multiplier), 0):
            raise BudgetSpent
        able = list(online) if self._amplified else self._able(online, multiplier**-2, least)
        return Release(sorted(secrets.SystemRandom().sample(able, min(most, len(able)))), multiplier)

    def debit(self, release: Release, names: Iterable[str]) -> None:
        """On disk when it returns. `names` are those whose data the release will hold."""
        spending, event = self._spending, (release.rate, release.multiplier)
        for name in names:
            spending.spent[name] = spending.spent.get(name, 0) + release.multiplier**-2
            self._missed[name] = max(self._missed[name] - 1, 0)
        if self._amplified:
            self._loss = self._loss.compose(self._loss_of(*event))
            before = (
                spending.releases.pop()[2] if spending.releases and spending.releases[-1][:2] == event else 0
            )
            spending.releases.append((*event, before + 1))
        if self._path:
            _FILE.write(self._path, spending, private=True)

    @property
    def _resolution(self) -> float:
        return self._epsilon / 4000

    def _loss_of(self, rate: float, multiplier: float, count: int = 1) -> pld.PrivacyLossDistribution:
        loss = _gaussian_loss(rate, multiplier, self._resolution)
        return loss.self_compose(count) if count > 1 else loss

    def _affords(self, loss: pld.PrivacyLossDistribution, reserve: float, share: float = 1.0) -> bool:
        loss = self._loss.compose(loss)
        if reserve:
            loss = loss.compose(self._loss_of(1.0, reserve**-0.5))
        return bool(loss.get_delta_for_epsilon(share * self._epsilon) <= self._delta)

    def _able(self, online: Collection[str], cost: float, least: int) -> list[str]:
        able = [name for name in online if self._spending.spent.get(name, 0) + cost <= self._whole * _SLACK]
        if len(able) < least:
            raise BudgetSpent
        return able

    def _planned(self, online: Collection[str], size: int, left: int, rounds: int) -> _NoisePlan:
        """A plan holds while it suits the fleet and the rounds, or until its budget is spent if none can."""
        plan = self._spending.plan
        if (
            plan
            and plan.rounds == rounds
            and 1 / _DRIFT <= len(online) / plan.online <= _DRIFT
            and (self._amplified or self._has_turns(online, size, left, plan.multiplier**-2))
        ):
            return plan
        multiplier = (self._plan_for_fleet if self._amplified else self._plan_for_each)(online, size, left)
        if plan and multiplier > _MAX_RISE * plan.multiplier:
            return plan
        if multiplier == math.inf:
            raise BudgetSpent
        return _NoisePlan(len(online), rounds, size / len(online), multiplier)

    def _plan_for_fleet(self, online: Collection[str], size: int, rounds: int) -> float:
        """The least multiplier, to a part in a thousand, with which the rounds fit what is left."""

        def fits(multiplier: float) -> bool:
            return self._affords(self._loss_of(size / len(online), multiplier, rounds), self._reserve, 0.9999)

        high = MAX_MULTIPLIER
        if not fits(high):
            return math.inf
        while fits(low := high / 1.5):
            high = low
        while high > 1.001 * low:
            middle = math.sqrt(low * high)
            low, high = (low, middle) if fits(middle) else (middle, high)
        return high

    def _plan_for_each(self, online: Collection[str], size: int, rounds: int) -> float:
        """Devices take turns, so each needs about an equal part of the rounds."""
        cost = float(self._left(online).max()) / math.ceil(size * rounds / len(online))
        while cost >= MAX_MULTIPLIER**-2:
            if self._has_turns(online, size, rounds, cost):
                return cost**-0.5
            cost *= 0.98
        return math.inf

    def _left(self, online: Collection[str]) -> np.ndarray:
        return self._whole - self._reserve - np.array([self._spending.spent.get(name, 0) for name in online])

    def _has_turns(self, online: Collection[str], size: int, rounds: int, cost: float) -> bool:
        return bool(np.clip(self._left(online) * _SLACK // cost, 0, rounds).sum() >= size * rounds)


@functools.lru_cache(maxsize=4)
def _gaussian_loss(rate: float, multiplier: float, resolution: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(
        multiplier, sampling_prob=rate, value_discretization_interval=resolution
    )
