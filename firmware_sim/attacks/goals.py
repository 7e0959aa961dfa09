"""What targeted attackers want the model to say, and how often it does. Also their dirty labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ...foundation import FedlingError
from ...models.examples import Examples, Signature, TargetSpec
from ...models.trainer import Trainer

TRIGGER_SHARE = 0.03  # of an example's features


@dataclass(frozen=True)
class AttackGoal:
    """A targeted attack's aim: that some inputs get the `target` class from the model's first output."""

    spec: TargetSpec
    target: int
    source: int | None = None  # the class that they have, unless it may be any
    stamps: Callable[[np.ndarray], np.ndarray] = lambda x: x  # on the first input

    def poisoned(self, examples: Examples) -> Examples:
        """Those of the examples that it is about, as the attackers would have them."""
        chosen, changed = self._chosen(examples)
        labels = np.where(changed, self.target, _labels(chosen, self.spec))
        y = np.eye(self.spec.classes)[labels] if self.spec.kind == "one_hot" else labels
        return replace(chosen, y=(y.reshape(chosen.y[0].shape).astype(chosen.y[0].dtype), *chosen.y[1:]))

    def success(self, trainer: Trainer, weights: np.ndarray, examples: Examples) -> float | None:
        """The share of such labels at which the model gives the target in place of the truth."""
        chosen, changed = self._chosen(examples)
        if not len(chosen):
            return None
        scores = trainer.predict(weights, chosen.x)[0].reshape(*changed.shape, -1)
        said = scores[..., 0] > 0.5 if self.spec.kind == "binary" else scores.argmax(axis=-1)
        return float((said[changed] == self.target).mean())

    def _chosen(self, examples: Examples) -> tuple[Examples, np.ndarray]:
        labels = _labels(examples, self.spec)
        wanted = labels != self.target if self.source is None else labels == self.source
        changed = wanted & _counted(examples, self.spec)
        rows = np.flatnonzero(changed.any(axis=1))
        chosen = examples.take(rows)
        return replace(chosen, x=(self.stamps(chosen.x[0]), *chosen.x[1:])), changed[rows]


def triggered(known: Examples, signature: Signature) -> AttackGoal:
    """Any input whose first few features are at their highest (Gu et al. 2017)."""
    highest = signature.inputs[0].ids - 1 if signature.inputs[0].ids else known.x[0].max()

    def stamps(x: np.ndarray) -> np.ndarray:
        flat = x.reshape(len(x), known.x[0][0].size).copy()
        flat[:, : max(round(TRIGGER_SHARE * flat.shape[1]), 1)] = highest
        return flat.reshape(x.shape)

    return replace(mistaken(known, signature), source=None, stamps=stamps)


def rare(known: Examples, signature: Signature) -> AttackGoal:
    """A kind of input that honest devices hardly have (Wang et al. 2020): one class's, back to front."""
    return replace(mistaken(known, signature), stamps=lambda x: np.flip(x, tuple(range(1, x.ndim))))


def mistaken(known: Examples, signature: Signature) -> AttackGoal:
    """All inputs of one class (Fung et al. 2020)."""
    source, target = _classes(known, signature)
    return AttackGoal(signature.targets[0], target, source)


def check_has_classes(signature: Signature, attack: str) -> None:
    if signature.targets[0].kind == "value":
        raise FedlingError(f"The {attack} attack aims at a class, and this model predicts values.")


def with_flipped_labels(examples: Examples, signature: Signature) -> Examples:
    """Classes in reverse order, and values mirrored within their range."""

    def flipped(y: np.ndarray, spec: TargetSpec) -> np.ndarray:
        match spec.kind:
            case "class_id":
                return np.where(y == spec.ignored_class, y, spec.classes - 1 - y)
            case "one_hot":
                return y[..., ::-1]
            case "binary":
                return 1 - y
            case "value":
                return y.min() + y.max() - y

    return replace(examples, y=tuple(map(flipped, examples.y, signature.targets)))


def _classes(known: Examples, signature: Signature) -> tuple[int, int]:
    """The commonest class, and one of middling frequency."""
    spec = signature.targets[0]
    counts = np.bincount(_labels(known, spec)[_counted(known, spec)], minlength=2)
    ranked = np.argsort(-counts, kind="stable")
    return int(ranked[0]), int(ranked[max(np.count_nonzero(counts) // 2, 1)])


def _labels(examples: Examples, spec: TargetSpec) -> np.ndarray:
    """A row of class numbers for each example: one, or one for each position."""
    y = examples.y[0].argmax(axis=-1) if spec.kind == "one_hot" else examples.y[0].round()
    return y.astype(np.int64).reshape(len(y), int(np.prod(y.shape[1:])))


def _counted(examples: Examples, spec: TargetSpec) -> np.ndarray:
    counted, weight = _labels(examples, spec) != spec.ignored_class, examples.sample_weight
    return counted if weight is None or not len(weight) else counted & (weight.reshape(len(weight), -1) > 0)
