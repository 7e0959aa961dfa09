import numpy as np
import pytest

from fedling.models.examples import Examples
from fedling.models.keras_export import ModelSource, export_source


@pytest.fixture(scope="session")
def small_source():
    return ModelSource("mlp", size=0.1, input_shapes=((6,),), outputs=3)


@pytest.fixture(scope="session")
def small_export(small_source):
    return export_source(small_source, 8)


@pytest.fixture(scope="session")
def small_rows():
    x = np.random.default_rng(0).standard_normal((45, 6), np.float32)
    return Examples((x,), (x[:, :3].argmax(1).astype(np.int32),))
