"""How long the update codecs take to encode and decode one update."""

import math
import statistics
import time
from dataclasses import dataclass

import numpy as np

from ...federated import Upload
from ...quantization import Layout, RawUpdate, RoundInfo, auto

_ROWS = 200  # of local data, each of which adds one product to the update


@dataclass(frozen=True)
class CodecTime:
    """The measured speed and size of one codec on an update of one size."""

    codec: str
    parameters: int
    encode_ms: float
    decode_ms: float
    bits_a_parameter: float


def codec_times(sizes: tuple[int, ...] = (200_000, 5_000_000), repeats: int = 15) -> list[CodecTime]:
    """Medians, for `auto` in the middle of a run with Adam, on fleets that come often and rarely."""
    times, rng = [], np.random.default_rng(0)
    for size in sizes:
        layout, update = gradient_like(size, rng)
        for participation in (1.0, 0.02):
            codec = auto().uplink(layout, RoundInfo(50, 100, participation, adaptive=True))
            encode_s, decode_s, coded = [], [], b""
            for _ in range(repeats):
                began_s = time.perf_counter()
                coded, _ = Upload(codec).encode(RawUpdate(update), None, layout, rng, math.inf)
                encode_s.append(time.perf_counter() - began_s)
                codec.decode(coded, layout)
                decode_s.append(time.perf_counter() - began_s - encode_s[-1])
            milliseconds = (1000 * statistics.median(seconds) for seconds in (encode_s, decode_s))
            times.append(
                CodecTime(
                    type(codec).__name__,
                    layout.size,
                    *milliseconds,
                    bits_a_parameter=8 * len(coded) / layout.size,
                )
            )
    return times


def gradient_like(size: int, rng: np.random.Generator) -> tuple[Layout, np.ndarray]:
    """For two hidden layers: sums of products of falling strength, as a dense layer's update is."""
    width = 64 * max(1, round(math.sqrt(size / 5) / 64))
    inputs = round((size - width * (width + 12) - 10) / width)
    shapes = ((inputs, width), (width,), (width, width), (width,), (width, 10), (10,))
    strengths = np.arange(1, _ROWS + 1) ** -0.5
    parts = [
        (rng.laplace(size=(math.prod(shape[:-1]), _ROWS)) * strengths) @ rng.laplace(size=(_ROWS, shape[-1]))
        for shape in shapes
    ]
    return Layout(shapes), np.concatenate([part.ravel() for part in parts]).astype(np.float32)
