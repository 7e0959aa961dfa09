import json
import shutil

import numpy as np
import pytest

from fedling.experiment import RunFolder, finish, init, load_task, prepare
from fedling.firmware_sim import simulate
from fedling.foundation import FedlingError
from fedling.models import TfliteModel


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starter")
    task = load_task(init(folder), training={"rounds": 12})
    return task, folder / "run", simulate(task, folder / "run")


def test_the_finished_files_take_raw_features_and_score_as_the_summary_says(finished):
    import keras

    task, run, _ = finished
    summary = json.loads((run / "summary.json").read_text())
    table = np.loadtxt(task.data.test, str, delimiter=",")
    assert summary["features"] == [table[0, :4].tolist()]
    x, y = table[1:, :4].astype(np.float32), [summary["classes"].index(label) for label in table[1:, 4]]
    for scores, metrics in (
        (keras.saving.load_model(run / "model.keras").predict(x, verbose=0), "metrics"),
        (TfliteModel(run / "model.tflite").predict(x)[0], "metrics"),
        (TfliteModel(run / "model.int8.tflite").predict(x)[0], "int8_metrics"),
    ):
        assert (scores.argmax(1) == y).mean() == pytest.approx(summary[metrics]["accuracy"])
    assert summary["metrics"]["accuracy"] > 0.9 and (summary["rounds"], summary["updates"]) == (12, 48)


def test_more_rounds_continue_a_run_past_a_torn_history(finished, tmp_path):
    task, run, before = finished
    shutil.copytree(run, tmp_path / "run")
    with (tmp_path / "run/history.jsonl").open("a") as history:
        history.write('{"round": 13, "invi')
    after = simulate(load_task(task, training={"rounds": 14}), tmp_path / "run")
    assert (after.rounds, after.updates) == (14, 56) and after.bytes.up > before.bytes.up
    assert [record.round for record in RunFolder(tmp_path / "run").history()] == list(range(1, 15))


def test_another_task_or_other_data_cannot_take_over_a_run(finished, tmp_path):
    task, run, _ = finished
    with pytest.raises(FedlingError, match=r"\[training\] learning_rate changed"):
        simulate(load_task(task, training={"learning_rate": 0.5}), run)
    shutil.copytree(task.data.train, tmp_path / "train")
    (tmp_path / "train/pi-1.csv").unlink()
    with pytest.raises(FedlingError, match="the training data changed"):
        simulate(load_task(task, data={"train": str(tmp_path / "train")}), run)


def test_a_users_own_files_are_never_overwritten(finished, tmp_path):
    (tmp_path / "model.keras").write_text("mine")
    with pytest.raises(FedlingError, match=r"overwrite its model\.keras"):
        simulate(finished[0], tmp_path)
    (tmp_path / "model.py").write_text("mine")
    with pytest.raises(FedlingError, match="exists already"):
        init(tmp_path)


def test_a_damaged_checkpoint_is_named_and_left_alone(finished, tmp_path):
    shutil.copytree(finished[1], tmp_path / "run")
    (tmp_path / "run/checkpoint").write_bytes(b"torn")
    with pytest.raises(FedlingError, match="checkpoint is damaged"):
        simulate(finished[0], tmp_path / "run")
    assert (tmp_path / "run/checkpoint").read_bytes() == b"torn"


def test_a_task_is_the_same_however_its_defaults_are_spelled(task):
    assert prepare(task).fingerprint() == prepare(load_task(task, data={"holdout": float("0")})).fingerprint()


def test_a_rollback_leaves_no_file_of_the_undone_model_in_place(finished, tmp_path):
    task, run, summary = finished
    copy = shutil.copytree(run, tmp_path / "run")
    RunFolder(copy).roll_back(4)
    assert not [*copy.glob("model.*"), *copy.glob("*.html")]
    assert (copy / "undone/model.tflite").read_bytes() == (run / "model.tflite").read_bytes()
    assert finish(task, copy).rounds == 4
    RunFolder(copy).roll_back(12)
    again = finish(task, copy)
    assert (again.model_hash, again.metrics) == (summary.model_hash, summary.metrics)


def test_a_history_of_a_later_format_is_not_misread(finished, tmp_path):
    lines = (finished[1] / "history.jsonl").read_text()
    assert all(json.loads(line)["format"] == 1 for line in lines.splitlines())
    (tmp_path / "history.jsonl").write_text(lines.replace('"format":1', '"format":2'))
    with pytest.raises(FedlingError, match="format version 2"):
        RunFolder(tmp_path).history()
