"""The device: it trains on its own data with the TFLite interpreter, and never imports TensorFlow."""

from .agent import run_device
from .application import LocalModel
from .device import Device
from .local_work import LocalWork, Shelf
from .policy import Policy

__all__ = ["Device", "LocalModel", "LocalWork", "Policy", "Shelf", "run_device"]
