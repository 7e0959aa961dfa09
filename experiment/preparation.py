"""From a task to everything that a run starts with. All bad input is found here, before any device works."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..federated import LearningProcess, LearningState, layout_of
from ..federated.assets import Assets, PreprocessingSpec
from ..federated.personalization import Personalization, tensors_of
from ..foundation import FedlingError, PathLike, digest
from ..models.bundle import Export
from ..models.data import Schema, read_examples, resolve_schema
from ..models.examples import Examples
from ..models.keras_export import ModelSource, export_source
from ..quantization import RoundInfo
from .task.file import TaskLike, load_task
from .task.settings import parties
from .task.task import Task

# A run may resume with these changed.
_FREE_KEYS = {
    "training": (
        "rounds",
        "evaluate_every",
        "deliver_every",
        "wait_for_devices",
        "deadline_s",
        "quorum",
        "wait_for",
        "patience",
    ),
    "compression": ("round_budget_bytes", "day_budget_bytes"),
    "aggregation": ("drop",),
    "simulation": (
        "hardware",
        "links",
        "lost_messages",
        "crashes",
        "day_s",
        "stragglers",
        "speed_range",
        "wire",
    ),
    "data": ("train", "test", "public"),
    "model": ("source", "custom_objects"),
}


@dataclass(frozen=True)
class Prepared:
    """A task with its exported model, the schema of its data and its test examples."""

    task: Task
    source: ModelSource | None  # None when an exported bundle stands in for it
    export: Export
    schema: Schema
    test: Examples | None  # unscaled

    @property
    def preprocessing(self) -> PreprocessingSpec:
        """What devices are told at first."""
        training = self.task.training
        if not (training.local_layers or training.fine_tune_epochs):
            return PreprocessingSpec(self.schema)
        tensors = tensors_of(training.local_layers, self.export.bundle)
        return PreprocessingSpec(
            self.schema, None, Personalization(tensors, training.fine_tune_epochs, training.learning_rate)
        )

    def start(self, process: LearningProcess, *, roomy: bool = True) -> tuple[Assets, LearningState]:
        """A new run's assets and first state."""
        export, training = self.export, self.task.training
        origin, weights = process.distributor.origin(
            export.weights, layout_of(export.bundle), export.fresh, training.seed
        )
        assets = Assets((export.bundle.to_bytes(), origin, self.preprocessing.to_bytes()), roomy)
        return assets, process.initialize(weights, assets.context(lambda: RoundInfo(1, training.rounds, 1.0)))

    def fingerprint(self) -> dict[str, str]:
        """What must stay the same for a run to resume, by a name that its user knows."""
        unused = {"parties", "gossip"} - {self.task.topology.kind}
        keys = {
            f"[{table}] {key}": msgspec.json.encode(
                Path(value).name if key in ("algorithm", "rule") else value
            ).decode()
            for table, values in msgspec.to_builtins(self.task).items()
            for key, value in values.items()
            if key not in _FREE_KEYS.get(table, ()) and table not in unused
        }
        shapes = msgspec.msgpack.encode([tensor.shape for tensor in self.export.bundle.tensors])
        # Compared by value: msgspec omits a default only if it is the very same object.
        fields, vocabulary = msgspec.structs.fields(Schema), self.schema.vocabulary
        # How a word is capitalized changes nothing that is learned.
        plain = msgspec.structs.replace(self.schema, words=vocabulary.keys if vocabulary else ())
        schema = {key.name: value for key in fields if (value := getattr(plain, key.name)) != key.default}
        return keys | {
            "the model": digest(shapes, self.export.bundle.to_bytes(), self.export.weights).hex(),
            "the columns, classes or vocabulary": digest(msgspec.msgpack.encode(schema)).hex(),
        }


def _of_one_model(task: TaskLike) -> Task:
    task = load_task(task)
    if task.topology.kind in parties.KINDS:
        raise FedlingError(
            f"A {task.topology.kind} task has no coordinator and no single bundle. "
            "Run it with `fedling simulate`, or with `fedling peer` at each party."
        )
    return task


def prepare(task: TaskLike, bundle: PathLike | None = None) -> Prepared:
    """With the task's exported `bundle`, neither its model's source nor TensorFlow is needed."""
    task = _of_one_model(task)
    for key in ("test", "public"):
        if (path := getattr(task.data, key)) and not Path(path).exists():
            raise FedlingError(
                f"[data] {key} names {path}, which does not exist. Paths start at the task file."
            )
    if bundle:
        source, exported = None, Export.load(Path(bundle))
        if exported.bundle.batch_size != task.training.batch_size:
            raise FedlingError(
                f"{bundle} was exported for batches of {exported.bundle.batch_size}, and the task's "
                f"batch_size is {task.training.batch_size}. Run `fedling export` again."
            )
    else:
        source = task.model_source()
        exported = export_source(source, task.training.batch_size)
    if task.privacy.epsilon and exported.bundle.size > exported.bundle.trainable_size:
        raise FedlingError(
            "epsilon cannot be used with running statistics, as in BatchNormalization, since they have no "
            "known bound. Use LayerNormalization or GroupNormalization, or freeze the layer."
        )
    signature = exported.bundle.signature
    schema = resolve_schema(task.data, signature)
    test = read_examples(Path(task.data.test), schema, signature) if task.data.test else None
    return Prepared(task, source, exported, schema, test)


def export(task: TaskLike, out: PathLike) -> Export:
    """Build the task's bundle, check it against Keras, and write it to `out`."""
    task = _of_one_model(task)
    exported = export_source(task.model_source(), task.training.batch_size)
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    exported.save(Path(out))
    return exported
