import gzip
import json
import runpy
from pathlib import Path

import numpy as np

from fedling.experiment import load_task
from fedling.models.data import device_sources, peek

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "make_tasks.py"


def test_files_in_the_public_formats_become_tasks(tmp_path):
    for name in ("motionsense", "shakespeare", "mnist_writers", "cmapss"):
        (tmp_path / name).mkdir()
    rows = np.arange(12)
    shared = {"y": rows % 2, "is_test": rows >= 9}
    np.savez(tmp_path / "motionsense/windows.npz", x=np.zeros((12, 128, 6)), subject=rows % 3, **shared)
    np.savez(
        tmp_path / "mnist_writers/mnist_writers.npz", x=np.zeros((12, 28, 28)), writer=rows % 3, **shared
    )
    speeches = [{"play": "p", "speaker": who, "text": f"{who} speaks"} for who in "abc" * 60 + "d"]
    (tmp_path / "shakespeare/plays.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, speeches)).encode())
    )
    engines = np.zeros((100 * 32, 26))
    engines[:, 0] = np.repeat(np.arange(1, 101), 32)
    for name, table in (("train", engines), ("test", engines), ("RUL", np.full(100, 124))):
        np.savetxt(tmp_path / f"cmapss/{name}_FD001.txt", table)

    runpy.run_path(str(SCRIPT))["main"](tmp_path, out := tmp_path / "out")
    devices = {folder.name: len(device_sources(load_task(folder).data, 0)) for folder in out.iterdir()}
    assert devices == {
        "motionsense": 3,
        "mnist_writers": 3,
        "shakespeare": 3,
        "cmapss": 100,
        "keyboard": 63,
        "activity": 10,
    }
    assert (out / "shakespeare/public.txt").read_text() == "d speaks"
    assert peek(load_task(out / "cmapss").data).input_shapes == ((30, 14),)
    assert (np.load(out / "cmapss/test.npz")["y"][:3] * 125).round().tolist() == [125, 125, 124]
