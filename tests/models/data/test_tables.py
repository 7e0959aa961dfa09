import pickle
import tracemalloc

import numpy as np
import pytest

from fedling.models.data import DataError, Schema, read_examples
from fedling.models.examples import InputSpec, Signature, TargetSpec

SIGNATURE = Signature((InputSpec("in", (2,), "float32"),), (TargetSpec("out", (), "class_id", 2),))
SCHEMA = Schema(features=(("heart rate", "steps"),), label=("label",), target_classes=(("run", "sit still"),))
CLEAN = "heart rate,steps,label\n72.5,1200,sit still\n-0.25,3,run\n"


def read(tmp_path, content, schema=SCHEMA, signature=SIGNATURE, name="data.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(path, schema, signature)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.upper().replace("HEART RATE", "Heart_Rate"),
        CLEAN.replace("\n", ",,\n\n,,,,\n"),
        "Export, by label\nrate,50\n\n" + CLEAN,
        "# " + CLEAN + "# paused\n",
        "sep=;\nheart rate;steps;label\n72,5;1.200;sit still\n\u22120,25;3;run\n",
        'heart rate,steps,label\n"72,5","1\xa0200", "sit still"\n"-0,25",3,run\n',
        'heart rate,steps,label\n72.5,"1,200",sit still\n-2.5E-1,+3,run\n',
        ',label,note,steps,heart rate\n0,sit still,"a,\nb",1200,72.5\n1,run,,3,-.25\n',
        CLEAN.replace("-0.25", "heart rate,steps,label\n-0.25"),
    ],
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, content):
    examples = read(tmp_path, content, name="DATA.CSV")
    assert examples.x[0].tolist() == [[72.5, 1200], [-0.25, 3]]
    assert examples.y[0].tolist() == [1, 0]
    assert (examples.x[0].dtype, examples.y[0].dtype) == (np.float32, np.int32)


