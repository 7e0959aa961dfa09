"""The figures of docs/poisoning.md: `python benchmarks/poisoning.py DATA OUT [PART...]`. It resumes.

DATA is the folder that `make_tasks.py` reads. The rules' and the signs' constants were chosen on every third
writer of MNIST's training set. Those writers are left out here, and MNIST's test set judges.
"""

import functools
import itertools
import sys
import time
from pathlib import Path

import numpy as np

from fedling.coordinator.anomaly_scores import AnomalyScores
from fedling.experiment import Task, load_task
from fedling.experiment.task.settings.aggregation import AggregationSettings
from fedling.federated import Clipped, Contribution, WeightedMean
from fedling.firmware_sim.audit.poisoning import PoisoningTable, poisoning_table
from fedling.quantization import Layout, Model, RawUpdate
from fedling.quantization.pruning import Sampled

RECOMMENDED = "foolsgold_krum"
UNTARGETED = ["label_flip", "sign_flip", "scale", "noise", "collude", "inflate", "straggler", "garbage"]
TASK = """\
[model]
source = "mlp"
size = 0.25
[data]
train = "train.npz"
test = "test.npz"
user = "user"
devices = 100
[training]
rounds = 60
devices_per_round = 20
batch_size = 16
learning_rate = 0.2
"""


def write_task(data: Path, out: Path) -> Task:
    """At 14 by 14 pixels, so that some hundreds of runs take minutes."""
    digits = np.load(data / "mnist_writers" / "mnist_writers.npz")
    x = (digits["x"].astype(np.float32) / 255).reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4))
    y, writer, test = digits["y"], digits["writer"], digits["is_test"].astype(bool)
    train = ~test & ~np.isin(writer, np.unique(writer[~test])[::3])
    # As many rows as a hundred writers have, for dealing out unevenly.
    pool = train & np.isin(writer, np.unique(writer[train])[::3][:100])
    out.mkdir(parents=True, exist_ok=True)
    for name, rows in (("train", train), ("pool", pool), ("test", test)):
        np.savez(out / f"{name}.npz", x=x[rows], y=y[rows], user=writer[rows])
    (out / "task.toml").write_text(TASK)
    return load_task(out)


def show(title: str, table: PoisoningTable) -> None:
    rows = table.rows()
    print(f"\n## {title}\n\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
    for row in rows:
        print(f"| {' | '.join(row.values())} |")
    print(f"\n{table.legend}\n")
    clean = table.cell("none", "clipped_mean").scores
    for cell in table.cells:
        if cell.rule == table.rules[-1]:
            lost = " ".join(
                f"{100 * ((a or 0) - (b or 0)):.1f}" for a, b in zip(clean, cell.scores, strict=True)
            )
            print(
                f"{cell.rule}, {cell.attack}: lost by seed {lost}; dropped {cell.attackers_dropped:.1%} "
                f"of attackers and {cell.honest_dropped:.1%} of honest devices",
                flush=True,
            )


def show_cost() -> None:
    """The CPU time of scoring, beside that of decoding and adding up, for McMahan's 199,210 weights."""
    layout, rng = Layout(((784, 200), (200,), (200, 200), (200,), (200, 10), (10,))), np.random.default_rng(0)
    codec, model = Sampled(16), Model(rng.standard_normal(layout.size, np.float32))
    coded = [
        codec.encode(RawUpdate(rng.standard_normal(layout.size, np.float32)), layout, rng) for _ in range(20)
    ]
    suspicion, seconds = AnomalyScores(AggregationSettings(), None, 0), {False: [], True: []}
    for round, scored in itertools.product(range(1, 11), seconds):
        began_s = time.process_time()
        accumulator = Clipped(WeightedMean()).zero({"caps": (9, 1e9, 9)}, layout)
        accumulator = suspicion.screening(accumulator, layout, model) if scored else accumulator
        for name, one in enumerate(coded):
            accumulator.accumulate(
                str(name), Contribution(1, np.ones(2), codec.decode(one, layout), np.ones(0))
            )
        accumulator.report()
        suspicion.close_round(round, len(coded))
        seconds[scored].append((time.process_time() - began_s) / len(coded))
    print(f"An update: {1e3 * min(seconds[False]):.2f} ms, {1e3 * min(seconds[True]):.2f} ms with scoring.")


def main(data: Path, out: Path, parts: list[str]) -> None:
    writers = write_task(data, out)
    uneven = load_task(writers, data={"train": str(out / "pool.npz"), "split": "dirichlet", "alpha": 0.5})
    compared = ["clipped_mean", RECOMMENDED]
    table = functools.partial(poisoning_table, seeds=3, cache=out / "cache")
    twenty, shards = load_task(writers, data={"devices": 20}), load_task(uneven, data={"split": "shards"})
    tables = {
        "one": lambda: table(
            twenty, attacks=UNTARGETED, rules=["mean", "clipped_mean"], attackers=0.05, strength=1e6
        ),
        "all": lambda: table(writers),
        "uneven": lambda: table(uneven, attacks=["sign_flip", "scale", "noise"], rules=compared),
        "shards": lambda: table(shards, attacks=["none"], rules=["trimmed_mean", *compared]),
        "stealthy": lambda: table(writers, attacks=["backdoor"], rules=compared, strength=0.1),
    }
    for name in parts or [*tables, "cost"]:
        show_cost() if name == "cost" else show(name, tables[name]())


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]).absolute(), sys.argv[3:])
