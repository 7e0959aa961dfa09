"""From a task's keys to the stages of its learning process."""

import dataclasses
import inspect

from ...federated import (
    RULES,
    SERVER_OPTIMIZERS,
    Aggregator,
    Agnostic,
    ClientWork,
    FullGradient,
    LearningProcess,
    LocalSgd,
    Schedule,
    WeightedMean,
    fed_avg,
)
from ...foundation import FedlingError
from ...foundation.user_code import user_errors, user_function
from ...quantization import Compression
from .settings.task_settings import TaskSettings, TrainingSettings

WORKING_SHARE = 0.7  # of the deadline, when partial work is accepted; the rest is for the wire


def build_process(task: TaskSettings, compression: Compression) -> LearningProcess:
    training = task.training
    given = {"learning_rate": training.server_learning_rate, "momentum": training.server_momentum}
    server = SERVER_OPTIMIZERS[training.server_optimizer](**{k: v for k, v in given.items() if v is not None})
    process = dataclasses.replace(
        fed_avg(_client_work(training), server, _aggregator(task), compression),
        client_schedule=Schedule(training.schedule),
        server_schedule=Schedule(training.server_schedule, training.warmup_rounds),
        weight_decay=training.server_weight_decay,
    )
    if ":" not in training.algorithm:
        return process
    algorithm = user_function(training.algorithm)
    if not inspect.iscoroutinefunction(algorithm) or len(inspect.signature(algorithm).parameters) != 3:
        raise FedlingError(f"{training.algorithm} must be an `async def` of (process, state, setting).")
    return dataclasses.replace(process, algorithm=algorithm)


def _client_work(training: TrainingSettings) -> ClientWork:
    if training.algorithm == "fedsgd":
        return FullGradient(training.learning_rate)
    partial = bool(training.proximal) if training.partial_work is None else training.partial_work
    time_s = WORKING_SHARE * training.deadline_s if partial else None
    return LocalSgd(
        training.learning_rate, training.local_epochs, training.local_steps, training.proximal or None, time_s
    )


def _aggregator(task: TaskSettings) -> Aggregator:
    training, rule = task.training, task.aggregation.rule
    mean: Aggregator = WeightedMean()
    if training.weighting == "agnostic":
        groups = {name: [of] if isinstance(of, str) else of for name, of in (training.groups or {}).items()}
        mean = Agnostic(mean, groups, training.agnostic_rate)
    if rule in RULES:
        return task.aggregation.around(mean)
    with user_errors(f"{rule} failed"):
        aggregator = user_function(rule)(mean)
    if not all(hasattr(aggregator, method) for method in ("upload", "zero")):
        raise FedlingError(f"{rule} must take an aggregator and return one, with `upload` and `zero`.")
    return aggregator
