"""The stock TFLite interpreter, from whichever package is installed."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..foundation import FedlingError


@functools.cache
def _interpreter_class() -> Any:
    for package in ("ai_edge_litert", "tflite_runtime"):
        try:
            return importlib.import_module(f"{package}.interpreter").Interpreter
        except ModuleNotFoundError:
            continue
    raise FedlingError("No TFLite interpreter is installed. Run: pip install ai-edge-litert")


@contextmanager
def muted_stderr() -> Iterator[None]:
    """Native libraries write their notices straight to the descriptor, past Python's logging."""
    try:
        saved = os.dup(2)
    except OSError:  # a daemon may have no stderr
        yield
        return
    try:
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


_announced = False


def open_interpreter(model: bytes) -> Any:
    """A one-thread interpreter, ready to run. Raises ValueError or RuntimeError on a bad file."""
    global _announced
    interpreter = _interpreter_class()(model_content=model, num_threads=1)
    if _announced:
        interpreter.allocate_tensors()
    else:  # XNNPACK announces itself once in a process
        _announced = True
        with muted_stderr():
            interpreter.allocate_tensors()
    return interpreter
