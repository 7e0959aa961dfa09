"""Which entries of an update matter. Each score gives every tensor a relative step: the finer its step, the
more of its entries survive pruning, and so the more of the bits it gets."""

from collections.abc import Callable

import numpy as np

from .layout import Layout
from .update_codec import RawUpdate


def magnitude(raw: RawUpdate, layout: Layout) -> np.ndarray:
    """An entry matters as much as it is large, wherever it is. This gives the least squared error."""
    return np.ones(len(layout.shapes))


def attention(raw: RawUpdate, layout: Layout) -> np.ndarray:
    """Shares out the bits by a softmax, at temperature 2, of the logarithms of the layers' mean changes.

    Quiet layers then still get some, which matters when the server's optimizer rescales each weight.
    """
    return _bounded(layout.means(np.abs(raw.update))) ** 0.5


def sensitivity(raw: RawUpdate, layout: Layout) -> np.ndarray:
    """Finer steps where the loss reacts more strongly, judged by one more gradient. Also tempered."""
    if raw.gradient is None or not np.isfinite(gradient := raw.gradient()).all():
        return magnitude(raw, layout)
    return _bounded(layout.rms(gradient)) ** -0.5


def _bounded(scores: np.ndarray) -> np.ndarray:
    return np.maximum(scores / scores.max(), 1e-6) if scores.any() else np.ones(len(scores))


# A score's place in this table is its number on the wire.
IMPORTANCE: dict[str, Callable[[RawUpdate, Layout], np.ndarray]] = {
    "magnitude": magnitude,
    "attention": attention,
    "sensitivity": sensitivity,
}
