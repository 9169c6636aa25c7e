"""Turns a shortlist into a proven proposal: chooses, checks, rehearses and benchmarks a stack."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from perfadvisor.errors import size_of
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.optimize import rehearsal
from perfadvisor.optimize.candidates import Candidate
from perfadvisor.optimize.choosing import MIN_FRESH_TRIAL_SHARE, Chooser, stack_of
from perfadvisor.optimize.choosing import NO_GAIN as NO_TRIAL_GAIN
from perfadvisor.optimize.estimating import Estimator
from perfadvisor.optimize.proving import (
    FAILS,
    FAILS_LATER,
    NO_OPTION,
    Proposal,
    Prover,
    find_culprit,
)
from perfadvisor.optimize.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import needs
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script.editing import patching

#: Without --budget, the limit is these seconds, or this many start-ups and steps if that is longer.
SECONDS, START_UPS, STEPS = 120, 6, 60
#: Each further benchmark is another chance of a false gain.
MAX_COMPARISONS = 2
#: The plan aims at this share of the limit, since a pair that has begun is always finished.
PLANNED_SHARE = 0.92
#: Without --budget, in-process trials get at least this share of the limit. They get less if an
#: offer, which is likely to gain more, needs the time.
TRYING_SHARE, TRYING_SHARE_BEFORE_AN_OFFER = 0.14, 0.09
#: No result may need more than this share of the device's memory. One that needs this share of its
#: limit is measured with its largest batch.
MAX_DEVICE_SHARE, NEAR_THE_LIMIT = 0.9, 0.75
NO_GAIN = "no gain was shown"


def default_budget_seconds(start_seconds: float, step_seconds: float) -> float:
    return PLANNED_SHARE * max(SECONDS, START_UPS * start_seconds + STEPS * step_seconds)


@dataclass
class Pipeline:
    """Drops optimizations from the chosen stack until one stack is proven, or the time is up."""

    prover: Prover
    plugins: Sequence[PluginInfo]
    budget: Budget
    on_seconds_left: Callable[[float], None]
    is_thorough: bool = False
    #: By optimization name: why it is not handed over.
    dropped: dict[str, str] = field(default_factory=dict)
    #: The latest proposal that was benchmarked.
    compared: Proposal | None = None
    #: The proposal that passed everything, if one did.
    proven: Proposal | None = None
    #: The user's limit on memory, in bytes, if there is one.
    max_memory: int | None = None
    #: The time that is kept for measuring an offer afterwards.
    reserved_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._discovery = self.prover.discovery
        self.trials = Trials(self.prover.runner, self._discovery)
        self.estimator = Estimator(self.prover)

    @property
    def rehearsing_seconds(self) -> float:
        epoch, steps = self._discovery.statuses[0].steps_per_epoch, self.prover.steps
        epochs = min(rehearsal.FEW_EPOCHS, steps / epoch if steps and epoch else math.inf)
        stepping = epochs * rehearsal.STEPS_IN_AN_EPOCH * self._discovery.step_seconds
        if self.budget.strict and self.prover.first_training:
            stepping = rehearsal.WHOLE_RUN_SECONDS
        seconds = self._discovery.restart_seconds + max(rehearsal.SECONDS, stepping)
        return seconds if self.prover.is_script else 0.0

    @property
    def proving_seconds(self) -> float:
        """The time that proving one stack needs. It is reserved before any trial is run."""
        checks = (2 if self.prover.is_script else 1) * forecast.check_seconds(self._discovery)
        if self.prover.is_script:
            checks += self._discovery.start_seconds  # a rehearsal is not forked
        return (
            checks + forecast.cross_process(self._discovery).allowed + 2 * self.rehearsing_seconds
        )

    @property
    def memory_limit(self) -> int:
        """The most memory that a result may need, in bytes."""
        device = min(status.memory_limit for status in self._discovery.statuses)
        return min(self.max_memory or device, round(MAX_DEVICE_SHARE * device))

    def _try_as_an_edit(self, candidate: Candidate) -> str | None:
        """Try an optimization that only the script's options can turn on. Return why it failed."""
        choices = self._discovery.timed_choices(candidate.plugin)
        plugin = candidate.plugin = candidate.plugin.choosing(candidate.plugin.choice or choices[0])
        seconds = self.trials.cost([plugin])
        if self.budget.left() - self.proving_seconds < 2 * seconds and not candidate.is_asked:
            return "there was no time to try its edit"
        if (proposal := self.prover.propose([plugin])).plugins:
            withheld = proposal.edits.confirmation.withheld if proposal.edits else {}
            return withheld.get(plugin.name, NO_OPTION)
        try:
            estimate = self.prover.compare(proposal, Budget(seconds, strict=True)).estimate
        except WorkerFailed as failure:
            return f"{FAILS}: {failure}"
        candidate.share = 1 - 1 / estimate.interval.value
        return None if candidate.share >= MIN_FRESH_TRIAL_SHARE else NO_TRIAL_GAIN

    def choose(
        self, candidates: Sequence[Candidate], trying_share: float
    ) -> tuple[Chooser, list[Candidate]]:
        """Return the candidates that gain in brief trials, and the chooser that found them."""
        for plugin in (candidate.plugin for candidate in candidates if candidate.plugin.is_tried):
            if why := self.prover.why_tried_option_fails(plugin):
                self.dropped[plugin.name] = why
        chooser = Chooser(
            self.plugins,
            self.trials,
            lambda: self.budget.left() - self.proving_seconds - self.reserved_seconds,
            self.prover.on_activity,
            self.is_thorough,
            0 if self.budget.strict else trying_share * self.budget.seconds,
            dropped=self.dropped,
        )
        for candidate in (each for each in candidates if each.plugin.only_as_edit):
            if why := self._try_as_an_edit(candidate):
                self.dropped[candidate.plugin.name] = why
            else:
                chooser.kept.append(candidate)
        others = (candidate for candidate in candidates if not candidate.plugin.only_as_edit)
        return chooser, chooser.choose(
            [candidate for candidate in others if candidate.plugin.name not in self.dropped]
        )

    def run(self, candidates: Sequence[Candidate]) -> None:
        """Choose and prove a stack. If it raises `OutOfTime`, the results so far stay valid."""
        share = TRYING_SHARE_BEFORE_AN_OFFER if self.reserved_seconds else TRYING_SHARE
        chooser, kept = self.choose(candidates, share)
        comparisons = 0
        while kept and comparisons < MAX_COMPARISONS and not self.proven:
            stack = stack_of(kept, self.plugins)
            self.on_seconds_left(max(self.budget.left(), self.proving_seconds))
            if not (proposal := self.prover.propose_after_one_check(stack)):
                if reason := self.prover.why_numerics_fail(stack):
                    culprit = find_culprit(stack, self.prover.why_numerics_fail, reason)
                    # Others may have been passed over for the sake of the one that is now dropped.
                    kept = chooser.reconsider(self._without(kept, *culprit), candidates)
                    continue
                if idle := [each for each in kept if each.plugin in self.prover.idle]:
                    kept = self._without(kept, idle[0].plugin, "it has no effect here")
                    continue
                proposal = self.prover.propose(stack)
            kept = self._prove(proposal, kept)
            comparisons += proposal.outcome is not None
            # After a benchmark that showed no gain, a second one is not worth overrunning the
            # budget.
            is_late = self.budget.left() < self.proving_seconds
            if self.compared and is_late:
                break
        if not self.proven:
            for candidate in kept:
                self.dropped.setdefault(candidate.plugin.name, "there was no time to prove it")

    def _without(self, kept: list[Candidate], culprit: PluginInfo, why: str) -> list[Candidate]:
        """Drop the culprit and whatever requires it. Return the remaining candidates."""
        self.dropped[culprit.name] = why
        dependents = [
            candidate for candidate in kept if needs(candidate.plugin, culprit, self.plugins)
        ]
        self.dropped |= {
            candidate.plugin.name: f"it requires {culprit.name}" for candidate in dependents
        }
        return [candidate for candidate in kept if candidate.plugin.name not in self.dropped]

    def _prove(self, proposal: Proposal, kept: list[Candidate]) -> list[Candidate]:
        """Rehearse and benchmark the proposal. If it fails, return the candidates to try next."""
        for plugin in (plugin for plugin in proposal.plugins if plugin.only_as_edit):
            return self._without(kept, plugin, NO_OPTION)
        if self.prover.is_script:
            proposal.rehearsal = self.prover.rehearse(
                proposal.stack, proposal.plugins, proposal.target
            )
            if failure_later := proposal.rehearsal.failure:
                return self._after_a_failure(proposal, kept, FAILS_LATER + str(failure_later))
            # The benchmark is too short to see a fallback, and would overstate the gain.
            for plugin in proposal.plugins:
                if why := proposal.rehearsal.fallbacks.get(plugin.name):
                    return self._without(kept, plugin, f"it falls back during the run: {why}")
            if why := self._why_too_large(proposal):
                for plugin in (plugin for plugin in proposal.stack if plugin.fills_a_cache):
                    return self._without(kept, plugin, why)
                return self._without(
                    kept, *find_culprit(proposal.stack, self._why_stack_is_too_large, why)
                )
            # Whatever speeds the steps up may slow validation down.
            self.prover.rehearse_the_original(beside=proposal)
        # A small gain could use up all the time, and an offer is likely to gain more.
        for_the_offer = self.reserved_seconds and max(self.reserved_seconds, self.budget.left() / 2)
        seconds, is_strict = self.budget.left() - for_the_offer, self.budget.strict
        seconds = max(
            seconds, min(self.budget.left(), forecast.cross_process(self._discovery).allowed)
        )
        self.on_seconds_left(max(seconds, forecast.cross_process(self._discovery).least))
        # The benchmark gets the minimum number of pairs, but no extension for a clearer verdict.
        budget = Budget(seconds if is_strict else max(1.0, seconds), is_strict, may_gain_much=False)
        budget.ends_when_clear = True
        try:
            proposal.outcome = self.prover.compare(proposal, budget)
        except WorkerFailed as failure:
            return self._after_a_failure(proposal, kept, f"{FAILS}: {failure}")
        self.compared = proposal
        if proposal.outcome.diverged:
            return self._drop_least_certain(kept, "its weights became NaN")
        before = proposal.outcome.reference.peak_memory_bytes or 0
        if (proposal.outcome.candidate.peak_memory_bytes or 0) > max(self.memory_limit, before):
            return self._drop_least_certain(
                kept, f"it needs more than {size_of(self.memory_limit)}"
            )
        if not self.estimator.is_a_gain(proposal):
            is_faster = proposal.outcome.estimate.verdict == "faster"
            why = "the steps get faster, but the whole run may not" if is_faster else NO_GAIN
            return self._drop_least_certain(kept, why)
        self.proven = proposal
        return kept

    def _why_too_large(self, proposal: Proposal) -> str | None:
        """Return why the proposal needs too much memory, or None. One that is near gets a run."""
        is_near = (proposal.highest_peak or 0) > NEAR_THE_LIMIT * self.memory_limit
        if not (self.max_memory or is_near):
            return None
        self.prover.on_activity("measuring its memory")
        run = self.prover.runner.follow_memory(proposal.plugins, proposal.target)
        proposal.peak_bytes = run.total_bytes
        peak = proposal.highest_peak or 0
        # Without a limit from the user, what needs no more than the original is no risk.
        fits = peak <= self.memory_limit or (not self.max_memory and peak <= self._original_peak)
        if run.is_out_of_memory or not fits:
            return f"it needs too much memory: more than {size_of(self.memory_limit)}"
        return None

    @cached_property
    def _original_peak(self) -> int:
        return self.prover.runner.follow_memory([]).total_bytes

    def _why_stack_is_too_large(self, stack: list[PluginInfo]) -> str | None:
        prover = self.prover
        edits = patching.draft(stack, self._discovery.statuses[0], prover.runner, prover.has_patch)
        return self._why_too_large(Proposal(stack, edits.plugins, edits.script(), peak_bytes=2**62))

    def _after_a_failure(
        self, proposal: Proposal, kept: list[Candidate], why: str
    ) -> list[Candidate]:
        """Drop the optimization that is to blame. If only the edits are, try again with plugins."""
        self.compared, edits = None, proposal.edits
        if blamed := self.prover.blame(proposal.stack, proposal.has_edits, why):
            return self._without(kept, *blamed)
        assert edits is not None
        # So far, only the edited script may have taken the numerics check.
        if reason := self.prover.why_numerics_fail(proposal.stack):
            culprit = find_culprit(proposal.stack, self.prover.why_numerics_fail, reason)
            return self._without(kept, *culprit)
        proposal.take(edits.withheld(why))
        proposal.numerics = self.prover.numerics_of(proposal.stack)
        return self._prove(proposal, kept)

    def _drop_least_certain(self, kept: list[Candidate], why: str) -> list[Candidate]:
        """Drop the compilers or, if there are none, the half of the stack that saves the least.

        Compilers go first because they had no trial and cost the most.
        """
        surer = sorted(
            (candidate for candidate in kept if not candidate.plugin.slow_start),
            key=lambda candidate: -candidate.share,
        )
        surer = surer if len(surer) < len(kept) else surer[: len(surer) // 2]
        self.dropped |= {candidate.plugin.name: why for candidate in kept if candidate not in surer}
        return surer
