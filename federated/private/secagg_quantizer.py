"""The weighted mean as a sum of integers, quantized alike by the whole cohort so that SecAgg can add them.

The server sees no single device, so devices clip themselves, to three times the last cohort's geometric mean.
Each block of weights is first divided by its recent scale, since a rotation spreads errors evenly and an
adaptive optimizer magnifies those in quiet weights. Scales and step follow the last sums. Where there are
none, a pilot sends a few numbers exactly.
"""

import math
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta

from ...foundation import Refusal
from ...models.bundle import Bundle
from ...privacy.modular_vector import Limbs, ModularVector, VectorShape
from ...privacy.wrapping import InvalidSum, wrapped_share
from ...quantization import l2_norm, steps
from ...quantization.projection import Projection, round_randomly
from ..aggregation import Aggregate, State
from ..work import ClientWork, LocalResult, layout_of

_ANY, _MODERATE = Limbs(4, -72), Limbs(2, -36)
_PILOT_COORDINATES = 64
_LEAST_BITS_IN_ALL = 32_768  # below which a message is mostly keys and headers
_HEADROOM = 4.0  # deviations of the sum, each side of zero
_CAP_MULTIPLE = 3.0
_MAX_CHANGE = 4.0  # of a cap, from one round to the next
_QUIETEST = 0.03  # scale of a block beside the whole, so that one that wakes does not wrap the sum
_SIZES = 7  # the weight; then three logarithms, and whether each has one

_Positive = Annotated[float, Meta(gt=0)]


