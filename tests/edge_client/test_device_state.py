import os

import numpy as np

from fedling.edge_client import LocalWork
from fedling.edge_client.error_feedback import ErrorFeedback
from fedling.edge_client.state_folder import StateFolder
from fedling.federated import LocalResult, LocalSgd, Order, Upload
from fedling.protocol import Keys
from fedling.quantization import Layout
from fedling.quantization.pruning import Carried
from support.fleets import Fleet, labelled_rows


def test_the_remainder_follows_what_the_coordinator_accepted():
    one, two = np.ones(1), np.full(1, 2.0)

    def settled(run, accepted_round):
        carried = ErrorFeedback()
        carried.propose(b"run", 1, one)
        carried.settle(b"run", 1)
        carried.propose(b"run", 2, two)
        return carried.settle(run, accepted_round)

    assert settled(b"run", 2) is two
    assert settled(b"run", 1) is one  # round 2 was lost or refused
    assert settled(b"run", 3) is None  # the device's state is older than the run's
    assert settled(b"other", 2) is None


def restarting(task, folder, before_restart=lambda: None):
    """A run in which one device restarts from its folder after the third round."""
    fleet, keys = Fleet(task), Keys.generate()
    for rounds in (3, None):
        fleet.network.kill(fleet.devices["d1"])
        fleet.start_device("d1", LocalWork("d1", fleet.sources["d1"], StateFolder(folder)), keys)
        fleet.run(rounds)
        if rounds:
            before_restart()
    return fleet


def test_a_restart_changes_nothing_and_downloads_nothing_again(task, tmp_path):
    restarted, steady = restarting(task, tmp_path), Fleet(task).run()
    assert restarted.weights.tobytes() == steady.weights.tobytes()
    assert restarted.records[-1].first_download_bytes == steady.records[-1].first_download_bytes
    assert restarted.records[-1].bytes.down < steady.records[-1].bytes.down + 1000
    kept = {path.name: path.stat().st_mode & 0o077 for path in tmp_path.iterdir() if path.is_file()}
    assert [name[:7] for name in sorted(kept)] == ["assets-", "model", "remaind"]
    assert not any(kept.values())


def test_damaged_state_is_fetched_again(task, tmp_path, caplog):
    def damage():
        for path in filter(os.path.isfile, tmp_path.iterdir()):
            path.write_bytes(b"torn")

    assert restarting(task, tmp_path, damage).training.checkpoint.updates == 24
    assert "model is damaged" in caplog.text


def test_a_full_disk_does_not_stop_training(task, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    fleet = restarting(task, tmp_path, lambda: monkeypatch.setattr(os, "replace", full))
    assert fleet.training.checkpoint.updates == 24 and "No space left" in caplog.text


def test_data_is_read_again_as_it_grows(task, caplog):
    caplog.set_level("INFO")
    fleet = Fleet(task).run(rounds=2)
    np.savez(task.parent / "train/d0.npz", **labelled_rows(333, np.random.default_rng(5)))
    fleet.run()
    assert (
        "Round 2: trained on 70 examples" in caplog.text and "Round 4: trained on 333 examples" in caplog.text
    )


def test_one_round_that_blows_up_does_not_drown_the_next():
    layout, rng = Layout(((4000,),)), np.random.default_rng(0)
    order, update = Order(LocalSgd(0.1), Upload(Carried(0)), 0), rng.normal(size=4000).astype(np.float32)

    def residual(update, carried):
        return order.encode_result(LocalResult(1, np.zeros(2), update), carried, layout, rng)[1]

    assert np.linalg.norm(residual(update, residual(1e6 * update[::-1], None))) < np.linalg.norm(update)


def test_a_device_clips_an_update_before_it_carries_any_of_it():
    layout, rng = Layout(((4000,),)), np.random.default_rng(0)
    update = rng.normal(size=4000).astype(np.float32)
    upload = Upload(Carried(20), caps=(12, 16))  # a weight of 8, and a pull of 16
    result = LocalResult(1000, np.zeros(2), update)
    _, residual = Order(LocalSgd(0.1), upload, 0).encode_result(result, None, layout, rng)
    np.testing.assert_allclose(residual, 2 * update / np.linalg.norm(update), atol=1e-6)
