"""The search for the best stack, which a fixed order misses.

It climbs by likely gain, tries the dropped again on top of the result and in pairs, and takes out
what adds nothing. The ladder's ending then checks the winner, and races it afresh.
"""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.policy.conclusion import Conclusion
from perfadvisor.measure.policy.ladder import Ladder
from perfadvisor.measure.policy.prospects import likely_gain
from perfadvisor.measure.race import Outcome
from perfadvisor.process.worker import OutOfTime
from perfadvisor.registry.selection import in_order, prerequisites
from perfadvisor.results.base import Interval
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Rung, SearchResult, Stage, Trial

#: The share of the budget that may be spent when each stage ends. The rest confirms the winner.
STAGE_ENDS: dict[Stage, float] = {"climb": 0.5, "retry": 0.58, "pair": 0.66, "prune": 0.82}
#: A search races most rungs more than once, and so gets this many times a ladder's time.
SEARCH_FACTOR = 3
#: Below this speedup, no partner is likely to make up for a rung.
HOPELESS = 0.5


class _AfterSearch(Conclusion):
    def _lone_race(self) -> None:
        return None  # the winner was picked from several, which flatters it

    def _gains_multiply(self, stack: Sequence[Card]) -> bool:
        return False  # each rung's latest race was on another stack

    def _finalists(self) -> list[Card]:
        return self.standing.kept()

    def confirm(self) -> None:
        if kept := self.standing.kept():
            self._race_total(kept)

    def _confirmed(self, stack: list[Card], total: Interval) -> list[Card]:
        return stack if self.result.total_verdict == "faster" else []


