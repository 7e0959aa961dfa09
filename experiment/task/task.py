"""A task: the tables of its file, checked against each other, and what is built from them."""

from ...federated import LearningProcess
from ...models.data import peek
from ...models.keras_export import ModelSource
from ...quantization import Compression
from .combinations import check_combinations
from .recipe import build_process
from .settings.task_settings import TaskSettings


class Task(TaskSettings, frozen=True, kw_only=True):
    """What to train and how, as a task file says it once it is checked. Its paths are absolute."""

    def __post_init__(self) -> None:
        check_combinations(self)

    @property
    def own_files(self) -> list[str]:
        """Those that define its algorithm and its rule."""
        return [
            place.rpartition(":")[0]
            for place in (self.training.algorithm, self.aggregation.rule)
            if ":" in place
        ]

    @property
    def workers_rule(self) -> str | None:
        """The rule that workers add up by, if its name is all that they need."""
        is_plain = not self.own_files and self.training.weighting == "examples" and not self.training.buffer
        return self.aggregation.rule if is_plain and not self.aggregation.drops else None

    def model_source(self) -> ModelSource:
        """The model, sized by the task where it speaks and by the data on this machine otherwise."""
        model, found = self.model, peek(self.data)
        shapes = model.input_shapes or ((model.input_shape,) if model.input_shape else found.input_shapes)
        # Whole-number labels look like classes, but the zoo's regression predicts them as values.
        outputs = model.outputs or (found.values if model.source == "maintenance" else found.outputs)
        return ModelSource(
            model.source, model.size, shapes, outputs, self.training.seed, model.custom_objects
        )

    def process(self, compression: Compression | None = None) -> LearningProcess:
        # Beside the dense updates of a hidden sum, finer patches cost little.
        finer = 3 if self.privacy.hides_updates and not self.privacy.epsilon else 1
        return build_process(self, compression or self.compression.build(finer))
