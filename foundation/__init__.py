"""What every layer needs: the error types, typed bytes and crash-safe files."""

from .atomic_file import write_atomically
from .child_process import end_with_parent
from .errors import FedlingError, Refusal, did_you_mean
from .folder_lock import locked
from .packing import StoredFormat, digest, unpack
from .units import byte_size, duration

__all__ = [
    "FedlingError",
    "Refusal",
    "StoredFormat",
    "byte_size",
    "did_you_mean",
    "digest",
    "duration",
    "end_with_parent",
    "locked",
    "unpack",
    "write_atomically",
]
