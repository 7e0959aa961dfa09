"""What every layer needs: the error types and crash-safe files."""

from .atomic_file import write_atomically
from .errors import FedlingError, Refusal, did_you_mean

__all__ = ["FedlingError", "Refusal", "did_you_mean", "write_atomically"]
