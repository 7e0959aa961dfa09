"""The real device behind modelled hardware, a modelled link and faults.

It is a node that wraps a node, so it works alike in virtual time and in real time against a broker.
"""

import dataclasses
import functools
import heapq
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ...edge_client import Device, LocalWork, ModelCache
from ...experiment import Task
from ...federated import Client, ClientWork, LocalResult, LocalSgd
from ...foundation import FedlingError, did_you_mean
from ...models.data import DataError, Source
from ...protocol import Identity
from ...protocol.messages import OUT_OF_TIME
from ...protocol.node import Action, Connected, Done, Event, Job, Paused, Publish, Received, Timer
from ...protocol.traffic import publish_bytes
from ..attacks.adversary import Adversary
from .availability import AvailabilityModel
from .links import LINKS, Link
from .profiles import PROFILES, Profile, multiply_adds

T = TypeVar("T")

RESTART_S = 30.0
_TOO_SMALL = "its modelled memory is too small for this model"
_IDEAL_HARDWARE, _IDEAL_LINK = Profile(math.inf, math.inf), Link(math.inf, math.inf, 0.0)


def _chosen(names: str | Sequence[str], known: Mapping[str, T], key: str) -> list[T]:
    by_name = {name.lower(): value for name, value in known.items()}
    listed = [name.strip().lower() for name in ([names] if isinstance(names, str) else names)]
    for name in listed:
        if name not in by_name:
            raise FedlingError(f"[simulation] {key} cannot be {name!r}. {did_you_mean(name, by_name)}")
    return [by_name[name] for name in listed]


class _MeteredWork(LocalWork):
    def __init__(
        self,
        name: str,
        data: Source,
        model_cache: ModelCache,
        profile: Profile,
        task: Task,
        rng: random.Random,
        adversary: Adversary | None,
    ) -> None:
        lying = functools.partial(adversary.client_update, perform=self.perform) if adversary else None
        super().__init__(name, data, model_cache=model_cache, update_fn=lying)
        self._delay_s = adversary.delay_s(name) if adversary else 0.0
        self._profile, self._stragglers, self._rng = profile, task.simulation.stragglers, rng
        self.took_s = 0.0
        self._multiply_adds_per_s = profile.multiply_adds_per_s / task.simulation.speed_range ** rng.random()
        self.hardware = repr(profile)

    def perform(self, work: ClientWork, client: Client) -> LocalResult:
        bundle = client.trainer.bundle
        if not self._profile.holds(bundle, sum(x.nbytes for x in client.train.x)):
            raise DataError(_TOO_SMALL, _TOO_SMALL)
        row_s = (
            multiply_adds(bundle, "train" if work.makes_update else "evaluate") / self._multiply_adds_per_s
        )
        if isinstance(work, LocalSgd) and self._rng.random() < self._stragglers:
            if work.time_s is None:
                raise DataError(OUT_OF_TIME, OUT_OF_TIME)
            # As in Li et al. 2020, its time allows a random share of the epochs.
            row_s = work.time_s / (
                self._rng.uniform(1 / (1 + work.epochs), 1) * work.epochs * len(client.train)
            )
        result = super().perform(work, dataclasses.replace(client, elapsed_s=lambda rows: rows * row_s))
        self.took_s = row_s * float(result.sums[1] if work.makes_update else result.examples)
        self.took_s = max(self.took_s, self._delay_s * work.makes_update)
        return result


