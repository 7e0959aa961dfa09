"""The task file's tables: their keys, defaults and limits. `docs/task-file.md` describes each key."""

from typing import Annotated, Any

from msgspec import Meta

from ....federated import SERVER_OPTIMIZERS
from ....federated.clustering import MAX_CLUSTERS
from ....federated.schedules import SHAPES
from ....models.data import DataSettings
from ....models.zoo import ZOO
from ....quantization import IMPORTANCE, PRESETS, Compression, auto
from . import aggregation, privacy, simulation
from .aggregation import AggregationSettings
from .gossip import GossipSettings
from .parties import PartiesSettings
from .privacy import PrivacySettings
from .simulation import SimulationSettings
from .table import Bytes, Rate, Shape, Table, Whole, given_keys


class ModelSettings(Table, frozen=True, kw_only=True):
    """The [model] table: where the Keras model comes from, and its sizes."""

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
    """The [training] table: the algorithm (FedAvg by default), its rounds, cohorts and optimizers."""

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
    """The [compression] table: how coarsely updates and models are coded, and any byte budget."""

    preset: str = "auto"
    coarseness: Annotated[float, Meta(ge=0.01, le=16)] = 1.0
    importance: str | None = None
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    round_budget_bytes: Bytes | None = None
    day_budget_bytes: Bytes | None = None

    def __post_init__(self) -> None:
        given = [key for key in given_keys(self) if key != "preset"]
        if self.preset != "auto" and given:
            raise ValueError(f'{given[0]} belongs to preset = "auto". Remove one of them')

    def build(self, finer: float = 1.0) -> Compression:
        if self.preset != "auto":
            return PRESETS[self.preset]
        return auto(self.coarseness / finer, self.importance, self.dropout)


class TopologySettings(Table, frozen=True, kw_only=True):
    """The [topology] table: whether a coordinator, gossip peers or parties do the training."""

    kind: str = "central"


class TaskSettings(Table, frozen=True, kw_only=True):
    """All tables of a task file, each checked by itself. `Task` also checks them against each other."""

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
    **privacy.CHOICES,
    **simulation.CHOICES,
}
