import numpy as np
import pytest

from fedling.models.data import Schema, split_holdout
from fedling.models.examples import Examples, concatenate


def rows(start, stop):
    x = np.arange(start, stop, dtype=np.float32)
    return Examples((x[:, None],), ((x // 1000).astype(np.int32),))


def windows(start, stop, stride):
    x = np.lib.stride_tricks.sliding_window_view(np.arange(start, stop, dtype=np.float32), 8)[::stride]
    return Examples((x[..., None],), (np.zeros(len(x), np.int32),))


def values(examples):
    return set(examples.x[0].ravel().tolist())


def test_each_class_of_a_sorted_file_gives_its_share():
    train, held = split_holdout(rows(0, 4000), Schema(holdout=0.2))
    assert values(train) == set(range(4000)) - values(held)
    assert np.abs(np.bincount(held.y[0]) - 200).max() < 40  # three standard deviations


def test_a_repeated_row_is_on_both_sides():
    _, held = split_holdout(rows(0, 1).take(np.zeros(1000, int)), Schema(holdout=0.2))
    assert 160 < len(held) < 240


def test_rows_keep_their_side_when_data_comes_and_goes():
    before, _ = split_holdout(rows(100, 500), Schema(holdout=0.3))
    after, _ = split_holdout(concatenate([rows(600, 700), rows(200, 600)]), Schema(holdout=0.3))
    assert values(before) & set(range(200, 500)) == values(after) & set(range(200, 500))


@pytest.mark.parametrize("stride", [1, 3, 4])
@pytest.mark.parametrize("share", [0.2, 0.8])
def test_overlapping_windows_share_no_row_across_sides_or_time(stride, share):
    schema = Schema(window=8, stride=stride, holdout=share)
    early, _ = split_holdout(concatenate([windows(0, 501, stride), windows(9000, 9700, stride)]), schema)
    grown = concatenate([windows(0, 5000, stride), windows(9000, 14000, stride)])
    train, held = split_holdout(grown, schema)
    assert not (values(early) | values(train)) & values(held)
    assert len(held) / len(grown) == pytest.approx(share, abs=0.03)
    assert len(train) / len(grown) > 0.5 * (1 - share)


def test_no_holdout_trains_on_everything():
    assert [len(part) for part in split_holdout(rows(0, 10), Schema())] == [10, 0]
