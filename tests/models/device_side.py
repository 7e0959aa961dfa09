"""Does a device's work on saved cases, with whichever interpreter is installed: device_side.py FOLDER."""

import sys
from pathlib import Path

import numpy as np

from fedling.models.bundle import Export
from fedling.models.examples import Examples
from fedling.models.trainer import Trainer

LEARNING_RATE = 0.05


class Replay:
    """Hands out the random numbers that Keras drew."""

    def __init__(self, draws):
        self.draws = list(draws)

    def random(self, shape, dtype):
        assert self.draws[0].shape == shape
        return self.draws.pop(0)

    standard_normal = random


def save_case(path, examples, noise):
    weights = [] if examples.sample_weight is None else [examples.sample_weight]
    groups = {"x": examples.x, "y": examples.y, "weight": weights, "noise": noise}
    np.savez(
        path, **{f"{key}_{n:04}": array for key, group in groups.items() for n, array in enumerate(group)}
    )


def run(folder):
    export = Export.load(folder / "export")
    trainer, size, results = Trainer(export.bundle), export.bundle.batch_size, {}
    for path in sorted(folder.glob("rows_*.npz")):
        with np.load(path) as saved:
            x, y, weight, noise = (
                tuple(saved[name] for name in sorted(saved) if name.startswith(key))
                for key in ("x", "y", "weight", "noise")
            )
        examples = Examples(x, y, *weight)
        rows = len(examples)
        batches = np.split(np.arange(rows), range(size, rows, size))
        fit = trainer.fit(export.weights, examples, batches, LEARNING_RATE, rng=Replay(noise))
        gradient, _ = trainer.gradients(export.weights, examples.take(batches[0]), Replay(noise))
        metrics = trainer.metrics(trainer.evaluate(export.weights, examples))
        outputs = np.concatenate([output.ravel() for output in trainer.predict(export.weights, x)])
        found = {
            "weights": fit.weights,
            "gradient": gradient,
            "loss": fit.loss_sum / rows,
            "outputs": outputs,
        }
        results |= {f"{rows} {key}": value for key, value in found.items()}
        results |= {f"{rows} metric {key}": value for key, value in metrics.items()}
    return results


if __name__ == "__main__":
    np.savez(Path(sys.argv[1], "results.npz"), **run(Path(sys.argv[1])))
    assert "tflite_runtime" in sys.modules
    assert not {"tensorflow", "keras", "ai_edge_litert"} & set(sys.modules)
