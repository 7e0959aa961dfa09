"""Federated computations in the style of TensorFlow Federated: placements, operators, stages, recipes."""

from ..models.optimizers import SERVER_OPTIMIZERS, Adagrad, Adam, Momentum, Sgd, Yogi
from .aggregation import Accumulator, Aggregate, Aggregator, Compressed, WeightedMean
from .aggregators.agnostic import Agnostic
from .aggregators.clipping import Clipped
from .aggregators.rules import RULES
from .contribution import Contribution
from .learning_process import (
    LearningProcess,
    LearningState,
    RoundContext,
    fed_adam,
    fed_avg,
    fed_prox,
    fed_sgd,
)
from .operators import (
    CLIENTS,
    SERVER,
    AggregateRequest,
    AtClients,
    AtServer,
    PlacementError,
    federated_aggregate,
    federated_broadcast,
    federated_map,
    federated_mean,
    federated_sum,
    federated_value,
    federated_zip,
)
from .order import Order
from .own_work import client_work
from .schedules import Schedule
from .upload import Upload
from .work import (
    Client,
    ClientWork,
    Evaluate,
    FeatureMoments,
    FullGradient,
    LocalResult,
    LocalSgd,
    StoreModel,
    layout_of,
)

__all__ = [
    "CLIENTS",
    "RULES",
    "SERVER",
    "SERVER_OPTIMIZERS",
    "Accumulator",
    "Adagrad",
    "Adam",
    "Aggregate",
    "AggregateRequest",
    "Aggregator",
    "Agnostic",
    "AtClients",
    "AtServer",
    "Client",
    "ClientWork",
    "Clipped",
    "Compressed",
    "Contribution",
    "Evaluate",
    "FeatureMoments",
    "FullGradient",
    "LearningProcess",
    "LearningState",
    "LocalResult",
    "LocalSgd",
    "Momentum",
    "Order",
    "PlacementError",
    "RoundContext",
    "Schedule",
    "Sgd",
    "StoreModel",
    "Upload",
    "WeightedMean",
    "Yogi",
    "client_work",
    "fed_adam",
    "fed_avg",
    "fed_prox",
    "fed_sgd",
    "federated_aggregate",
    "federated_broadcast",
    "federated_map",
    "federated_mean",
    "federated_sum",
    "federated_value",
    "federated_zip",
    "layout_of",
]
