"""Virtual devices: the simulator, the demos and the benchmarks."""

from .baselines import bigram_baseline
from .local_fleet import demo, demo_task, run_locally
from .simulation import simulate

__all__ = ["bigram_baseline", "demo", "demo_task", "run_locally", "simulate"]
