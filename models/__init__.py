"""Keras models as graphs that train on the TFLite interpreter, and the data that they train on."""

from .bundle import Bundle, Export
from .examples import Examples
from .inference import TfliteModel
from .keras_export import export_model as export
from .keyboard import Keyboard
from .trainer import Trainer

__all__ = ["Bundle", "Examples", "Export", "Keyboard", "TfliteModel", "Trainer", "export"]
