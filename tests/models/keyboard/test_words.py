import pytest

from fedling.models.keyboard import Vocabulary, bigram_accuracy, split_last_word
from fedling.models.keyboard.vocabulary import PAUSE, RESERVED, STOP, UNKNOWN, tokenize


def test_words_keep_accents_apostrophes_and_numbers():
    assert tokenize("Cafe\u0301’s open, at 3.5\nहिन्दी!") == ["café's", "open", ",", "at", "3.5", "हिन्दी", "!"]


def test_punctuation_is_context_but_never_a_target():
    vocabulary = Vocabulary.from_public_text(["b a b. c"], RESERVED + 2)
    assert vocabulary.words == ("b", "a")
    b, a = RESERVED, RESERVED + 1
    examples = vocabulary.examples("A, b zebra. A", 4)
    assert examples.x[0].tolist() == [[STOP, a, PAUSE, b], [UNKNOWN, STOP, a, STOP]]
    assert examples.y[0].tolist() == [[a, UNKNOWN, b, UNKNOWN], [UNKNOWN, a, UNKNOWN, UNKNOWN]]
    assert examples.sample_weight.tolist() == [[1, 0, 1, 1], [0, 1, 0, 0]]


def test_the_bigram_backs_off_and_misses_unknown_words():
    vocabulary = Vocabulary(("a", "b", "c", "d"))
    train = vocabulary.examples("a b a b a b a c", 4)
    # start->a and a->b are seen; b->d is not in the top three; d->a backs off to the commonest word.
    test = vocabulary.examples("a b d a zebra", 4)
    assert bigram_accuracy(train, test, RESERVED + 4) == pytest.approx({"top1": 3 / 5, "top3": 3 / 5})
    assert bigram_accuracy(train, vocabulary.examples("a c", 4), RESERVED + 4) == {"top1": 0.5, "top3": 1.0}


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("we the peo", ("we the ", "peo")),
        ("we ", ("we ", "")),
        ("so,", ("so,", "")),
        ("I don’", ("I ", "don’")),
        ("", ("", "")),
    ],
)
def test_the_word_being_typed(text, parts):
    assert split_last_word(text) == parts
