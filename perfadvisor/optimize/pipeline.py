"""From a profile to a proven proposal: choose, check, rehearse, compare, and bisect on failure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.optimize import rehearsal
from perfadvisor.optimize.candidates import Candidate
from perfadvisor.optimize.choosing import Chooser, stack_of
from perfadvisor.optimize.estimating import Estimator
from perfadvisor.optimize.proving import FAILS, LATER, Proposal, Prover, first_to_fail
from perfadvisor.optimize.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import needs
from perfadvisor.results.plugin_info import PluginInfo

#: Without --budget: these seconds, or the time of so many start-ups and steps if that is longer.
SECONDS, START_UPS, STEPS = 120, 6, 60
#: Each further comparison is another chance of a false gain.
MOST_COMPARISONS = 2
#: The plan aims at this share of the limit, since a pair that has begun is finished.
PLANNED_SHARE = 0.92
#: Of the limit, for the trials.
TRYING_SHARE = 0.09
NO_GAIN = "no gain was shown"


def usual_limit(start_seconds: float, step_seconds: float) -> float:
    return PLANNED_SHARE * max(SECONDS, START_UPS * start_seconds + STEPS * step_seconds)


@dataclass
class Pipeline:
    prover: Prover
    plugins: Sequence[PluginInfo]
    budget: Budget
    on_seconds_left: Callable[[float], None]
    is_thorough: bool = False
    #: By optimization, why it is not handed over.
    dropped: dict[str, str] = field(default_factory=dict)
    #: The latest that was timed; and one that has passed everything.
    compared: Proposal | None = None
    proven: Proposal | None = None

    def __post_init__(self) -> None:
        self._discovery = self.prover.discovery
        self.trials = Trials(self.prover.runner, self._discovery)
        self.estimator = Estimator(self.prover)

    @property
    def rehearsing_seconds(self) -> float:
        epoch, steps = self._discovery.statuses[0].steps_per_epoch, self.prover.steps
        epochs = min(rehearsal.FEW_EPOCHS, steps / epoch if steps and epoch else math.inf)
        stepping = epochs * rehearsal.STEPS_IN_AN_EPOCH * self._discovery.step_seconds
        seconds = self._discovery.restart_seconds + max(rehearsal.SECONDS, stepping)
        return seconds if self.prover.is_script else 0.0

    @property
    def proving_seconds(self) -> float:
        """What is reserved before anything else is done."""
        checks = (3 if self.prover.is_script else 1) * forecast.check_seconds(self._discovery)
        checks += self._discovery.start_seconds * self.prover.is_script  # a rehearsal is not forked
        return (
            checks + forecast.cross_process(self._discovery).allowed + 2 * self.rehearsing_seconds
        )

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Raises `OutOfTime`. What was found until then stays."""
        for plugin in (each.plugin for each in candidates if each.plugin.is_tried):
            if why := self.prover.objection_to_own_switch(plugin):
                self.dropped[plugin.name] = why
        chooser = Chooser(
            self.plugins,
            self.trials,
            lambda: self.budget.left() - self.proving_seconds,
            self.prover.on_activity,
            self.is_thorough,
            0 if self.budget.strict else TRYING_SHARE * self.budget.seconds,
            dropped=self.dropped,
        )
        kept = chooser.choose([e for e in candidates if e.plugin.name not in self.dropped])
        comparisons = 0
        while kept and comparisons < MOST_COMPARISONS and not self.proven:
            stack = stack_of(kept, self.plugins)
            self.on_seconds_left(max(self.budget.left(), self.proving_seconds))
            if objection := self.prover.objection_to_numerics(stack):
                culprit = first_to_fail(stack, self.prover.objection_to_numerics, objection)
                kept = self._without(kept, *culprit)
                continue
            kept = self._prove(proposal := self.prover.propose(stack), kept)
            comparisons += proposal.outcome is not None
            # A second comparison of steps that gained nothing is not worth an overrun.
            is_late = self.budget.left() < self.proving_seconds
            if self.compared and is_late:
                break
        for each in kept if not self.proven else ():
            self.dropped.setdefault(each.plugin.name, "there was no time to prove it")

    def _without(self, kept: list[Candidate], culprit: PluginInfo, why: str) -> list[Candidate]:
        self.dropped[culprit.name] = why
        needing = [each for each in kept if needs(each.plugin, culprit, self.plugins)]
        self.dropped |= {each.plugin.name: f"it requires {culprit.name}" for each in needing}
        return [each for each in kept if each.plugin.name not in self.dropped]

    def _prove(self, proposal: Proposal, kept: list[Candidate]) -> list[Candidate]:
        """Returns what is left to try, if it fails."""
        if self.prover.is_script:
            proposal.rehearsal = self.prover.rehearse(
                proposal.stack, proposal.plugins, proposal.target
            )
            if failure_later := proposal.rehearsal.failure:
                return self._after_a_failure(proposal, kept, LATER + str(failure_later))
            # Whatever speeds the steps up may slow validation down.
            self.prover.rehearse_the_original(beside=proposal)
        seconds, is_strict = self.budget.left(), self.budget.strict
        self.on_seconds_left(max(seconds, forecast.cross_process(self._discovery).least))
        # It takes the pairs that a verdict needs, but is not extended to get a better one.
        budget = Budget(seconds if is_strict else max(1.0, seconds), is_strict, may_gain_much=False)
        budget.ends_when_clear = True
        try:
            proposal.outcome = self.prover.compare(proposal, budget)
        except WorkerFailed as failure:
            return self._after_a_failure(proposal, kept, f"{FAILS}: {failure}")
        self.compared = proposal
        if proposal.outcome.diverged:
            return self._the_surer_half(kept, "its weights became NaN")
        if not self.estimator.is_a_gain(proposal):
            is_faster = proposal.outcome.estimate.verdict == "faster"
            why = "the steps get faster, but not surely the whole run" if is_faster else NO_GAIN
            return self._the_surer_half(kept, why)
        self.proven = proposal
        return kept

    def _after_a_failure(
        self, proposal: Proposal, kept: list[Candidate], why: str
    ) -> list[Candidate]:
        self.compared, edits = None, proposal.edits
        if blamed := self.prover.blame(proposal.stack, proposal.has_edits, why):
            return self._without(kept, *blamed)
        assert edits is not None
        proposal.take(edits.withheld(why))
        return self._prove(proposal, kept)

    def _the_surer_half(self, kept: list[Candidate], why: str) -> list[Candidate]:
        """What compiles is the first to go, since it had no trial and costs the most."""
        surer = sorted((e for e in kept if not e.plugin.slow_start), key=lambda each: -each.share)
        surer = surer if len(surer) < len(kept) else surer[: len(surer) // 2]
        self.dropped |= {each.plugin.name: why for each in kept if each not in surer}
        return surer
