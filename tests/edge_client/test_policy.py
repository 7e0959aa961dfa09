import os

import psutil
import pytest

from fedling.edge_client import LocalWork, Policy
from fedling.foundation import FedlingError
from fedling.protocol.node import Paused
from support.fleets import Fleet


def write(root, path, **files):
    (root / path).mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (root / path / name).write_text(f"{text}\n")


def test_charging_and_cool_are_required_by_default(tmp_path):
    policy = Policy(root=tmp_path)
    write(tmp_path, "sys/class/power_supply/mouse", type="Battery", status="Discharging", scope="Device")
    assert policy() is None
    for status, reason in (("Discharging", "it is on battery"), ("Full", None)):
        write(tmp_path, "sys/class/power_supply/BAT0", type="Battery", status=status)
        assert policy() == reason
    for celsius, hot in ((74, False), (76, True), (72, True), (69, False), (74, False)):
        write(tmp_path, "sys/class/thermal/thermal_zone0", temp=1000 * celsius)
        assert (policy() == "it is too hot") == hot


def test_idle_means_that_other_programs_leave_the_processor_alone(tmp_path):
    policy, reasons = Policy(["idle"], root=tmp_path), []
    for user, idle in ((0, 0), (100, 700), (700, 900)):
        write(tmp_path, "proc", stat=f"cpu  {user} 0 0 {idle} 0 0 0 0 0 0")
        reasons.append(policy())
    assert reasons == [None, None, "other programs are busy"]


def test_unmetered_is_what_network_manager_says(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FedlingError, match="nmcli is not installed"):
        Policy(["unmetered"])
    for answer, reason in (("no (guessed)", None), ("yes (guessed)", "its link is metered")):
        write(tmp_path, "", nmcli=f"#!/bin/sh\necho unknown; echo '{answer}'")
        (tmp_path / "nmcli").chmod(0o755)
        assert Policy(["unmetered"])() == reason


def test_a_pause_stops_training_between_batches_and_the_device_returns_unaided(task):
    fleet = Fleet(task, lambda _from, message, _to: [(0.01, message.payload)]).run(rounds=1)
    steps = []

    class Interrupted(LocalWork):
        def perform(self, work, client):
            if not steps:
                fleet.network.publish(device, *device.handle(Paused("it is on battery"), fleet.network.now_s))
            steps.append((result := super().perform(work, client)).sums[1])
            return result

    device = fleet.devices["d1"]
    fleet.work["d1"].__class__ = Interrupted
    records = fleet.run(rounds=4).records
    assert steps == [0] and records[1].refused == {"d1": "it paused, as it is on battery"}
    assert [record.invited for record in records] == [4, 4, 3, 3]
    fleet.network.tell(device, Paused(None))
    assert fleet.run().records[-1].updates == 4


def test_the_agent_follows_its_sensors_and_trains_at_low_priority(task, tmp_path, real_fleet):
    fleet = real_fleet(task).start_broker()
    write(tmp_path, "sys/class/thermal/thermal_zone0", temp=90_000)
    setup = f"import fedling.edge_client as e; e.Policy.__init__.__defaults__ = (), 0, {str(tmp_path)!r}"
    device = fleet.start_device("d0", "--require", "Cool", setup=setup)
    device.says("Paused, as it is too hot")
    write(tmp_path, "sys/class/thermal/thermal_zone0", temp=50_000)
    device.says("Ready to train again")
    own, threads = os.getpriority(os.PRIO_PROCESS, 0), psutil.Process(device.process.pid).threads()
    niceness = sorted(os.getpriority(os.PRIO_PROCESS, thread.id) for thread in threads)
    assert niceness[:-1] == [own] * (len(threads) - 1) and niceness[-1] == min(own + 10, 19)
