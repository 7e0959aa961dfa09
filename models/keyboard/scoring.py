"""How well a keyboard would have served the writer of a text."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from .completion import Prefixes
from .habits import Habits
from .vocabulary import RESERVED, STOP, Vocabulary
from .words import is_word, split

SHOWN = 3
_WINDOWS_AT_ONCE = 64


@dataclass
class KeyboardScore:
    """A tally of hits and saved keystrokes. Unknown words are misses, and punctuation is left out."""

    vocabulary: Vocabulary
    words: int = 0
    first: int = 0  # words that were the first suggestion before a letter of them was typed
    shown: int = 0  # or among the three
    keys: int = 0  # a word's letters and the space after it
    pressed: int = 0  # letters until the word is among the three, and the tap that takes it with its space

    def add(self, text: str, chances: Iterable[np.ndarray], history: str = "") -> None:
        """`chances` are of the vocabulary's words, for each token of `text`. `history` gives the habits."""
        habits, tokens = Habits(self.vocabulary), split(text)
        habits.learn(history)
        prefixes, numbers = Prefixes(habits.keys), habits.encode(tokens)
        for at, (token, fleets) in enumerate(zip(tokens, chances, strict=False)):
            if not is_word(token):
                continue
            word, number = self.vocabulary.key(token), numbers[at + 2] - RESERVED
            pressed = len(word) + 1
            self.words, self.keys = self.words + 1, self.keys + pressed
            blended = habits.blend(fleets, numbers[at : at + 2])
            for typed in range(len(word) if number >= 0 else 0):
                if number in (best := prefixes.best(blended, word[:typed], SHOWN)):
                    pressed = typed + 1
                    self.first += not typed and best[0] == number
                    self.shown += not typed
                    break
            self.pressed += pressed

    @property
    def shares(self) -> dict[str, float]:
        return {
            "top1": self.first / self.words,
            "top3": self.shown / self.words,
            "keystrokes_saved": 1 - self.pressed / self.keys,
        }


def network_chances(
    predict: Callable[[np.ndarray], np.ndarray], length: int, tokens: np.ndarray, words: int
) -> Iterator[np.ndarray]:
    """After each token, from rows of `length` tokens that overlap by half.

    A keyboard always looks at the last `length` tokens. This looks at half to all of them, for far less work.
    """
    step = max(length // 2, 1)
    padded = np.pad(tokens, (0, length), constant_values=STOP)
    rows = np.lib.stride_tricks.sliding_window_view(padded, length)[
        : max(len(tokens) - length + step, 1) : step
    ]
    for start in range(0, len(rows), _WINDOWS_AT_ONCE):
        logits = predict(rows[start : start + _WINDOWS_AT_ONCE])[..., RESERVED : RESERVED + words]
        if not start:
            yield from softmax(logits[0, : length - step])
        yield from softmax(logits[:, length - step :].reshape(-1, words))


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)
