"""What every layer needs: the error types, typed bytes and crash-safe files."""

from .atomic_file import write_atomically
from .errors import FedlingError, Refusal, did_you_mean
from .folder_lock import locked
from .packing import StoredFormat, digest, unpack

__all__ = [
    "FedlingError",
    "Refusal",
    "StoredFormat",
    "did_you_mean",
    "digest",
    "locked",
    "unpack",
    "write_atomically",
]
