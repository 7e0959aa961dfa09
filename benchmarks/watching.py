"""What being watched costs a coordinator, and how quickly the dashboard handles a large fleet.

    python benchmarks/watching.py runs/watched [DEVICES]

It simulates a fleet with real messages, a tenth of the devices in each round. The model is small, so that
the coordinator has little else to do. What the timers themselves take is measured and taken off.
"""

import shutil
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from playwright.sync_api import sync_playwright

from fedling.coordinator import Coordinator
from fedling.coordinator.status import StatusCollector
from fedling.experiment.live import StatusWriter
from fedling.experiment.monitoring import dashboard
from fedling.firmware_sim import simulate

ROUNDS, ROWS = 5, 8
# Milliseconds until the table is laid out again, as the median of five.
TIMED = """step => Array.from({length: 5}, () => {
    const began = performance.now();
    document.querySelector(step.on).dispatchEvent(new Event(step.event, {bubbles: true}));
    document.body.offsetHeight;
    return performance.now() - began;
}).sort((a, b) => a - b)[2]"""
cpu_s: dict[str, list[float]] = defaultdict(list)


def meter(owner: type, name: str) -> None:
    method = getattr(owner, name)

    def timed(*arguments: Any) -> Any:
        began = time.thread_time()
        try:
            return method(*arguments)
        finally:
            cpu_s[name].append(time.thread_time() - began)

    setattr(owner, name, timed)


def timer_cost_s() -> float:
    class Idle:
        def nothing(self) -> None:
            pass

    meter(Idle, "nothing")
    for _ in range(20_000):
        Idle().nothing()
    return median(cpu_s["nothing"])


def write_task(folder: Path, devices: int) -> Path:
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROWS * devices, 12)).astype(np.float32)
    y = (x @ rng.standard_normal((12, 3))).argmax(axis=1)
    np.savez(folder / "train.npz", x=x, y=y, user=np.arange(len(x)) // ROWS)
    (folder / "task.toml").write_text(
        '[model]\nsource = "mlp"\nsize = 0.25\n[data]\ntrain = "train.npz"\nuser = "user"\n[training]\n'
        f"rounds = {ROUNDS}\ndevices_per_round = {devices // 10}\nlearning_rate = 0.5\ndeliver_every = 0\n"
    )
    return folder


def main(folder: Path, devices: int) -> None:
    for owner, names in (
        (Coordinator, ["handle", "_compute"]),
        (StatusCollector, ["received", "sent"]),
        (StatusWriter, ["beat", "list_devices"]),
    ):
        for name in names:
            meter(owner, name)
    task = write_task(folder, devices)
    simulate(task, folder / "run", cores=1)
    timer_s = timer_cost_s()
    total = {name: sum(times) - timer_s * len(times) for name, times in cpu_s.items()}
    total["handle"] -= 2 * timer_s * (len(cpu_s["received"]) + len(cpu_s["sent"]))
    counting_s, coordinator_s = total["received"] + total["sent"], total["handle"] + total["_compute"]
    print(f"Counting: {1e6 * counting_s / len(cpu_s['received']):.1f} µs for each message received,")
    print(f"  {counting_s / coordinator_s:.1%} of the coordinator's {coordinator_s:.1f} CPU-seconds.")
    print(f"Writing the live files: {total['beat'] / len(cpu_s['beat']):.2%} of a core.")
    print(f"Listing {devices:,} devices once: {1000 * cpu_s['list_devices'][-1]:.0f} ms.")
    print(f"report.html: {(folder / 'run/report.html').stat().st_size / 1e6:.1f} MB.")

    with dashboard([folder / "run"]) as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        ).new_page()
        loads_s = []
        for _ in range(3):
            began = time.monotonic()
            page.goto(url)
            page.wait_for_selector("#devices tbody tr")
            loads_s.append(time.monotonic() - began)
        print(f"The page is drawn in {median(loads_s):.1f} s.")
        page.fill("#devices input", "7")
        for title, on, event in (("Searching", "input", "input"), ("Sorting", "[name=name]", "click")):
            print(f"{title}: {page.evaluate(TIMED, {'on': f'#devices {on}', 'event': event}):.0f} ms.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 10_000)
