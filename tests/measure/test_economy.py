"""How a ladder spends its time, on the fake worker's clock."""

import os

import pytest
from fake_worker import Target, World
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.report.ladder_page import ladder_page
from perfadvisor.report.ladder_table import cumulative, note_table, rung_table
from perfadvisor.results.plugin_info import PluginInfo

SCRIPT = Target(kind="script", phases={"data": 0.2, "forward": 0.79, "optimizer": 0.01})


def plugins(names, **fields):
    return [
        PluginInfo(**{"name": n, "location": n, "is_built_in": True} | fields.get(n, {}))
        for n in names
    ]


def verdicts(result):
    return {rung.name: rung.verdict for rung in result.rungs[1:]}


def test_what_can_be_switched_shares_one_process_and_the_total_has_fresh_ones():
    world = World({"a": 0.5, "b": 0.9, "c": 0.8}, switchable={"a", "b"})
    result = world.climb(plugins("abc"), seconds=None)
    assert world.in_process == [([], ["a"]), (["a"], ["a", "b"])]
    assert world.benchmarks == [(["a", "b"], ["a", "b", "c"]), ([], ["a", "b", "c"])]
    assert [rung.switched for rung in result.rungs[1:]] == [True, True, False]
    assert result.total.value == pytest.approx(1 / 0.36)


def test_nothing_is_switched_on_top_of_anothers_plugin():
    world = World({"a": 0.5, "b": 0.5}, switchable={"b"})
    world.climb(plugins("ab", a={"is_built_in": False}))
    assert not world.in_process


def test_a_gain_that_fresh_processes_do_not_show_is_not_recommended():
    result = World(switchable={"a"}, illusions={"a": 0.8}).climb(plugins("a"))
    assert (verdicts(result), result.recommended) == ({"a": "faster"}, [])
    assert "did not confirm" in ladder_page(result).answer


def test_on_a_script_the_likeliest_go_first_and_a_compiler_last():
    fields = {
        "a": {"slow_start": True},
        "b": {"saves": {"data": 0.5}},
        "c": {"saves": {"forward": 0.5}},
    }
    for target, order in ((SCRIPT, "cba"), (Target(), "abc")):
        result = World().climb(plugins("abc", **fields), target=target, may_reorder=True)
        assert "".join(verdicts(result)) == order


@pytest.mark.parametrize("named", ["", "ab"])
def test_a_short_phase_and_a_slow_precision_are_left_out_unless_named(named):
    fields = {"a": {"saves": {"optimizer": 0.7}}, "b": {"computes_in": "bf16"}}
    world = World(rates={"bf16": 10**9 / 8})
    result = world.climb(plugins("abc", **fields), target=SCRIPT, named=named)
    assert [bool(rung.speedup) for rung in result.rungs[1:]] == [bool(named)] * 2 + [True]
    if not named:
        assert [str(row[0]) for row in rung_table(result).rows] == ["baseline", "c"]
        [(_, line)] = note_table(result).rows
        assert "at most 1.0% of the step" in line and "8.0 times slower in bf16" in line


def test_on_a_script_a_rung_that_looks_slower_is_not_carried():
    world = World({"a": 1.15, "b": 0.5}, spread={"a": 0.5})
    result = world.climb(plugins("ab"), target=SCRIPT, seconds=None)
    assert (verdicts(result)["a"], result.rungs[1].kept) == ("unclear", False)
    assert (result.total_of, result.total.value) == (["b"], pytest.approx(2))


def test_with_nothing_settled_the_headline_says_so_and_the_rung_what_it_lacks():
    result = World(spread={"a": 0.3}).climb(plugins("a"), seconds=None)
    assert ladder_page(result).answer.startswith("No clear result")
    assert "needs to be ±" in result.rungs[1].reason
    assert ladder_page(World().climb(plugins("a"))).answer.startswith("Keep the training as it is")


def test_every_column_follows_from_the_paired_figures_however_the_machine_drifts():
    result = World({"a": 1.02, "b": 0.5}, drift=0.5).climb(plugins("abc"), seconds=None)
    baseline = result.rungs[0]
    for rung, reached in zip(result.rungs, cumulative(result.rungs), strict=True):
        assert rung.step_ms == pytest.approx(baseline.step_ms / reached)
        assert rung.samples_per_second == pytest.approx(baseline.samples_per_second * reached)
        assert sum(rung.phases_ms.values()) == pytest.approx(rung.step_ms)
    assert result.rungs[3].rounds[0].candidate_ms < 0.9 * result.rungs[3].step_ms


def test_after_every_rung_there_is_a_recommendation():
    world, seen = World({"a": 0.5, "b": 0.8}), []

    def note(rung):
        seen.append((world.result.recommended, round(world.result.total.value, 6)))
        assert "not confirmed" in ladder_page(world.result).answer

    world.climb(plugins("ab"), on_rung=note)
    assert seen == [(["a"], 2), (["a"], 2)]  # the two are not yet checked together


