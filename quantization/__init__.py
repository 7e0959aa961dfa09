"""Updates up and models down, as few and small integers."""

from . import steps
from .codecs import AnyUplink
from .dropout import SubModel, cut
from .grid import Space
from .importance import IMPORTANCE
from .layout import Delta, Layout, length
from .model_publisher import Downlink, Pace, Progress
from .origin import decode_origin
from .patch_history import Patch, PatchHistory
from .presets import PRESETS, Compression, auto
from .published_model import Model, apply_patch
from .update_codec import Float32Uplink, Trained, Uplink, floats

__all__ = [
    "IMPORTANCE",
    "PRESETS",
    "AnyUplink",
    "Compression",
    "Delta",
    "Downlink",
    "Float32Uplink",
    "Layout",
    "Model",
    "Pace",
    "Patch",
    "PatchHistory",
    "Progress",
    "Space",
    "SubModel",
    "Trained",
    "Uplink",
    "apply_patch",
    "auto",
    "cut",
    "decode_origin",
    "floats",
    "length",
    "steps",
]
