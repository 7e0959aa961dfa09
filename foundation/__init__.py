"""What every layer needs: the error types, typed bytes and crash-safe files."""

from .atomic_file import write_atomically
from .child_process import end_with_parent
from .errors import FedlingError, Refusal, check_version, did_you_mean
from .folder_lock import locked
from .json_file import read_json, write_json
from .packing import StoredFormat, decoder_of, digest, pack, unpack, unpack_arrays
from .paths import PathLike
from .units import byte_size, duration
