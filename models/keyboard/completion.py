"""Finding the words that begin as the user has."""

import bisect
from collections.abc import Sequence

import numpy as np

from .words import bare


class Prefixes:
    """An index of lower-case words by their beginnings. Accents may be left out, but any typed count."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words: list[str] = []
        self._sorted: list[tuple[str, int]] = []
        self._numbers = np.empty(0, np.intp)
        self.extend(words)

    def __len__(self) -> int:
        return len(self._words)

    def extend(self, words: Sequence[str]) -> None:
        if words:
            self._sorted += ((bare(word), number) for number, word in enumerate(words, len(self._words)))
            self._sorted.sort()
            self._words += words
            self._numbers = np.array([number for _, number in self._sorted])

    def best(self, chances: np.ndarray, begun: str, count: int) -> list[int]:
        """The numbers of the `count` likeliest words that begin so."""
        stem = bare(begun)
        first, last = (bisect.bisect_left(self._sorted, (end,)) for end in (stem, stem + "\U0010ffff"))
        fitting, spelled = self._numbers[first:last], bare(begun, accents=True)
        if spelled != stem:
            fitting = fitting[[bare(self._words[n], accents=True).startswith(spelled) for n in fitting]]
        if len(fitting) > count:
            fitting = fitting[np.argpartition(-chances[fitting], count)[:count]]
        return fitting[np.argsort(-chances[fitting], kind="stable")].tolist()
