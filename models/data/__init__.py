"""The user's data: .npz, .csv and .txt files, read alike on every device."""

from .errors import DataError
from .holdout import split_holdout
from .partition import Source, device_sources
from .reader import read_examples
from .scaling import Scaling, are_moments, feature_moments, moments_size, scaling_from
from .settings import DataSettings, Schema
from .source import DataSource
from .survey import peek, resolve_schema
