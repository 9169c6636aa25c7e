"""Proves one stack as it would be handed over: its numerics, a rehearsed run, and its speed."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.checker import Checked
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.runner import Runner
from perfadvisor.optimize.rehearsal import (
    BETWEEN_STEPS,
    STEPS_IN_AN_EPOCH,
    Rehearsal,
    rehearse,
    short_epochs,
)
from perfadvisor.optimize.run_time import extra_between_steps
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import Fault
from perfadvisor.results.base import Numerics
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, tried
from perfadvisor.script.editing import patching

#: How the reasons begin for which an optimization is dropped as faulty.
FAILS, CHANGES = "it fails", "it changes the training"
LATER = f"{FAILS} later in the run: "


@dataclass
class Proposal:
    """A stack, and the program that has it: the edited script, with plugins for the rest."""

    stack: list[PluginInfo]
    plugins: list[PluginInfo]
    target: Target | None = None
    edits: patching.Edits | None = None
    numerics: Numerics | None = None
    one_off_seconds: float = 0.0
    outcome: BenchmarkResult | None = None
    rehearsal: Rehearsal | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def has_edits(self) -> bool:
        """That its plugins could take the place of."""
        return bool(
            self.edits and any(not method.plugin.is_tried for method in self.edits.confirmed)
        )

    def take(self, edits: patching.Edits) -> None:
        self.edits, self.plugins, self.target = edits, edits.plugins, edits.script()
        self.outcome = self.rehearsal = None  # those were of another program


def first_to_fail(
    stack: Sequence[PluginInfo], objection: Callable[[list[PluginInfo]], str | None], whole: str
) -> tuple[PluginInfo, str]:
    """Bisects a stack to which there is the objection `whole`. Returns the culprit, and why."""
    passing, failing = 0, len(stack)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if found := objection(list(stack[:middle])):
            failing, whole = middle, found
        else:
            passing = middle
    return stack[failing - 1], whole


@dataclass
class Prover:
    runner: Runner
    discovery: Discovery
    has_patch: bool
    #: Of the real run.
    steps: int | None
    on_activity: Callable[[str], None]
    #: What each stack's first steps took beyond the baseline's, with cold caches.
    _one_offs: dict[str, float] = field(default_factory=dict)
    _answers: list[Numerics] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rehearsed_original: Rehearsal | None = None

    @property
    def is_script(self) -> bool:
        return self.runner.target.kind == "script"

    def _check(self, stack: list[PluginInfo]) -> Checked:
        """Only the first check of a compiler finds its cache cold, whatever its answer is."""
        checked, script = self.runner.check(stack), self.discovery.statuses[0].script
        usual = script.first_step_seconds if script else 0.0
        for plugin in (plugin for plugin in stack if plugin.slow_start or plugin.is_tried):
            seconds = extra_between_steps(usual, checked.one_off_seconds)
            if plugin.slow_start or plugin.name not in self._one_offs:
                self._one_offs[plugin.name] = max(seconds, self._one_offs.get(plugin.name, 0.0))
        return checked

    def objection_to_numerics(self, stack: list[PluginInfo]) -> str | None:
        # The wide tolerance of 16 bits would hide a fault of the others.
        self._answers = []
        exact = [plugin for plugin in stack if not plugin.computes_in]
        needs_own = any(
            not plugin.is_built_in or "data" in plugin.saves or not plugin.patch for plugin in exact
        )
        for checked_stack in [exact, stack] if needs_own and exact != stack else [stack]:
            self.on_activity("checking that it trains the same")
            try:
                checked = self._check(checked_stack)
            except WorkerFailed as failure:
                return f"{FAILS}: {failure}"
            if checked.judgement.answer == "differs":
                return f"{CHANGES}: {checked.judgement.reason}"
            self._answers.append(checked.judgement.answer)
        return None

    def objection_to_own_switch(self, plugin: PluginInfo) -> str | None:
        """For `--try`, of which only the check can tell whether it changes the batches."""
        self.on_activity(f"checking {plugin.name}")
        try:
            judgement = self._check([plugin]).judgement
        except WorkerFailed as failure:
            return f"{FAILS}: {failure}"
        if judgement.has_other_batches:
            plugin.changes = "batches"
        return f"{CHANGES}: {judgement.reason}" if judgement.answer == "differs" else None

    def propose(self, stack: list[PluginInfo], may_withhold: bool = False) -> Proposal:
        """For a stack that has just passed the numerics check.

        With no time to run its edits, this raises `OutOfTime`, unless it `may_withhold` them.
        """
        stack = self.discovery.with_edits(stack)
        proposal = Proposal(stack, stack)
        slow = (self._one_offs.get(plugin.name, 0.0) for plugin in stack)
        proposal.one_off_seconds = max(slow, default=0.0)
        if self.is_script:
            self.on_activity("running the edits")
            status = self.discovery.statuses[0]
            edits = patching.prepare(stack, status, self.runner, self.has_patch, proposal.warnings)
            try:
                if edits.unrun and self.has_patch:  # the budget ended while they ran
                    raise OutOfTime
                why = self._objection_to_both(edits)
            except OutOfTime:
                if not may_withhold:
                    raise
                why = "there was no time to run it"
                edits.confirmation.withheld |= {method.plugin.name: why for method in edits.unrun}
            proposal.take(edits.withheld(why) if why else edits)
        is_unclear = "unclear" in self._answers or changing_batches(stack)
        proposal.numerics = "unclear" if is_unclear else "same"
        return proposal

    def _objection_to_both(self, edits: patching.Edits) -> str | None:
        """Edits and plugins have each been checked, but together they act in another order."""
        self._answers += filter(None, [edits.confirmation.numerics])
        if changing_batches(edits.stack) or not (edits.plugins and (script := edits.script())):
            return None
        try:
            judgement = self.runner.check_program(edits.plugins, script).judgement
        except WorkerFailed as failure:
            return f"with the other optimizations, the script then fails: {failure}"
        self._answers.append(judgement.answer)
        return judgement.reason if judgement.answer == "differs" else None

    def compare(self, proposal: Proposal, budget: Budget) -> BenchmarkResult:
        self.on_activity("timing it against the original")
        return self.runner.benchmark_cross_process(
            [], proposal.plugins, budget, proposal.target, proposal.stack
        )

    @cached_property
    def original(self) -> Rehearsal:
        self.on_activity("running the original with short epochs")
        with self.runner.cold_starts_if(True):
            return rehearse(self.runner, self.discovery, [], None, self.steps)

    def rehearse_the_original(self, beside: Proposal | None = None) -> None:
        """As far as it takes to compare its validation and saving with those of `beside`."""
        own = beside.rehearsal if beside else None
        # With no validation between its steps, all that there is to compare is at its end.
        has_only_an_end = own and own.has_ended and not own.times("validation")
        is_slow = beside and any(plugin.slow_start for plugin in beside.stack)
        if "original" in vars(self) or not own or has_only_an_end or is_slow:
            self.rehearsed_original = self.original
        elif self.rehearsed_original is None and any(map(own.times, BETWEEN_STEPS)):
            self.on_activity("running the original with short epochs")
            is_brief = short_epochs(self.discovery) is not None
            found = rehearse(self.runner, self.discovery, [], None, self.steps, is_brief=is_brief)
            self.rehearsed_original = found

    def rehearse(
        self,
        stack: list[PluginInfo],
        plugins: list[PluginInfo],
        target: Target | None = None,
        may_fork: bool = False,
    ) -> Rehearsal:
        """Its failure is None if the original fails as soon, with epochs that short."""
        self.on_activity("running it through validation and saving")
        may_compile = any(plugin.slow_start for plugin in stack)
        # What is handed over must have run once as the user will start it, launcher and all.
        with self.runner.cold_starts_if(not may_fork or any(tried(stack))):
            found = rehearse(self.runner, self.discovery, plugins, target, self.steps, may_compile)
        if found.has_timed_out:
            hung = Fault("hung", f"it stood between two steps for {found.seconds:.0f} s")
            found.failure = WorkerFailed(hung, stack, "")
        if stack and found.has_ended and len(found.laps) + 1 < self._steps_to_the_end():
            with contextlib.suppress(OutOfTime):  # the script may catch an error, and stop
                if len(self.original.laps) > len(found.laps):
                    early = Fault("error", f"it ends early, after {len(found.laps) + 1} steps")
                    found.failure = WorkerFailed(early, stack, "")
                    return found
        if found.failure:
            # With no time to ask the original, the failure stands.
            with contextlib.suppress(OutOfTime):
                if why := self._why_no_fault_of_its_own(found, found.failure.fault):
                    self.warnings.append(why)
                    found.failure = None
        return found

    def _steps_to_the_end(self) -> float:
        """Of a rehearsal."""
        steps, epoch = self.steps or math.inf, self.discovery.statuses[0].steps_per_epoch
        return (
            STEPS_IN_AN_EPOCH * steps / epoch if epoch and short_epochs(self.discovery) else steps
        )

    def _why_no_fault_of_its_own(self, found: Rehearsal, fault: Fault) -> str | None:
        original, unknown = self.original, "so what follows has not run with the changes"
        if found.has_timed_out and original.has_timed_out and len(original.laps) <= len(found.laps):
            return f"The script's work between two steps took too long to wait for, {unknown}."
        own = original.failure.fault if original.failure else None
        if own and (own.is_like(fault) or 0 < own.steps < fault.steps):
            return f"With short epochs the script itself fails, {unknown}: {own.text}."
        return None

    def objection_to_rehearsal(self, stack: list[PluginInfo]) -> str | None:
        failure = self.rehearse(stack, stack, may_fork=True).failure
        return LATER + str(failure) if failure else None

    def blame(
        self, stack: list[PluginInfo], has_edits: bool, why: str
    ) -> tuple[PluginInfo, str] | None:
        """For a stack that has failed as it would be handed over. None if only its edits do."""
        with contextlib.suppress(OutOfTime):
            if has_edits and not self.objection_to_rehearsal(stack):
                return None
            return first_to_fail(stack, self.objection_to_rehearsal, why)
        return stack[-1], f"{why}; there was no time to tell which optimization is to blame"
