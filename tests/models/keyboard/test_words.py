import pytest

from fedling.models.data.text import public_words
from fedling.models.examples import InputSpec, Signature, TargetSpec
from fedling.models.keyboard import Vocabulary, bigram_accuracy, split_last_word
from fedling.models.keyboard.vocabulary import PAUSE, RESERVED, STOP, UNKNOWN
from fedling.models.keyboard.words import split


def test_words_keep_accents_apostrophes_and_numbers():
    assert split("Cafe\u0301’s open, at 3.5\nहिन्दी!") == ["Café's", "open", ",", "at", "3.5", "हिन्दी", "!"]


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
        ("say 'hel", ("say '", "hel")),
        ("peut-ê", ("peut-", "ê")),
        ("मैं हिन्", ("मैं ", "हिन्")),
        ("من می\u200c", ("من ", "می\u200c")),
    ],
)
def test_the_word_being_typed(text, parts):
    assert split_last_word(text) == parts


@pytest.mark.parametrize(
    "sentence",
    [
        "Tiếng Việt có dấu .",
        "मैं हिन्दी बोलता हूँ ।",
        "هٰذَا كِتَابٌ ، صحيح ؟",
        "من می\u200cروم ۔",
        "צה״ל שָׁלוֹם .",
        "ދިވެހި ބަސް .",
        "ሰላም ነው ።",
        "Բարեւ ձեզ ։",
        "col·lecció d'art ;",
        "한국어 문장 입니다 .",
        "𞤀𞤣𞤤𞤢𞥄𞤥 𞤆𞤵𞤤𞤢𞤪 .",
    ],
)
def test_words_of_many_scripts_stay_whole_and_their_punctuation_counts(sentence):
    tokens = sentence.split()
    assert split(sentence.replace(f" {tokens[-1]}", tokens[-1])) == tokens
    assert Vocabulary(("a",)).encode(sentence)[-1] in (STOP, PAUSE)


def test_a_word_is_spelled_as_within_sentences_and_found_in_any_case():
    text = "Der Hund sieht den Hund. Der Hund und der Ball.\nUnd so weiter\nSO GEHT DAS SO"
    vocabulary = Vocabulary.from_public_text([text], 100)
    assert {"der", "Hund", "und", "Ball", "so", "geht"} <= set(vocabulary.words)
    assert vocabulary.encode("DER hund").tolist() == vocabulary.encode("der Hund").tolist()
    assert UNKNOWN not in vocabulary.encode(text)


def test_turkish_has_two_letters_i_and_a_turkish_name_changes_no_other_language():
    turkish = Vocabulary.from_public_text(["Işık iyi. İyi ışık, sık sık"], 100)
    assert turkish.words == ("ışık", "iyi", "sık")
    assert turkish.encode("IŞIK İYİ").tolist() == [STOP, RESERVED, RESERVED + 1]
    english = Vocabulary((*(f"word{n}" for n in range(50)), "Aydın", "it"))
    assert UNKNOWN not in english.encode("It Aydın")


def test_a_word_list_keeps_its_order_and_its_capitals(tmp_path):
    (tmp_path / "list.txt").write_text("Köln\nder\nusw.\nHund\nNew York\nessen\nEssen\n", "utf-8")
    signature = Signature((InputSpec("x", (4,), "int32", 20),), (TargetSpec("y", (4,), "class_id", 20),))
    words = public_words(tmp_path / "list.txt", signature)
    assert words == ("Köln", "der", "usw", "Hund", "New", "York", "essen")
