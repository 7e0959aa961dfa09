"""FoolsGold (Fung et al. 2020): devices whose updates keep resembling another's lose their weight.

It needs no honest majority. A device's history is the sum of its updates' sketched directions, so what
pruning leaves out of one update averages away.
"""

from dataclasses import replace

import numpy as np

from .krum import multi_krum
from .robust import CohortUpdates, Verdict
from .sketch import sketch_of, unit

REMEMBERED = 1000  # devices, the most recently seen
FULLY_TRUSTED_FROM = 0.65  # a quantile of the devices
LEAST_SCALE = 0.4  # of the most trusted device, for when Sybils reach past that quantile
SPARED = 1.6  # times the median Krum score: honest devices with the most to teach lie a little further out
SPARED_AT_FIRST = 2.0


def foolsgold(cohort: CohortUpdates) -> Verdict:
    histories: dict[str, np.ndarray] = dict(cohort.memory)
    for name, update in zip(cohort.names, cohort.updates, strict=True):
        histories[name] = histories.pop(name, 0) + unit(sketch_of(update))
    histories = dict(list(histories.items())[-max(REMEMBERED, len(cohort.names)) :])
    trust = _trust(histories)[-len(cohort.names) :]
    if not trust.any():  # all of this cohort are Sybils, so the model stays as it is
        return Verdict(np.ones(len(trust)), _still(cohort), histories)
    return Verdict(trust, memory=histories)


def foolsgold_krum(cohort: CohortUpdates, share: float) -> Verdict:
    """Multi-Krum among those that FoolsGold mostly trusts: one finds outliers, the other the too alike."""
    verdict = foolsgold(cohort)
    # Gross outliers go first, while honest devices that FoolsGold doubts for being alike still outvote them.
    near = multi_krum(cohort, share, SPARED_AT_FIRST).trust > 0
    kept = np.flatnonzero(near & (verdict.trust >= verdict.trust.max() / 2))
    if not len(kept) and np.mean(_trust(verdict.memory) >= 0.5) <= share:
        # It trusts no more of the fleet than may be lying: honest devices are alike, so Krum decides alone.
        return Verdict(multi_krum(cohort, share, SPARED).trust, memory=verdict.memory)
    if not len(kept):
        return replace(verdict, trust=np.ones(len(near)), update=_still(cohort))
    rest = replace(
        cohort,
        names=[cohort.names[row] for row in kept],
        updates=cohort.updates[kept],
        state_updates=cohort.state_updates[kept],
    )
    trust = np.zeros(len(cohort.names))
    trust[kept] = verdict.trust[kept] * multi_krum(rest, share, SPARED).trust
    return replace(verdict, trust=trust)


def _still(cohort: CohortUpdates) -> np.ndarray:
    return np.zeros(cohort.layout.size + cohort.layout.state_size)


def _trust(histories: dict[str, np.ndarray]) -> np.ndarray:
    """The paper's Algorithm 1, but for the scale."""
    directions = np.array([unit(history) for history in histories.values()])
    alike = np.clip(directions @ directions.T, 0, 1)
    np.fill_diagonal(alike, 0)
    most = alike.max(axis=1)
    # A device is pardoned for resembling one that resembles a third still more.
    trust = 1 - (alike * np.minimum(most[:, None] / np.maximum(most, 1e-9), 1)).max(axis=1).astype(np.float64)
    # The paper scales by the most trusted device, so one that sends noise puts all honest ones in doubt.
    scale = max(np.quantile(trust, FULLY_TRUSTED_FROM), LEAST_SCALE * trust.max())
    if scale < 1e-4:  # all are the same
        return np.ones(len(trust))
    trust = np.clip(trust / scale, 1e-9, 0.99)
    return np.clip(np.log(trust / (1 - trust)) + 0.5, 0, 1)
