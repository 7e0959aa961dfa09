"""Krum and Multi-Krum (Blanchard et al. 2017): keep the updates that lie closest to their neighbours."""

import numpy as np

from .robust import CohortUpdates, Verdict, liars_among


def krum(cohort: CohortUpdates, share: float) -> Verdict:
    """The one most central update."""
    return _most_central(cohort, liars_among(len(cohort.names), share), 1)


def multi_krum(cohort: CohortUpdates, share: float, spared: float = 0.0) -> Verdict:
    """The mean of all but that `share` of the updates, and of any within `spared` times the median score."""
    liars = liars_among(len(cohort.names), share)
    return _most_central(cohort, liars, len(cohort.names) - liars, spared)


def _most_central(cohort: CohortUpdates, liars: int, kept: int, spared: float = 0.0) -> Verdict:
    count = len(cohort.names)
    rows = cohort.updates / (np.abs(cohort.updates).max() or 1)  # so that no square overflows or vanishes
    products = (rows @ rows.T).astype(np.float64)
    squares = products.diagonal()
    distances = np.sort(squares[:, None] + squares - 2 * products, axis=1)[:, 1:]
    scores = distances[:, : max(count - liars - 2, 1)].sum(axis=1)
    trust = np.where(scores < spared * np.median(scores), 1.0, 0.0) if spared else np.zeros(count)
    trust[np.argsort(scores, kind="stable")[:kept]] = 1
    return Verdict(trust)
