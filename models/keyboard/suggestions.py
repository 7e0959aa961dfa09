"""Suggestions from a finished run's `model.tflite`."""

import os
from pathlib import Path

import numpy as np

from ...foundation import FedlingError
from ..inference import TfliteModel
from .vocabulary import RESERVED, STOP, Vocabulary, tokenize

VOCABULARY_FILE = "vocabulary.txt"
_CONTEXT_CHARACTERS = 2000  # far more than the model looks at


class Keyboard:
    def __init__(self, run: str | os.PathLike[str]) -> None:
        run = Path(run)
        if not (run / "model.tflite").is_file():
            raise FedlingError(f"{run} holds no model.tflite. Name the folder of a finished run.")
        if not (run / VOCABULARY_FILE).is_file():
            raise FedlingError(
                f"{run} has no {VOCABULARY_FILE}, so it is no keyboard. `fedling demo` trains one."
            )
        self._vocabulary = Vocabulary(tuple((run / VOCABULARY_FILE).read_text("utf-8-sig").split()))
        self._words = np.array(self._vocabulary.words)
        self._model = TfliteModel(run / "model.tflite")

    def suggest(self, text: str, count: int = 3) -> list[str]:
        """The likeliest next words or, when `text` ends inside a word, its likeliest completions."""
        context, begun = split_last_word(text[-_CONTEXT_CHARACTERS:])
        (length,) = self._model.input_shapes[0]
        tokens = self._vocabulary.encode(context)[-length:]
        (logits,) = self._model.predict(np.pad(tokens, (0, length - len(tokens)), constant_values=STOP)[None])
        scores = logits[0, len(tokens) - 1, RESERVED : RESERVED + len(self._words)]
        fitting = np.flatnonzero(np.char.startswith(self._words[: len(scores)], "'".join(tokenize(begun))))
        return self._words[fitting[np.argsort(-scores[fitting])[:count]]].tolist()


def split_last_word(text: str) -> tuple[str, str]:
    """What has been typed, and the word that is still being typed."""
    start = len(text)
    while start and (text[start - 1] in "'\u2019" or len(tokenize(f"a{text[start - 1]}a")) == 1):
        start -= 1
    return text[:start], text[start:]
