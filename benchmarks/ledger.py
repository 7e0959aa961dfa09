"""What the ledger costs a central run, as docs/ledger.md reports it.

python benchmarks/ledger.py TASK [--seeds 3]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

from fedling.coordinator import Training
from fedling.experiment import Prepared, RunFolder, load_task, prepare
from fedling.experiment.ledger_check import verify_ledger
from fedling.firmware_sim.virtual_fleet import in_memory_coordinator, run_in_memory, virtual_devices
from fedling.firmware_sim.virtual_network import IN_MEMORY
from fedling.ledger.entries import Head
from fedling.ledger.writer import LedgerWriter
from fedling.models.data import device_sources


def run(prepared: Prepared, folder: RunFolder | None) -> tuple[Training, int, float]:
    """Returns the MQTT bytes too, and the CPU time of the ledger. Without a folder there is none."""
    task, spent_s = prepared.task, []
    training = Training(prepared, task.process(), folder, {})
    sources = device_sources(task.data, task.training.seed)
    enter = LedgerWriter.enter

    def timed(*arguments: Any) -> Head:
        began_s = time.thread_time()
        head = enter(*arguments)
        spent_s.append(time.thread_time() - began_s)
        return head

    coordinator = in_memory_coordinator(training, len(sources))
    with mock.patch.object(LedgerWriter, "enter", timed):
        run_in_memory(coordinator, virtual_devices(task, sources, IN_MEMORY))
    return training, coordinator.cost.bytes.total, sum(spent_s)


def measure(prepared: Prepared, out: Path) -> dict[str, float]:
    training, with_bytes, ledger_s = run(prepared, RunFolder(out))
    without_bytes, updates, began_s = run(prepared, None)[1], training.checkpoint.updates, time.process_time()
    assert verify_ledger(out).valid
    measured = {
        "CPU ms to verify an update": 1000 * (time.process_time() - began_s) / updates,
        "CPU ms to record a round": 1000 * ledger_s / training.checkpoint.round,
        "MQTT bytes an update": (with_bytes - without_bytes) / updates,
        "% of MQTT bytes": 100 * (with_bytes / without_bytes - 1),
        "bytes on disk an update": (out / "ledger.jsonl").stat().st_size / updates,
    }
    return measured | dict(zip(("damaged ledgers", "of them found"), damage(out), strict=True))


def damage(out: Path) -> tuple[int, int]:
    """For each entry: a bit of it changed, it removed, it swapped with the next, and the tail cut there."""
    head, lines = verify_ledger(out).head, (out / "ledger.jsonl").read_bytes().splitlines(keepends=True)
    (out / "checkpoint").unlink()  # as a coordinator that covers its tracks would
    found = []
    for number, line in enumerate(lines):
        before, after, place = lines[:number], lines[number + 1 :], 7919 * number % len(line)
        changed = line[:place] + bytes([line[place] ^ 1]) + line[place + 1 :]
        swapped = [[*before, after[0], line, *after[1:]]] if after else []
        for damaged in ([*before, changed, *after], before + after, before, *swapped):
            (out / "ledger.jsonl").write_bytes(b"".join(damaged))
            found.append(not verify_ledger(out, [head]).valid)
    return len(found), sum(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options, results = parser.parse_args(), []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as out:
            task = load_task(options.task, training={"seed": seed, "rounds": 20, "evaluate_every": 20})
            results.append(measure(prepare(task), Path(out)))
    for key in results[0]:
        print(f"{key}: {statistics.mean(result[key] for result in results):.4g}")


if __name__ == "__main__":
    main()
