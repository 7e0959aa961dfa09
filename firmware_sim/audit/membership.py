"""Membership inference: telling rows that were trained on from the same devices' rows that were not."""

from collections.abc import Iterator

import numpy as np
from scipy import stats

from ...models.examples import Examples, concatenate
from .findings import LeakScore, NotApplicable
from .subject import KEPT, OUTSIDE, POOLED_ROWS, AuditedTask
from .view import ObservedUpdate
from .watching import TrainedModel

FALSE_ALARMS = 0.05
_SUSPECTS = 32  # of each kind, for each watched device
_BACKGROUND_ROWS = 64
_MAX_ENTRIES = 2**17  # of a gradient that are compared, so that memory is flat in the model's size
_RIDGE = 0.05

_MEASURE = (
    "The score is the chance that a row that was trained on ranks above one that was not (AUC), and a guess "
    f'gets 0.5. "Caught" is the share of trained rows found at '
    f"{FALSE_ALARMS:.0%} false alarms."
)
UPDATE_METHOD = (
    "The attacker holds some rows and asks which of them a device trained on in this round, by how much of "
    f"the update only that row's gradient explains. {_MEASURE}"
)
MODEL_METHOD = (
    "The attacker holds the final model, and asks which rows it was trained on: by their loss (Yeom et al. "
    f"2018), or by their loss beside that under a model of other rows, whichever does better. {_MEASURE}"
)


def members_of_update(subject: AuditedTask, views: list[ObservedUpdate]) -> LeakScore:
    members, outsiders = [], []
    for view in views:
        scaled, size = view.assets.preprocessing.scaled, subject.bundle.trainable_size
        entries = np.sort(np.random.default_rng(subject.seed).permutation(size)[:_MAX_ENTRIES])
        background = _directions(view, scaled(subject.attackers_rows.take(slice(_BACKGROUND_ROWS))), entries)
        for name, held in view.victims.items():
            outside = scaled(subject.rows(name, OUTSIDE))
            count = min(_SUSPECTS, len(held), len(outside))
            suspects = _directions(
                view, concatenate([r.take(slice(count)) for r in (held, outside)]), entries
            )
            evidence = _explained(np.concatenate([suspects, background]), -view.update[entries])[: 2 * count]
            inside, out = np.split(stats.rankdata(evidence) / (2 * count + 1), 2)
            members.append(inside)
            outsiders.append(out)
    return separation(np.concatenate(members), np.concatenate(outsiders))


def _each(rows: Examples) -> Iterator[Examples]:
    return (rows.take(slice(row, row + 1)) for row in range(len(rows)))


def _directions(view: ObservedUpdate, rows: Examples, entries: np.ndarray) -> np.ndarray:
    trainer, weights, rng = view.assets.trainer, view.middle, np.random.default_rng(0)
    found = np.nan_to_num([trainer.gradients(weights, row, rng)[0][entries] for row in _each(rows)])
    return found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-30)


def _explained(directions: np.ndarray, update: np.ndarray) -> np.ndarray:
    """Each direction's coefficient in a ridge regression of the update, over its standard error."""
    inverse = np.linalg.inv(directions @ directions.T + _RIDGE * np.eye(len(directions)))
    return inverse @ (directions @ update) / np.sqrt(np.diag(inverse))


class ModelMembership:
    """Membership inference against final models, by each row's loss.

    `reference` was trained on the attacker's rows, and shows which rows are easy for any model.
    """

    def __init__(self, subject: AuditedTask, reference: TrainedModel) -> None:
        self._subject, self._reference = subject, reference
        self._usual_losses: dict[tuple[str, ...], np.ndarray] = {}  # by the devices that took part

    def score(self, model: TrainedModel) -> LeakScore:
        """Only devices that were drawn for a round count."""
        if not (names := tuple(name for name in self._subject.names if name in model.took_part)):
            raise NotApplicable("none of the devices that it samples took part")
        rows = self._suspects(names)
        if names not in self._usual_losses:
            self._usual_losses[names] = _losses(self._reference, rows)
        ease, usual = stats.rankdata(-_losses(model, rows)), stats.rankdata(-self._usual_losses[names])
        scores = [separation(*np.split(evidence, 2)) for evidence in (ease, ease - usual)]
        return max(scores, key=lambda score: score.value)

    def _suspects(self, names: tuple[str, ...]) -> Examples:
        """Members, and then as many outsiders."""
        each = max(1, POOLED_ROWS // 2 // len(names))
        outside = {name: self._subject.rows(name, OUTSIDE).take(slice(each)) for name in names}
        kept = [self._subject.rows(name, KEPT).take(slice(len(rows))) for name, rows in outside.items()]
        return concatenate([*kept, *outside.values()])


def _losses(model: TrainedModel, rows: Examples) -> np.ndarray:
    trainer, scaled = model.assets.trainer, model.assets.preprocessing.scaled(rows)
    losses = [trainer.metrics(trainer.evaluate(model.weights, row))["loss"] for row in _each(scaled)]
    return np.nan_to_num(losses, nan=np.inf)


def separation(members: np.ndarray, outsiders: np.ndarray) -> LeakScore:
    """How well high evidence marks the members."""
    pairs, ranks = len(members) * len(outsiders), stats.rankdata(np.concatenate([members, outsiders]))
    area = (ranks[: len(members)].sum() - len(members) * (len(members) + 1) / 2) / pairs
    margin = 1.96 * np.sqrt((len(ranks) + 1) / (12 * pairs))  # Mann and Whitney's, when nothing differs
    caught = np.mean(members > np.quantile(outsiders, 1 - FALSE_ALARMS, method="higher"))
    return LeakScore(float(area), 0.5, float(margin), {"caught": float(caught)})
