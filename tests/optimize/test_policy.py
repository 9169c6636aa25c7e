"""What `optimize` tries, and what it makes of a whole run. Nothing is timed."""

import math
from unittest import mock

import pytest

from perfadvisor.measure.blocks import TimedBlock
from perfadvisor.measure.discovery import Discovery
from perfadvisor.optimize.candidates import Candidate, shortlist
from perfadvisor.optimize.choosing import Chooser
from perfadvisor.optimize.decisions import decisions, gain_shares
from perfadvisor.optimize.proving import find_culprit
from perfadvisor.optimize.rehearsal import Rehearsal
from perfadvisor.optimize.run_time import RunTime, extra_beyond_noise
from perfadvisor.optimize.trials import TrialEstimate, on_equal_batches
from perfadvisor.protocol import Answer, Lap, Schedule, Status
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import PluginInfo

PLUGINS = [
    PluginInfo(name="compiler", saves={"forward": 0.25}, slow_start=True),
    PluginInfo(name="fused", saves={"optimizer": 0.7}),
    PluginInfo(name="tiny", saves={"zero_grad": 1.0}),
    PluginInfo(name="rare", saves={"forward": 0.1}),
    PluginInfo(name="on", saves={"forward": 0.5}),
    PluginInfo(name="buckets", changes="batches"),
]
USUAL = {"compiler", "fused", "tiny", "on"}


def finding(*optimizations, likely=1.5):
    figures = {"saving_ms": 1, "saving_percent": 50, "max_speedup": 2, "likely_speedup": likely}
    texts = {"id": "x", "title": "Padding", "evidence": "", "edit": "sort", "command": None}
    return Recommendation(**figures, **texts, optimizations=list(optimizations))


def listed(steps, *findings):
    discovery = Discovery([Status("cpu", "3.11", "2.14")], 0.1, 8, start_seconds=5)
    discovery.phases = {"forward": 0.08, "optimizer": 0.0199, "zero_grad": 0.0001}
    discovery.answers = {"on": Answer(in_effect=True)}
    return shortlist(PLUGINS, USUAL, (), discovery, findings, steps)


def names(found):
    return [each.plugin.name for each in found.candidates]


def test_findings_add_to_the_usual_ones_but_never_change_the_batches():
    assert names(listed(30)) == ["fused"]
    assert names(listed(30, finding("rare", "buckets", "on"))) == ["rare", "fused"]


def test_a_findings_first_optimization_is_tried_first():
    assert names(listed(30, finding("rare", "fused"))) == ["rare", "fused"]
    assert names(listed(30, finding("fused", "rare"))) == ["fused", "rare"]


def test_compiling_is_tried_only_where_it_can_pay_back():
    assert "would not pay back in 30 steps" in listed(30).left_out["compiler"]
    assert names(listed(100_000)) == ["fused", "compiler"]
    unknown = listed(None)
    assert names(unknown) == ["fused"] and unknown.break_even["compiler"] == pytest.approx(
        2000, 0.01
    )


def test_a_faster_step_can_be_a_slower_run():
    run, twice = RunTime(101, 10, 0.1, other_seconds=5), Interval(value=2, low=1.6, high=2.5)
    assert run.speedup(twice, 0).value == pytest.approx(25 / 20)
    assert run.speedup(twice, 30).high < 1


def test_work_between_steps_is_never_credited_with_a_gain():
    assert extra_beyond_noise(10, 2) == extra_beyond_noise(10, 11) == 0
    assert extra_beyond_noise(10, 20) > 8


def test_a_rehearsals_validations_are_counted_for_every_real_epoch():
    step, ends = Lap({"forward": 1}, {}), Lap({"forward": 1}, {"validation": 4, "epoch_start": 2})
    sampled_once = Lap({"forward": 1}, {"saving": 3})
    run = Rehearsal([sampled_once, ends, step], seconds=12)
    assert run.seconds_between_steps(Schedule(), steps=1000, epoch=100) == 10 * 4 + 3
    assert run.went_through() == ["an epoch's end", "validation", "a save"]


@pytest.mark.parametrize("culprit", range(len(PLUGINS)))
def test_bisecting_finds_the_first_that_fails(culprit):
    def objection(stack):
        return f"of {len(stack)}" if PLUGINS[culprit] in stack else None

    assert find_culprit(PLUGINS, objection, "of 6") == (PLUGINS[culprit], f"of {culprit + 1}")


def test_the_user_gets_at_most_three_decisions_and_none_that_was_handled():
    findings = [finding("fused"), finding("buckets"), finding(likely=1.01), finding(), finding()]
    found = decisions(findings, {"compiler": 900}, ["fused"], PLUGINS, ["--", "python", "t.py"])
    assert len(found) == 3 and found[0].endswith("ladder --opt buckets -- python t.py")
    assert "about 900 steps" in found[2] and "--total-steps" in found[2]


