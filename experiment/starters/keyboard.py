"""The keyboard template, with made-up messages that stand in for a user's own text."""

import shutil
from pathlib import Path

import numpy as np

PHONES = 12
MESSAGES = 150
_SENTENCES = (
    "See you {when}.",
    "Shall we meet {where} {when}?",
    "I will be {where} {when}, if that suits you.",
    "Have you heard from {who}?",
    "{who} is waiting {where}.",
    "Thank you for the {what}, {who}!",
    "Could you bring the {what} {when}?",
    "I think I left the {what} {where}.",
    "Sorry, I am running late.",
    "Let me know when you are {where}.",
)
_FILLERS = {
    "when": ("tomorrow", "tonight", "on Monday", "on Friday", "next week", "after work", "in the morning"),
    "where": ("at home", "at the station", "at the café", "in the office", "in the park", "by the door"),
    "who": ("Ana", "Ben", "Chloé", "Dev", "Emre", "Fatima"),
    "what": ("keys", "tickets", "book", "photos", "charger", "cake"),
}


def write_keyboard(folder: Path) -> None:
    shutil.copyfile(Path(__file__).with_name("starter.keyboard.toml.txt"), folder / "task.toml")
    rng = np.random.default_rng(0)
    for phone in range(1, PHONES + 1):
        _write_messages(folder / "train" / f"phone-{phone:02}.txt", 1.0, rng)
    for name in ("public.txt", "test.txt"):
        _write_messages(folder / name, 100.0, rng)


def _write_messages(path: Path, evenness: float, rng: np.random.Generator) -> None:
    """The less even a writer is, the more they have favourite words."""
    tastes = {slot: rng.dirichlet(np.full(len(words), evenness)) for slot, words in _FILLERS.items()}
    messages = (
        sentence.format(**{slot: rng.choice(_FILLERS[slot], p=taste) for slot, taste in tastes.items()})
        for sentence in rng.choice(_SENTENCES, MESSAGES)
    )
    path.write_text("\n".join(messages) + "\n", "utf-8")
