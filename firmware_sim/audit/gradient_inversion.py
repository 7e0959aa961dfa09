"""Gradient inversion (Geiping et al. 2020): rows whose gradient points the way that the update does."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ...models.examples import Examples, concatenate
from .findings import LeakScore
from .search import SearchSpace
from .subject import OUTSIDE, AuditedTask
from .view import ObservedUpdate

MAX_SOUGHT_ROWS = 512
DEVICES = 3
LINE_UP = 20
_SMOOTHING, _SMOOTHING_OF_SUMS = 0.005, 0.05  # a sum says less of each row, so the prior must say more

METHOD = (
    "The attacker knows the labels, and searches for rows whose gradient points along the update. The score "
    "is the correlation of each true row with its best match, after the fleet's mean row is taken from both. "
    "The baseline is the same for other devices' rows with the same labels, which the update never saw. "
    f'"Picked out" is the share of true rows that match better than all the rest of a line-up of {LINE_UP}; '
    f"chance gives {1 / LINE_UP:.2f}."
)


@dataclass(frozen=True)
class Recovered:
    """Rows that an inversion attack found, beside the true ones. Both are scaled for the model."""

    true: np.ndarray
    found: np.ndarray  # the best match for each
    labels: tuple[str, ...] = ()


def invert(subject: AuditedTask, views: list[ObservedUpdate], steps: int) -> tuple[LeakScore, Recovered]:
    scaled = views[0].assets.preprocessing.scaled
    space = SearchSpace.around(scaled(subject.attackers_rows).x[0], subject.schema, subject.seed)
    own, strangers, shown = [], [], []
    for view in views[:DEVICES]:
        found = _search(subject, view, space, steps)
        for name, rows in list(view.victims.items())[:DEVICES]:
            pool = scaled(subject.pooled(OUTSIDE, [other for other in subject.names if other != name]))
            alike, fitted = space.matches(rows.x[0], found)
            lined_up, places = np.unique(_line_ups(rows, pool), return_inverse=True)
            own.append(alike)
            strangers.append(space.matches(pool.x[0][lined_up], found)[0][places])
            shown.append(Recovered(rows.x[0], fitted))
    # A device's rows resemble each other, so chance is judged by how devices differ.
    gains = [ours.mean() - theirs.mean() for ours, theirs in zip(own, strangers, strict=True)]
    margin = float(stats.t.ppf(0.975, len(gains) - 1) * stats.sem(gains)) if len(gains) > 1 else None
    own, strangers = np.concatenate(own), np.concatenate(strangers)
    picked = float(np.mean(own > strangers.max(axis=1)))
    return LeakScore(float(own.mean()), float(strangers.mean()), margin, {"picked out": picked}), shown[0]


def _search(subject: AuditedTask, view: ObservedUpdate, space: SearchSpace, steps: int) -> np.ndarray:
    like = concatenate([*view.victims.values(), *view.others]).take(slice(MAX_SOUGHT_ROWS))
    space = dataclasses.replace(space, smoothing=_SMOOTHING_OF_SUMS if view.is_sum else _SMOOTHING)
    return subject.differentiable.rows_behind(view, like, space, steps)


def _line_ups(rows: Examples, pool: Examples) -> np.ndarray:
    """For each row, rows of the pool with its label, or with the nearest that there are."""
    rng = np.random.default_rng(0)
    if not rows.y:
        return rng.integers(len(pool), size=(len(rows), LINE_UP - 1))
    labels = pool.y[0].reshape(len(pool), -1).astype(np.float64)
    is_class = rows.y[0].dtype.kind == "i"
    chosen, last = [], min(LINE_UP - 1, len(pool)) - 1
    for label in rows.y[0].reshape(len(rows), -1):
        distance = np.sum(labels != label if is_class else np.abs(labels - label), axis=1)
        lots, nearest = rng.random(len(pool)), np.flatnonzero(distance <= np.partition(distance, last)[last])
        chosen.append(np.resize(nearest[np.lexsort((lots[nearest], distance[nearest]))], LINE_UP - 1))
    return np.array(chosen)
