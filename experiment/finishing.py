"""The files that a finished run leaves for its user."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..federated.assets import Assets
from ..foundation import FedlingError, PathLike, locked
from ..models.keras_export import final_files, tflite_metrics
from ..models.keyboard import VOCABULARY_FILE
from ..models.standalone import standalone_tflite
from .preparation import Prepared, prepare
from .redaction import redacted
from .run_folder import KERAS_FILES, Checkpoint, RoundRecord, RunFolder, Summary
from .task.file import TaskLike


def finish(task: TaskLike, run: PathLike) -> Summary:
    """Write the finished files for the last round of a run that was stopped or served from a bundle."""
    folder = RunFolder(Path(run))
    folder.check_has_rounds()
    prepared = prepare(task)
    with locked(folder.path, "coordinator"):
        if (checkpoint := folder.resume(prepared.fingerprint())) is None:
            raise FedlingError(f"{run} holds no finished round of this task.")
        basis = Assets(checkpoint.assets).basis
        return finish_run(folder, prepared, checkpoint.with_models(lambda model: model.restored(basis)))


def finish_run(
    folder: RunFolder, prepared: Prepared, checkpoint: Checkpoint, *, report: bool = True
) -> Summary:
    """Write the model that devices hold in its forms, then the report and, last, the summary."""
    assets = Assets(checkpoint.assets)
    int8_metrics = _write_models(folder, prepared, checkpoint, assets)
    summary = _summary(prepared, checkpoint, assets, folder.history(), int8_metrics)
    summary = redacted(summary, prepared.task.privacy)
    if report:
        from .report import write_report  # which a device must not load

        write_report(folder, summary)
    folder.write_summary(summary)
    return summary


def _write_models(
    folder: RunFolder, prepared: Prepared, checkpoint: Checkpoint, assets: Assets
) -> Mapping[str, float]:
    """Returns the int8 file's metrics, if it can be made and tested."""
    schema = assets.preprocessing.schema
    scaling = assets.preprocessing.scaling and assets.preprocessing.scaling.arrays()
    source, test = prepared.source, prepared.test

    def files_of(weights: np.ndarray) -> dict[str, bytes]:
        if source is None:
            return {"model.tflite": standalone_tflite(assets.bundle, weights, scaling)}
        # Only the test file may calibrate: it is the only data that the coordinator holds.
        return final_files(source, weights, scaling=scaling, calibration=test)

    files = files_of(checkpoint.state.model.weights)
    for number, state in enumerate(checkpoint.states if checkpoint.centres else ()):
        own = files_of(state.model.weights) if number else files
        files = files | {f"clusters/{number}/{name}": content for name, content in own.items()}
    int8_metrics = tflite_metrics(source, files["model.int8.tflite"], test) if source and test else {}
    for name in () if source else KERAS_FILES:  # they would be of an earlier round
        for stale in (folder.path / name, *folder.path.glob(f"clusters/*/{name}")):
            stale.unlink(missing_ok=True)
    if schema.words:
        files[VOCABULARY_FILE] = "".join(f"{word}\n" for word in schema.words).encode()
    for name, content in files.items():
        folder.write(name, content)
    return int8_metrics


def _summary(
    prepared: Prepared,
    checkpoint: Checkpoint,
    assets: Assets,
    history: list[RoundRecord],
    int8_metrics: Mapping[str, float],
) -> Summary:
    model, test, schema = checkpoint.state.model, prepared.test, assets.preprocessing.schema
    metrics = history[-1].metrics if history and history[-1].round == checkpoint.round else {}
    if test and not metrics:
        metrics = assets.metrics(model.weights, test)
    on_devices = "the devices' held-out data" if schema.holdout else "the devices' training data"
    privacy = checkpoint.privacy
    if privacy and privacy.epsilon is not None:
        on_devices += ", with noise"
    passed = checkpoint.updates
    if prepared.task.topology.kind == "gossip" and history:  # where one update reaches several neighbours
        passed = history[-1].measurements.get("models_received", passed)
    return Summary(
        rounds=checkpoint.round,
        parameters=assets.bundle.parameters,
        devices=(privacy and privacy.devices) or len(checkpoint.accepted_rounds),
        updates=checkpoint.updates,
        refused=sum(len(record.refused) for record in history),
        metrics=dict(metrics),
        evaluated_on="the test data" if test else on_devices,
        int8_metrics=dict(int8_metrics),
        spread=checkpoint.spread if checkpoint.polled else None,
        measurements=history[-1].measurements if history else {},
        clusters=[
            sorted(name for name, cluster in checkpoint.cluster_of.items() if cluster == number)
            for number in range(len(checkpoint.centres))
        ],
        privacy=privacy,
        bytes=checkpoint.bytes,
        float32_payload_bytes=2 * 4 * assets.bundle.size * passed,
        elapsed_s=round(checkpoint.elapsed_s, 3),
        model_hash=model.digest.hex(),
        features=schema.features,
        classes=schema.classes,
    )
