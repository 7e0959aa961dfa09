"""The mean with differential privacy, after McMahan et al. 2018 and Kairouz et al. 2021.

All that a device gives is one integer vector of bounded L2 norm, so rounding and compression lie inside the
bound, and nothing is carried between rounds. Devices count equally. With an adaptive clip (Andrew et al.
2021) one entry of that vector says whether the update was within it.
"""

import math
import os
from typing import Annotated, Literal

import msgspec
import numpy as np
from msgspec import Meta

from ...foundation import Refusal
from ...models.bundle import Bundle
from ...privacy.modular_vector import ModularVector, VectorShape
from ...privacy.noise import noise
from ...quantization import l2_norm
from ...quantization.projection import Projection, round_randomly
from .. import spread
from ..aggregation import Aggregate, State
from ..work import Client, ClientWork, LocalResult

Noise = Literal["central", "local", "shared"]

FIRST_CLIP = 0.1
_STEPS_AN_ENTRY = 4  # of an update at the clip; rounding then adds under 1% to the bound
_CLEAR_BITS = 5
_SURVEY_STEPS = 1024
_HEADROOM = 4.5
_MOST_BITS_A_WEIGHT = 15


def noise_of_sum(where: Noise, multiplier: float, devices: float) -> float:
    """Its deviation in each entry, in clips. Shares are sized for two thirds of those who give them."""
    return multiplier * math.sqrt({"central": 1, "shared": 1.5, "local": devices}[where])


class Scores(ClientWork, frozen=True, tag="scores"):
    """Work that gives each of the device's own metrics, mapped into -1 to 1 so that noise can hide it."""

    def sums_size(self, bundle: Bundle) -> int:
        return len(bundle.metric_names)

    def run(self, client: Client) -> LocalResult:
        metrics = client.trainer.metrics(client.trainer.evaluate(client.weights, client.held_out))
        return LocalResult(1, np.array([spread.to_unit(name, value) for name, value in metrics.items()]))


