"""From a profile to a proven proposal: choose, check, compare, rehearse, and bisect on failure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.policy.forecast import Forecast
from perfadvisor.optimize import rehearsal
from perfadvisor.optimize.candidates import Candidate
from perfadvisor.optimize.choosing import choose, stack_of
from perfadvisor.optimize.proving import LATER, Proposal, Prover, first_to_fail
from perfadvisor.optimize.run_time import RunTime, extra_between_steps
from perfadvisor.optimize.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Schedule
from perfadvisor.registry.selection import needs
from perfadvisor.results.base import Interval
from perfadvisor.results.cards import Card

#: Without --budget: these seconds, or the time of so many start-ups and steps if that is longer.
SECONDS, START_UPS, STEPS = 120, 6, 60
#: Each further comparison is another chance of a false gain.
MOST_COMPARISONS = 2
#: More than this buys little: the comparison ends sooner if its interval is narrow.
MOST_COMPARING_SECONDS = 45
#: What `perfadvisor run` takes before the script starts, to read the plugins and stage the probe.
RUN_START_SECONDS = 1.5


def usual_limit(start_seconds: float, step_seconds: float) -> float:
    return max(SECONDS, START_UPS * start_seconds + STEPS * step_seconds)


@dataclass
class Pipeline:
    prover: Prover
    cards: Sequence[Card]
    budget: Budget
    on_seconds_left: Callable[[float], None]
    #: By optimization, why it is not handed over.
    dropped: dict[str, str] = field(default_factory=dict)
    #: The latest that was timed; and one that has passed everything.
    compared: Proposal | None = None
    proven: Proposal | None = None

    def __post_init__(self) -> None:
        self._survey, self._forecast = self.prover.survey, Forecast(self.prover.survey)

    @property
    def rehearsing_seconds(self) -> float:
        steps = rehearsal.FEW_EPOCHS * rehearsal.STEPS_IN_AN_EPOCH * self._survey.step_seconds
        return (
            self._survey.restart_seconds + max(rehearsal.SECONDS, steps)
        ) * self.prover.is_script

    @property
    def proving_seconds(self) -> float:
        """What is reserved before anything else is done."""
        checks = (3 if self.prover.is_script else 1) * self._forecast.check_seconds
        return checks + self._forecast.fresh_race().allowed + 2 * self.rehearsing_seconds

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Raises `OutOfTime`. What was found until then stays."""
        trials = Trials(self.prover.runner, self._survey)
        trying = sum(trials.cost(each.card) for each in candidates if not each.card.slow_start)
        self._expect(trying + self.proving_seconds + MOST_COMPARING_SECONDS / 2)
        choice = choose(
            candidates,
            self.cards,
            trials,
            lambda: self.budget.left() - self.proving_seconds,
            self.prover.on_activity,
        )
        self.dropped |= choice.dropped
        kept, comparisons = choice.kept, 0
        while kept and comparisons < MOST_COMPARISONS and not self.proven:
            stack = stack_of(kept, self.cards)
            self._expect(self.proving_seconds + MOST_COMPARING_SECONDS / 2)
            if objection := self.prover.objection_to_numerics(stack):
                culprit = first_to_fail(stack, self.prover.objection_to_numerics, objection)
                kept = self._without(kept, *culprit)
                continue
            comparisons += 1
            kept = self._prove(self.prover.propose(stack), kept)
            if comparisons and not self.proven and self.budget.left() < self.proving_seconds / 2:
                break
        for each in kept if not self.proven else ():
            self.dropped.setdefault(each.card.name, "there was no time to prove it")

    def _expect(self, seconds: float) -> None:
        self.on_seconds_left(min(seconds, max(self.budget.left(), self.proving_seconds)))

    def _without(self, kept: list[Candidate], culprit: Card, why: str) -> list[Candidate]:
        self.dropped[culprit.name] = why
        needing = [each for each in kept if needs(each.card, culprit, self.cards)]
        self.dropped |= {each.card.name: f"it requires {culprit.name}" for each in needing}
        return [each for each in kept if each.card.name not in self.dropped]

    def _prove(self, proposal: Proposal, kept: list[Candidate]) -> list[Candidate]:
        """Returns what is left to try, if it fails."""
        least = self._forecast.fresh_race().allowed
        seconds = min(MOST_COMPARING_SECONDS, self.budget.left() - 2 * self.rehearsing_seconds)
        self.on_seconds_left(max(least, seconds) + 2 * self.rehearsing_seconds)
        try:
            # It takes the pairs that a verdict needs, but is not extended to get a better one.
            is_strict = self.budget.strict
            budget = Budget(
                seconds if is_strict else max(least, seconds), is_strict, may_gain_much=False
            )
            proposal.outcome = self.prover.compare(proposal, budget)
        except WorkerFailed as failure:
            return self._after_a_failure(proposal, kept, f"it fails: {failure}")
        self.compared = proposal
        if proposal.outcome.diverged:
            return self._the_surer_half(kept, "its weights became NaN")
        if not self.is_a_gain(proposal):
            return self._the_surer_half(kept, "no gain was shown")
        if self.prover.is_script:
            self.on_seconds_left(2 * self.rehearsing_seconds)
            proposal.rehearsal = self.prover.rehearse(
                proposal.stack, proposal.plugins, proposal.target
            )
            if failure_later := proposal.rehearsal.failure:
                return self._after_a_failure(proposal, kept, LATER + str(failure_later))
            # Whatever speeds the steps up may slow validation or saving down.
            self.on_seconds_left(self.rehearsing_seconds)
            _ = self.prover.original
        self.proven = proposal if self.is_a_gain(proposal) else None
        return kept if self.proven else self._the_surer_half(kept, "the whole run gains nothing")

    def _after_a_failure(
        self, proposal: Proposal, kept: list[Candidate], why: str
    ) -> list[Candidate]:
        self.compared, edits = None, proposal.edits
        if blamed := self.prover.blame(proposal.stack, bool(proposal.target), why):
            return self._without(kept, *blamed)
        assert edits is not None
        proposal.take(edits.withheld(why))
        return self._prove(proposal, kept)

    def _the_surer_half(self, kept: list[Candidate], why: str) -> list[Candidate]:
        """What compiles is the first to go, since it had no trial and costs the most."""
        surer = sorted((e for e in kept if not e.card.slow_start), key=lambda each: -each.share)
        surer = surer if len(surer) < len(kept) else surer[: len(surer) // 2]
        self.dropped |= {each.card.name: why for each in kept if each not in surer}
        return surer

    def _between_steps(self, run: rehearsal.Rehearsal | None) -> float:
        status, steps = self._survey.statuses[0], self.prover.steps
        schedule = status.script.schedule if status.script else Schedule()
        epoch = status.steps_per_epoch
        return run.seconds_between_steps(schedule, steps or 0, epoch) if run else 0.0

    def run_time(self, proposal: Proposal | None) -> RunTime | None:
        """Of the original. None if its length is unknown."""
        if not (steps := self.prover.steps):
            return None
        timed = proposal and proposal.outcome and proposal.outcome.reference.step_ms
        seen = self.prover.original if self.prover.has_rehearsed_the_original else None
        other = self._between_steps(seen or (proposal.rehearsal if proposal else None))
        step = timed / 1000 if timed else self._survey.step_seconds
        return RunTime(steps, self._survey.start_seconds, step, other)

    def extra_seconds(self, proposal: Proposal, is_worst_case: bool = False) -> float:
        """What the change costs once, and between the steps."""
        assert proposal.outcome is not None
        before, after = proposal.outcome.reference, proposal.outcome.candidate
        warming = extra_between_steps(before.warm_up_seconds or 0, after.warm_up_seconds or 0)
        extra = max(proposal.one_off_seconds, warming)
        if proposal.plugins and self.prover.is_script:
            extra += RUN_START_SECONDS
        if (run := proposal.rehearsal) and self.prover.has_rehearsed_the_original:
            original, own = map(self._between_steps, (self.prover.original, run))
            extra += (
                max(0.0, own - original) if is_worst_case else extra_between_steps(original, own)
            )
        if run and any(card.slow_start for card in proposal.stack):  # as a short last batch does
            extra += extra_between_steps(
                len(run.laps) * (after.step_ms or 0) / 1000, run.stepping_seconds
            )
        return extra

    def speedup(self, proposal: Proposal) -> Interval:
        """Of the whole run or, where its length is unknown, of a step."""
        assert proposal.outcome is not None
        of_a_step, run = proposal.outcome.estimate.interval, self.run_time(proposal)
        if run is None:
            return of_a_step
        found = run.speedup(of_a_step, self.extra_seconds(proposal))
        found.low = run.speedup(of_a_step, self.extra_seconds(proposal, is_worst_case=True)).low
        return found

    def is_a_gain(self, proposal: Proposal) -> bool:
        assert proposal.outcome is not None
        found = proposal.outcome.estimate
        return found.verdict == "faster" and self.speedup(proposal).low > 1
