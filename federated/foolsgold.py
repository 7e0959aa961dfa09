"""FoolsGold (Fung et al. 2020): devices whose updates keep resembling another's lose their weight.

It needs no honest majority. A device's history is the sum of its updates' sketched directions, so what
pruning leaves out of one update averages away.
"""

import numpy as np

from .robust import Cohort, Verdict
from .sketch import sketch_of, unit

REMEMBERED = 2000  # devices, the most recently seen


def foolsgold(cohort: Cohort) -> Verdict:
    histories: dict[str, np.ndarray] = dict(cohort.memory)
    for name, update in zip(cohort.names, cohort.updates, strict=True):
        histories[name] = histories.pop(name, 0) + unit(sketch_of(update))
    histories = dict(list(histories.items())[-max(REMEMBERED, len(cohort.names)) :])
    directions = np.array([unit(history) for history in histories.values()])
    return Verdict(_trust(directions, len(cohort.names)), memory=histories)


def _trust(directions: np.ndarray, count: int) -> np.ndarray:
    """The paper's Algorithm 1, for the last `count` rows."""
    alike = np.clip(directions @ directions.T, 0, 1).astype(np.float64)
    np.fill_diagonal(alike, 0)
    most = alike.max(axis=1)
    # A device is pardoned for resembling one that resembles a third still more.
    pardoned = alike[-count:] * np.minimum(most[-count:, None] / np.maximum(most, 1e-9), 1)
    trust = 1 - pardoned.max(axis=1)
    if trust.max() < 1e-6:
        return np.ones(count)
    trust = np.clip(trust / trust.max(), 1e-9, 0.99)
    return np.clip(np.log(trust / (1 - trust)) + 0.5, 0, 1)