@dataclass
class Search(Ladder):
    result: SearchResult
    ending = _AfterSearch

    def __post_init__(self) -> None:
        self.named = {card.name for card in self.cards}  # so that none is left out
        super().__post_init__()

    def seconds_left(self) -> float:
        self.budget.unless_given(self.budget.spent() + SEARCH_FACTOR * super().seconds_left())
        return self.budget.left()

    def _try_all(self) -> None:
        self.seconds_left()
        self._vetted: dict[str, Card] = {}
        self._replaced: set[str] = set()
        self._latest_phases = self.trials.survey.phases
        self._began_with = self.budget.left()
        self.schedule.races = len(self.cards)
        for card in filter(self.trials.survey.settles, self.cards):
            self._record(self.trials.settled(card))
        stages = self._climb, self._retry, self._try_pairs, self._prune
        with contextlib.suppress(OutOfTime):
            for stage, work in zip(STAGE_ENDS, stages, strict=True):
                self._stage = stage
                work()
        tried = {rung.name for rung in self.result.rungs}
        self.result.untried += [card.name for card in self.cards if card.name not in tried]
        self.result.rungs[1:] = sorted(self.result.rungs[1:], key=lambda rung: not rung.speedup)

    def _seconds_left(self) -> float:
        return self.budget.left() - (1 - STAGE_ENDS[self._stage]) * self._began_with

    def _record(self, rung: Rung) -> None:
        """A rung shows its latest race; `trials` has them all."""
        names = [each.name for each in self.result.rungs]
        if rung.name in names[1:]:
            self.result.rungs[names.index(rung.name, 1)] = rung
        else:
            self.result.rungs.append(rung)
        self._finish(rung)

    def _with_needs(self, card: Card) -> list[Card] | None:
        """The card and what it requires, all vetted. If that fails, its rung says why."""
        survey = self.trials.survey
        new: list[Card] = []
        needs = prerequisites(card, self.cards)
        for each in [*(c for c in needs if not survey.answer(c).in_effect), card]:
            if each.name not in self._vetted and not self.trials.survey.settles(each):
                below = self.standing.in_order([*self.standing.clear_of([each]), *new])
                if isinstance(vetted := self.trials.vet(each, below), Rung):
                    self._record(vetted)
                else:
                    self._vetted[each.name] = vetted
            if each.name not in self._vetted:
                if each is not card:
                    reason = f"it requires {each.name}, which cannot be used"
                    self._record(Rung(name=card.name, verdict="unavailable", reason=reason))
                return None
            new.append(self._vetted[each.name])
        return new

    def _race(
        self, card: Card, old: list[Card], new: list[Card], budget: Budget
    ) -> tuple[Rung, Outcome | None]:
        rung, outcome = self.trials.race(card, old, new, budget)
        self.result.trials.append(
            Trial(
                stage=self._stage,
                reference=[each.label for each in old],
                candidate=[each.label for each in new],
                verdict=rung.verdict,
                speedup=rung.speedup,
            )
        )
        return rung, outcome

    def _judge(self, rung: Rung, outcome: Outcome, has_rivals: bool) -> None:
        # One that changes nothing stays for now: it may be the half of a gain.
        is_free = self._stage == "climb" and not has_rivals and rung.verdict != "slower"
        rung.kept = rung.verdict == "faster" or is_free

    def _add(self, cards: Sequence[Card], seconds: float) -> None:
        """Adds the cards to the best stack, in place of their rivals, if the race allows."""
        groups = [self._with_needs(card) for card in cards]
        if None in groups:
            return
        new = [card for group in groups for card in group or ()]
        if any(one.conflicts_with(other) for one, other in itertools.combinations(new, 2)):
            return
        old, stack = (
            self.standing.kept(),
            self.standing.in_order([*self.standing.clear_of(new), *new]),
        )
        rung = self._challenge(
            new[-1], old, stack, *self._race(new[-1], old, stack, _at_least(seconds))
        )
        if self._stage == "pair" and not rung.kept:
            return
        added = [card for card in stack if card not in old]
        for card in added if rung.kept else new[-1:]:
            own = rung.model_copy(update={"name": card.name, "choice": card.choice})
            if partners := [other.name for other in added if other is not card]:
                own.say_first(f"measured together with {', '.join(partners)}")
            self._record(own)
        if rung.kept:
            self._latest_phases = rung.phases_ms or self._latest_phases
            self._replaced |= {card.name for card in old if card not in stack}

    def _climb(self) -> None:
        waiting = [card for card in self.cards if not self.trials.survey.settles(card)]
        while waiting:
            best, *rest = sorted(waiting, key=lambda card: -likely_gain(card, self._latest_phases))
            # What it comes after goes first, unless that would spend the budget on compiling.
            card = in_order([best, *(each for each in rest if not each.slow_start)])[0]
            left = self._seconds_left()
            seconds = left / len(waiting) - self.schedule.forecast.check_seconds
            waiting.remove(card)
            compiling = self.schedule.forecast.compile_seconds if card.slow_start else 0
            if not self.result.trials or left >= compiling:
                self._add([card], seconds)

    def _dropped(self) -> list[Card]:
        """Those that lost a race, the closest first."""
        rungs = [r for r in self.result.rungs[1:] if not r.kept and r.verdict != "changes_results"]
        values = {r.name: r.speedup.value for r in rungs if r.speedup and r.name in self._vetted}
        return [self._vetted[name] for name in sorted(values, key=lambda name: -values[name])]

    def _was_raced(self, *stacks: Sequence[Card]) -> bool:
        labels = [[card.label for card in stack] for stack in stacks]
        return any([t.reference, t.candidate] == labels for t in self.result.trials)

    def _retry(self) -> None:
        dropped = self._dropped()
        for done, card in enumerate(dropped):
            kept, left = self.standing.kept(), self._seconds_left()
            is_new = self.standing.rung_of(card).on_top_of != [each.name for each in kept]
            if left > 0 and is_new and card not in kept and card.name not in self._replaced:
                self._add([card], left / (len(dropped) - done))

    def _try_pairs(self) -> None:
        speedups = [(card, self.standing.rung_of(card).speedup) for card in self._dropped()]
        hopeful = [card for card, speedup in speedups if speedup and speedup.value > HOPELESS]
        pairs = [(a, b) for a, b in itertools.combinations(hopeful, 2) if not a.conflicts_with(b)]
        for done, pair in enumerate(pairs):
            left = self._seconds_left()
            if left > 0 and not any(card in self.standing.kept() for card in pair):
                self._add(self.standing.in_order(pair), left / (len(pairs) - done))

    def _prune(self) -> None:
        """The least proven go first. Each is raced out of the stack as it then is."""
        full = self.standing.kept()
        doubtful: list[Card] = []
        order = sorted(full, key=lambda card: _gain(self.standing.rung_of(card)))
        # What others require goes last, since they may be taken out first.
        needed = [each for card in full for each in prerequisites(card, full)]
        order.sort(key=needed.count)
        for done, card in enumerate(order):
            stack, before = self.standing.kept(), self.standing.rung_of(card)
            rest = self.standing.without(stack, [card])
            if len(rest) != len(stack) - 1:
                continue  # another one requires it
            left = self._seconds_left()
            rung = before
            if not self._was_raced(rest, stack):
                if left <= 0 and before.verdict == "faster":
                    continue
                rung, outcome = self._race(card, rest, stack, _at_least(left / (len(order) - done)))
                if outcome is None:  # it may be the stack without it that failed
                    continue
            still_likely = before.verdict == "faster" and rung.verdict == "unclear"
            rung.kept = bool(rung.speedup and rung.speedup.low > 1) or (
                still_likely and _gain(rung) > 1
            )
            if not rung.kept:
                rung.say_first("taken out: it was not shown to add anything")
                if rung.verdict != "slower":
                    doubtful.append(card)
            self._record(rung)
        self._put_back_if_they_add_up(doubtful)

    def _put_back_if_they_add_up(self, doubtful: list[Card]) -> None:
        """Gains that are each too small to show can be large enough together."""
        likely = [card for card in doubtful if _gain(self.standing.rung_of(card)) > 1]
        likely.sort(key=lambda card: -_gain(self.standing.rung_of(card)))
        # The best alone first, or ones that do nothing would ride in on its gain.
        while len(likely) > 1 and self._put_back(likely[:1]):
            del likely[0]
        if len(likely) > 1:
            self._put_back(likely)

    def _put_back(self, cards: list[Card]) -> bool:
        stack = self.standing.in_order([*self.standing.kept(), *cards])
        needs = (need for card in cards for need in prerequisites(card, self.cards))
        if not all(
            self.standing.rung_of(need).verdict == "already_on"
            or need.is_among([c.name for c in stack])
            for need in needs
        ):
            return False
        rung, _ = self._race(
            cards[0], self.standing.kept(), stack, _at_least(self._seconds_left() / 2)
        )
        if rung.verdict != "faster":
            return False
        if len(cards) == 1:
            self._record(rung)
        for card in cards:
            self.standing.rung_of(card).kept = True
            if others := ", ".join(each.name for each in cards if each is not card):
                self.standing.rung_of(
                    card
                ).reason = f"shown to be faster only together with {others}"
        return True


def _at_least(seconds: float) -> Budget:
    """Never strict: a few rungs with a verdict are worth more than all with none."""
    return Budget(seconds, strict=False)


def _gain(rung: Rung) -> float:
    return rung.speedup.value if rung.speedup else 1.0
