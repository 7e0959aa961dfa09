from collections import Counter

import numpy as np
import pytest

from fedling.models.keyboard.trigram import Trigram
from fedling.models.keyboard.vocabulary import STOP

TOKENS = 300


def by_the_paper(text):
    """Chen and Goodman's equations, a count at a time."""
    padded = [STOP, *text]
    counts = {3: Counter(zip(padded, padded[1:], padded[2:], strict=False))}
    for order in (2, 1):
        counts[order] = Counter(gram[1:] for gram in counts[order + 1])

    def chance(gram):
        if not gram:
            return 1 / TOKENS
        n = Counter(counts[len(gram)].values())
        y = n[1] / (n[1] + 2 * n[2])
        d = [0, 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]
        after = [count for other, count in counts[len(gram)].items() if other[:-1] == gram[:-1]]
        if not after:
            return chance(gram[1:])
        own, spare = counts[len(gram)][gram], sum(d[min(count, 3)] for count in after)
        return (own - d[min(own, 3)] + spare * chance(gram[1:])) / sum(after)

    return chance


def test_its_chances_are_those_of_the_paper_and_add_up_to_one():
    text = np.minimum(np.random.default_rng(0).zipf(1.3, 3200), TOKENS - 1)
    train, test = text[:3000], text[3000:]
    expected = by_the_paper(train.tolist())
    chances = np.array(list(Trigram([train], TOKENS).chances(test)))
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    for at in range(1, len(test) - 1):
        assert chances[at, test[at + 1]] == pytest.approx(expected(tuple(test[at - 1 : at + 2].tolist())))


def test_a_frequent_word_that_follows_only_one_other_is_unlikely_elsewhere():
    san, francisco, glasses, unseen = 3, 4, 5, 20
    text = [san, francisco] * 20 + [6, glasses, 7, glasses, 8, glasses]
    (chances,) = Trigram([np.array(text)], 21).chances(np.array([unseen]))
    assert chances[glasses] > chances[francisco]
