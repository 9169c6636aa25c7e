import math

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
from perfadvisor.measure.search import Search
from perfadvisor.measure.trials import Trials
from perfadvisor.results.races import Figures, LadderResult, Rung, SearchResult


class PlantedLab:
    """`effects` has a factor on the step time for each set of names that is all on."""

    def __init__(self, effects, noise=0.0):
        self.effects, self.noise, self.races = effects, noise, []

    def step_ms(self, names):
        return 100 * math.prod(f for group, f in self.effects.items() if set(group) <= set(names))

    def check(self, stack):
        return Checked(Judgement("differs" if stack[-1].name == "w" else "same"), True, None, 8.0)

    def race(self, reference, candidate, seconds, strict):
        names = ["".join(card.name for card in stack) for stack in (reference, candidate)]
        self.races.append(tuple(names))
        old, new = map(self.step_ms, names)
        rounds = make_rounds([[(old, new * (1 + self.noise * n))] * 2 for n in (-1, 0, 1)])
        figures = [
            Figures(step_ms=self.step_ms(each), peak_memory_bytes=60 if "m" in each else 100)
            for each in names
        ]
        return Outcome(rounds, stats.estimate(rounds), *figures, [None] * len(candidate), seconds=1)


def search(names, effects, noise=0.0, policy=Search, seconds=1000, **fields):
    cards = [Card(name=name, **fields.get(name, {})) for name in names]
    survey = Survey([], 0.1, 4, 1, {}, phases={"data": 0.08, "backward": 0.02})
    rungs = [Rung(name="baseline", verdict="baseline", kept=True)]
    kind = SearchResult if policy is Search else LadderResult
    result, runner = (
        kind(environment=ENVIRONMENT, settings={}, rungs=rungs),
        PlantedLab(effects, noise),
    )
    policy(result, cards, Trials(survey, runner), Budget(seconds, strict=True)).climb()
    return result, runner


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
    result, runner = search("ab", {"b": 0.5}, **saves)
    assert runner.races == [("", "b"), ("b", "ab"), ("", "b")]
    assert (result.recommended, round(result.total.value, 6)) == (["b"], 2)


def test_a_rung_that_a_later_one_makes_useless_is_taken_out():
    assert winner("ab", {"a": 0.8, "b": 0.5, "ab": 1 / 0.8}) == "b"


def test_a_rival_takes_the_place_only_if_it_is_faster():
    rivals = {"a": {"conflicts": ["b", "c"]}, "b": {"conflicts": ["c"]}}
    assert winner("abc", {"a": 0.8, "b": 0.5, "c": 0.5}, **rivals) == "b"


def test_what_a_winner_requires_stays_and_a_wrong_one_never_runs():
    needs = {"b": {"requires": ["a"]}, "c": {"requires": ["w"]}}
    result, runner = search("awbc", {"a": 1.1, "b": 0.5, "w": 0.1, "c": 0.1}, **needs)
    assert result.recommended == ["a", "b"] and "w" not in str(runner.races)


def test_gains_too_small_to_show_alone_are_kept_if_they_add_up():
    assert winner("abc", dict.fromkeys("abc", 0.95), noise=0.03) == "abc"
    assert winner("abc", {}, noise=0.03) == ""


def test_a_spent_budget_names_what_was_not_tried():
    result, _ = search("abc", {"a": 0.5, "b": 0.5}, seconds=0)
    assert (result.recommended, result.untried) == (["a"], ["b", "c"])


@given(st.dictionaries(st.text("abcd", min_size=1, max_size=2), st.sampled_from([0.5, 0.9, 1.3])))
def test_whatever_the_effects_the_total_is_the_winners_own(effects):
    result, runner = search("abcd", effects, b={"requires": ["a"]}, c={"conflicts": ["d"]})
    names = set(result.recommended)
    assert not {"c", "d"} <= names and ("b" not in names or "a" in names)
    if names:
        assert result.total.low > 1
        assert math.isclose(result.total.value, 100 / runner.step_ms(names))


def test_the_one_off_cost_pays_back_and_memory_is_a_goal_of_its_own():
    fields = {"a": {"slow_start": True}, "m": {"goal": "memory"}, "n": {"goal": "memory"}}
    result, _ = search("amn", {"a": 0.5, "m": 1.3, "n": 1.3}, policy=Ladder, **fields)
    _, compiled, saving, useless = result.rungs
    assert (compiled.one_off_seconds, compiled.pays_back_after_steps) == (8, 160)
    assert (saving.verdict, saving.kept, useless.kept) == ("slower", True, False)
    assert "saves 40% of the peak memory" in saving.reason