@pytest.mark.parametrize(
    ("row", "place", "cause"),
    [
        ("7771,,run", "row 5, column 'steps'", "missing"),
        ("7771,NaN,run", "row 5, column 'steps'", "missing"),
        ("7771e60,1,run", "row 5, column 'heart rate'", "too large"),
        ("7771 bpm,1,run", "row 5, column 'heart rate'", "not a number"),
        ("7771_0,1,run", "row 5, column 'heart rate'", "not a number"),
        ('"7771,5",1,run', "row 5, column 'heart rate'", "decimal mark"),
        ("1,1,7771", "row 5, column 'label'", "unknown label"),
        ("1,1,", "row 5, column 'label'", "label is missing"),
        ("7771,run", "row 5", "missing"),
        ("7771,5,1,run", "row 5", "4 cells"),
        ('1,"7771,run', "row 5", "quoted"),
    ],
)
def test_a_fault_is_placed_and_its_public_form_holds_no_data(tmp_path, row, place, cause):
    with pytest.raises(DataError) as caught:
        read(tmp_path, f"{CLEAN}\n{row}\n")
    error = pickle.loads(pickle.dumps(caught.value))
    assert str(error).startswith(f"{tmp_path / 'data.csv'}, {place}: ")
    assert place in error.public and cause in error.public
    assert "7771" not in error.public and str(tmp_path) not in error.public


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("heart rate,steps,label\n", "empty"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le"), "not UTF-8"),
        (CLEAN.replace("run", "rün").encode("cp1252"), "not UTF-8"),
        ("1,2,run\n3,4,run\n", "before any header"),
        ("1,2,run\n" + CLEAN, "before any header"),
        (CLEAN.replace("steps", "step"), "no column is called 'steps'.*Did you mean 'step'"),
        ("heart rate,steps,steps,label\n1,2,3,run\n", "several columns"),
        ("day,heart rate,steps,label\nMon,1,2,run\nTotal,1,2,run\n", "row 3: the last row sums"),
        pytest.param("x" * 5_000_000, "characters long", id="endless line"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, content, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(("cell", "point", "comma"), [("1,200", 1200, 1.2), ("1.200", 1.2, 1200)])
def test_an_ambiguous_mark_needs_the_decimal_key(tmp_path, cell, point, comma):
    content = f"heart rate;steps;label\n70;{cell};run\n"
    with pytest.raises(DataError, match=r"row 2, column 'steps'.*decimal ="):
        read(tmp_path, content)
    for mark, expected in ((".", point), (",", comma)):
        schema = Schema(SCHEMA.features, SCHEMA.label, SCHEMA.target_classes, decimal=mark)
        assert read(tmp_path, content, schema).x[0][0, 1] == np.float32(expected)


def test_class_numbers_may_be_written_as_decimals(tmp_path):
    content = "a;b;y\n0;0;1.0\n0;0;0\n0;0;1,00\n0;0;1.000000000000000000e+00\n0;0;-0.0\n"
    assert read(tmp_path, content, Schema((("a", "b"),))).y[0].tolist() == [1, 0, 1, 1, 0]


def test_a_label_spelled_like_a_column_name_is_not_taken_for_the_header(tmp_path):
    schema = Schema((("a", "b"),), target_classes=(("n", "y"),))
    assert read(tmp_path, ",a,b,label\n0,1,2,y\n1,3,4,n\n", schema).y[0].tolist() == [1, 0]


def test_columns_are_dealt_to_several_inputs_and_outputs(tmp_path):
    signature = Signature(
        (InputSpec("sensor", (1,), "float32"), InputSpec("site", (1,), "int32", ids=5)),
        (TargetSpec("state", (2,), "one_hot", 2), TargetSpec("position", (2,), "value")),
    )
    schema = Schema((("a",), ("site",)), ("state", "u", "v"), (("off", "on"), ()))
    examples = read(tmp_path, "v,u,state,site,a,sample_weight\n1,2,ON,4,0.5,3\n", schema, signature)
    assert [a.tolist() for a in examples.x + examples.y] == [[[0.5]], [[4]], [[0, 1]], [[2, 1]]]
    assert examples.sample_weight.tolist() == [3]


def windows(tmp_path, rows, target, **keys):
    signature = Signature((InputSpec("in", (3, 1), "float32"),), (target,))
    schema = Schema((("a",),), ("y",), window=3, **keys)
    return read(
        tmp_path, "a,y,who\n" + "".join(f"{i},{i},{who}\n" for i, who in enumerate(rows)), schema, signature
    )


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        ("aaaaaaa", {}, [[0, 1, 2], [3, 4, 5]]),
        ("aaaaaaa", {"stride": 2}, [[0, 1, 2], [2, 3, 4], [4, 5, 6]]),
        ("aaaabbaaa", {"stride": 1, "group": "who"}, [[0, 1, 2], [1, 2, 3], [6, 7, 8]]),
        ("abababb", {"stride": 1, "user": "who"}, [[0, 2, 4], [1, 3, 5], [3, 5, 6]]),
    ],
)
def test_windows_stay_within_a_user_and_a_group(tmp_path, rows, keys, expected):
    examples = windows(tmp_path, rows, TargetSpec("out", (1,), "value"), **keys)
    assert examples.x[0][..., 0].tolist() == expected
    assert examples.y[0].tolist() == [window[-1:] for window in expected]


def test_a_sequence_output_gets_every_label_of_its_window(tmp_path):
    examples = windows(tmp_path, "aaaa", TargetSpec("out", (3, 4), "one_hot", 4), stride=1)
    assert examples.y[0].argmax(axis=-1).tolist() == [[0, 1, 2], [1, 2, 3]]


def test_too_few_rows_for_a_window_are_reported(tmp_path):
    with pytest.raises(DataError, match="3 rows of one window"):
        windows(tmp_path, "aabb", TargetSpec("out", (1,), "value"), group="who")


def test_a_long_table_is_exact_and_costs_a_few_times_its_array(tmp_path):
    x = np.random.default_rng(0).normal(size=(40_000, 12)).astype(np.float32)
    names = tuple(f"c{index}" for index in range(12))
    np.savetxt(tmp_path / "long.csv", np.c_[x, x[:, 0] > 0], "%.9g", ",", header=",".join([*names, "y"]))
    signature = Signature((InputSpec("in", (12,), "float32"),), SIGNATURE.targets)
    tracemalloc.start()
    try:
        examples = read_examples(tmp_path / "long.csv", Schema((names,)), signature)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(examples.x[0], x) and np.array_equal(examples.y[0], x[:, 0] > 0)
    assert peak < 5 * x.nbytes


def test_rows_are_counted_through_plain_and_quoted_stretches(tmp_path):
    rows = "1,2,run,a\n" * 5000 + '3,4,run,"b\nc\nd"\n' * 3000 + "5,6,run,e\n" * 5000
    content = "heart rate,steps,label,note\n" + rows
    assert read(tmp_path, content).x[0][:, 0].tolist() == [1] * 5000 + [3] * 3000 + [5] * 5000
    with pytest.raises(DataError, match="row 19002, column 'steps'"):
        read(tmp_path, content + "7,?,run,f\n")
