"""Defaults that follow from a model of the zoo."""

from typing import Any

# Where a zoo model needs other [training] defaults than the general ones.
ZOO_TRAINING: dict[str, dict[str, Any]] = {
    "keyboard": {
        "rounds": 300,
        "batch_size": 8,
        "local_steps": 12,
        "learning_rate": 1.0,
        "evaluate_every": 15,
    },
}
# These apply only together, so not to a task that chooses another server optimizer.
ZOO_SERVER: dict[str, dict[str, Any]] = {
    "keyboard": {"server_optimizer": "adam", "server_learning_rate": 0.02, "server_momentum": 0.7},
}
