"""The coordinate-wise median and trimmed mean (Yin et al. 2018), for updates that are mostly zero.

Where most devices have pruned an entry its median is zero, whatever they agree on. So each tensor is turned
by one rotation that all updates share, which spreads every entry over all coordinates; it is trimmed there,
and turned back.
"""

import numpy as np

from .robust import CohortUpdates, Verdict, liars_among
from .sketch import random_signs


def median(cohort: CohortUpdates) -> Verdict:
    return trimmed_mean(cohort, 0.5)


def trimmed_mean(cohort: CohortUpdates, share: float) -> Verdict:
    """Leaves out that `share` of the values at each end."""
    count, layout = len(cohort.names), cohort.layout
    cut, signs = liars_among(count, share), random_signs(layout.size)
    update = np.zeros(layout.size, np.float32)
    for part in layout.slices:
        # Entries that nobody moved, such as the rows of unseen words, must stay where they are.
        moved = part.start + np.flatnonzero(cohort.updates[:, part].any(axis=0))
        if len(moved):
            size = _quick_size(len(moved))
            turned = np.fft.rfft(cohort.updates[:, moved] * signs[moved], size, norm="ortho")
            middle = _trimmed(np.ascontiguousarray(turned).view(turned.real.dtype), cut).view(turned.dtype)
            update[moved] = np.fft.irfft(middle, size, norm="ortho")[: len(moved)] * signs[moved]
    return Verdict(np.ones(count), np.append(update, _trimmed(cohort.state_updates, cut)))


def _trimmed(rows: np.ndarray, cut: int) -> np.ndarray:
    return np.sort(rows, axis=0)[cut : len(rows) - cut].mean(axis=0)


def _quick_size(size: int) -> int:
    """The next with only small prime factors, at which a Fourier transform is fast."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return -(-size // unit) * unit
