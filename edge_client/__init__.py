"""The device: it trains on its own data with the TFLite interpreter, and never imports TensorFlow."""

from .agent import run_device
from .application import LocalModel
from .device import Device
from .local_work import LocalWork, ModelCache
from .policy import Policy

__all__ = ["Device", "LocalModel", "LocalWork", "ModelCache", "Policy", "run_device"]
