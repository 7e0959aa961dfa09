"""Updates up and models down, as few and small integers."""

from . import steps
from .dropout import SubModel, cut
from .grid import ModelBasis
from .importance import IMPORTANCE
from .layout import Delta, Layout, l2_norm
from .model_publisher import ModelPublisher, RoundInfo, ServerStep
from .origin import decode_origin
from .patch_history import Patch, PatchHistory
from .presets import PRESETS, Compression, auto
from .published_model import Model, apply_patch
from .update_codec import Float32Codec, RawUpdate, UpdateCodec, floats