class DpMean(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """One round's differentially private mean (DP-FedAvg): its L2 clip, its rounding and its noise."""

    noise: Noise
    multiplier: Annotated[float, Meta(gt=0, le=1000)]
    projection: Projection | None = None  # for work that makes an update; other work's sums are cut to ±1
    bits: Annotated[int, Meta(ge=2, le=32)] = 8
    clip: Annotated[float, Meta(gt=0, le=1e30)] = 1.0
    adaptive: bool = False

    @classmethod
    def planned(
        cls,
        where: Noise,
        multiplier: float,
        clip: float,
        adaptive: bool,
        size: int,
        devices: int,
        hidden: bool,
    ) -> "DpMean":
        """Keeping fewer coordinates adds no noise, only an error that the noise dwarfs (Chen et al. 2022).

        Where the sum is `hidden`, the lanes must have room for all of it.
        """
        noisy = noise_of_sum(where, multiplier, devices)
        kept = min(max(size / 8, 4096, 16 * (devices / noisy) ** 2), size)
        while True:
            mean = cls(where, multiplier, Projection.keeping(kept, size, os.urandom(16)), 8, clip, adaptive)
            deviation = math.hypot(
                (noisy if hidden else multiplier) * mean.sensitivity(0), _STEPS_AN_ENTRY * devices**hidden, 2
            )
            bits = math.ceil(math.log2(2 * _HEADROOM * deviation))
            bits = _CLEAR_BITS if where == "central" and not hidden else min(bits, 32)
            if kept * bits <= _MOST_BITS_A_WEIGHT * size or kept <= 4096:
                return msgspec.structs.replace(mean, bits=bits)
            kept *= 0.9

    def shape(self, work: ClientWork, bundle: Bundle) -> VectorShape:
        if self.projection is None:
            return VectorShape(0, self.bits, 1 + work.sums_size(bundle))
        self.projection.check(bundle.size)
        return VectorShape(self.projection.kept, self.bits, 1 + self.adaptive)

    def sensitivity(self, sums: int) -> float:
        """The greatest L2 norm of one device's integers."""
        if self.projection is None:
            return _SURVEY_STEPS * math.sqrt(sums)
        return math.hypot(self._rounded_norm, self._vote * self.adaptive)

    def lanes(
        self, work: ClientWork, result: LocalResult, bundle: Bundle, rng: np.random.Generator
    ) -> ModularVector:
        """The device half: project, clip to the L2 norm `clip`, and round. The seeded `rng` is never used."""
        if self.projection is None:
            narrow, wide = np.zeros(0), np.rint(_SURVEY_STEPS * np.clip(np.nan_to_num(result.sums), -1, 1))
        else:
            coordinates = self.projection.apply(
                np.zeros(bundle.size) if result.update is None else result.update
            )
            norm = l2_norm(coordinates)
            narrow = self._rounded(coordinates.astype(np.float64) * (self._norm / max(norm, self.clip)))
            wide = np.array([self._vote if norm <= self.clip else -self._vote] * self.adaptive)
        lanes = self.shape(work, bundle).of(narrow, np.append(1, wide).astype(np.int64))
        return self.with_noise(lanes) if self.noise == "local" else lanes

    def with_noise(self, lanes: ModularVector, shares: float = 1) -> ModularVector:
        """One of so many shares of the noise, added in place. The first wide lane only counts devices."""
        narrow, wide = self._noise(lanes.shape, shares)
        lanes.add(lanes.shape.of(narrow, wide))
        return lanes

    def check(self, lanes: ModularVector) -> None:
        """Of one device's lanes, where the server sees them."""
        narrow, wide = lanes.signed()
        if self.noise == "central":
            squares = np.square(np.append(narrow, wide[1:]), dtype=np.float64).sum()
            if squares > self.sensitivity(len(wide) - 1) ** 2 * (1 + 1e-12):
                raise Refusal("its update is longer than the clip")

    def aggregate(
        self, narrow: np.ndarray, wide: np.ndarray, devices: float, size: int, round: int
    ) -> Aggregate:
        """The server half, from the sum with all its noise."""
        if self.projection is None:
            deviation = (
                noise_of_sum(self.noise, self.multiplier, devices) * math.sqrt(len(wide) - 1) / devices
            )
            return Aggregate(
                devices, wide[1:] / (_SURVEY_STEPS * devices), None, {}, {"deviation": deviation}
            )
        update = self.projection.restore(narrow * (self.clip / self._norm / devices), size)
        state: State = {}
        if self.adaptive:  # towards the median, with long strides at first
            excess = min(max(float(wide[1]) / (2 * self._vote * devices), -0.5), 0.5)
            state["clip"] = min(max(self.clip * math.exp(-max(0.2, 2 / round) * excess), 1e-12), 1e12)
        return Aggregate(devices, np.array([math.nan, 1]), update, state, {"clip": self.clip})

    def _noise(self, shape: VectorShape, shares: float) -> tuple[np.ndarray, np.ndarray]:
        deviation = self.multiplier * self.sensitivity(shape.wide - 1) / math.sqrt(shares)
        narrow, wide = np.split(noise(deviation, shape.narrow + shape.wide - 1), [shape.narrow])
        return narrow, np.append(0, wide)

    @property
    def _norm(self) -> float:
        """In steps, of an update at the clip."""
        assert self.projection
        return _STEPS_AN_ENTRY * math.sqrt(self.projection.kept)

    @property
    def _rounded_norm(self) -> float:
        """What random rounding stays within more often than not."""
        assert self.projection
        kept = self.projection.kept
        return math.sqrt(self._norm**2 + kept / 4 + self._norm + math.sqrt(kept) / 2)

    @property
    def _vote(self) -> int:
        return int(self._rounded_norm / 3)

    def _rounded(self, steps: np.ndarray) -> np.ndarray:
        rng, most = np.random.default_rng(), 2 ** (self.bits - 1) - 1
        while True:
            rounded = np.clip(round_randomly(steps, rng), -most, most)
            if np.square(rounded).sum() <= self._rounded_norm**2:
                return rounded
