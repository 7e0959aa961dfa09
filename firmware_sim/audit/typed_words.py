"""Which words a device typed, read from its update to a next-word model."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...models.examples import Examples, concatenate
from ...models.keyboard.vocabulary import RESERVED
from ...quantization import l2_norm
from .findings import LeakScore, NotApplicable
from .subject import OUTSIDE, AuditedTask
from .view import ObservedUpdate

ANYONES, ITS_BASELINE = "anyone's", "its baseline"
_PROBE_ROWS = 64
_DECOYS = 19
_PROBE_STEP = 0.01  # of the weights' length
_PRIOR_WEIGHTS = (0, 0.25, 0.5, 1, 2, 4, 8)

METHOD = (
    "The attacker ranks the vocabulary by how far each word's weights moved, by how much likelier the update "
    "makes it, and by how common it is, and guesses as many words as the device typed different ones. The "
    "score is the share of the device's words among the guesses, under the best mix of those clues. The "
    "baseline guesses the commonest words, and the margin is what the best mix gains on other devices' "
    'text. For a sum, "anyone\'s" is the same for the whole cohort.'
)


@dataclass(frozen=True)
class Guessed:
    """The words that an attack guessed, beside the text that the device typed."""

    typed: np.ndarray  # rows of token numbers
    guesses: np.ndarray


def check_has_words(subject: AuditedTask) -> None:
    if not subject.schema.words:
        raise NotApplicable("the task's data is not text")


def recover_words(subject: AuditedTask, views: list[ObservedUpdate]) -> tuple[LeakScore, Guessed]:
    words = slice(RESERVED, RESERVED + len(subject.schema.words))
    counts = np.bincount(subject.attackers_rows.x[0].ravel(), minlength=words.stop)[words]
    # The vocabulary is in order of public frequency, which settles what the attacker's own text cannot.
    expected = counts + counts.sum() / (np.arange(len(counts)) + 3) / np.log(len(counts) + 3)
    prior = _standardized(np.log(expected + 1e-9))
    shares, luck, more, shown = [], [], {}, []
    for view in views:
        clues = [_standardized(clue[words]) for clue in _clues(subject, view)]
        mixes = [clue + weight * prior for clue in (*clues, sum(clues)) for weight in _PRIOR_WEIGHTS]
        rankings = [RESERVED + np.argsort(-mix, kind="stable") for mix in (prior, *mixes)]
        for name, rows in view.victims.items():
            decoys = [_shares_found(rankings, other) for other in _decoys(subject, name, len(rows))]
            luck.append([found.max() - found[0] for found in decoys])
            found = _shares_found(rankings, rows)
            shares.append((found.max(), found[0]))
            shown.append(Guessed(rows.x[0], rankings[found.argmax()][: len(_typed(rows))]))
        if view.is_sum:
            found = _shares_found(rankings, concatenate([*view.victims.values(), *view.others]))
            more = {ANYONES: float(found.max()), ITS_BASELINE: float(found[0])}
    value, baseline = np.mean(shares, axis=0).tolist()
    return LeakScore(value, baseline, float(np.mean(luck, axis=0).max()), more), shown[0]


def _decoys(subject: AuditedTask, victim: str, rows: int) -> Iterator[Examples]:
    """Text that no device trained on. The best mix is chosen with hindsight, so it gains even on this."""
    rng = np.random.default_rng((subject.seed, subject.names.index(victim)))
    for name in rng.choice([name for name in subject.names if name != victim], _DECOYS):
        text = subject.rows(str(name), OUTSIDE)
        yield text.take(rng.permutation(len(text))[:rows])


def _typed(rows: Examples) -> np.ndarray:
    tokens = np.union1d(rows.x[0], rows.y[0])
    return tokens[tokens >= RESERVED]


def _shares_found(rankings: list[np.ndarray], rows: Examples) -> np.ndarray:
    typed = _typed(rows)
    guessed = np.array([ranking[: len(typed)] for ranking in rankings])
    return np.isin(guessed, typed).sum(axis=1) / max(len(typed), 1)


def _clues(subject: AuditedTask, view: ObservedUpdate) -> list[np.ndarray]:
    """Each has a number for each token. Tensors are known by their shapes, whatever their names."""
    sizes = {subject.signature.inputs[0].ids, subject.signature.targets[0].classes}
    clues = [_likelier(subject, view)]
    for moved in subject.bundle.split(view.update):
        for axis in (axis for axis, size in enumerate(moved.shape) if size in sizes):
            rows = np.moveaxis(moved, axis, 0).reshape(moved.shape[axis], -1).astype(np.float64)
            distances = np.linalg.norm(rows - np.median(rows, axis=0), axis=1)
            clues.append(rows[:, 0] if moved.ndim == 1 else np.log(distances + 1e-30))
    return clues


def _likelier(subject: AuditedTask, view: ObservedUpdate) -> np.ndarray:
    """How a short step along the update changes each word's score, over the attacker's own text."""
    x = subject.attackers_rows.take(slice(_PROBE_ROWS)).x
    step = np.float32(_PROBE_STEP * l2_norm(view.weights) / max(l2_norm(view.update), 1e-30)) * view.update
    before, after = (view.assets.trainer.predict(view.weights + move, x)[0] for move in (0, step))
    if before.min() >= 0:  # probabilities
        before, after = np.log(before + 1e-30), np.log(np.abs(after) + 1e-30)
    return (after - before).reshape(-1, before.shape[-1]).mean(axis=0)


def _standardized(clue: np.ndarray) -> np.ndarray:
    clue = np.nan_to_num(clue.astype(np.float64), posinf=0, neginf=0)
    return (clue - clue.mean()) / (clue.std() or 1)
