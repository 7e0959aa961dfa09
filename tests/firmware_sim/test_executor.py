"""However a simulation's work is spread out, its result is the same."""

import contextlib
import subprocess
import sys

import pytest

from fedling.experiment import load_task
from fedling.firmware_sim import simulate
from fedling.firmware_sim.benchmarks import compare
from fedling.foundation import FedlingError
from support.fleets import write_task
from support.processes import free_port


@pytest.fixture
def scheduler(tmp_path):
    """A real scheduler and two workers."""
    port, python = free_port(), (sys.executable, "-m")
    address, local = (
        f"tcp://127.0.0.1:{port}",
        ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
    )
    worker = [*python, "distributed.cli.dask_worker", address, *local, "--no-nanny", "--nthreads", "1"]
    with contextlib.ExitStack() as stack:
        for command in (
            [*python, "distributed.cli.dask_scheduler", *local, "--port", str(port)],
            worker,
            worker,
        ):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
        from distributed import Client

        client = stack.enter_context(Client(address, timeout=60, set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        yield client


def test_cores_change_nothing(tmp_path):
    task = write_task(tmp_path / "task", devices=70, rounds=2, extra="local_steps = 1\n")
    one, four = (simulate(task, tmp_path / str(cores), cores=cores) for cores in (1, 4))
    direct = simulate(load_task(task, simulation={"wire": False}), tmp_path / "direct", cores=4)
    assert (one.model_hash, one.bytes) == (
        four.model_hash,
        four.bytes,
    ) and direct.model_hash == one.model_hash
    assert 0.6 * one.bytes.total < direct.bytes.total < one.bytes.total


@pytest.mark.slow
def test_a_dask_cluster_changes_nothing(task, tmp_path, scheduler):
    address, here = scheduler.scheduler.address, simulate(task, tmp_path / "here")
    for wire in (True, False):
        there = simulate(load_task(task, simulation={"wire": wire}), tmp_path / str(wire), scheduler=address)
        assert (there.model_hash, there.metrics) == (here.model_hash, here.metrics)
    assert all(
        count > 0 for count in scheduler.run(lambda dask_worker: dask_worker.state.executed_count).values()
    )
    options = {"methods": ["Fedling", "top-k"], "seeds": 1, "rounds": 6}
    assert compare(task, tmp_path / "a", scheduler=address, **options) == compare(
        task, tmp_path / "b", **options
    )


def test_an_absent_scheduler_is_named(task, tmp_path, monkeypatch):
    monkeypatch.setattr("fedling.firmware_sim.executor.CONNECTING_S", 0.3)
    with pytest.raises(FedlingError, match="Cannot reach a Dask scheduler"):
        simulate(task, tmp_path / "run", scheduler=f"tcp://127.0.0.1:{free_port()}")
