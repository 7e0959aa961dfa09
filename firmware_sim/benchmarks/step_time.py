"""Training speed, size and memory of an exported model, beside Keras's own `fit`.

Each figure comes from a fresh process: TensorFlow fixes its thread count at start-up, a cold export must
pay for importing it, and a device's memory can be read only where it was never loaded.
"""

import dataclasses
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ...foundation import FedlingError
from ...models.bundle import Bundle, Export
from ...models.examples import Examples, Signature
from ...models.trainer import Trainer
from .processes import ONE_THREAD, PYTHON

_REPEATS = 5  # the fastest counts, on both sides


@dataclass(frozen=True)
class StepTime:
    """One model's training speed, size and memory. Step times are CPU milliseconds on one thread."""

    model: str
    parameters: int
    batch_size: int
    graph_bytes: int  # compressed, without frozen weights or other constants
    bundle_bytes: int
    export_s: float  # from a cold start, with the import of TensorFlow
    cached_export_s: float
    litert_ms: float
    keras_ms: float
    keras_xla_ms: float | None  # None when XLA cannot compile the model
    peak_memory_bytes: int  # of a process with the agent's libraries that trains it without TensorFlow

    @property
    def speedup(self) -> float:
        """Over the faster of Keras's two."""
        return min(self.keras_ms, self.keras_xla_ms or math.inf) / self.litert_ms


def mean_speedup(rows: Sequence[StepTime]) -> float:
    return statistics.geometric_mean(row.speedup for row in rows)


def step_times(sources: Iterable[Any]) -> list[StepTime]:
    """One row for each `ModelSource`; with none, for each model of the zoo."""
    from ...models.keras_export import ModelSource
    from ...models.zoo import ZOO

    return [step_time(source) for source in sources or map(ModelSource, ZOO)]


def step_time(source: Any, batch_size: int = 16, steps: int = 200) -> StepTime:
    with tempfile.TemporaryDirectory() as folder:
        job = _Job(dataclasses.asdict(source), batch_size, steps, folder)
        figures = (
            _in_new_process("cold", job) | _in_new_process("cached", job) | _in_new_process("device", job)
        )
        bundle = Export.load(job.export_path).bundle
    return StepTime(
        model=Path(source.source).name,
        parameters=bundle.parameters,
        batch_size=batch_size,
        graph_bytes=len(msgspec.structs.replace(bundle, constants=()).to_bytes()),
        bundle_bytes=len(bundle.to_bytes()),
        **figures,
    )


class _Job(msgspec.Struct):
    source: dict[str, Any]
    batch_size: int
    steps: int
    folder: str

    @property
    def export_path(self) -> Path:
        return Path(self.folder, "model.export")


def _in_new_process(part: str, job: _Job) -> dict[str, Any]:
    done = subprocess.run(
        [*PYTHON, __name__, part, msgspec.json.encode(job).decode()],
        env=os.environ | ONE_THREAD,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise FedlingError(last_line or f"The benchmark's process ended with status {done.returncode}.")
    return msgspec.json.decode(Path(job.folder, "figures.json").read_bytes())


def _rows(signature: Signature, count: int) -> Examples:
    """The values do not matter to the time, as long as they are in range."""
    rng = np.random.default_rng(0)
    x = tuple(
        (rng.random((count, *spec.shape), np.float32) * (spec.ids or 1)).astype(spec.dtype, copy=False)
        for spec in signature.inputs
    )
    y = tuple(
        rng.integers(0, spec.classes, (count, *spec.shape), np.int32)
        if spec.kind == "class_id"
        else rng.random((count, *spec.shape), np.float32)
        for spec in signature.targets
    )
    return Examples(x, y)


def _ms_per_step(run: Callable[[], object], steps: int) -> float:
    run()  # compiles and allocates
    times = []
    for _ in range(_REPEATS):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return 1000 * min(times) / steps


def _export(job: _Job) -> tuple[Any, Export, float]:
    start = time.perf_counter()
    from ...models.keras_export import ModelSource, export_source

    source = msgspec.convert(job.source, ModelSource)
    export = export_source(source, job.batch_size, cache=Path(job.folder))
    return source, export, time.perf_counter() - start


def _cold(job: _Job) -> dict[str, Any]:
    source, export, seconds = _export(job)
    export.save(job.export_path)
    return {
        "export_s": seconds,
        "keras_ms": _keras_ms(source, export.bundle, job.steps, xla=False),
        "keras_xla_ms": _keras_ms(source, export.bundle, job.steps, xla=True),
    }


def _keras_ms(source: Any, bundle: Bundle, steps: int, xla: bool) -> float | None:
    import keras
    import tensorflow as tf

    from ...models.keras_export import load_model
    from ...models.keras_export.interface import describe

    model = load_model(source)
    interface = describe(model, source.input_shapes)
    # Devices compute no metrics while they train, so Keras is spared them too.
    settings = {"optimizer": keras.optimizers.SGD(1e-3), "metrics": None, "weighted_metrics": None}
    model.compile(**model._compile_config.config | settings | {"jit_compile": xla})
    if xla and not model.jit_compile:
        return None
    # Batches made beforehand are Keras's fastest input.
    x, y, _ = interface.pack(_rows(bundle.signature, bundle.batch_size))
    batches = tf.data.Dataset.from_tensors((x, y)).repeat(steps)
    try:
        return _ms_per_step(lambda: model.fit(batches, verbose=0, shuffle=False), steps)
    except tf.errors.OpError:
        if xla:
            return None
        raise


def _cached(job: _Job) -> dict[str, Any]:
    return {"cached_export_s": _export(job)[2]}


def _device(job: _Job) -> dict[str, Any]:
    export, rng = Export.load(job.export_path), np.random.default_rng(0)
    trainer, size = Trainer(export.bundle), job.batch_size
    examples = _rows(export.bundle.signature, 9 * size - 1)
    batches = [rng.choice(len(examples), size, replace=False) for _ in range(job.steps)]
    step_ms = _ms_per_step(lambda: trainer.fit(export.weights, examples, batches, 1e-3, rng=rng), job.steps)
    # A real round also has a short last batch, and evaluates.
    trainer.fit(export.weights, examples, [batches[0], batches[0][: max(size - 1, 1)]], 1e-3, rng=rng)
    trainer.metrics(trainer.evaluate(export.weights, examples))
    return {"litert_ms": step_ms, "peak_memory_bytes": _peak_memory_bytes()}


def _peak_memory_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's peak too
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _main(part: str, encoded: str) -> None:
    job = msgspec.json.decode(encoded, type=_Job)
    try:
        figures = {"cold": _cold, "cached": _cached, "device": _device}[part](job)
    except FedlingError as error:
        sys.exit(str(error))
    Path(job.folder, "figures.json").write_bytes(msgspec.json.encode(figures))


if __name__ == "__main__":
    _main(*sys.argv[1:])
