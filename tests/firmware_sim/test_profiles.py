import random

import pytest

from fedling.experiment import RunFolder, load_task, prepare
from fedling.firmware_sim import run_locally, simulate
from fedling.firmware_sim.devices.availability import AvailabilityModel
from fedling.firmware_sim.devices.profiles import PROFILES, Profile, multiply_adds
from fedling.foundation import FedlingError
from support.fleets import write_task
from support.processes import fedling


def test_the_work_of_a_step_is_about_three_products_for_each_weight(task):
    bundle = prepare(task).export.bundle
    assert multiply_adds(bundle, "train") == pytest.approx(3 * bundle.size, rel=0.15)
    assert multiply_adds(bundle, "predict") == pytest.approx(bundle.size, rel=0.15)


def test_a_link_costs_time_by_its_rate_and_delay_and_changes_nothing_else(task, tmp_path):
    plain = {"compression": {"preset": "none"}, "training": {"quorum": 1, "deliver_every": 0}}
    ideal = simulate(load_task(task, **plain), tmp_path / "ideal")
    slow = simulate(load_task(task, simulation={"links": "nb-iot"}, **plain), tmp_path / "slow")
    on_the_wire_s = 6 * 8 * 4 * ideal.parameters * (1 / 20e3 + 1 / 25e3)
    assert slow.model_hash == ideal.model_hash and on_the_wire_s < slow.elapsed_s < 2 * on_the_wire_s
    assert slow.bytes.total < 1.05 * ideal.bytes.total  # nothing was sent twice for want of patience


def test_slower_hardware_takes_longer_in_proportion(task, tmp_path):
    zero, five = (
        simulate(
            load_task(task, simulation={"hardware": name}, training={"local_epochs": 100}), tmp_path / name
        ).elapsed_s
        for name in ("pi-zero-2", "pi-5")
    )
    assert zero / five == pytest.approx(16, rel=0.05)


def test_a_phone_trains_at_night_and_while_its_battery_is_full():
    availability = AvailabilityModel(PROFILES["phone-low"], 86_400, random.Random(0))
    minutes = range(0, 86_400, 60)
    assert sum(map(availability.is_online, minutes)) / 60 == pytest.approx(16, abs=0.02)
    able = [at_s for at_s in minutes if availability.is_online(at_s) and not availability.pause_reason(at_s)]
    assert len(able) / 60 == pytest.approx(7 + 0.2 * 12 / 0.5, abs=0.02)
    last = next(at_s for at_s in able if availability.pause_reason(at_s + 60)) - 3600
    availability.train(last, 3600)
    assert availability.pause_reason(last)


def test_a_rough_mixed_fleet_still_learns(tmp_path):
    simulation = 'hardware = ["pi-zero-2", "phone-low", "phone-high"]\nlinks = ["lte-m", "Wi-Fi"]\n'
    task = write_task(
        tmp_path, 12, 60, f"[simulation]\n{simulation}crashes = 0.1\nlost_messages = 0.1\nday_s = 600\n"
    )
    result = fedling("simulate", task, "--out", tmp_path / "run")
    assert "On the modelled hardware and links, the rounds took" in result.stdout, result.stderr
    history = RunFolder(tmp_path / "run").history()
    assert history[-1].metrics["accuracy"] > 0.85 and any(record.refused for record in history)
    assert min(record.invited for record in history) < 12 and "modelled" in result.stdout


def test_too_little_memory_and_unknown_profiles_are_named(task, tmp_path, monkeypatch):
    monkeypatch.setitem(PROFILES, "tiny", Profile(1e9, 70e6))
    for hardware, cause in (("tiny", "modelled memory is too small"), ("pi4", "Did you mean 'pi-4'")):
        with pytest.raises(FedlingError, match=cause):
            simulate(load_task(task, simulation={"hardware": hardware}), tmp_path / hardware)


def test_profiles_hold_in_real_time_against_a_broker(task, tmp_path, mosquitto):
    loaded = load_task(task, simulation={"hardware": "pi-4", "links": "3G"}, training={"quorum": 1})
    real, virtual = (
        run_locally(loaded, tmp_path / "a", broker=mosquitto.url),
        simulate(loaded, tmp_path / "b"),
    )
    assert real.model_hash == virtual.model_hash and real.elapsed_s > 0.9 * virtual.elapsed_s > 0.8