class ModelledDevice:
    """A real `Device` that is slowed and interrupted as its modelled hardware and link would have it."""

    def __init__(
        self,
        identity: Identity,
        data: Source,
        model_cache: ModelCache,
        task: Task,
        index: int,
        once: bool,
        adversary: Adversary | None = None,
    ) -> None:
        """The device's `index` in the fleet picks its hardware and link from those listed, in turn."""
        settings, seed = task.simulation, task.training.seed
        profiles = _chosen(settings.hardware, PROFILES, "hardware") or [_IDEAL_HARDWARE]
        links = _chosen(settings.links, LINKS, "links") or [_IDEAL_LINK]
        profile = profiles[index % len(profiles)]
        self._link = links[(index + index // len(profiles)) % len(links)]
        kind = next((name for name, known in PROFILES.items() if known is profile), "ideal")
        self._settings, self._rng = settings, random.Random(f"{seed} {identity.name}")
        self._availability = AvailabilityModel(profile, settings.day_s, self._rng)
        work_rng = random.Random(f"{seed} work {identity.name}")
        self._work = _MeteredWork(identity.name, data, model_cache, profile, task, work_rng, adversary)
        self._boot: Callable[[], Device] = lambda: Device(
            self._work, identity, once=once, rng=self._rng, hardware=f"{kind} (modelled)"
        )
        self._device: Device | None = self._boot()
        self.address = self._device.address
        self._retained: Received | None = None
        self._due: list[tuple[float, int, Event | Publish]] = []
        self._order = itertools.count()
        self._free_s = {"up": -math.inf, "down": -math.inf}  # when each direction of the link is
        self._jobs: list[tuple[Device, float]] = []  # whose each running job is, and when it began
        self._began_s: float | None = None
        self._boot_at_s = self._change_at_s = math.inf
        self.finished = False

    @property
    def wake_at_s(self) -> float:
        own_s = self._device.wake_at_s if self._device else self._boot_at_s
        return min(own_s, self._change_at_s, self._due[0][0] if self._due else math.inf)

    def stop(self) -> None:
        if self._device:
            self._device.stop()

    def handle(self, event: Event, now_s: float) -> list[Action]:
        actions: list[Action] = []
        if self._began_s is None:
            self._began_s = self._change_at_s = now_s
        if isinstance(event, Received) and event.topic == self.address.subscriptions[0]:
            self._retained = event
        if isinstance(event, Done):
            self._finish_job(event, now_s, actions)
        elif isinstance(event, Received) and self._device:
            self._carry(event, "down", now_s)
        elif not isinstance(event, Timer):
            self._pass(event, now_s, actions)
        if now_s >= self._change_at_s or (self._device is None and now_s >= self._boot_at_s):
            self._apply_availability(now_s, actions)
        if self._device and now_s >= self._device.wake_at_s:
            self._pass(Timer(), now_s, actions)
        while self._due and self._due[0][0] <= now_s:
            item = heapq.heappop(self._due)[2]
            if isinstance(item, Publish):
                actions.append(item)
            else:
                self._pass(item, now_s, actions)
        self.finished = bool(self._device and self._device.finished)
        return actions

    def _apply_availability(self, now_s: float, actions: list[Action]) -> None:
        assert self._began_s is not None
        age_s = now_s - self._began_s
        self._change_at_s = self._began_s + self._availability.next_change_s(age_s)
        if not self._availability.is_online(age_s):
            self._go_dark(math.inf, actions)
            return
        if self._device is None:
            self._device, self._boot_at_s = self._boot(), math.inf
            for event in filter(None, (Connected(), self._retained)):
                self._pass(event, now_s, actions)
        self._pass(Paused(self._availability.pause_reason(age_s)), now_s, actions)

    def _go_dark(self, boot_at_s: float, actions: list[Action]) -> None:
        if self._device and self.address.will:
            actions.append(self.address.will)
        self._device, self._due, self._boot_at_s = None, [], boot_at_s

    def _finish_job(self, done: Done, now_s: float, actions: list[Action]) -> None:
        device, began_s = self._jobs.pop(0)
        if device is not self._device or done.result is None:
            return
        assert self._began_s is not None
        took_s, self._work.took_s = self._work.took_s, 0.0
        self._availability.train(now_s - self._began_s, took_s)
        self._change_at_s = min(self._change_at_s, now_s + took_s)
        if self._rng.random() < self._settings.crashes:
            self._go_dark(now_s + RESTART_S, actions)
        else:
            heapq.heappush(self._due, (began_s + took_s, next(self._order), done))

    def _pass(self, event: Event, now_s: float, actions: list[Action]) -> None:
        device = self._device
        for action in device.handle(event, now_s) if device and not device.finished else ():
            if isinstance(action, Job):
                assert device
                self._jobs.append((device, now_s))
                actions.append(action)
            elif isinstance(action, Publish):
                self._carry(action, "up", now_s)

    def _carry(self, message: Received | Publish, direction: str, now_s: float) -> None:
        size = publish_bytes(message.topic, len(message.payload))
        sending_s = self._link.sending_s(size, direction, self._rng)
        self._free_s[direction] = max(self._free_s[direction], now_s) + sending_s
        # A lost announcement would be delivered again with the next connection.
        if message is self._retained or self._rng.random() >= self._settings.lost_messages:
            arrives_s = self._free_s[direction] + self._link.round_trip_s / 2
            heapq.heappush(self._due, (arrives_s, next(self._order), message))
