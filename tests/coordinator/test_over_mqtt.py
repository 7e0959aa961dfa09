"""Real brokers, real sockets and real processes."""

import json
import os
import signal

import paho.mqtt.publish
import psutil
import pytest

from fedling.coordinator import serve
from fedling.experiment import load_task
from fedling.firmware_sim import run_locally, simulate
from fedling.firmware_sim.benchmarks.proxy import CountingProxy
from fedling.foundation import FedlingError
from support.fleets import write_task
from support.processes import free_port, wait_for


def start_devices(start, task, url, *options, **how):
    return [
        start(
            "device",
            "--data",
            file,
            "--state",
            task.parent / f"state-{file.stem}",
            "--broker",
            url,
            "--name",
            file.stem,
            *options,
            **how,
        )
        for file in sorted((task.parent / "train").iterdir())
    ]


def test_serve_and_simulate_give_the_same_model(task, tmp_path, mosquitto, start):
    devices = start_devices(start, task, mosquitto.url, "--once")
    loaded = load_task(
        task, training={"devices_per_round": 3, "wait_for_devices": 4, "server_optimizer": "adam"}
    )
    served, simulated = serve(loaded, tmp_path / "a", broker=mosquitto.url), simulate(loaded, tmp_path / "b")
    assert (served.model_hash, served.metrics, served.updates) == (
        simulated.model_hash,
        simulated.metrics,
        18,
    )
    assert (tmp_path / "a/model.tflite").read_bytes() == (tmp_path / "b/model.tflite").read_bytes()
    for device in devices:
        device.succeeds()


@pytest.mark.parametrize("preset", ["auto", "none"])
def test_counted_and_simulated_bytes_are_a_proxys(task, tmp_path, mosquitto, preset):
    loaded = load_task(task, compression={"preset": preset}, training={"rounds": 10})
    with CountingProxy(mosquitto.port) as proxy:
        counted = run_locally(loaded, tmp_path / "a", broker=mosquitto.url, device_broker=proxy.url).bytes
    for traffic in (counted, simulate(loaded, tmp_path / "b").bytes):
        assert traffic.up == pytest.approx(proxy.traffic.up, rel=0.02)
        assert traffic.down == pytest.approx(proxy.traffic.down, rel=0.02)


@pytest.mark.slow
def test_a_run_outlives_its_coordinator_its_broker_a_device_and_garbage(tmp_path, mosquitto, start):
    task, run = write_task(tmp_path / "task", rounds=400, extra="deadline_s = 5"), tmp_path / "run"
    devices = start_devices(start, task, mosquitto.url)
    command = ("serve", task, "--out", run, "--broker", mosquitto.url)
    first = start(*command)
    first.says("round 16/")
    first.kill()
    second = start(*command)
    second.says("round ")
    second.process.send_signal(signal.SIGSTOP)
    twin = start(*command)
    twin.says("Another coordinator is using")
    mosquitto.restart("message_size_limit 40000")
    devices[0].kill()
    second.process.send_signal(signal.SIGCONT)
    second.says("Connected to")
    devices[1].says("Connected to")
    for topic in ("fedling/run", "fedling/u/d1", "fedling/d/d1", "fedling/u/stranger"):
        paho.mqtt.publish.single(
            topic, b"\x01\x00" + os.urandom(200), 1, hostname="127.0.0.1", port=mosquitto.port
        )
    second.succeeds()

    rounds = {
        (line := json.loads(text))["round"]: line for text in (run / "history.jsonl").read_text().splitlines()
    }
    summary = json.loads((run / "summary.json").read_text())
    assert list(rounds) == list(range(1, 401)) and summary["metrics"]["accuracy"] > 0.85
    assert summary["updates"] == sum(line["updates"] for line in rounds.values())
    assert "round 8/" not in second.output and "Refused a message from 'stranger'" in second.output
    assert all(device.process.poll() is None for device in devices[1:]) and "Refused" in devices[1].output


def test_devices_on_tflite_runtime_train_and_take_a_second_task(
    task, tmp_path, mosquitto, start, tflite_runtime_python
):
    start_devices(start, task, mosquitto.url, python=tflite_runtime_python)
    for out, size in (("a", 0.5), ("b", 1.0)):
        summary = serve(
            load_task(task, model={"size": size}, training={"rounds": 20}),
            tmp_path / out,
            broker=mosquitto.url,
        )
        assert summary.updates == 80 and summary.metrics["accuracy"] > 0.85


def test_a_broker_that_discards_messages_is_named(task, tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr("fedling.coordinator.announcer.ECHO_S", 0.5)
    (tmp_path / "acl").write_text("topic read fedling/#\n")
    mosquitto.restart(f"acl_file {tmp_path / 'acl'}")
    with pytest.raises(FedlingError, match="did not deliver"):
        serve(task, tmp_path / "run", broker=mosquitto.url)


def test_an_unreachable_broker_is_named_by_both_ends(task, tmp_path, start):
    url = f"mqtt://127.0.0.1:{free_port()}"
    for command in (
        start("serve", task, "--out", tmp_path / "run", "--broker", url),
        *start_devices(start, task, url)[:1],
    ):
        assert command.process.wait(120) == 1
        assert f"Cannot reach the broker at {url}" in command.output and "Traceback" not in command.output


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, start, ending):
    demo = start("demo", "activity", "--rounds", 400, "--out", tmp_path / "run")
    demo.says("round ")
    children = psutil.Process(demo.process.pid).children(recursive=True)
    assert sum("device" in child.cmdline() for child in children) == 2
    os.killpg(demo.process.pid, ending)
    assert demo.process.wait(60) == (130 if ending == signal.SIGINT else -9)

    def gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(lambda: all(map(gone, children)), "the devices to end", 30)
    assert "Traceback" not in demo.output
