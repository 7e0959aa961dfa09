"""Published codecs to compare with, built from Fedling's own parts wherever those are no worse.

Nothing that a device or a coordinator runs imports this package, so they do not know these codecs.
"""

from .elias_gamma import EliasGamma
from .low_precision import EightBit, Float16
from .qsgd import Qsgd
from .top_k import SparseTernary, TopK
