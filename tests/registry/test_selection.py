import pytest
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.errors import BadInput
from perfadvisor.registry.selection import select, select_defaults
from perfadvisor.results.plugin_info import PluginInfo


def plugin(name, source=None, **fields):
    return PluginInfo(name=name, location=source or name, source=source or name, **fields)


def names(plugins):
    return [each.label for each in plugins]


def test_any_case_and_separator_and_alias_is_accepted_once():
    plugins = [plugin("fused_sgd"), plugin("nhwc", aliases=["channels_last"])]
    asked = ["Channels-Last", "FusedSGD", "fused.sgd", "NHWC"]
    assert names(select(plugins, asked)) == ["nhwc", "fused_sgd"]


def test_requirements_are_added_in_front_and_choices_are_kept():
    assert names(select([plugin("a"), plugin("b", requires=["a"])], ["b=3"])) == ["a", "b=3"]


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (
            [plugin("a", "/one.py"), plugin("A", "/two.py"), plugin("b")],
            "/one.py and one from /two.py",
        ),
        (
            [plugin("a", "/a.py", after=["b"]), plugin("b", "/b.py", after=["a"])],
            "a after b after a",
        ),
        ([plugin("a", "/a.py"), plugin("b", "/b.py", conflicts=["a"])], "a and b conflict"),
    ],
)
def test_an_impossible_stack_names_both_plugins(plugins, message):
    with pytest.raises(BadInput, match=message):
        select(plugins, ["a", "b"])
    with pytest.raises(BadInput, match=message):
        select_defaults(plugins, "workload")


def test_twins_that_are_not_asked_for_break_nothing():
    assert names(select([plugin("a", "x"), plugin("a", "y"), plugin("b")], ["b"])) == ["b"]


@given(st.permutations(range(6)), st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5))))
def test_every_after_is_met(order, edges):
    edges = {(a, b) for a, b in edges if a < b}
    plugins = [plugin(str(n), after=[str(a) for a, b in edges if b == n]) for n in range(6)]
    chosen = names(select(plugins, [str(n) for n in order]))
    assert sorted(chosen) == list("012345")
    assert all(chosen.index(str(a)) < chosen.index(str(b)) for a, b in edges)
    assert edges or chosen == [str(n) for n in order]
