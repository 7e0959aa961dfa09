"""The methods that the bandwidth benchmark compares, and the settings that it may try for each."""

from collections.abc import Callable
from dataclasses import dataclass

from ...quantization import PRESETS, Compression, ModelPublisher, UpdateCodec
from ...quantization.baselines import EightBit, EliasGamma, Float16, Qsgd, SparseTernary, TopK
from ...quantization.baselines.codec_publisher import CodecPublisher

OURS, REFERENCE = "Fedling", "float32"


@dataclass(frozen=True)
class Method:
    """A way to compress a run in the bandwidth benchmark, and the range of its one tuned setting."""

    # Without one, the task's own [compression] holds. With one, it gets the setting.
    build: Callable[[float], Compression] | None
    setting_name: str = ""
    first_setting: float = 0
    factor: float = 0  # between neighbouring settings; 0 where there is nothing to tune
    limits: tuple[float, float] = (0, 0)


def _up(codec: UpdateCodec) -> Compression:
    return Compression(lambda _layout, _info: codec, ModelPublisher())


def _both(codec: UpdateCodec) -> Compression:
    return Compression(lambda _layout, _info: codec, CodecPublisher(codec))


METHODS = {
    OURS: Method(None),
    REFERENCE: Method(lambda _: PRESETS["none"]),
    "float16": Method(lambda _: _both(Float16())),
    "TFF 8-bit": Method(lambda _: _both(EightBit())),
    "QSGD": Method(lambda levels: _up(Qsgd(int(levels))), "levels", 64, 4, (1, 4096)),
    "top-k": Method(lambda one_in: _up(TopK(int(one_in))), "one in", 16, 4, (1, 4096)),
    "sparse ternary": Method(lambda one_in: _both(SparseTernary(int(one_in))), "one in", 27, 3, (3, 6561)),
    "Elias gamma": Method(lambda step: _up(EliasGamma(step)), "step", 2**-9, 4, (2**-25, 2**7)),
}
