"""Run folders that are written, not trained, so that a test decides what they hold."""

from fedling.experiment import RoundRecord, RunFolder, Summary
from fedling.protocol import Traffic


def record(round, **fields):
    usual = {
        "invited": 4,
        "updates": 4,
        "train_loss": 2 / round,
        "metrics": {"loss": 1 / round, "accuracy": 1 - 1 / (round + 1)},
        "bytes": Traffic(1000 * round, 500 * round),
        "first_download_bytes": 0,
        "elapsed_s": 2.0 * round,
    }
    return RoundRecord(round=round, **usual | fields)


def summary_of(history, **fields):
    usual = {
        "rounds": history[-1].round,
        "parameters": 1000,
        "devices": 4,
        "updates": sum(one.updates for one in history),
        "refused": sum(len(one.refused) for one in history),
        "metrics": history[-1].metrics,
        "evaluated_on": "the test data",
        "int8_metrics": {},
        "bytes": history[-1].bytes,
        "float32_payload_bytes": 0,
        "elapsed_s": history[-1].elapsed_s,
        "model_hash": "00",
        "features": (),
        "classes": (),
    }
    return Summary(**usual | fields)


def write_run(path, history, *, finished=True):
    path.mkdir(parents=True, exist_ok=True)
    folder = RunFolder(path)
    for one in history:
        folder.record(one)
    if finished:
        folder.write_summary(summary_of(history))
    return folder
