import subprocess
import sys

import psutil
import pytest

from fedling.firmware_sim.benchmarks.metering import TreeMeter
from fedling.firmware_sim.benchmarks.processes import ProcessGroup
from fedling.firmware_sim.benchmarks.round_cost import round_costs, start_up
from fedling.firmware_sim.benchmarks.scale import load_test
from fedling.foundation import FedlingError
from support.processes import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_fedling_is_measured_without_flower():
    (cost,) = round_costs(None, rounds=2)
    assert cost.system == "Fedling"
    assert cost.device_cpu_s > 0 and cost.round_s > 0
    assert cost.peak_bytes > 600 * 784 * 4  # a device holds its rows


def test_start_up_is_measured():
    times = start_up(repeats=1)
    assert times.help_s > 0 and times.connected_s > 0


def test_the_smallest_load_is_measured_once_for_cohorts_that_are_equal(program):
    program("mosquitto")
    (measured,) = load_test(10, (1, 1), rounds=1)
    assert (measured.connected, [one.updates for one in measured.rounds]) == (10, [1])


def test_a_python_without_flower_is_refused(tmp_path):
    with pytest.raises(FedlingError, match="pip install flwr"):
        round_costs(tmp_path / "python")


def test_the_cpu_of_an_exited_child_counts(tmp_path):
    burn = "import time\nwhile time.process_time() < 0.3: pass"
    with ProcessGroup(tmp_path) as group:
        script = '"$0" -c "$1"; echo done; sleep 60'
        child = group.start("parent", ["sh", "-c", script, sys.executable, burn])
        group.wait_for(lambda: "done" in child.output, "the child's end")
        assert TreeMeter(child.process.pid).cpu_s() >= 0.28  # /proc rounds both of its counts down


def test_a_failure_is_reported_and_its_orphans_are_ended(tmp_path):
    with (
        pytest.raises(FedlingError, match=r"broken ended with status 3.*oops"),
        ProcessGroup(tmp_path) as group,
    ):
        group.start("broken", ["sh", "-c", "sleep 600 & echo $! > orphan; echo oops; exit 3"])
        group.wait_for(lambda: False, "anything")
    wait_for(lambda: has_ended(int((tmp_path / "orphan").read_text())), "the orphan's end", timeout_s=20)


def test_processes_end_when_the_benchmark_is_killed(tmp_path):
    script = f"""
import os, pathlib
from {ProcessGroup.__module__} import ProcessGroup
with ProcessGroup(pathlib.Path({str(tmp_path)!r})) as group:
    print(group.start("sleeper", ["sleep", "600"]).process.pid, flush=True)
    os.kill(os.getpid(), 9)
"""
    pid = int(subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60).stdout)
    wait_for(lambda: has_ended(pid), "the sleeper's end", timeout_s=20)
