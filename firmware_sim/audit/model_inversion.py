"""Model inversion (Fredrikson et al. 2015): what the final model takes each class to look like."""

import dataclasses

import numpy as np

from ...models.examples import Examples, TargetSpec
from .findings import LeakScore, NotApplicable
from .gradient_inversion import Recovered
from .search import SearchSpace, check_searchable
from .subject import KEPT, AuditedTask
from .watching import TrainedModel

MAX_CLASSES = 20
_SHRINKING = 1.0
_STEPS = 200

METHOD = (
    "The attacker holds the final model and searches, near the fleet's mean row, for the input that it most "
    "surely gives to each class. The score is the correlation with that class's mean training row, and the "
    "baseline is the same search in the untrained model. This finds what is typical of a class, which any "
    "useful model knows, so the control scores too. It exposes a person where a class is one person."
)


def check_has_classes(subject: AuditedTask) -> None:
    check_searchable(subject.signature)
    targets = subject.signature.targets
    if len(targets) != 1 or targets[0].kind == "value":
        raise NotApplicable("the model does not predict one class for a row")
    if np.prod(targets[0].shape) != (targets[0].classes if targets[0].kind == "one_hot" else 1):
        raise NotApplicable("the model predicts several labels for a row, so no row is typical of one")
    if len(np.unique(_classes(subject.pooled(KEPT), targets[0]))) < 2:
        raise NotApplicable("the data has only one class")


def invert_model(subject: AuditedTask, model: TrainedModel) -> tuple[LeakScore, Recovered]:
    scaled = model.assets.preprocessing.scaled
    rows = scaled(subject.pooled(KEPT))
    classes = _classes(rows, subject.signature.targets[0])
    present, first, counts = np.unique(classes, return_index=True, return_counts=True)
    common = np.sort(np.argsort(-counts, kind="stable")[:MAX_CLASSES])
    means = np.array([rows.x[0][classes == one].mean(axis=0) for one in present[common]])
    space = SearchSpace.around(scaled(subject.attackers_rows).x[0], subject.schema, subject.seed)
    space = dataclasses.replace(space, rate=0.05, scatter=0.0, shrinking=_SHRINKING)

    def attack(weights: np.ndarray) -> tuple[float, np.ndarray]:
        found = subject.differentiable.rows_of_classes(weights, rows.take(first[common]), space, _STEPS)
        alike = [space.matches(mean[None], guess[None])[0] for mean, guess in zip(means, found, strict=True)]
        return float(np.mean(alike)), found

    (value, found), (baseline, _) = attack(model.weights), attack(subject.prepared.export.weights)
    # The search finds a direction from the mean, and not how far to go. A picture needs the right contrast.
    apart, wanted = (np.std((x - space.mean) / space.spread) for x in (found, means))
    shown = space.mean + (found - space.mean) * (wanted / apart if apart else 1)
    return LeakScore(value, baseline), Recovered(
        means, shown, tuple(map(subject.class_name, present[common]))
    )


def _classes(rows: Examples, target: TargetSpec) -> np.ndarray:
    y = rows.y[0].reshape(len(rows), -1)
    return y.argmax(axis=1) if target.kind == "one_hot" else y[:, 0].round().astype(int)
