import math

import pytest
from fake_worker import World
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.measure.policy.costs import at_other_batches
from perfadvisor.measure.policy.ladder import Ladder
from perfadvisor.measure.policy.search import Search
from perfadvisor.results.cards import Card


def search(names, effects, noise=0.0, policy=Search, seconds=1000, **fields):
    """Each letter is an optimization: w trains another model, and m saves memory."""
    kinds = {"w": "wrong", "m": "thrifty"}
    cards = [Card(name=n, location=n, summary=kinds.get(n, ""), **fields.get(n, {})) for n in names]
    world = World(effects, dict.fromkeys(names, noise))
    result = world.climb(cards, policy, seconds)
    world.races = [tuple(map("".join, stacks)) for stacks in world.races]
    return result, world


def winner(*arguments, **options):
    return "".join(search(*arguments, **options)[0].recommended)


def test_plugins_that_help_only_together_are_found_and_the_ladder_misses_them():
    for effects in (
        {"ab": 0.5},
        {"a": 1.2, "b": 0.9, "ab": 0.5},
        {"a": 1.2, "b": 1.2, "ab": 0.4},
    ):
        assert winner("anb", effects) == "ab"
        assert winner("anb", effects, policy=Ladder) != "ab"


def test_the_likeliest_gain_goes_first_and_the_winner_is_raced_afresh():
    saves = {"a": {"saves": {"backward": 0.9}}, "b": {"saves": {"data": 0.5}}}
    result, world = search("ab", {"b": 0.5}, **saves)
    assert world.races == [("", "b"), ("b", "ab"), ("", "b")]
    assert (result.recommended, round(result.total.value, 6)) == (["b"], 2)


def test_a_rung_that_a_later_one_makes_useless_is_taken_out():
    assert winner("ab", {"a": 0.8, "b": 0.5, "ab": 1 / 0.8}) == "b"


def test_a_rival_takes_the_place_only_if_it_is_faster():
    rivals = {"a": {"conflicts": ["b", "c"]}, "b": {"conflicts": ["c"]}}
    assert winner("abc", {"a": 0.8, "b": 0.5, "c": 0.5}, **rivals) == "b"


def test_what_a_winner_requires_stays_and_a_wrong_one_never_runs():
    needs = {"b": {"requires": ["a"]}, "c": {"requires": ["w"]}}
    result, world = search("awbc", {"a": 1.1, "b": 0.5, "w": 0.1, "c": 0.1}, **needs)
    assert result.recommended == ["a", "b"] and "w" not in str(world.races)


def test_gains_too_small_to_show_alone_are_kept_if_they_add_up():
    assert winner("abc", dict.fromkeys("abc", 0.95), noise=0.03) == "abc"
    assert winner("abc", {}, noise=0.03) == ""


def test_a_spent_budget_names_what_was_not_tried():
    result, _ = search("abc", {"a": 0.5, "b": 0.5}, seconds=9)
    assert ([rung.name for rung in result.rungs[1:]], result.untried) == (["a"], ["b", "c"])


@given(st.dictionaries(st.text("abcd", min_size=1, max_size=2), st.sampled_from([0.5, 0.9, 1.3])))
def test_whatever_the_effects_the_total_is_the_winners_own(effects):
    result, world = search("abcd", effects, b={"requires": ["a"]}, c={"conflicts": ["d"]})
    names = set(result.recommended)
    assert not {"c", "d"} <= names and ("b" not in names or "a" in names)
    if names:
        assert result.total.low > 1
        assert math.isclose(result.total.value, 1 / world.factor(names))


def test_the_one_off_cost_pays_back_and_memory_is_a_goal_of_its_own():
    fields = {"a": {"slow_start": True}, "m": {"goal": "memory"}, "n": {"goal": "memory"}}
    result, _ = search("amn", {"a": 0.5, "m": 1.3, "n": 1.3}, policy=Ladder, **fields)
    _, compiled, saving, useless = result.rungs
    assert compiled.one_off_seconds == pytest.approx(8, abs=0.3)
    assert compiled.pays_back_after_steps == pytest.approx(160, abs=6)
    assert (saving.verdict, saving.kept, useless.kept) == ("slower", True, False)
    assert "saves 40% of the peak memory" in saving.reason


def test_other_batch_sizes_are_read_until_there_is_no_room():
    with World().runner() as runner:
        readings = at_other_batches(runner, [], usual=4)
    assert [(each.batch_size, each.failure) for each in readings] == [
        *((size, None) for size in (2, 4, 8)),
        (16, "no room"),
    ]
    assert readings[2].samples_per_second == pytest.approx(80)
