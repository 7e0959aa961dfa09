import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedling.foundation import Refusal
from fedling.privacy.set_intersection import POINT_BYTES, Answerer, Asker

ids = st.lists(st.text("abé0 ", max_size=2), unique=True, max_size=12)


@given(ids, ids)
def test_the_asker_finds_exactly_the_shared_ids_and_their_places(ours, theirs):
    asker, answerer = Asker(ours), Answerer(theirs)
    places = asker.match(answerer.answer(asker.points), answerer.points)
    found = [theirs[answerer.rows[place]] if place >= 0 else None for place in places]
    assert found == [own if own in theirs else None for own in ours]


def test_one_id_looks_different_each_time():
    assert len({Asker(["ann"]).points for _ in range(5)}) == 5


@pytest.mark.parametrize(
    "points", [bytes(POINT_BYTES), b"\1" + bytes(POINT_BYTES - 1), b"\xff" * 32, b"short"]
)
def test_what_is_no_point_of_the_group_is_refused(points):
    with pytest.raises(Refusal):
        Answerer(["ann"]).answer(points)


def test_an_answer_for_fewer_ids_is_refused():
    asker, answerer = Asker(["ann", "bo"]), Answerer(["ann"])
    with pytest.raises(Refusal, match="every blinded id"):
        asker.match(answerer.answer(asker.points[:POINT_BYTES]), answerer.points)
