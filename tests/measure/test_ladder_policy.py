from types import SimpleNamespace

import pytest
from helpers import ENVIRONMENT, make_rounds
from hypothesis import given
from hypothesis import strategies as st

from perfadvisor.measure import stats
from perfadvisor.measure.budget import Budget
from perfadvisor.results.cards import Card
from perfadvisor.measure.runner import Checked, Survey
from perfadvisor.measure.ladder import Ladder
from perfadvisor.measure.numerics import Judgement
from perfadvisor.measure.race import Outcome
from perfadvisor.measure.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.results.races import Figures, LadderResult, Rung

FACTORS = {"fast": 0.5, "slow": 1.5, "flat": 1.0, "noisy": 0.97, "wrong": 0.2, "clash": 0.5}
KINDS = [*FACTORS, "crash", "missing", "on", "idle", "diverges"]


class ScriptedLab:
    """Each optimization's name says how it behaves."""

    def __init__(self):
        self.races, self.checks = [], []

    def check(self, stack):
        kinds = [card.summary for card in stack]
        self.checks.append([card.name for card in stack])
        if "crash" in kinds:
            raise WorkerFailed("it crashed", SimpleNamespace(stack=stack, output=lambda: "log"))
        wrong = "wrong" in kinds or kinds.count("clash") > 1
        return Checked(
            Judgement("differs", "why") if wrong else Judgement("same"), kinds[-1] != "idle"
        )

    def race(self, reference, candidate, seconds, strict):
        self.races.append(([c.name for c in reference], [c.name for c in candidate]))
        times = [100.0, 100.0]
        for side, stack in enumerate((reference, candidate)):
            for card in stack:
                times[side] *= FACTORS.get(card.summary, 1)
        top = candidate[-1].summary if candidate else None
        spread = 0.1 if top == "noisy" else 0
        rounds = make_rounds([[(times[0], times[1] * (1 + spread * n))] * 2 for n in (-1, 0, 1)])
        figures = [Figures(step_ms=ms) for ms in times]
        diverged = top == "diverges"
        return Outcome(rounds, stats.estimate(rounds), *figures, [None], diverged, seconds=10)


def climb(kinds, keep_all=False, done=(), **fields):
    cards = [
        Card(name=f"{k}{n}", summary=k, **fields.get(f"{k}{n}", {})) for n, k in enumerate(kinds)
    ]
    answers = {"missing": {"unavailable": "no GPU"}, "on": {"in_effect": True}}
    survey = Survey([], 0.1, 4, 1, {card.name: answers.get(card.summary, {}) for card in cards})
    rungs = [Rung(name="baseline", verdict="baseline", kept=True), *done]
    result = LadderResult(environment=ENVIRONMENT, settings={}, rungs=rungs)
    runner = ScriptedLab()
    Ladder(result, cards, Trials(survey, runner), Budget(60, strict=True), keep_all).climb()
    return result, runner


@given(st.lists(st.sampled_from(KINDS), max_size=7), st.booleans())
def test_whatever_the_rungs_do(kinds, keep_all):
    result, runner = climb(kinds, keep_all)
    rungs = result.rungs[1:]
    assert result.complete and len(rungs) == len(kinds)
    keepable = {"faster", "no_change", "unclear"} | ({"slower"} if keep_all else set())
    for kind, rung in zip(kinds, rungs, strict=True):
        assert rung.kept == (rung.verdict in keepable)
        if kind in ("wrong", "crash", "missing", "on", "idle", "diverges"):
            assert not rung.kept and rung.reason
        if rung.name in result.recommended:
            assert rung.kept and rung.numerics == "same"
            assert rung.verdict == "faster" or (rung.verdict, result.total_verdict) == (
                "unclear",
                "faster",
            )
    kept = [rung.name for rung in rungs if rung.kept]
    assert sum(name.startswith("clash") for name in kept) <= 1
    if kept:
        assert runner.races[-1] == ([], kept) or len(runner.races) == 1


def test_each_rung_stands_on_the_last_kept_stack_and_the_total_is_measured_afresh():
    result, runner = climb(["fast", "slow", "flat", "fast"])
    assert runner.races == [
        ([], ["fast0"]),
        (["fast0"], ["fast0", "slow1"]),
        (["fast0"], ["fast0", "flat2"]),
        (["fast0", "flat2"], ["fast0", "flat2", "fast3"]),
        ([], ["fast0", "flat2", "fast3"]),
    ]
    assert runner.checks == [["fast0"], ["slow1"], ["flat2"], ["fast3"], ["fast0", "flat2", "fast3"]]
    assert (result.recommended, round(result.total.value, 6)) == (["fast0", "fast3"], 4)


def test_an_unclear_rung_names_a_larger_budget_and_is_recommended_only_with_a_faster_total():
    alone, _ = climb(["noisy"])
    assert alone.recommended == []
    assert int(alone.rungs[1].reason.split("--budget ")[1].split()[0]) > 60
    assert climb(["noisy", "fast"])[0].recommended == ["noisy0", "fast1"]


def test_rungs_that_are_wrong_only_together_lose_the_later_one():
    result, _ = climb(["clash", "clash", "fast"])
    assert [rung.verdict for rung in result.rungs[1:]] == ["faster", "changes_results", "faster"]
    assert "together with clash0" in result.rungs[2].reason


def test_a_baseline_with_no_rung_to_race_is_still_measured():
    result, runner = climb(["on", "missing"])
    assert (runner.races, result.rungs[0].step_ms, result.total.value) == ([([], [])], 100, 1)


def test_requirements_and_rivals():
    needs = {"fast1": {"requires": ["flat0"]}}
    result, runner = climb(["flat", "fast"], **needs)
    assert result.recommended == ["flat0", "fast1"] and runner.checks[1] == ["flat0", "fast1"]
    blocked = climb(["slow", "fast"], fast1={"requires": ["slow0"]})[0].rungs[2]
    assert (blocked.verdict, blocked.reason) == (
        "unavailable",
        "it requires slow0, which was not kept",
    )
    result, runner = climb(["flat", "fast", "fast"], fast1={"conflicts": ["flat0", "fast2"]})
    assert runner.races[1:3] == [(["flat0"], ["fast1"]), (["fast1"], ["fast2"])]
    assert [rung.kept for rung in result.rungs[1:]] == [False, True, False]
    assert result.rungs[1].reason == "fast1 took its place"


def test_a_saving_is_claimed_only_for_the_stack_that_is_recommended():
    assert climb(["fast", "flat"])[0].share_saved() == pytest.approx(0.5)
    assert climb(["fast", "slow"], keep_all=True)[0].share_saved() is None
    assert climb(["flat", "fast"], fast1={"after": ["flat0"]})[0].recommended == ["flat0", "fast1"]


def test_a_resumed_ladder_does_not_measure_finished_rungs_again():
    first, _ = climb(["fast"])
    result, runner = climb(["fast", "fast"], done=first.rungs[1:])
    assert runner.races == [(["fast0"], ["fast0", "fast1"]), ([], ["fast0", "fast1"])]
    assert result.recommended == ["fast0", "fast1"]
