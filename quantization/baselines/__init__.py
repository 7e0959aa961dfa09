"""Published codecs to compare with, built from Fedling's own parts wherever those are no worse.

A device or a coordinator never imports this package. Parties use two of these codecs for their activations.
"""

from .elias_gamma import EliasGamma
from .low_precision import EightBit, Float16
from .qsgd import Qsgd
from .top_k import SparseTernary, TopK
