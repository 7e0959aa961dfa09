"""Suggestions from a keyboard's TFLite model and its user's habits."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...foundation import FedlingError, PathLike
from ..inference import TfliteModel
from .completion import Prefixes
from .habits import Habits
from .scoring import softmax
from .vocabulary import RESERVED, STOP, Vocabulary
from .words import STOPS, split, split_last_word, upper

VOCABULARY_FILE = "vocabulary.txt"
CONTEXT_CHARACTERS = 400  # more than the model looks at
_LEADING_SIGNS = "/#@\u00bf\u00a1"  # a word follows them directly, as it does an opening bracket or a hyphen


@dataclass(frozen=True)
class Suggestion:
    """A suggested word. To accept it, delete `erase` characters before the cursor and put `insert` there."""

    word: str
    erase: int
    insert: str


class Keyboard:
    """Suggests next words and completions from a trained model. Use it from one thread at a time."""

    def __init__(self, run: PathLike) -> None:
        """With a finished run's int8 model, or its float one if it has no other."""
        run = Path(run)
        files = [file for name in ("model.int8.tflite", "model.tflite") if (file := run / name).is_file()]
        if not files:
            raise FedlingError(f"{run} holds no model.tflite. Name the folder of a finished run.")
        try:
            words = (run / VOCABULARY_FILE).read_text("utf-8-sig").split()
        except FileNotFoundError:
            raise FedlingError(
                f"{run} has no {VOCABULARY_FILE}, so it is no keyboard. `fedling demo` trains one."
            ) from None
        except UnicodeDecodeError:
            raise FedlingError(f"{run / VOCABULARY_FILE} is not UTF-8 text.") from None
        self._begin(TfliteModel(files[0]), words)

    @classmethod
    def of(cls, model: TfliteModel, words: Sequence[str]) -> "Keyboard":
        keyboard = cls.__new__(cls)
        keyboard._begin(model, words)
        return keyboard

    def _begin(self, model: TfliteModel, words: Sequence[str]) -> None:
        self.model, self.vocabulary = model, Vocabulary(tuple(words))
        if [len(shape) for shape in model.input_shapes] != [1] or not words:
            raise FedlingError("A keyboard needs some words, and a model that takes one row of tokens.")
        self.forget()

    def learn(self, messages: Iterable[str]) -> None:
        """Favour the words and phrases of the user's own `messages`, new words too. Nothing is stored."""
        for message in [messages] if isinstance(messages, str) else messages:
            self.habits.learn(message)
        self.prefixes.extend(self.habits.keys[len(self.prefixes) :])

    def forget(self) -> None:
        self.habits, self.prefixes = Habits(self.vocabulary), Prefixes(self.vocabulary.keys)

    def suggest(self, text: str, count: int = 3) -> list[str]:
        """The likeliest next words or, when `text` ends inside a word, its likeliest completions."""
        context, begun = split_last_word(text[-CONTEXT_CHARACTERS:])
        chances = self.chances(self.vocabulary.encode(context))
        chances = self.habits.blend(chances, self.habits.encode(split(context)[-2:]))
        return [self.habits.words[n] for n in self.prefixes.best(chances, self.vocabulary.key(begun), count)]

    def offers(self, text: str, count: int = 3) -> list[Suggestion]:
        """The suggestions, with the capitals and spaces that they need after `text`."""
        context, begun = split_last_word(text[-CONTEXT_CHARACTERS:])
        opens = not begun and all(token in STOPS for token in split(context)[-1:])
        gap = " " if not begun and _needs_space(context) else ""
        offers, dotless_i = [], self.vocabulary.dotless_i
        for word in self.suggest(text, count):
            if len(begun) > 1 and begun.isupper() and begun[-1].isupper():
                word = upper(word, dotless_i)
            elif opens or begun[:1].isupper():
                # Title case, since Georgian has capitals but begins no sentence with one.
                word = (upper("i", dotless_i) if word[0] == "i" else word[0].title()) + word[1:]
            offers.append(Suggestion(word, len(begun), f"{gap}{word} "))
        return offers

    def chances(self, tokens: np.ndarray) -> np.ndarray:
        """The model's probability for each of the vocabulary's words to follow `tokens`."""
        (length,), words = self.model.input_shapes[0], len(self.vocabulary.words)
        row = np.full((1, length), STOP, np.int32)
        row[0, : len(tokens)] = tokens = tokens[-length:]
        logits = self.model.predict(row)[0]
        if logits.ndim != 3 or logits.shape[2] < RESERVED + words:
            raise FedlingError(f"The model does not score each of the {words:,} words of {VOCABULARY_FILE}.")
        return softmax(logits[0, len(tokens) - 1, RESERVED : RESERVED + words])


def _needs_space(text: str) -> bool:
    """Whether a word that follows `text` must be parted from it."""
    if not text or text[-1].isspace():
        return False
    category = unicodedata.category(text[-1])
    if category in ("Pi", "Pf") or text[-1] in "\"'":  # any quotation mark closes in some language
        return _needs_space(text[:-1])
    return category not in ("Ps", "Pd", "Cf") and text[-1] not in _LEADING_SIGNS
