"""Text to token numbers, and token numbers to next-word examples."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..examples import Examples
from .words import PAUSES, STOPS, has_dotless_i, is_word, lower, split

# Punctuation is context for the model, but is never suggested or scored.
UNKNOWN, STOP, PAUSE = 0, 1, 2
RESERVED = 3

_PUNCTUATION = dict.fromkeys(STOPS, STOP) | dict.fromkeys(PAUSES, PAUSE)


def words_in_place(text: str) -> Iterator[tuple[str, bool]]:
    """Each word, and whether its capitals are its own: it opens no sentence or line, nor is all shouted."""
    for line in text.splitlines():
        within, shouted = False, line.isupper()
        for token in split(line):
            if is_word(token):
                yield token, within and not shouted
            within = token not in STOPS


@dataclass(frozen=True)
class Vocabulary:
    """Words as they are usually written, most frequent first. Word `i` has the token number `RESERVED + i`.

    Capitals make no difference to a word's number.
    """

    words: tuple[str, ...]

    @classmethod
    def from_public_text(cls, texts: Iterable[str], tokens: int) -> "Vocabulary":
        """The most frequent words that fit a model of `tokens` token numbers. Ties keep the text's order."""
        written = Counter(pair for text in texts for pair in words_in_place(text))
        dotless_i = has_dotless_i("".join(word for word, _ in written))
        counts, usual = Counter[str](), dict[str, str]()
        for (word, _), count in written.items():
            counts[lower(word, dotless_i)] += count
        for (word, telling), _ in written.most_common():
            if telling:
                usual.setdefault(lower(word, dotless_i), word)
        return cls(tuple(usual.get(key, key) for key, _ in counts.most_common(tokens - RESERVED)))

    @cached_property
    def dotless_i(self) -> bool:
        return has_dotless_i("".join(self.words))

    def key(self, word: str) -> str:
        return lower(word, self.dotless_i)

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(map(self.key, self.words))

    @cached_property
    def numbers(self) -> dict[str, int]:
        """By key."""
        return {key: RESERVED + index for index, key in enumerate(self.keys)} | _PUNCTUATION

    def encode(self, text: str) -> np.ndarray:
        """Token numbers, beginning with `STOP` so that the first word has a context."""
        numbers, dotless_i = self.numbers, self.dotless_i
        found = (numbers.get(lower(token, dotless_i), UNKNOWN) for token in split(text))
        return np.array([STOP, *found], np.int32)

    def examples(self, text: str, length: int) -> Examples:
        """Rows of `length` tokens, each with its next token as the target.

        A position weighs 1 when its target is a word, known or not, and 0 for punctuation and padding.
        """
        numbers = self.encode(text)
        rows = -(-(len(numbers) - 1) // length)
        padded = np.pad(numbers, (0, rows * length + 1 - len(numbers)), constant_values=STOP)
        x, y = padded[:-1].reshape(rows, length), padded[1:].reshape(rows, length)
        scored = (y != STOP) & (y != PAUSE)
        examples = Examples((x,), (np.where(scored, y, UNKNOWN).astype(np.int32),), scored.astype(np.float32))
        return examples.take(np.flatnonzero(scored.any(axis=1)))
