"""The baseline that a keyboard must beat: a trigram model, trained on all the text in one place.

It is interpolated Kneser-Ney with three discounts for each order (Chen and Goodman 1998).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .vocabulary import STOP


@dataclass(frozen=True)
class _Order:
    """N-grams of one length, each numbered `context * tokens + token` and sorted."""

    grams: np.ndarray
    counts: np.ndarray
    discounts: np.ndarray  # of each gram

    @classmethod
    def counted(cls, grams: np.ndarray) -> "_Order":
        grams, counts = np.unique(grams, return_counts=True)
        return cls(grams, counts, _discounts(counts)[np.minimum(counts, 3) - 1])

    def interpolated(self, context: int, lower: np.ndarray) -> np.ndarray:
        """What is taken from the grams that follow `context` is shared out as the `lower` order says."""
        first = context * len(lower)
        seen = slice(*np.searchsorted(self.grams, (first, first + len(lower))))
        counts, discounts = self.counts[seen], self.discounts[seen]
        if not (total := counts.sum()):
            return lower
        chances = lower * (discounts.sum() / total)
        chances[self.grams[seen] - first] += (counts - discounts) / total
        return chances


def _discounts(counts: np.ndarray) -> np.ndarray:
    """For grams seen once, twice and more often. The estimate needs some seen one to four times each."""
    times = np.bincount(np.minimum(counts, 5), minlength=6)[1:5]
    if not times.all():
        return np.array([0.5, 1.0, 1.5])
    ranks, scale = np.arange(1, 4), times[0] / (times[0] + 2 * times[1])
    return np.maximum(ranks - (ranks + 1) * scale * times[1:] / times[:-1], 0.0)


class Trigram:
    """A Kneser-Ney language model that predicts a token from the two before it."""

    def __init__(self, texts: Iterable[np.ndarray], tokens: int) -> None:
        """Each text is token numbers below `tokens`, as `Vocabulary.encode` gives them."""
        self._tokens = tokens
        self._three = _Order.counted(
            np.concatenate([self._contexts(text)[:-1] * tokens + text[1:] for text in texts])
        )
        # A shorter gram counts once for each different token that it has followed.
        self._two = _Order.counted(self._three.grams % tokens**2)
        self._one = _Order.counted(self._two.grams % tokens).interpolated(0, np.full(tokens, 1 / tokens))

    def chances(self, text: np.ndarray) -> Iterator[np.ndarray]:
        """After each token of `text`, the probability of every token."""
        for context in self._contexts(text).tolist():
            yield self._three.interpolated(context, self._two.interpolated(context % self._tokens, self._one))

    def _contexts(self, text: np.ndarray) -> np.ndarray:
        return np.append(STOP, text[:-1]).astype(np.int64) * self._tokens + text
