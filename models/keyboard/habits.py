"""One user's own words and phrases, laid over the fleet's model. They never leave the device."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from .vocabulary import RESERVED, STOP, Vocabulary, words_in_place
from .words import is_word, split

# How many of the user's own uses weigh as much as what the fleet, or a shorter context, says. They are for
# no context, one token and two, and were chosen on text that was held out of the training data.
PRIORS = (2000.0, 15.0, 20.0)
MOST_OWN_SHARE = 0.2  # of the chances, for the user's words regardless of context


class Habits:
    """Counts of one user's words and n-grams. New words get the numbers after the vocabulary's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._numbers = vocabulary, dict(vocabulary.numbers)
        self.words, self.keys = list(vocabulary.words), list(vocabulary.keys)
        self._uses = np.zeros(len(self.words))
        self._after: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def learn(self, text: str) -> None:
        known = len(self._vocabulary.words)
        for word, telling in words_in_place(text):
            if (key := self._vocabulary.key(word)) not in self._numbers:
                self._numbers[key] = RESERVED + len(self.words)
                self.words.append(key)
                self.keys.append(key)
            if telling and (place := self._numbers[key] - RESERVED) >= known:
                self.words[place] = word
        self._uses = np.pad(self._uses, (0, len(self.words) - len(self._uses)))
        tokens = split(text)
        numbers = self.encode(tokens)
        for at, token in enumerate(tokens):
            if is_word(token):
                self._uses[place := numbers[at + 2] - RESERVED] += 1
                self._after[numbers[at + 1],][place] += 1
                self._after[numbers[at], numbers[at + 1]][place] += 1

    def encode(self, tokens: Sequence[str]) -> list[int]:
        """After two stops, so that every token has a context. A word never seen is -1."""
        return [STOP, STOP, *(self._numbers.get(self._vocabulary.key(token), -1) for token in tokens)]

    def blend(self, chances: np.ndarray, context: Sequence[int]) -> np.ndarray:
        """From the fleet's chances for the vocabulary's words, those of `words` after this `context`."""
        if not (uses := self._uses.sum()):
            return chances
        share = min(uses / (uses + PRIORS[0]), MOST_OWN_SHARE)
        blended = self._uses * (share / uses)
        blended[: len(chances)] += (1 - share) * chances
        for length in (1, 2):
            if seen := self._after.get(tuple(context[-length:])):
                # The more different words have followed, the less they say (Witten and Bell 1991).
                total = (prior := PRIORS[length] * len(seen)) + seen.total()
                blended *= prior / total
                blended[list(seen)] += np.fromiter(seen.values(), float) / total
        return blended
