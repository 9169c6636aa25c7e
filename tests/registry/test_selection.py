import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.errors import BadInput
from perfadvisor.registry.selection import select, select_defaults
from perfadvisor.results.cards import Card


def card(name, source=None, **fields):
    return Card(name=name, location=source or name, source=source or name, **fields)


def names(cards):
    return [each.label for each in cards]


def test_any_case_and_separator_and_alias_is_accepted_once():
    cards = [card("fused_sgd"), card("nhwc", aliases=["channels_last"])]
    asked = ["Channels-Last", "FusedSGD", "fused.sgd", "NHWC"]
    assert names(select(cards, asked)) == ["nhwc", "fused_sgd"]


def test_requirements_are_added_in_front_and_choices_are_kept():
    assert names(select([card("a"), card("b", requires=["a"])], ["b=3"])) == ["a", "b=3"]


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ([card("a", "/one.py"), card("A", "/two.py"), card("b")], "/one.py and one from /two.py"),
        ([card("a", "/a.py", after=["b"]), card("b", "/b.py", after=["a"])], "a after b after a"),
        ([card("a", "/a.py"), card("b", "/b.py", conflicts=["a"])], "a and b conflict"),
    ],
)
def test_an_impossible_stack_names_both_plugins(cards, message):
    with pytest.raises(BadInput, match=message):
        select(cards, ["a", "b"])
    with pytest.raises(BadInput, match=message):
        select_defaults(cards, "workload")


def test_twins_that_are_not_asked_for_break_nothing():
    assert names(select([card("a", "x"), card("a", "y"), card("b")], ["b"])) == ["b"]


@given(st.permutations(range(6)), st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_every_after_is_met(order, edges):
    edges = {(a, b) for a, b in edges if a < b}
    cards = [card(str(n), after=[str(a) for a, b in edges if b == n]) for n in range(6)]
    chosen = names(select(cards, [str(n) for n in order]))
    assert sorted(chosen) == list("012345")
    assert all(chosen.index(str(a)) < chosen.index(str(b)) for a, b in edges)
    assert edges or chosen == [str(n) for n in order]
