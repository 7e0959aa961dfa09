"""Masking, secret sharing, noise, accounting and encrypted sums. A device imports only what a round needs."""

from .modular_vector import ModularVector, VectorShape
