import math

import pytest
from fake_worker import World
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.measure.ladder.extras import time_other_batch_sizes
from perfadvisor.optimize.choosing import NO_TIME
from perfadvisor.results.plugin_info import PluginInfo


def lettered(names, **fields):
    """Each letter is an optimization: w trains another model, and m saves memory."""
    kinds = {"w": "wrong", "m": "thrifty"}
    return [
        PluginInfo(name=n, location=n, summary=kinds.get(n, ""), **fields.get(n, {})) for n in names
    ]


def proven(pipeline):
    return "".join(plugin.name for plugin in pipeline.proven.stack) if pipeline.proven else ""


def winner(names, effects, noise=0.0, switchable="", **fields):
    world = World(effects, dict.fromkeys(names, noise), switchable=set(switchable))
    return proven(world.optimize(lettered(names, **fields)))


@pytest.mark.parametrize("switchable", ["", "anb"])
@pytest.mark.parametrize(
    "effects", [{"ab": 0.5}, {"a": 1.2, "b": 0.9, "ab": 0.5}, {"a": 1.2, "b": 1.2, "ab": 0.4}]
)
def test_plugins_that_help_only_together_are_found_and_the_ladder_misses_them(effects, switchable):
    assert winner("anb", effects, switchable=switchable) == "ab"
    assert World(effects).climb(lettered("anb")).recommended != ["a", "b"]


def test_the_likeliest_gain_goes_first_and_the_winner_is_compared_afresh():
    saves = {"a": {"saves": {"backward": 0.9}}, "b": {"saves": {"data": 0.5}}}
    world = World({"b": 0.5})
    pipeline = world.optimize(lettered("ab", **saves))
    assert world.benchmarks == [([], ["b"]), (["b"], ["a", "b"]), ([], ["b"])]
    assert pipeline.proven.outcome.estimate.interval.value == pytest.approx(2)


def test_a_gain_that_only_the_trial_saw_is_not_handed_over():
    world = World(switchable={"a"}, illusions={"a": 0.5})
    pipeline = world.optimize(lettered("a"), is_thorough=False)
    assert (proven(pipeline), pipeline.dropped) == ("", {"a": "no gain was shown"})


def test_a_conflicting_plugin_takes_the_place_only_if_it_is_faster():
    conflicts = {"a": {"conflicts": ["b", "c"]}, "b": {"conflicts": ["c"]}}
    assert winner("abc", {"a": 0.8, "b": 0.5, "c": 0.5}, **conflicts) == "b"


def test_what_a_winner_requires_stays_and_a_wrong_one_goes():
    needs = {"b": {"requires": ["a"]}, "c": {"requires": ["w"]}}
    assert winner("awbc", {"a": 1.1, "b": 0.5, "w": 0.1, "c": 0.1}, **needs) == "ab"


def test_small_gains_add_up_and_noise_is_no_gain():
    assert winner("abc", dict.fromkeys("abc", 0.97), switchable="abc") == "abc"
    assert winner("abc", {}, noise=0.03) == ""


def test_a_small_gain_does_not_use_up_the_time_of_a_far_larger_one():
    plugins = [
        PluginInfo(name="small", location="small", saves={"backward": 0.2}),
        PluginInfo(name="large", location="large", saves={"data": 0.9}),
    ]
    world = World({("small",): 0.95, ("large",): 0.4}, switchable={"small"})
    proven = world.optimize(plugins, seconds=45, is_thorough=False).proven
    assert [plugin.name for plugin in proven.stack] == ["small", "large"]


def test_what_had_no_time_is_tried_once_the_favourite_turns_out_wrong():
    plugins = [
        PluginInfo(name="first", location="first", summary="wrong", saves={"data": 0.9}),
        PluginInfo(name="second", location="second", saves={"data": 0.5}),
    ]
    world = World({("first",): 0.4, ("second",): 0.7}, switchable={"first"})
    proven = world.optimize(plugins, seconds=45, is_thorough=False).proven
    assert [plugin.name for plugin in proven.stack] == ["second"]


def test_a_spent_budget_names_what_was_not_tried():
    pipeline = World({"a": 0.5, "b": 0.5}).optimize(lettered("abc"), seconds=26)
    assert (proven(pipeline), pipeline.dropped) == ("a", {"b": NO_TIME, "c": NO_TIME})


@pytest.mark.slow
@given(
    st.dictionaries(st.text("abcd", min_size=1, max_size=2), st.sampled_from([0.5, 0.9, 1.3])),
    st.floats(5, 400),
)
def test_whatever_the_effects_the_gain_is_the_winners_own_and_the_budget_is_kept(effects, seconds):
    world = World(effects)
    plugins = lettered("abcd", b={"requires": ["a"]}, c={"conflicts": ["d"]})
    names = set(proven(pipeline := world.optimize(plugins, seconds)))
    assert not {"c", "d"} <= names and ("b" not in names or "a" in names)
    assert world.now <= seconds + max(0.1 * seconds, 1) + 0.02
    if names:
        total = pipeline.proven.outcome.estimate.interval
        assert total.low > 1 and math.isclose(total.value, 1 / world.factor(names))


def test_the_one_off_cost_pays_back_and_memory_is_a_goal_of_its_own():
    fields = {"a": {"slow_start": True}, "m": {"goal": "memory"}, "n": {"goal": "memory"}}
    result = World({"a": 0.5, "m": 1.3, "n": 1.3}).climb(lettered("amn", **fields), seconds=1000)
    _, compiled, saving, useless = result.rungs
    assert compiled.one_off_seconds == pytest.approx(8, abs=0.3)
    assert compiled.pays_back_after_steps == pytest.approx(160, abs=6)
    assert (saving.verdict, saving.kept, useless.kept) == ("slower", True, False)
    assert "saves 40% of the peak memory" in saving.reason


def test_other_batch_sizes_are_read_until_there_is_no_room():
    with World().runner() as runner:
        readings = time_other_batch_sizes(runner, [], usual=4)
    assert [(each.batch_size, each.failure) for each in readings] == [
        *((size, None) for size in (2, 4, 8)),
        (16, "out of memory"),
    ]
    assert readings[2].samples_per_second == pytest.approx(80)
