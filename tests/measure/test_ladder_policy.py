import pytest
from fake_worker import World
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.measure.benchmark.in_process import InProcessBenchmark
from perfadvisor.results.plugin_info import PluginInfo

FACTORS = {"fast": 0.5, "slow": 1.5, "flat": 1.0, "noisy": 0.97, "wrong": 0.2, "clash": 0.5}
KINDS = [*FACTORS, "crash", "missing", "on", "idle", "diverges", "modern"]


def climb(kinds, keep_all=False, done=(), each=False, most_workers=99, switch=False, **fields):
    """Each optimization's name says how it behaves."""
    names = {f"{kind}{number}": kind for number, kind in enumerate(kinds)}
    plugins = [
        PluginInfo(name=n, location=n, summary=k, **fields.get(n, {})) for n, k in names.items()
    ]
    effects = {(name,): FACTORS.get(kind, 1) for name, kind in names.items()}
    world = World(effects, {n: 0.1 for n, k in names.items() if k == "noisy"}, most_workers)
    world.switchable = set(names) if switch else set()
    return world.climb(plugins, seconds=200, done=done, keep_all=keep_all, each=each), world


@pytest.mark.slow
@given(st.lists(st.sampled_from(KINDS), max_size=7), st.booleans(), st.booleans())
def test_whatever_the_rungs_do(kinds, keep_all, switch):
    result, world = climb(kinds, keep_all, switch=switch)
    rungs = result.rungs[1:]
    assert result.complete and len(rungs) == len(kinds)
    keepable = {"faster", "no_change", "unclear"} | ({"slower"} if keep_all else set())
    for kind, rung in zip(kinds, rungs, strict=True):
        assert rung.kept == (rung.verdict in keepable)
        if kind in ("wrong", "crash", "missing", "on", "idle", "diverges", "modern"):
            assert not rung.kept and rung.reason
        if rung.name in result.recommended:
            assert rung.kept and rung.numerics == "same"
            assert rung.verdict == "faster" or (rung.verdict, result.total_verdict) == (
                "unclear",
                "faster",
            )
    assert sum(name.startswith("clash") for name in result.recommended) <= 1
    if result.recommended:
        assert ([], result.total_of) in world.benchmarks and result.total_is_measured
        assert keep_all or result.total_of == result.recommended


def test_each_rung_stands_on_the_last_kept_stack_and_the_total_is_measured_afresh():
    result, world = climb(["fast", "slow", "flat", "fast"])
    assert world.benchmarks == [
        ([], ["fast0"]),
        (["fast0"], ["fast0", "slow1"]),
        (["fast0"], ["fast0", "flat2"]),
        (["fast0", "flat2"], ["fast0", "flat2", "fast3"]),
        ([], ["fast0", "fast3"]),
    ]
    assert world.checks == [["fast0"], ["slow1"], ["flat2"], ["fast3"], ["fast0", "fast3"]]
    assert (result.recommended, round(result.total.value, 6)) == (["fast0", "fast3"], 4)


def test_an_unclear_rung_names_a_larger_budget_and_is_recommended_only_with_a_faster_total():
    alone, _ = climb(["noisy"])
    assert alone.recommended == []
    assert alone.suggested_budget > 200 and "--budget" in alone.rungs[1].reason
    assert climb(["noisy", "fast"])[0].recommended == ["noisy0", "fast1"]


def test_rungs_that_are_wrong_only_together_lose_the_later_one():
    result, _ = climb(["clash", "clash", "fast"])
    assert [rung.verdict for rung in result.rungs[1:]] == ["faster", "changes_results", "faster"]
    assert "together with clash0" in result.rungs[2].reason


def test_a_baseline_with_no_rung_to_time_is_still_measured():
    result, world = climb(["on", "missing"])
    assert (world.in_process, result.total.value) == ([([], [])], 1)
    assert result.rungs[0].step_ms == pytest.approx(100)


def test_requirements_and_conflicts():
    needs = {"fast1": {"requires": ["flat0"]}}
    result, world = climb(["flat", "fast"], **needs)
    assert result.recommended == ["flat0", "fast1"] and world.checks[1] == ["flat0", "fast1"]
    blocked = climb(["slow", "fast"], fast1={"requires": ["slow0"]})[0].rungs[2]
    assert (blocked.verdict, blocked.reason) == (
        "unavailable",
        "it requires slow0, which was not kept",
    )
    result, world = climb(["flat", "fast", "fast"], fast1={"conflicts": ["flat0", "fast2"]})
    assert world.benchmarks[1:3] == [(["flat0"], ["fast1"]), (["fast1"], ["fast2"])]
    assert [rung.kept for rung in result.rungs[1:]] == [False, True, False]
    assert result.rungs[1].reason == "fast1 took its place"


def test_a_saving_is_claimed_only_for_the_stack_that_is_recommended():
    assert climb(["fast", "flat"])[0].share_saved() == pytest.approx(0.5)
    assert climb(["fast", "slow"], keep_all=True)[0].share_saved() is None
    assert climb(["flat", "fast"], fast1={"after": ["flat0"]})[0].recommended == ["flat0", "fast1"]


def test_a_resumed_ladder_does_not_measure_finished_rungs_again():
    first, _ = climb(["fast"])
    result, world = climb(["fast", "fast"], done=first.rungs[1:])
    assert world.benchmarks == [(["fast0"], ["fast0", "fast1"]), ([], ["fast0", "fast1"])]
    assert result.recommended == ["fast0", "fast1"]


def test_each_times_conflicting_rungs_against_the_baseline_and_keeps_the_best():
    result, world = climb(["flat", "fast"], each=True, fast1={"conflicts": ["flat0"]})
    assert world.benchmarks == [([], ["flat0"]), ([], ["fast1"]), ([], ["fast1"])]
    assert [rung.kept for rung in result.rungs[1:]] == [False, True]


def test_what_an_old_torch_cannot_run_is_unavailable_and_a_crash_is_a_failure():
    rungs = climb(["modern", "crash"])[0].rungs[1:]
    assert [(rung.verdict, rung.reason) for rung in rungs] == [
        ("unavailable", "it needs a newer torch"),
        ("failed", "it crashed"),
    ]


def test_without_room_for_two_workers_whole_runs_alternate():
    [rung] = climb(["fast"], most_workers=1)[0].rungs[1:]
    assert (rung.verdict, rung.speedup.value) == ("faster", pytest.approx(2))


def test_a_lone_switched_rung_leaves_time_for_its_total(monkeypatch):
    world, allowances = World({("lone",): 0.5}, switchable={"lone"}), []
    run = InProcessBenchmark.run
    monkeypatch.setattr(
        InProcessBenchmark, "run", lambda s, own: allowances.append(own.seconds) or run(s, own)
    )
    world.climb([PluginInfo(name="lone", location="lone", summary="fast")], seconds=200)
    assert allowances[0] < 100


def test_rungs_that_never_settle_use_the_budget_and_keep_to_it():
    _, world = climb(["noisy"] * 3)
    assert 160 < world.now <= 220
