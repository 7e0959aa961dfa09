"""What happens to a fleet, done to real processes around the real Mosquitto with mutual TLS."""

import random
import signal
import time

import numpy as np
import pytest

from fedling.edge_client import LocalModel
from fedling.firmware_sim import simulate
from fedling.firmware_sim.benchmarks.proxy import CountingProxy
from support.fleets import write_task
from support.processes import fedling, wait_for

pytestmark = pytest.mark.slow

SLOW = """
import time, fedling.edge_client as e
perform = e.LocalWork.perform
e.LocalWork.perform = lambda *arguments: time.sleep({}) or perform(*arguments)
"""
# The process dies with a file half written, on this write of one with this name.
POWER_CUT = """
import os, pathlib
replace, writes = pathlib.Path.replace, []
def cut(partial, path):
    if path.name == {!r} and not writes.append(0) and len(writes) == {}:
        os.truncate(partial, partial.stat().st_size // 2)
        os.kill(os.getpid(), 9)
    return replace(partial, path)
pathlib.Path.replace = cut
"""
# Writes past a size fail in the kernel, as they do on a full disk.
FULL_DISK = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({}, resource.RLIM_INFINITY))
"""
EVERYONE = 'quorum = 1\nserver_optimizer = "adam"\n'


@pytest.fixture
def bundled(tmp_path):
    """A task and the options that serve it without TensorFlow, which also makes each start quick."""

    def bundled(size=None, **options):
        task = write_task(tmp_path / "task", **options)
        if size:
            task.write_text(task.read_text().replace("size = 0.5", f"size = {size}"))
        export(task, tmp_path / "model.fedling")
        return task, ("--bundle", tmp_path / "model.fedling")

    from fedling.experiment import export

    return bundled


def test_a_coordinator_killed_again_and_again_ends_with_the_same_model(bundled, real_fleet, tmp_path):
    task, options = bundled(rounds=150, extra=EVERYONE)
    fleet, rng = real_fleet(task).start_broker().start_devices(), random.Random(0)
    for kill in range(8):
        coordinator = fleet.serve(*options)
        if kill % 4 == 3:
            time.sleep(rng.uniform(0, 1))  # while it starts
        else:
            fleet.reaches(max(fleet.history(), default=0) + 3)
            time.sleep(rng.uniform(0, 0.03))
        before = max(fleet.history())
        coordinator.kill()
        kept = fedling("rollback", fleet.run).stdout.rstrip(".\n").split()[-1]
        assert before - 2 <= int(kept) < 150  # a round is in the history just before it is committed
    cut = fleet.serve(*options, setup=POWER_CUT.format("checkpoint", 2))
    assert cut.process.wait(60) == -9
    fleet.serve(*options).succeeds()
    assert fleet.summary()["model_hash"] == simulate(task, tmp_path / "calm").model_hash


def test_a_second_coordinator_and_a_changed_task_are_refused(bundled, real_fleet, tmp_path):
    task, options = bundled(rounds=100_000)
    fleet = real_fleet(task).start_broker().start_devices()
    first = fleet.serve(*options)
    fleet.reaches(3)
    fleet.serve(*options).says("Another coordinator is using")
    fleet.serve(*options, "--out", tmp_path / "elsewhere").says("Another coordinator leads the fleet")
    fleet.reaches(max(fleet.history()) + 5)
    first.kill()
    task.write_text(task.read_text().replace("0.2", "0.3"))
    fleet.serve(*options).says("[training] learning_rate changed")


def test_the_broker_restarts_and_remembers_nothing(bundled, real_fleet, tmp_path):
    task, options = bundled(rounds=120, extra=EVERYONE)
    fleet = real_fleet(task).start_broker().start_devices()
    coordinator = fleet.serve(*options)
    for round in (10, 40, 70):
        fleet.reaches(round)
        fleet.broker.kill()
        fleet.start_broker()
    coordinator.succeeds()
    assert fleet.summary()["model_hash"] == simulate(task, tmp_path / "calm").model_hash


def test_a_5_mb_model_passes_a_broker_that_takes_128_kb(bundled, real_fleet):
    task, options = bundled(size=5.6, devices=2, rounds=3, extra='[compression]\npreset = "none"\n')
    fleet = real_fleet(task)
    with (fleet.folder / "broker/mosquitto.conf").open("a") as configuration:
        configuration.write("message_size_limit 131072\nmax_queued_messages 1000\nmax_inflight_messages 20\n")
    fleet.start_broker().start_devices().serve(*options).succeeds()
    assert 4 * fleet.summary()["parameters"] > 5e6 and fleet.summary()["updates"] == 6


def test_a_50_kb_link_that_drops_in_both_directions_resumes_its_transfers(bundled, real_fleet):
    task, options = bundled(
        size=1.5, devices=2, rounds=1, extra='quorum = 1\ndeliver_every = 0\n[compression]\npreset = "none"\n'
    )
    fleet = real_fleet(task, keepalive_s=5).start_broker()
    with CountingProxy(fleet.port, 50_000) as link:
        fleet.reroute("d0", link.port)
        coordinator = fleet.start_devices().serve(*options)
        for direction in ("down", "up"):
            wait_for(lambda direction=direction: getattr(link.traffic, direction) > 250_000)
            link.break_connections()
        coordinator.succeeds()
    model_bytes = 4 * fleet.summary()["parameters"]
    assert fleet.summary()["updates"] == 2 and fleet.devices["d0"].output.count("Connected to") == 2
    assert model_bytes > 350_000 and link.traffic.up < model_bytes + 100_000
    assert link.traffic.down < 2 * model_bytes + 100_000  # the first model, and the final one to score


def test_a_third_die_a_third_dawdle_and_one_comes_late(bundled, real_fleet):
    task, options = bundled(
        devices=7, rounds=400, extra="deadline_s = 2\nwait_for_devices = 6\nquorum = 0.25\n"
    )
    fleet = real_fleet(task).start_broker()
    for name in fleet.names[:6]:
        fleet.start_device(name, setup=SLOW.format(3600) if name in ("d2", "d3") else None)
    coordinator = fleet.serve(*options)
    fleet.reaches(2)
    for name in ("d0", "d1"):
        fleet.devices[name].kill()
    fleet.reaches(4)
    fleet.start_device("d6").says("trained on")
    for name in ("d2", "d3"):
        fleet.devices[name].kill()
    coordinator.succeeds()
    history = fleet.history()
    assert history[1]["refused"] == dict.fromkeys(("d2", "d3"), "it did not answer in time")
    assert history[400]["updates"] == 3 and fleet.summary()["metrics"]["accuracy"] > 0.85
    assert LocalModel(fleet.state("d6")).round == 400


def test_training_may_last_ten_keepalives(bundled, real_fleet):
    task, options = bundled(devices=2, rounds=1, extra="quorum = 1\n")
    fleet = real_fleet(task, keepalive_s=2).start_broker()
    fleet.start_device("d0", setup=SLOW.format(21))
    fleet.start_device("d1")
    fleet.serve(*options).succeeds()
    assert fleet.summary()["updates"] == 2 and "No connection" not in fleet.devices["d0"].output


def test_a_clock_at_1970_a_power_cut_and_a_full_disk_on_devices(bundled, real_fleet, program):
    task, options = bundled(rounds=12, extra=EVERYONE)
    fleet = real_fleet(task).start_broker()
    clock = ("env", "TZ=UTC", "DONT_FAKE_MONOTONIC=1", program("faketime"), "1970-01-01 00:00:30")
    fleet.start_device(
        "d0", before=clock, setup="import time; print('year', time.gmtime().tm_year, flush=True)"
    )
    cut = fleet.start_device("d1", setup=POWER_CUT.format("model", 4))
    fleet.start_device("d2", setup=FULL_DISK.format(4000))
    fleet.start_device("d3")
    coordinator = fleet.serve(*options)
    assert cut.process.wait(60) == -9
    assert LocalModel(fleet.state("d1")).round == 2  # the last whole one
    fleet.start_device("d1")
    coordinator.succeeds()
    assert fleet.summary()["updates"] == 48 and "year 1970" in fleet.devices["d0"].output
    assert "Going on from memory" in fleet.devices["d2"].output and not list(
        fleet.state("d1").glob(".*.partial")
    )


def test_a_full_disk_stops_the_coordinator_with_its_rounds_kept(bundled, real_fleet, tmp_path):
    task, options = bundled(rounds=12, extra=EVERYONE)
    fleet = real_fleet(task).start_broker().start_devices()
    fleet.serve(*options, setup=POWER_CUT.format("checkpoint", 5)).process.wait(60)
    full = fleet.serve(*options, setup=FULL_DISK.format(20_000))
    assert full.process.wait(60) == 1 and "checkpoint: File too large" in full.output
    assert "Traceback" not in full.output
    fleet.serve(*options).succeeds()
    assert fleet.summary()["model_hash"] == simulate(task, tmp_path / "calm").model_hash


def test_both_ends_name_both_protocol_versions(bundled, real_fleet):
    task, options = bundled(extra="wait_for_devices = 3\n")
    fleet = real_fleet(task).start_broker()
    newer = "import fedling.protocol.frames as f; f.VERSION = 2; f.GONE = bytes([2, 3])"
    for name in fleet.names:
        fleet.start_device(name, setup=newer if name == "d0" else None)
    coordinator = fleet.serve(*options, "--stay")
    coordinator.says("Staying")
    fleet.devices["d0"].says("version 1, and this node speaks version 2")
    coordinator.says("version 2, and this node speaks version 1")
    assert fleet.summary()["updates"] == 18


def test_workers_give_the_same_model_though_one_is_killed_and_one_hangs(bundled, real_fleet, tmp_path, start):
    task, options = bundled(devices=6, rounds=60, extra=EVERYONE)
    fleet = real_fleet(task).start_broker()
    spy = "import fedling.coordinator.replies as t; take = t.ReplyAccumulator.take\n"
    spy += "t.ReplyAccumulator.take = lambda *arguments: print('took one', flush=True) or take(*arguments)"
    workers = [
        start("worker", "--identity", file, setup=spy)
        for file in fleet.fleet.enroll(fleet.fleet.numbered("@worker-", 3))
    ]
    fleet.broker.says("Reloaded")
    coordinator = fleet.start_devices().serve(*options, setup=spy)
    for worker, ending in zip(workers, (signal.SIGKILL, signal.SIGSTOP), strict=False):
        worker.says("took one")
        fleet.reaches(max(fleet.history()) + 5)
        worker.process.send_signal(ending)
    coordinator.succeeds()
    assert fleet.summary()["model_hash"] == simulate(task, tmp_path / "calm").model_hash
    assert "Going on without @worker-2" in coordinator.output
    # Beside the first round, the final delivery and the scores, it added up only what two lost shards held.
    assert coordinator.output.count("took one") <= 3 * 6 + 2 + 3


def test_a_bundle_is_served_without_tensorflow_rolled_back_and_finished(bundled, real_fleet, tmp_path):
    task, options = bundled(rounds=10, extra="wait_for_devices = 3\n")
    fleet = real_fleet(task).start_broker()
    for name in fleet.names[:3]:
        fleet.start_device(name)
    without = "import sys; sys.modules.update(tensorflow=None, keras=None, amqtt=None)"
    coordinator = fleet.serve(*options, "--stay", setup=without)
    coordinator.says("Staying")
    assert (fleet.run / "model.tflite").exists() and not (fleet.run / "model.keras").exists()
    fleet.start_device("d3")
    late = LocalModel(fleet.state("d3"))
    wait_for(lambda: late.ready and late.round == 10)
    assert "Another coordinator" in fedling("rollback", fleet.run, 4).stderr
    coordinator.kill()

    assert "back at round 4" in fedling("rollback", fleet.run, 4).stdout
    task.write_text(task.read_text().replace("rounds = 10", "rounds = 4").replace("= 3", "= 4"))
    fleet.serve(*options, setup=without).succeeds()
    assert late.round == 4 and fleet.summary()["rounds"] == 4
    assert fedling("finish", task, fleet.run).stderr == ""

    import keras

    x = np.load(task.parent / "test.npz")["x"]
    expected = keras.models.load_model(fleet.run / "model.keras").predict(x, verbose=0)
    np.testing.assert_allclose(late.predict(x)[0], expected, atol=1e-5)
