"""The real agent as aarch64 under qemu, installed from the offline wheel folder, against an x86 coordinator.

Its Pythons are Debian's for arm64, from the releases that Raspberry Pi OS is built on.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from fedling.coordinator import serve
from fedling.edge_client.state_folder import StateFolder
from fedling.experiment import load_task
from fedling.firmware_sim import simulate

pytestmark = pytest.mark.slow

# LiteRT crashes unless this describes an ARM core.
CORTEX_A72 = """\
processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm") / "wheels"
    subprocess.run(
        [Path(__file__).parent.parent / "deploy/make_wheels", sys.executable, folder, "aarch64"], check=True
    )
    return folder


def arm_python(program, root, release, version, wheels):
    extract = ("--mode=chrootless", "--variant=extract", "--arch=arm64", "--include=python3,libstdc++6")
    subprocess.run([program("mmdebstrap"), *extract, release, root], check=True, capture_output=True)
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(CORTEX_A72)
    if not (root / "lib").exists():
        (root / "lib").symlink_to("usr/lib")
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in range(17, 37)]
    platforms.append("--platform=manylinux2014_aarch64")
    offline = (
        "--no-index",
        "--find-links",
        wheels,
        "--only-binary=:all:",
        "--python-version",
        version,
        "--no-compile",
    )
    subprocess.run(
        [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            *offline,
            *platforms,
            "--target",
            root / "site",
            "fedling",
        ],
        check=True,
    )
    before = (
        "env",
        f"PYTHONPATH={root / 'site'}",
        program("qemu-aarch64-static"),
        "-cpu",
        "cortex-a72",
        "-L",
        root,
    )
    return {"before": before, "python": root / f"usr/bin/python{version}"}


def test_arm_devices_hold_the_coordinators_very_model(task, tmp_path, real_fleet, program, wheels):
    fleet = real_fleet(task).start_broker()
    tell = "import platform; print(platform.machine(), platform.python_version(), flush=True)"
    for name, release, version in (("d0", "bookworm", "3.11"), ("d1", "trixie", "3.13")):
        how = arm_python(program, tmp_path / release, release, version, wheels)
        fleet.start_device(name, setup=tell, **how).says(f"aarch64 {version}")
    for name in ("d2", "d3"):
        fleet.start_device(name)

    # A fleet that comes often gets low-rank terms in its model. One that comes rarely rotates its updates.
    for cohort, rounds in ((4, 12), (1, 16)):
        training = {"devices_per_round": cohort, "wait_for_devices": 4, "quorum": 1, "rounds": rounds}
        loaded = load_task(task, training=training)
        summary = serve(loaded, tmp_path / f"run-{cohort}", fleet=fleet.folder)
        assert (summary.refused, summary.devices) == (0, 4)
        for name in ("d0", "d1"):
            assert StateFolder(fleet.state(name)).load_model().model.digest.hex() == summary.model_hash
            assert "hash" not in fleet.devices[name].output  # no patch ever missed it
        on_x86 = simulate(loaded, tmp_path / f"x86-{cohort}")
        assert summary.metrics["accuracy"] == pytest.approx(on_x86.metrics["accuracy"], abs=0.04)
