import numpy as np
import pytest

from fedling.models.keyboard import Keyboard, Vocabulary
from fedling.models.keyboard.scoring import KeyboardScore, network_chances
from fedling.models.keyboard.vocabulary import RESERVED


class ByFrequency:
    """A model that ranks words as the vocabulary does, whatever came before."""

    input_shapes = ((4,),)

    def predict(self, rows):
        return (np.broadcast_to(-0.1 * np.arange(40, dtype=np.float32), (*rows.shape, 40)),)


def keyboard(words):
    return Keyboard.of(ByFrequency(), words.split())


@pytest.mark.parametrize(
    ("words", "typed", "accepted"),
    [
        ("der Hund", "", "Der "),
        ("der Hund", "Ja.", "Ja. Der "),
        ("der Hund", "Ja,", "Ja, der "),
        ("der Hund", "ein hu", "ein Hund "),
        ("der Hund", "ein HU", "ein HUND "),
        ("der Hund", "ein (", "ein (der "),
        ("der Hund", "(so)", "(so) der "),
        ("der Hund", "so 😀", "so 😀 der "),
        ("der Hund", "Nun…", "Nun… Der "),
        ("der Hund", "„so“", "„so“ der "),
        ("der Hund", 'so "', 'so "der '),
        ("qué", "¿", "¿Qué "),
        ("écran école", "une eco", "une école "),
        ("ecole école", "une E\u0301c", "une École "),
        ("être", "peut-", "peut-être "),
        ("l'école", "à l’", "à l'école "),
        ("iyi ışık", "", "İyi "),
        ("iyi ışık", "Bu I", "Bu Işık "),
        ("όχι όσο", "ΟΣ", "ΌΣΟ "),
        ("사람 한국어", "하", "한국어 "),
        ("है हिन्दी", "मैं हि", "मैं हिन्दी "),
        ("მე", "", "მე "),
    ],
)
def test_an_accepted_word_fits_what_was_typed(words, typed, accepted):
    offer = keyboard(words).offers(typed)[0]
    assert typed[: len(typed) - offer.erase] + offer.insert == accepted


def test_it_learns_its_users_words_and_phrases_and_forgets_them():
    own = keyboard("the a cat my " + " ".join(f"w{n}" for n in range(30)))
    before = own.suggest("feed my cat ")
    assert own.suggest("Z") == []
    own.learn(["Pat my cat Zorro.", "My cat Zorro purrs"])
    assert (own.suggest("z"), own.suggest("feed my cat ")[0]) == (["Zorro"], "Zorro")
    assert own.suggest("w1 w2 ")[0] == "the"
    assert own.habits.blend(np.full(34, 1 / 34), own.habits.encode(["my", "cat"])).sum() == pytest.approx(1)
    own.forget()
    assert (own.suggest("z"), own.suggest("feed my cat ")) == ([], before)


def test_a_score_counts_the_keys_that_a_typist_presses():
    score = KeyboardScore(Vocabulary(("the", "to", "a", "cat", "car", "can", "cab")))
    score.add("The cat, a cab zebra", [np.arange(7.0)[::-1]] * 6)
    # A tap; c and a tap; a tap; "cab" in full, as it is fourth, and a space; "zebra" and a space.
    assert (score.pressed, score.keys) == (1 + 2 + 1 + 4 + 6, 4 + 4 + 2 + 4 + 6)
    assert score.shares == pytest.approx({"top1": 1 / 5, "top3": 2 / 5, "keystrokes_saved": 6 / 20})


@pytest.mark.parametrize("length", [1, 5, 8])
@pytest.mark.parametrize("count", [1, 4, 8, 9, 700])
def test_overlapping_rows_give_each_token_its_own_prediction(length, count):
    tokens = np.random.default_rng(0).integers(RESERVED, RESERVED + 9, count)
    chances = network_chances(lambda rows: np.eye(RESERVED + 9)[rows], length, tokens, 9)
    assert [RESERVED + one.argmax() for one in chances][:count] == tokens.tolist()
