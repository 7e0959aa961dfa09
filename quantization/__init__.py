"""Updates up and models down, as few and small integers."""

from .downlink import Float32Downlink, Pace
from .layout import Delta, Layout
from .origin import decode_origin
from .patch_history import PatchHistory
from .presets import PRESETS, AnyUplink, Compression
from .published_model import Model, Space, apply_patch
from .uplink import Float32Uplink, Uplink, floats

__all__ = [
    "PRESETS",
    "AnyUplink",
    "Compression",
    "Delta",
    "Float32Downlink",
    "Float32Uplink",
    "Layout",
    "Model",
    "Pace",
    "PatchHistory",
    "Space",
    "Uplink",
    "apply_patch",
    "decode_origin",
    "floats",
]