class SecAggQuantizer(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """The quantizer that a cohort shares for one masked or encrypted sum, and its inverse."""

    projection: Projection | None = None  # for work that makes an update
    bits: Annotated[int, Meta(ge=2, le=32)] = 8
    step: _Positive | None = None  # None in a pilot
    caps: tuple[_Positive, _Positive, _Positive] | None = None  # of weight, pull and the pull on state
    scales: bytes = b""  # a signed byte for each block: the step code of what it is divided by

    @classmethod
    def planned(
        cls, state: State, bundle: Bundle, devices: int, bits_a_weight: float, seed: bytes, *, clips: bool
    ) -> "SecAggQuantizer":
        """Fewer, wider lanes keep the rounding of many devices from drowning their sum."""
        size = bundle.trainable_size
        if "squares" not in state:
            return cls(Projection.keeping(_PILOT_COORDINATES, size, seed))
        budget = min(max(bits_a_weight, _LEAST_BITS_IN_ALL / size), 32)
        bits = min(
            range(max(math.ceil(budget), 2), 33),
            key=lambda bits: bits / max(1 - devices / 6 / _deviation_for(bits) ** 2, 1e-9 * bits**2),
        )
        projection, more = Projection.keeping(budget * size / bits, size, seed), devices / state["devices"]
        caution = 1 + 1 / (1 + state["rounds"])  # updates grow fastest in the first rounds
        squares, sizes = state["squares"] + 1e-70, layout_of(bundle).blocks.sizes
        relative = np.maximum(np.sqrt(squares / np.average(squares, weights=sizes)), _QUIETEST)
        codes = steps.nearest_codes(relative)
        spread = math.sqrt((squares / steps.sizes_of(codes) ** 2) @ sizes / projection.kept)
        spread *= caution * max(more, math.sqrt(more))
        caps = tuple(state["caps"]) if clips else None
        return cls(
            projection, bits, max(spread / _deviation_for(bits), 1e-35), caps, codes.astype(np.int8).tobytes()
        )

    def shape(self, work: ClientWork, bundle: Bundle) -> VectorShape:
        exact, moderate = self._wide_counts(work, bundle)
        narrow = self.projection.kept if self.projection and self.step else 0
        return VectorShape(narrow, self.bits, 1 + _ANY.count * exact + _MODERATE.count * moderate)

    def lanes(
        self, work: ClientWork, result: LocalResult, bundle: Bundle, rng: np.random.Generator
    ) -> ModularVector:
        """The device half."""
        narrow, exact, moderate = np.zeros(0), np.append(result.examples, result.sums), np.zeros(0)
        if self.projection and result.update is not None:
            caps = self.caps or (math.inf,) * 3
            weight, parts = min(result.examples, caps[0]), np.split(result.update, [bundle.trainable_size])
            pulls = [weight * l2_norm(part) for part in parts]
            update, state_update = (
                part * np.float32(weight * min(1, cap / pull) if pull else 0)
                for part, cap, pull in zip(parts, caps[1:], pulls, strict=True)
            )
            sizes = np.array([result.examples, *pulls])
            logarithms = np.log(np.where(sizes > 0, sizes, 1))
            moderate = np.concatenate([[weight], logarithms, sizes > 0, state_update])
            coordinates = self.projection.apply(update / self._scales(bundle)).astype(np.float64)
            if self.step:
                narrow = round_randomly(np.clip(coordinates / self.step, -(2**40), 2**40), rng)
            else:
                exact = np.concatenate(
                    [exact[:1], 0 * exact[1:], coordinates, layout_of(bundle).blocks.rms(update) ** 2]
                )
        wide = np.concatenate([[1], _ANY.split(exact), _MODERATE.split(moderate)])
        return self.shape(work, bundle).of(narrow, wide)

    def aggregate(
        self, work: ClientWork, total: ModularVector, devices: int, invited: int, bundle: Bundle, state: State
    ) -> Aggregate:
        """The server half. After a pilot the aggregate has a state, but no update."""
        residues, wide = total.signed()
        exact, moderate = np.split(wide[1:], [_ANY.count * self._wide_counts(work, bundle)[0]])
        (examples,), sums, pilot = np.split(_ANY.join(exact), [1, 1 + work.sums_size(bundle)])
        if examples < 0 or not work.could_give(sums, bundle, devices):
            raise InvalidSum("no data has the sums that its devices sent")
        if self.projection is None:
            return Aggregate(examples, sums, None, examples=examples)
        (weight,), logarithms, counts, state_update = np.split(_MODERATE.join(moderate), [1, 4, _SIZES])
        least, most = (self.caps[0] / 30, self.caps[0]) if self.caps else (1, math.inf)
        if not least <= weight / devices <= 1.001 * most or examples < devices:
            raise InvalidSum("its devices' weights add up to an unlikely total")
        if self.caps and l2_norm(state_update) > 1.001 * devices * self.caps[2] + 1e-6:
            raise InvalidSum("its running statistics moved further than their cap allows")
        means = np.clip(logarithms / np.maximum(counts, 1), -80, 80)
        caps = np.where(counts > 0, _CAP_MULTIPLE * np.exp(means), state.get("caps", math.inf))
        blocks = layout_of(bundle).blocks
        if self.step is None:
            coordinates, squares = np.split(pilot, [self.projection.kept])
            squares = np.maximum(squares, 0)
            squares *= (l2_norm(coordinates) * invited / devices) ** 2 / (squares @ blocks.sizes or 1)
            first = {"squares": squares, "caps": caps.tolist(), "devices": invited, "rounds": 0}
            return Aggregate(weight, sums, None, first)
        wrapped = wrapped_share(residues, self.bits)
        summed = self.projection.restore(residues * self.step, bundle.trainable_size) * self._scales(bundle)
        # Restoring lengthens a vector by what its kept coordinates leave open.
        now = (blocks.rms(summed) * invited / devices / self.projection.gain(len(summed))) ** 2
        if self.caps and math.sqrt(now @ blocks.sizes) > 2 * invited * self.caps[1]:
            raise InvalidSum("its sum is longer than its devices' caps allow")
        before = state["squares"] * invited / state["devices"]
        after = {
            "squares": (now + before) / 2,
            "caps": [_near(*pair) for pair in zip(caps.tolist(), state["caps"], strict=True)],
            "devices": invited,
            "rounds": state["rounds"] + 1,
        }
        update = (np.append(summed, state_update) / weight).astype(np.float32)
        return Aggregate(weight, sums, update, after, {"wrapped": wrapped}, examples)

    def _scales(self, bundle: Bundle) -> np.ndarray | np.float32:
        blocks = layout_of(bundle).blocks
        if not self.scales:
            return np.float32(1)
        if len(self.scales) != len(blocks.shapes):
            raise Refusal("its scales do not fit the model")
        return blocks.spread(steps.sizes_of(np.frombuffer(self.scales, np.int8).astype(np.int64)))

    def _wide_counts(self, work: ClientWork, bundle: Bundle) -> tuple[int, int]:
        exact = 1 + work.sums_size(bundle)
        if self.projection is None:
            return exact, 0
        self.projection.check(bundle.trainable_size)
        pilot = 0 if self.step else self.projection.kept + len(layout_of(bundle).blocks.shapes)
        return exact + pilot, _SIZES + bundle.size - bundle.trainable_size


def _deviation_for(bits: int) -> float:
    """In steps. Where bits are plenty, half of those past the eighth go to headroom."""
    return 2 ** (bits - 1 - max(bits - 8, 0) / 2) / _HEADROOM


def _near(cap: float, before: float) -> float:
    return cap if before == math.inf else min(max(cap, before / _MAX_CHANGE), before * _MAX_CHANGE)
