"""A modelled device's day: when it is online, when it charges, and how long its battery lets it train."""

import math
import random

from .profiles import Profile

USABLE_CHARGE = 0.2  # off the charger, it trains only down to 80%


class AvailabilityModel:
    """When a modelled device can train. Its day begins at a random time, online and plugged in."""

    def __init__(self, profile: Profile, day_s: float, rng: random.Random) -> None:
        self._profile, self._day_s, self._phase_s = profile, day_s, rng.uniform(0, day_s)
        self._spent = (0, 0.0)  # a day, and the watt-hours that training took from the battery in it

    def is_online(self, now_s: float) -> bool:
        return self._clock(now_s)[1] < self._profile.online_hours

    def pause_reason(self, now_s: float) -> str | None:
        day, hour = self._clock(now_s)
        return "its battery is low" if hour >= self._drained_hour(day) else None

    def next_change_s(self, now_s: float) -> float:
        day, hour = self._clock(now_s)
        changes = [at for at in (self._profile.online_hours, self._drained_hour(day)) if at < 24]
        if not changes:
            return math.inf
        return now_s + (min(at for at in (*changes, 24) if at > hour) - hour + 1e-6) * self._day_s / 24

    def train(self, now_s: float, seconds: float) -> None:
        day, hour = self._clock(now_s)
        if hour >= self._profile.charging_hours:
            self._spent = day, self._spent_wh(day) + self._profile.training_w * seconds / 3600

    def _spent_wh(self, day: int) -> float:
        return self._spent[1] if self._spent[0] == day else 0.0

    def _drained_hour(self, day: int) -> float:
        profile = self._profile
        if not profile.battery_wh:
            return math.inf
        return (
            profile.charging_hours
            + (USABLE_CHARGE * profile.battery_wh - self._spent_wh(day)) / profile.idle_w
        )

    def _clock(self, now_s: float) -> tuple[int, float]:
        day, share = divmod((now_s + self._phase_s) / self._day_s, 1)
        return int(day), 24 * share