@pytest.mark.slow
@given(
    st.floats(5, 400),
    st.sampled_from([1, 4, 30]),
    st.sets(st.sampled_from("abcd")),
)
def test_a_budget_is_kept_and_nothing_unchecked_is_recommended(seconds, start, switchable):
    effects, spread = {"a": 0.5, "d": 0.7}, {"b": 0.2}
    world = World(effects, spread, switchable=switchable, start_seconds=start)
    fields = {"a": {"summary": "clash"}, "d": {"slow_start": True, "summary": "clash"}}
    result = world.climb(plugins("abcd", **fields), seconds=seconds)
    assert result.total_numerics != "differs" or not result.recommended
    assert world.now <= seconds + max(0.1 * seconds, start) + 0.02 and result.complete
    assert len(result.rungs[1:]) + len(result.untried) == 4
    for rung in result.rungs[1:]:
        assert rung.name not in result.recommended or rung.numerics == "same"
        assert rung.verdict != "unclear" or "--budget" in rung.reason


def test_a_large_gain_is_faster_from_one_pair_when_starts_are_dear():
    result = World({"a": 0.25}, start_seconds=20).climb(plugins("a"), seconds=110)
    assert (result.recommended, {each.pair for each in result.rungs[1].rounds}) == (["a"], {0})


def test_on_a_busy_machine_one_pair_settles_nothing():
    world = World({"a": 0.25}, start_seconds=20, busy_cores=os.cpu_count() / 2)
    assert verdicts(world.climb(plugins("a"), seconds=110)) == {"a": "unclear"}


def test_the_first_verdict_takes_two_starts():
    world, times = World({"a": 0.5}, switchable={"a"}, start_seconds=60), []
    world.climb(
        plugins("ba"),
        seconds=None,
        target=SCRIPT,
        may_reorder=True,
        on_early=lambda *_: times.append(world.now),
    )
    assert times[0] < 2 * 60 + 15


@pytest.mark.parametrize(
    "world", [{}, {"switchable": {"a"}}, {"most_workers": 1}], ids=["fresh", "switched", "alone"]
)
@pytest.mark.parametrize(("loader", "truth"), [(0.1, 1.0), (0.09, 1 / 0.9), (0.05, 1 / 0.8)])
def test_no_gain_is_larger_than_the_loader_allows(world, loader, truth):
    result = World({"a": 0.8}, loader_seconds=loader, **world).climb(plugins("a"), seconds=None)
    assert result.rungs[1].speedup.value == pytest.approx(truth)
    assert result.recommended == (["a"] if truth > 1 else [])


def test_a_stall_in_the_first_step_does_not_lengthen_every_benchmark():
    calm, stalled = World(spread={"a": 0.2}), World(spread={"a": 0.2}, stall_seconds=3)
    for world in (calm, stalled):
        world.climb(plugins("a"), seconds=None, target=Target(kind="script", steps_before_ready=1))
    assert stalled.now < calm.now + 3


@pytest.mark.parametrize(("phase", "is_extended"), [("forward", True), ("optimizer", False)])
def test_a_noisy_benchmark_goes_on_if_the_rung_could_hide_a_large_gain(phase, is_extended):
    world = World(spread={"a": 0.3, "b": 0.3})
    target = Target(phases={"data": 0.1, "forward": 0.85, "optimizer": 0.05})
    result = world.climb(plugins("a", a={"saves": {phase: 0.5}}), seconds=None, target=target)
    assert (world.now > 35, verdicts(result)) == (is_extended, {"a": "unclear"})


def test_a_stall_that_uses_up_the_time_does_not_cost_it_its_verdict():
    world = World({"a": 0.95}, switchable={"a"}, stall_seconds=9, stall_time=5.5)
    result = world.climb(plugins("a", a={"saves": {"data": 0.02}}), seconds=None)
    rung = result.rungs[1]
    assert max(max(each.reference_ms, each.candidate_ms) for each in rung.rounds) > 9000
    assert (rung.verdict, rung.speedup.value) == ("faster", pytest.approx(1 / 0.95))


@pytest.mark.parametrize("switchable", ["", "a"])
def test_a_long_step_that_recurs_gives_neither_side_shorter_blocks(switchable):
    for every in range(2, 12):
        world = World(switchable=set(switchable), rollouts=(every, 2.0))
        target = Target(kind="script", seconds=0.02)
        rounds = world.climb(plugins("a"), seconds=None, target=target).rungs[1].rounds
        assert all(each.reference_steps == each.candidate_steps for each in rounds), every


def test_a_loader_gets_workers_enough_for_a_step_that_later_rungs_shorten():
    """80 ms of loading, for a step that is now 25 ms with any of the counts."""
    loader = plugins("a", a={"summary": "loader", "saves": {"data": 0.8}})
    assert World({"a": 0.25}).climb(loader).rungs[1].choice == "8"
