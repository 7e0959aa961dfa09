import msgspec
import pytest

from fedling.edge_client.hardware import describe_hardware
from fedling.experiment import load_task
from fedling.experiment.live import RoundProgress, read_devices
from fedling.experiment.monitoring import RunView
from fedling.firmware_sim import simulate
from fedling.protocol import Traffic
from fedling.protocol.node import Paused, Received
from support.fleets import Fleet, write_task


def watched(task, route=None):
    fleet = Fleet(task, route)
    return fleet, fleet.coordinator.status


def test_each_devices_bytes_are_those_that_crossed_its_topics(task):
    fleet, watch = watched(task)
    crossed, publish = {name: Traffic() for name in fleet.devices}, fleet.network.publish

    def tap(sender, message):
        _, direction, name = (message.topic + "/").split("/")[:3]
        if direction in ("u", "d"):
            count = crossed[name].count_up if direction == "u" else crossed[name].count_down
            count(message.topic, len(message.payload))
        publish(sender, message)

    fleet.network.publish = tap
    fleet.network.tell(fleet.coordinator, Received("fedling/u/stranger", b"noise"))
    fleet.run()
    assert {row.name: Traffic(row.up_bytes, row.down_bytes) for row in watch.devices()} == crossed
    assert {(row.hardware, row.last_round) for row in watch.devices()} == {(describe_hardware(), 6)}


def test_states_and_progress_are_those_of_the_moment(task):
    fleet, watch = watched(task)

    def states():
        return {row.name: row.state for row in watch.devices()}

    def until(condition):
        fleet.network.run(condition, fleet.network.now_s + 1000)
        assert condition(), (states(), watch.live())

    until(lambda: watch.live().progress.accepted == 1)
    assert msgspec.structs.astuple(watch.live().progress) == (1, "training", 4, 1, 0)
    assert sorted(states().values()) == ["online", "working", "working", "working"]
    for name in ("d0", "d1"):
        fleet.network.tell(fleet.devices[name], Paused("it is hot"))
    fleet.network.kill(fleet.devices["d2"])
    until(lambda: watch.live().progress.doing == "waiting for devices" and watch.live().online == 1)
    assert states() == {"d0": "paused", "d1": "paused", "d2": "offline", "d3": "online"}


def test_a_simulation_leaves_what_it_saw_and_a_resumed_one_counts_on(task, tmp_path):
    run, seen = tmp_path / "run", []
    simulate(task, run, on_round=lambda _: seen.append(RunView(run).status().state), cores=1)
    first = {row.name: row.up_bytes for row in read_devices(run)}
    summary = simulate(load_task(task, training={"rounds": 7}), run, cores=1)
    assert seen == ["running"] * 6 and RunView(run).status().summary == summary
    rows = read_devices(run)
    assert len(rows) == 4 and all(row.up_bytes > first[row.name] > 0 for row in rows)
    assert 0.8 * summary.bytes.up < sum(row.up_bytes for row in rows) <= summary.bytes.up


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["central", "local"])
def test_a_private_run_shows_its_budget_and_names_no_device(tmp_path, noise):
    task = write_task(tmp_path / "task", rounds=2, extra=f'[privacy]\nepsilon = 4.0\nnoise = "{noise}"\n')
    for file in (task.parent / "train").iterdir():
        file.rename(file.with_name(f"secret-name-{file.name}"))
    simulate(task, run := tmp_path / "run", cores=1)
    assert not any("secret-name" in (run / name).read_text() for name in ("report.html", "devices.json"))
    status = (view := RunView(run)).status()
    assert status.private and status.privacy.epsilon == view.curves()["privacy/epsilon"].value[-1] > 0
    assert (status.updates is None) == (noise == "central") == ("updates/accepted" not in view.curves())


def test_the_size_of_a_secret_sample_is_not_shown_live(task):
    fleet, watch = watched(load_task(task, privacy={"epsilon": 4.0}))
    fleet.network.run(lambda: watch.live().progress.doing == "training", 1000)
    live = watch.live()
    assert (live.progress, live.bytes, watch.devices()) == (RoundProgress(1, "training"), None, [])
