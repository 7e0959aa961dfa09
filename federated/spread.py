"""How a metric is spread over devices, from a histogram to which each adds a single 1."""

import math
import re
from collections.abc import Sequence

import msgspec
import numpy as np

BINS = 101
_BINS_AN_OCTAVE, _MIDDLE = 4, 50  # for errors: from 2**-12.5 to 2**12.5
_SHARES = (
    r"acc|accuracy|top[k\d]*|auc(?:pr)?|auroc|f1(?:score)?|fbeta|precision|recall|sensitivity|specificity"
    r"|r2|(?:m|mean)?io_?u"
)
_ERRORS = r"loss|error|mae|mape|mse|msle|rmse|crossentropy|divergence|hinge|huber|log_?cosh|poisson"
_TELLING_WORD = re.compile(rf"(?<![a-z0-9])(?:({_SHARES})|{_ERRORS})(?![a-z])")


def is_share(metric: str) -> bool:
    """A share of right answers, as opposed to an error.

    Keras puts an output's name before its metric's, so the last word that tells decides.
    """
    telling = _TELLING_WORD.findall(metric.lower())
    return bool(telling and telling[-1])


def main_metric(names: Sequence[str]) -> str:
    return "top3" if "top3" in names else next((name for name in names if name != "loss"), "loss")


def to_unit(metric: str, score: float) -> float:
    """Where a score lies on the histogram's scale, from -1 to 1."""
    return 2 * score - 1 if is_share(metric) else _BINS_AN_OCTAVE * math.log2(max(score, 1e-30)) / _MIDDLE


def from_unit(metric: str, place: float) -> float:
    place = min(max(place, -1), 1)
    return (place + 1) / 2 if is_share(metric) else 2 ** (place * _MIDDLE / _BINS_AN_OCTAVE)


def in_bin(metric: str, score: float) -> np.ndarray:
    counts = np.zeros(BINS)
    if math.isfinite(score):
        counts[min(max(round(_MIDDLE * (1 + to_unit(metric, score))), 0), BINS - 1)] = 1
    return counts


class Spread(msgspec.Struct, frozen=True):
    """The distribution of one metric over the fleet's devices, each scored on its own data."""

    metric: str
    devices: int
    mean: float
    deviation: float
    worst_tenth: float  # the mean of the worst tenth of devices
    histogram: list[tuple[float, int]]  # scores, and the devices nearest to each

    @classmethod
    def of(cls, metric: str, counts: np.ndarray) -> "Spread | None":
        places, share = np.arange(BINS), is_share(metric)
        centres = places / 100 if share else 2.0 ** ((places - _MIDDLE) / _BINS_AN_OCTAVE)
        scores = np.repeat(centres, counts.astype(int))
        if not len(scores):
            return None
        worst = (scores if share else scores[::-1])[: math.ceil(len(scores) / 10)]
        histogram = [
            (float(centre), int(count)) for centre, count in zip(centres, counts, strict=True) if count
        ]
        return cls(
            metric, len(scores), float(scores.mean()), float(scores.std()), float(worst.mean()), histogram
        )
