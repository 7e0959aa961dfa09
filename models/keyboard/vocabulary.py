"""Text to token numbers, and token numbers to next-word examples."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..examples import Examples

# Punctuation is context for the model, but is never suggested or scored.
UNKNOWN, STOP, PAUSE = 0, 1, 2
RESERVED = 3

# Python's \w leaves out combining marks, without which Indic, Arabic and Hebrew words fall apart.
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
_TOKEN = re.compile(rf"[\w{_MARKS}]+(?:(?:'|(?<=\d)[.,](?=\d))[\w{_MARKS}]+)*|[.!?,;:]")
_PUNCTUATION = {".": STOP, "!": STOP, "?": STOP, ",": PAUSE, ";": PAUSE, ":": PAUSE}


def tokenize(text: str) -> list[str]:
    """Lower-case words and punctuation. Line breaks count as spaces, since saved text is often wrapped."""
    text = unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'")
    return _TOKEN.findall(text)


@dataclass(frozen=True)
class Vocabulary:
    """Words, most frequent first. Word `i` has the token number `RESERVED + i`."""

    words: tuple[str, ...]

    @classmethod
    def from_public_text(cls, texts: Iterable[str], tokens: int) -> "Vocabulary":
        """The most frequent words that fit a model of `tokens` token numbers. Ties keep the text's order."""
        counts = Counter(token for text in texts for token in tokenize(text) if token not in _PUNCTUATION)
        return cls(tuple(word for word, _ in counts.most_common(tokens - RESERVED)))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: RESERVED + index for index, word in enumerate(self.words)} | _PUNCTUATION

    def encode(self, text: str) -> np.ndarray:
        """Token numbers, beginning with `STOP` so that the first word has a context."""
        numbers = self._numbers
        return np.array([STOP, *(numbers.get(token, UNKNOWN) for token in tokenize(text))], np.int32)

    def examples(self, text: str, length: int) -> Examples:
        """Rows of `length` tokens, each with its next token as the target.

        A position weighs 1 when its target is a word, known or not, and 0 for punctuation and padding.
        """
        numbers = self.encode(text)
        rows = -(-(len(numbers) - 1) // length)
        padded = np.pad(numbers, (0, rows * length + 1 - len(numbers)), constant_values=STOP)
        x, y = padded[:-1].reshape(rows, length), padded[1:].reshape(rows, length)
        is_word = (y != STOP) & (y != PAUSE)
        examples = Examples(
            (x,), (np.where(is_word, y, UNKNOWN).astype(np.int32),), is_word.astype(np.float32)
        )
        return examples.take(np.flatnonzero(is_word.any(axis=1)))
