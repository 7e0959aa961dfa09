"""The device: it trains on its own data with the TFLite interpreter, and never imports TensorFlow."""

from .agent import run_device
from .device import Device
from .local_work import LocalWork, Shelf

__all__ = ["Device", "LocalWork", "Shelf", "run_device"]
