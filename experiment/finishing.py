"""The files that a finished run leaves for its user."""

from ..models.keras_export import final_files, tflite_metrics
from ..models.keyboard import VOCABULARY_FILE
from .assets import Assets
from .preparation import Prepared
from .report import render_report
from .run_folder import Checkpoint, RunFolder, Summary


def finish_run(folder: RunFolder, prepared: Prepared, checkpoint: Checkpoint) -> Summary:
    """Write the model that devices hold in its three forms, then the report and, last, the summary."""
    assets, model, test = Assets(checkpoint.assets), checkpoint.state.model, prepared.test
    schema, scaling = assets.reading.schema, assets.reading.scaling
    # Only the test file may calibrate: it is the only data that the coordinator holds.
    files = final_files(
        prepared.source, model.weights, scaling=scaling and scaling.arrays(), calibration=test
    )
    if schema.words:
        files[VOCABULARY_FILE] = "".join(f"{word}\n" for word in schema.words).encode()
    for name, content in files.items():
        folder.write(name, content)

    history = folder.history()
    on_devices = "the devices' held-out data" if schema.holdout else "the devices' training data"
    summary = Summary(
        rounds=checkpoint.round,
        parameters=assets.bundle.parameters,
        devices=len(checkpoint.accepted_rounds),
        updates=checkpoint.updates,
        refused=sum(len(record.refused) for record in history),
        metrics=history[-1].metrics,
        evaluated_on="the test data" if test else on_devices,
        int8_metrics=dict(tflite_metrics(prepared.source, files["model.int8.tflite"], test)) if test else {},
        bytes=checkpoint.bytes,
        float32_payload_bytes=2 * 4 * assets.bundle.size * checkpoint.updates,
        elapsed_s=round(checkpoint.elapsed_s, 3),
        model_hash=model.digest.hex(),
        features=schema.features,
        classes=schema.classes,
    )
    folder.write("report.html", render_report(folder.path.resolve().name, summary, history).encode())
    folder.write_summary(summary)
    return summary
