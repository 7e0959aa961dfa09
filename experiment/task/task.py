"""The task file: its keys, their defaults and their limits. `docs/task-file.md` describes each."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from ...federated import SERVER_OPTIMIZERS, LearningProcess
from ...federated.clustering import MAX_CLUSTERS
from ...federated.schedules import SHAPES
from ...models.data import DataSettings, peek
from ...models.keras_export import ModelSource
from ...models.zoo import ZOO
from ...quantization import IMPORTANCE, PRESETS, Compression, auto
from .combinations import check_combinations
from .recipe import build_process
from .settings import aggregation, gossip, parties, privacy, simulation
from .settings.aggregation import AggregationSettings
from .settings.gossip import GossipSettings
from .settings.parties import PartiesSettings
from .settings.privacy import PrivacySettings
from .settings.simulation import SimulationSettings
from .settings.table import Bytes, Rate, Shape, Table, Whole


class ModelSettings(Table, frozen=True, kw_only=True):
    source: str
    size: Annotated[float, Meta(gt=0, le=64)] = 1.0
    input_shape: Shape | None = None
    input_shapes: tuple[Shape, ...] | None = None
    outputs: Whole | None = None
    custom_objects: str | None = None

    def __post_init__(self) -> None:
        if self.source not in ZOO and (self.size, self.outputs) != (1, None):
            raise ValueError("[model] size and outputs shape only a model of the zoo. Remove them")
        if self.input_shape and self.input_shapes:
            raise ValueError("[model] has both input_shape and input_shapes. Remove one")


class TrainingSettings(Table, frozen=True, kw_only=True):
    algorithm: str = "fedavg"
    rounds: Whole = 50
    devices_per_round: Annotated[int, Meta(ge=1, le=1_000_000)] = 10
    local_epochs: Annotated[int, Meta(ge=1, le=10_000)] = 1
    local_steps: Whole | None = None
    batch_size: Annotated[int, Meta(ge=1, le=8192)] = 32
    learning_rate: Rate = 0.05
    proximal: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    partial_work: bool | None = None
    schedule: str = "constant"
    server_schedule: str = "constant"
    warmup_rounds: Annotated[int, Meta(ge=0, le=10_000_000)] = 0
    patience: Whole | None = None
    weighting: str = "examples"
    groups: dict[str, str | tuple[str, ...]] | None = None
    agnostic_rate: Annotated[float, Meta(gt=0, le=10)] = 0.1
    buffer: Whole | None = None
    clusters: str | None = None
    cluster_count: Annotated[int, Meta(ge=2, le=MAX_CLUSTERS)] | None = None
    local_layers: tuple[str, ...] = ()
    fine_tune_epochs: Annotated[int, Meta(ge=0, le=10_000)] = 0
    server_optimizer: str = "sgd"
    server_learning_rate: Rate | None = None
    server_momentum: Annotated[float, Meta(ge=0, lt=1)] | None = None
    server_weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    evaluate_every: Whole | None = None
    deliver_every: Annotated[int, Meta(ge=0, le=10_000_000)] | None = None
    wait_for_devices: Whole | None = None
    deadline_s: Annotated[float, Meta(gt=0, le=7 * 86_400)] = 120.0
    quorum: Annotated[float, Meta(gt=0, le=1)] = 0.5
    wait_for: Annotated[float, Meta(gt=0, le=1)] = 1.0

    def __post_init__(self) -> None:
        if (self.buffer or 0) > self.devices_per_round:
            raise ValueError("buffer is larger than devices_per_round, the devices that are at work at once")
        if self.wait_for < self.quorum:
            raise ValueError("wait_for is below quorum, so no round could end. Raise it, or lower quorum")
        if self.cluster_count and self.clusters != "data":
            raise ValueError('cluster_count belongs to clusters = "data"')
        if self.server_momentum is not None and not hasattr(
            SERVER_OPTIMIZERS[self.server_optimizer], "momentum"
        ):
            raise ValueError(
                f"server_optimizer {self.server_optimizer!r} has no server_momentum. Remove one of them"
            )


class CompressionSettings(Table, frozen=True, kw_only=True):
    preset: str = "auto"
    coarseness: Annotated[float, Meta(ge=0.01, le=16)] = 1.0
    importance: str | None = None
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    round_budget_bytes: Bytes | None = None
    day_budget_bytes: Bytes | None = None

    def __post_init__(self) -> None:
        given = [
            key.name for key in msgspec.structs.fields(self)[1:] if getattr(self, key.name) != key.default
        ]
        if self.preset != "auto" and given:
            raise ValueError(f'{given[0]} belongs to preset = "auto". Remove one of them')

    def build(self, finer: float = 1.0) -> Compression:
        if self.preset != "auto":
            return PRESETS[self.preset]
        return auto(self.coarseness / finer, self.importance, self.dropout)


class TopologySettings(Table, frozen=True, kw_only=True):
    kind: str = "central"


class Task(Table, frozen=True, kw_only=True):
    """A checked task. Its paths are absolute."""

    model: ModelSettings
    data: DataSettings = DataSettings()
    training: TrainingSettings = TrainingSettings()
    compression: CompressionSettings = CompressionSettings()
    aggregation: AggregationSettings = AggregationSettings()
    privacy: PrivacySettings = PrivacySettings()
    topology: TopologySettings = TopologySettings()
    gossip: GossipSettings = GossipSettings()
    parties: PartiesSettings = PartiesSettings()
    simulation: SimulationSettings = SimulationSettings()

    def __post_init__(self) -> None:
        parties.check(self)
        check_combinations(self)
        if self.simulation.speed_range > 1 and not self.simulation.hardware:
            raise ValueError("speed_range slows down [simulation] hardware, so name some")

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


# Every key that takes one of a few values. Anything else is refused when the task is loaded.
CHOICES: dict[tuple[str, str], list[Any]] = {
    ("training", "server_optimizer"): list(SERVER_OPTIMIZERS),
    ("training", "algorithm"): ["fedavg", "fedsgd"],
    ("training", "schedule"): list(SHAPES),
    ("training", "server_schedule"): list(SHAPES),
    ("training", "weighting"): ["examples", "agnostic"],
    ("training", "clusters"): ["data", "hardware"],
    ("compression", "preset"): list(PRESETS),
    ("compression", "importance"): list(IMPORTANCE),
    ("topology", "kind"): ["central", "gossip", "vertical", "transfer"],
    **aggregation.CHOICES,
    **gossip.CHOICES,
    **parties.CHOICES,
    **privacy.CHOICES,
    **simulation.CHOICES,
}