def test_the_gain_is_shared_out_by_phase():
    before, after = {"forward": 10, "optimizer": 4}, {"forward": 7, "optimizer": 3}
    assert gain_shares(PLUGINS[:2], before, after) == {"compiler": 0.75, "fused": 0.25}


@pytest.mark.parametrize(("has_cache", "saving"), [(True, 0.002), (False, 0.002), (True, 0.0)])
def test_a_measured_saving_that_needs_a_cache_is_kept_only_beside_it(has_cache, saving):
    cache = PluginInfo(name="cache", saves={"data": 0.8}, fills_a_cache=True)
    follower = PluginInfo(name="follower", saves={"epoch_start": 0.7}, after=["cache"])
    discovery = Discovery([Status("cpu", "3.11", "2.14")], 0.1, 8, start_seconds=5)
    discovery.answers = {"follower": Answer(saving=saving)}
    trials = mock.Mock(discovery=discovery, switches=lambda _: False, cost=lambda _: 60)
    candidates = [*[Candidate(cache, 0.5)] * has_cache, Candidate(follower, 0.02)]
    kept = Chooser([cache, follower], trials, lambda: 0, print).choose(candidates)
    assert kept == candidates[: has_cache + (has_cache and saving > 0)]


@pytest.mark.parametrize(
    ("seconds", "kept"), [(6, ["large", "guessed"]), (math.inf, ["large", "small"])]
)
def test_with_time_for_every_trial_nothing_is_guessed_or_passed_over(seconds, kept):
    guesses = {"large": 0.3, "guessed": 0.2, "small": 0.05}
    true = {"large": 0.3, "guessed": 0.0, "small": 0.1}
    plugins = [PluginInfo(name=name, saves={"forward": share}) for name, share in guesses.items()]
    discovery = Discovery([Status("cpu", "3.11", "2.14")], 1.0, 8, start_seconds=5)
    discovery.answers = dict.fromkeys(guesses, Answer())
    trials = mock.Mock(discovery=discovery, switches=lambda _: True, cost=lambda _: 5)
    trials.share_saved = lambda before, after: TrialEstimate(
        sum(true[plugin.name] for plugin in after if plugin not in before), 0
    )
    chooser = Chooser(plugins, trials, lambda: 0, print, min_trial_seconds=seconds)
    candidates = [Candidate(plugin, guesses[plugin.name]) for plugin in plugins]
    assert [candidate.plugin.name for candidate in chooser.choose(candidates)] == kept


@pytest.mark.parametrize("is_text", [True, False])
def test_a_trial_allows_for_the_length_of_each_batch(is_text):
    def block(tokens, seconds_a_token):
        phases = {"backward": tokens * seconds_a_token, "optimizer": 1.0}
        return TimedBlock(
            1, sum(phases.values()), 4, 0, phases, 0, 0, padded_tokens=tokens * is_text
        )

    (before,), (after,) = on_equal_batches([block(100, 0.04)], [block(300, 0.03)])
    assert (before.seconds, after.seconds) == pytest.approx((9, 7) if is_text else (5, 10))


@pytest.mark.parametrize("saving", [0.0, 0.05])
def test_without_time_for_a_trial_a_timed_saving_is_kept_and_a_guess_is_not(saving):
    plugin = PluginInfo(name="casts", saves={"forward": 0.15}, changes="nothing")
    discovery = Discovery([Status("cpu", "3.11", "2.14")], 1.0, 8, start_seconds=5)
    discovery.answers = {"casts": Answer(saving=saving)}
    trials = mock.Mock(discovery=discovery, switches=lambda _: True, cost=lambda _: 5)
    assert len(
        Chooser([plugin], trials, lambda: 0, print).choose([Candidate(plugin, 0.05)])
    ) == bool(saving)


@pytest.mark.parametrize(("seconds", "is_large"), [(0.01, True), (0.001, False)])
def test_a_large_measured_waste_needs_neither_a_profile_nor_a_trial(seconds, is_large):
    allocator = PluginInfo(name="allocator", saves={"page_faults": 0.9}, changes="nothing")
    buckets = PluginInfo(name="buckets", saves={"padding": 0.8}, changes="batches")
    discovery = Discovery([Status("cpu", "3.11", "2.14")], 0.1, 8, start_seconds=5)
    discovery.wastes = {"page_faults": seconds, "padding": 2 * seconds}
    found = shortlist([allocator, buckets], (), (), discovery, [], 1000)
    trials = mock.Mock(discovery=discovery, switches=lambda _: False, cost=lambda _: 60)
    kept = Chooser([allocator], trials, lambda: 0, print).choose(found.candidates)
    assert [candidate.plugin for candidate in kept] == [allocator] * is_large
    assert bool(found.offer) == is_large


def test_whole_runs_that_were_timed_once_show_only_a_large_gain():
    run = RunTime(steps=40, start_seconds=5, step_seconds=0.1)
    assert run.clocked_speedup(15, 5).value == 2 and run.clocked_speedup(15, 5).low > 1
    assert run.clocked_speedup(15, 13.5).low < 1
