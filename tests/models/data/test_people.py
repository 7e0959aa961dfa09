import numpy as np
import pytest

from fedling.models.data import DataError, DataSettings
from fedling.models.data.people import find_columns, read_people
from fedling.models.examples import InputSpec, Signature, TargetSpec


def read(tmp_path, text, kind=None, exact=False, ignore=()):
    (path := tmp_path / "table.csv").write_text(text)
    data = DataSettings(label="label")
    columns = find_columns(path, "id", (), ignore, data, labels=bool(kind))
    spec = InputSpec("x", (len(columns.features),), "float32")
    return read_people(columns, data, exact, spec, kind and Signature((), (TargetSpec("y", (1,), kind),)))


def keys(tmp_path, *ids, exact=False):
    cells = [own.replace('"', '""') for own in ids]
    return read(tmp_path, "id,a\n" + "".join(f'"{own}",1\n' for own in cells), exact=exact).keys


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "1234",
            "001234",
            " 1234 ",
            "1234.0",
            "1,234",
            "1.234",
            "'01234",
            '="01234"',
            "1.234000e+03",
            "１２３４",
        ],
        ["ann@example.org", "Ann@Example.ORG ", "ann@example.org\u200b"],
        ["DE44 5001", "de445001", "DE44\u00a05001"],
        ["0", "000"],
        ["12345678901234567890", "012345678901234567890"],
    ],
)
def test_spellings_of_one_id_match(tmp_path, spellings):
    assert len({keys(tmp_path, own)[0] for own in spellings}) == 1


def test_a_columns_other_ids_show_whether_a_mark_groups_thousands(tmp_path):
    assert keys(tmp_path, "1,000", "1,001", "2,500.00", "1") == ["1000", "1001", "2500", "1"]


def test_different_ids_stay_apart(tmp_path):
    ids = ["10", "100", "1e2", "1-23", "12-3", "a_b", "ab", "a1", "a01", "-10", "10.5", "105"]
    ids += ["9007199254740992", "9007199254740993"]
    assert len(set(keys(tmp_path, *ids))) == len(ids)
    assert keys(tmp_path, "aB", "Ab", "07", "7", exact=True) == ["aB", "Ab", "07", "7"]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("7,1\n,2\n", "row 3, column 'id': an id is missing"),
        ("7,1\nN/A,2\n", "an id is missing"),
        ("7,1\n1.23457E+11,2\n", "last digits are lost"),
        ("7,1\n1.000,2\n", "decimal mark or a thousands separator"),
        ("7,1\n8,1\n7,2\n", "row 4, column 'id': row 2 has the same id, with other values .* each person.$"),
        ("7,1\n007,2\n", "row 2 has the same id.*exact_ids = true"),
    ],
)
def test_an_id_that_cannot_be_matched_is_refused_with_its_row(tmp_path, rows, cause):
    with pytest.raises(DataError, match=cause):
        read(tmp_path, f"id,a\n{rows}")


def test_a_repeated_row_counts_once_and_labels_may_be_empty(tmp_path):
    people = read(tmp_path, "id,a,label\n1,5,yes\n2,6,\n01,5,Yes\n3,7,no\n4,8,NA\n", "binary")
    assert (people.keys, people.repeats, people.classes) == (["1", "2", "3", "4"], 1, ("no", "yes"))
    assert people.x.ravel().tolist() == [5, 6, 7, 8]
    assert people.labelled.tolist() == [True, False, True, False]
    assert people.y[people.labelled].ravel().tolist() == [1, 0]


def test_labels_that_are_values_take_the_files_decimal_mark(tmp_path):
    people = read(tmp_path, "id;a;label\n1;5;\n2;6;1,25\n3;7;1,234\n", "value")
    np.testing.assert_allclose(people.y[people.labelled].ravel(), [1.25, 1.234])


def test_another_partys_copy_of_the_label_is_no_feature(tmp_path):
    with pytest.raises(DataError, match="would be one of this party's features"):
        read(tmp_path, "id,a,Label\n1,2,0\n")
    assert read(tmp_path, "id,a,Label\n1,2,0\n", ignore=["label"]).x.tolist() == [[2]]
