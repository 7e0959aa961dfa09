"""Every update codec that an order may name. Each has a tag of its own."""

from .baselines import EightBit, EliasGamma, Float16, Qsgd, SparseTernary, TopK
from .pruning import Carried, Sampled
from .update_codec import Float32Codec

AnyUpdateCodec = (
    Float32Codec | Sampled | Carried | Float16 | EightBit | Qsgd | TopK | SparseTernary | EliasGamma
)
