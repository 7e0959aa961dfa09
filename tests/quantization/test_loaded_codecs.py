"""The benchmark's baseline codecs stay out of what real devices and coordinators load."""

from support.fleets import write_task

WITHOUT_BASELINES = "import sys; sys.modules['fedling.quantization.baselines'] = None"
ORDERING_QSGD = """
from fedling.quantization import PRESETS, Compression, ModelPublisher
from fedling.quantization.baselines import Qsgd
PRESETS["none"] = Compression(lambda *_: Qsgd(8), ModelPublisher())
"""


def start_run(start, task, url, coordinator_setup, device_setup=None):
    device = start(
        *("device", "--data", task.parent / "train/d0.npz", "--state", task.parent / "state"),
        *("--broker", url, "--name", "d0", "--require", "nothing", "--once"),
        setup=device_setup,
    )
    return start(
        "serve", task, "--out", task.parent / "run", "--broker", url, setup=coordinator_setup
    ), device


def test_a_real_run_needs_no_baseline_codec(tmp_path, mosquitto, start):
    task = write_task(tmp_path / "task", devices=1, rounds=2)
    coordinator, device = start_run(start, task, mosquitto.url, WITHOUT_BASELINES, WITHOUT_BASELINES)
    coordinator.succeeds()
    device.succeeds()
    assert "2 updates from 1 devices" in coordinator.output


def test_a_device_declines_a_codec_that_it_has_not_loaded(tmp_path, mosquitto, start):
    task = write_task(tmp_path / "task", devices=1, rounds=2, extra='[compression]\npreset = "none"\n')
    for command in start_run(start, task, mosquitto.url, ORDERING_QSGD):
        command.says("it has not loaded update codec 5")
