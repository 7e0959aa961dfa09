import os

import pytest

from fedling.models.data import DataError, DataSource, Schema
from fedling.models.examples import InputSpec, Signature, TargetSpec

SIGNATURE = Signature((InputSpec("in", (1,), "float32"),), (TargetSpec("out", (1,), "value"),))
SCHEMA = Schema((("a",),), ("y",))


def targets(source, schema=SCHEMA):
    return source.read(schema, SIGNATURE).y[0].ravel().tolist()


def append(path, content):
    with path.open("ab") as file:
        file.write(content)


def test_files_may_grow_appear_and_vanish(tmp_path):
    source = DataSource(tmp_path)
    source.check()
    for name in (".DS_Store", "._a.csv", "~$a.csv", "Thumbs.db", "README.txt", "a.csv~"):
        append(tmp_path / name, b"\xff")
    append(tmp_path / "b.csv", b"a,y\n0,2\n")
    assert source.read(SCHEMA, SIGNATURE) is source.read(SCHEMA, SIGNATURE)
    append(tmp_path / "a.csv", b"")
    assert targets(source) == [2]
    append(tmp_path / "a.csv", b"y,a\n1,0\n")
    append(tmp_path / "b.csv", b"0,3\n")
    assert targets(source) == [1, 2, 3]
    (tmp_path / "a.csv").unlink()
    assert targets(source) == [2, 3]


def test_a_log_is_never_misread_wherever_its_writer_pauses(tmp_path):
    path, log = tmp_path / "log.csv", 'a,note,y\n0,,125\n0,"é",250\r\n0,x,375\n'.encode()
    start = log.index(b"125") + 4
    append(path, log[:start])
    source = DataSource(path)
    source.check()
    for size in range(start, len(log)):
        append(path, log[size : size + 1])
        whole = log[: size + 1].replace(b"\r\n", b"\r").replace(b"\r", b"\n").count(b"\n") - 1
        assert targets(source) == [125, 250, 375][:whole]
        assert targets(source, Schema((("A",),), ("y",))) == [125, 250, 375][:whole]


def test_a_finished_file_keeps_a_last_row_without_a_newline(tmp_path):
    path = tmp_path / "log.csv"
    append(path, b"a,y\n0,1\n0,2")
    source = DataSource(path)
    assert targets(source) == [1, 2]
    append(path, b"\n0,3")
    assert targets(source) == [1, 2]
    os.utime(path, (0, 0))
    assert targets(source) == [1, 2, 3]


def test_a_broken_last_line_is_forgiven_only_while_it_may_be_unfinished(tmp_path, caplog):
    path = tmp_path / "log.csv"
    append(path, b"a,y\n0,1\n0,")
    assert targets(DataSource(path)) == [1]
    assert "half written" in caplog.text
    os.utime(path, (0, 0))
    with pytest.raises(DataError, match="row 3"):
        targets(DataSource(path))


def test_a_file_that_ends_on_a_buffer_boundary_is_taken_as_unfinished(tmp_path):
    append(tmp_path / "log.csv", b"a,y\n0,1\n".ljust(4093, b"\n") + b"0,2")
    assert targets(DataSource(tmp_path / "log.csv")) == [1]


def test_growing_text_leaves_out_only_its_unfinished_word(tmp_path):
    keyboard = Signature((InputSpec("in", (4,), "int32", ids=6),), (TargetSpec("out", (4,), "class_id", 6),))
    append(tmp_path / "typed.txt", b"the ")
    source = DataSource(tmp_path)
    source.check()
    append(tmp_path / "typed.txt", b"the ca")
    assert source.read(Schema(words=("the", "cat")), keyboard).sample_weight.sum() == 2


def test_check_needs_no_schema(tmp_path):
    with pytest.raises(DataError, match="no such file"):
        DataSource(tmp_path / "absent.csv").check()
    append(tmp_path / "data.xlsx", b"PK")
    with pytest.raises(DataError, match=r"data\.xlsx: not a kind"):
        DataSource(tmp_path).check()
