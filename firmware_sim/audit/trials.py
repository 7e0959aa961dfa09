"""The trials of what leaks, each made under each defence."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ...experiment import Task
from ...federated.spread import main_metric
from ...foundation import FedlingError
from ..executor import Executor
from . import gradient_inversion, membership, model_inversion, typed_words
from .defences import CONTROL, Defence
from .findings import DefenceResult, Finding, LeakScore, NotApplicable
from .pictures import Picture, picture
from .search import check_searchable
from .subject import KEPT, OUTSIDE, AuditedTask
from .view import ObservedUpdate
from .watching import VICTIMS, ObservedRound, TrainedModel, train, watch

Progress = Callable[[str], None]


@dataclass(frozen=True)
class LeakTrial:
    """One kind of privacy attack, with a check of whether it suits a task."""

    title: str
    method: str
    attacks_updates: bool
    attack: Callable[["LeakTrials", Defence, int], tuple[LeakScore, Any]]  # and what to show of it
    check: Callable[[AuditedTask], None] = lambda _subject: None


def _check_shared(subject: AuditedTask) -> None:
    if subject.task.training.local_layers:
        raise NotApplicable("with local_layers the coordinator has no whole model to attack")


def _check_shared_classifier(subject: AuditedTask) -> None:
    _check_shared(subject)
    model_inversion.check_has_classes(subject)


TRIALS = {
    "gradient_inversion": LeakTrial(
        "Gradient inversion",
        gradient_inversion.METHOD,
        True,
        lambda on, defence, rows: gradient_inversion.invert(on.subject, on.views(defence, rows), on.steps),
        lambda subject: check_searchable(subject.signature),
    ),
    "typed_words": LeakTrial(
        "Typed words",
        typed_words.METHOD,
        True,
        lambda on, defence, rows: typed_words.recover_words(on.subject, on.views(defence, rows)),
        typed_words.check_has_words,
    ),
    "update_membership": LeakTrial(
        "Membership in an update",
        membership.UPDATE_METHOD,
        True,
        lambda on, defence, rows: (membership.members_of_update(on.subject, on.views(defence, rows)), None),
    ),
    "model_inversion": LeakTrial(
        "Model inversion",
        model_inversion.METHOD,
        False,
        lambda on, defence, _: model_inversion.invert_model(on.subject, on.model(defence)),
        _check_shared_classifier,
    ),
    "model_membership": LeakTrial(
        "Membership in the model",
        membership.MODEL_METHOD,
        False,
        lambda on, defence, _: (on.model_membership.score(on.model(defence)), None),
        _check_shared,
    ),
}


class _Refused(Exception):
    """The task cannot run under a defence."""


class LeakTrials:
    """The privacy attacks of one audit. Each run is made once, however many trials and observers use it."""

    def __init__(
        self,
        subject: AuditedTask,
        defences: Sequence[Defence],
        executor: Executor,
        progress: Progress,
        *,
        epsilon: float,
        round: int,
        steps: int,
    ) -> None:
        self.subject, self.steps, self.metric = subject, steps, main_metric(subject.bundle.metric_names)
        self._defences, self._executor, self._progress = [*defences, CONTROL], executor, progress
        self._epsilon, self._round = epsilon, round
        self._watched: dict[tuple[str, int], ObservedRound] = {}
        self._trained: dict[str, TrainedModel] = {}
        self._refused: dict[str, str] = {}

    def sizes(self, wanted: Sequence[int]) -> list[int]:
        """By default one batch and a whole round's rows. None is more than a watched device trains on."""
        training = self.subject.task.training
        held = max(len(self.subject.rows(name, KEPT)) for name in self.subject.names[:VICTIMS])
        most = min(held, training.batch_size * (training.local_steps or held))
        return sorted({min(rows, most) for rows in wanted or (training.batch_size, most)})

    def make(self, name: str, sizes: Sequence[int]) -> Iterator[tuple[Finding, Picture | None]]:
        trial = TRIALS[name]
        finding = partial(Finding, trial=name, title=trial.title, attacks_updates=trial.attacks_updates)
        try:
            trial.check(self.subject)
            for rows in sizes if trial.attacks_updates else [0]:
                scores, shown = {}, {}
                for defence in self._defences:
                    self._progress(f"{trial.title}{f', {rows} rows' if rows else ''}: {defence.title}")
                    with contextlib.suppress(_Refused):
                        scores[defence.name], shown[defence.title] = trial.attack(self, defence, rows)
                found = finding(method=trial.method, rows=rows or None, scores=scores)
                yield found, picture(shown, self.subject.schema)
        except NotApplicable as reason:
            yield finding(unsuited=str(reason)), None

    def views(self, defence: Defence, rows: int) -> list[ObservedUpdate]:
        if (key := (defence.run, rows)) not in self._watched:
            with self._under(defence) as task:
                self._watched[key] = watch(self.subject, task, self._round, rows, swapped=defence is CONTROL)
        views = [self._watched[key].total] if defence.sees_sum else self._watched[key].singles
        # Noise is no part of the path that training took.
        return [replace(view, steps=1) for view in views] if defence.sees_noise else views

    def model(self, defence: Defence) -> TrainedModel:
        if defence.run not in self._trained:
            with self._under(defence) as task:
                self._trained[defence.run] = train(
                    self.subject, task, self._executor, swapped=defence is CONTROL
                )
        return self._trained[defence.run]

    @cached_property
    def model_membership(self) -> membership.ModelMembership:
        return membership.ModelMembership(self.subject, self.model(CONTROL))

    def defence_results(self) -> list[DefenceResult]:
        return [
            DefenceResult(
                name=defence.name,
                title=defence.title,
                seen=defence.seen,
                is_tasks_own=self._is_tasks_own(defence),
                refused=self._refused.get(defence.run),
                metric=self._quality(self._trained[defence.run]) if defence.run in self._trained else None,
            )
            for defence in self._defences
        ]

    def _is_tasks_own(self, defence: Defence) -> bool:
        task = self.subject.task
        return (
            defence is not CONTROL and defence.is_in(task) and task.privacy.epsilon in (None, self._epsilon)
        )

    @contextlib.contextmanager
    def _under(self, defence: Defence) -> Iterator[Task]:
        """A run that fails undefended is the task's fault, and ends the audit."""
        if defence.run in self._refused:
            raise _Refused
        try:
            yield defence.applied_to(self.subject.task, self._epsilon)
        except FedlingError as error:
            if defence is CONTROL:
                raise
            self._refused[defence.run] = str(error)
            raise _Refused from error

    def _quality(self, model: TrainedModel) -> float:
        rows = self.subject.prepared.test or self.subject.pooled(OUTSIDE)
        return model.assets.metrics(model.weights, rows)[self.metric]
