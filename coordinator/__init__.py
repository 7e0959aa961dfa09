"""The server's side of a run. `docs/architecture.md` follows one round through it."""

from .coordinator import Coordinator
from .embedded_broker import embedded_broker
from .fleet import Fleet, fleet_status, run_broker
from .serving import open_run, serve
from .training import Training
from .workers.worker import run_worker

__all__ = [
    "Coordinator",
    "Fleet",
    "Training",
    "embedded_broker",
    "fleet_status",
    "open_run",
    "run_broker",
    "run_worker",
    "serve",
]
