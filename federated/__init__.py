"""Federated computations in the style of TensorFlow Federated: placements, operators, stages, recipes."""

from .aggregation import Accumulator, Aggregate, Aggregator, Compressed, WeightedMean
from .client_work import Client, ClientWork, Evaluate, FeatureMoments, Keep, LocalResult, LocalSgd
from .clipping import Clipped
from .learning_process import RULES, LearningProcess, LearningState, Setting, fed_adam, fed_avg
from .operators import (
    CLIENTS,
    SERVER,
    AtClients,
    AtServer,
    Collect,
    PlacementError,
    federated_aggregate,
    federated_broadcast,
    federated_map,
    federated_mean,
    federated_sum,
    federated_value,
)
from .order import Contribution, Order, layout_of
from .server_optimizers import SERVER_OPTIMIZERS, Adagrad, Adam, Momentum, Sgd, Yogi
from .upload import Upload

__all__ = [
    "CLIENTS",
    "RULES",
    "SERVER",
    "SERVER_OPTIMIZERS",
    "Accumulator",
    "Adagrad",
    "Adam",
    "Aggregate",
    "Aggregator",
    "AtClients",
    "AtServer",
    "Client",
    "ClientWork",
    "Clipped",
    "Collect",
    "Compressed",
    "Contribution",
    "Evaluate",
    "FeatureMoments",
    "Keep",
    "LearningProcess",
    "LearningState",
    "LocalResult",
    "LocalSgd",
    "Momentum",
    "Order",
    "PlacementError",
    "Setting",
    "Sgd",
    "Upload",
    "WeightedMean",
    "Yogi",
    "fed_adam",
    "fed_avg",
    "federated_aggregate",
    "federated_broadcast",
    "federated_map",
    "federated_mean",
    "federated_sum",
    "federated_value",
    "layout_of",
]
