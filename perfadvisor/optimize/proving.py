"""Proves a stack as it would be handed over: by numerics, a rehearsal, and a benchmark."""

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
    first_of_short_trainings,
    rehearse,
    short_epochs,
)
from perfadvisor.optimize.run_time import extra_beyond_noise
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import BATCHES_SETTING, Fault
from perfadvisor.results.base import Numerics
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, tried
from perfadvisor.script.editing import patching

#: The reason for dropping a faulty optimization begins with one of these.
FAILS, CHANGES = "it fails", "it changes the training"
FAILS_LATER = f"{FAILS} later in the run: "
ONLY_THE_FIRST = "it would reach only the first of the script's trainings"
NO_OPTION = "none of the script's options turns it on"


@dataclass
class Proposal:
    """A stack, and the program that implements it: the edited script, plus plugins for the rest."""

    stack: list[PluginInfo]
    #: The part of the stack that is applied by plugins, since no edit covers it.
    plugins: list[PluginInfo]
    #: The edited script, or None if nothing is edited.
    target: Target | None = None
    edits: patching.Edits | None = None
    numerics: Numerics | None = None
    one_off_seconds: float = 0.0
    outcome: BenchmarkResult | None = None
    rehearsal: Rehearsal | None = None
    #: The peak of its memory run, if it had one.
    peak_bytes: int | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def has_edits(self) -> bool:
        """Whether it has edits that plugins could replace, if the edits turn out to fail."""
        return bool(
            self.edits and any(not method.plugin.is_tried for method in self.edits.confirmed)
        )

    @property
    def highest_peak(self) -> int | None:
        """The most memory that any of its runs has needed."""
        timed = self.outcome and self.outcome.candidate.peak_memory_bytes
        run = self.rehearsal or Rehearsal()
        peak = self.peak_bytes or max(timed or 0, run.peak_bytes)
        return peak + run.cache_bytes if peak else None

    def take(self, edits: patching.Edits) -> None:
        """Use these edits from now on."""
        self.edits, self.plugins, self.target = edits, edits.plugins, edits.script()
        self.outcome = self.rehearsal = None  # they were measured on a different program


def find_culprit(
    stack: Sequence[PluginInfo], why_fails: Callable[[list[PluginInfo]], str | None], reason: str
) -> tuple[PluginInfo, str]:
    """Bisect a stack that fails for `reason`. Return the first plugin that breaks it, and why."""
    passing, failing = 0, len(stack)
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if prefix_reason := why_fails(list(stack[:middle])):
            failing, reason = middle, prefix_reason
        else:
            passing = middle
    return stack[failing - 1], reason


def _checked_apart(stack: Sequence[PluginInfo]) -> list[PluginInfo]:
    """Return the plugins whose faults could hide in the wide tolerance of the stack's precision."""
    full_precision = [plugin for plugin in stack if not plugin.computes_in]
    may_hide_one = len(full_precision) < len(stack) and any(
        not plugin.is_built_in or "data" in plugin.saves or not plugin.patch
        for plugin in full_precision
    )
    return full_precision if may_hide_one else []


@dataclass
class Prover:
    """Runs the checks, rehearsals and benchmark that a stack must pass to be handed over."""

    runner: Runner
    discovery: Discovery
    has_patch: bool
    #: The number of steps in the user's real run, if it is known.
    steps: int | None
    on_activity: Callable[[str], None]
    #: By optimization name: how much longer its first steps took than the baseline's, with cold
    #: caches.
    _one_offs: dict[str, float] = field(default_factory=dict)
    #: The verdicts of the numerics checks on the latest stack.
    _answers: list[Numerics] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rehearsed_original: Rehearsal | None = None
    #: The plugins that did nothing in the latest check, as when what they build on is left out.
    idle: list[PluginInfo] = field(default_factory=list)

    @property
    def is_script(self) -> bool:
        return self.runner.target.kind == "script"

    @property
    def first_training(self) -> int | None:
        """The steps of the first training, if a rehearsal runs all the script's trainings uncut."""
        return first_of_short_trainings(self.discovery, self.steps)

    @property
    def _cuts_epochs(self) -> bool:
        return bool(short_epochs(self.discovery, self.steps))

    def _check(self, stack: list[PluginInfo]) -> Checked:
        """Check the stack, and note its one-off costs.

        They are noted whatever the verdict is, since only a compiler's first check finds its cache
        cold.
        """
        checked, script = self.runner.check(stack), self.discovery.statuses[0].script
        baseline_seconds = script.first_step_seconds if script else 0.0
        seconds = extra_beyond_noise(baseline_seconds, checked.one_off_seconds)
        for plugin in stack:
            if plugin.slow_start or (plugin.is_tried and plugin.name not in self._one_offs):
                self._one_offs[plugin.name] = max(seconds, self._one_offs.get(plugin.name, 0.0))
        return checked

    def why_numerics_fail(self, stack: list[PluginInfo]) -> str | None:
        """Return why the stack fails the numerics check, or None if it passes."""
        self._answers = []
        for checked_stack in filter(None, (_checked_apart(stack), stack)):
            self.on_activity("checking that it trains the same")
            try:
                checked = self._check(checked_stack)
            except WorkerFailed as failure:
                return f"{FAILS}: {failure}"
            if checked.judgement.answer == "differs":
                return f"{CHANGES}: {checked.judgement.reason}"
            self._answers.append(checked.judgement.answer)
            effects = zip(checked_stack, checked.report.in_effect if checked.report else ())  # noqa: B905
            self.idle = [
                plugin
                for plugin, is_on in effects
                if is_on is False and not (plugin.slow_start or plugin.only_as_edit)
            ]
        return None

    def why_tried_option_fails(self, plugin: PluginInfo) -> str | None:
        """Return why a --try option fails its check, or None if it passes.

        Only this check can tell whether the option changes the batches, so it records that too.
        """
        self.on_activity(f"checking {plugin.name}")
        try:
            judgement = self._check([plugin]).judgement
        except WorkerFailed as failure:
            return f"{FAILS}: {failure}"
        if judgement.has_other_batches:
            plugin.changes = "batches"
        return f"{CHANGES}: {judgement.reason}" if judgement.answer == "differs" else None

    def _would_miss_later_trainings(self, edits: patching.Edits) -> bool:
        """Whether `perfadvisor run` is needed anyway, and reaches trainings that edits do not."""
        is_in_code = any(method.kind != "options" for method in edits.confirmed)
        needs_edits = any(plugin.only_as_edit for plugin in edits.stack)
        return bool(self.first_training and is_in_code and edits.plugins) and not needs_edits

    def propose_after_one_check(self, stack: list[PluginInfo]) -> Proposal | None:
        """Check the edited script, with its plugins, straight against the original.

        That takes the place of up to five starts of the script. If it leaves any doubt, the answer
        is None, and separate checks of the stack and of its edits must find the cause.
        """
        is_plain = all(
            plugin.changes in ("nothing", "rounding", "random_draws")
            and not (plugin.slow_start or plugin.is_tried or plugin.only_as_edit)
            for plugin in stack
        )
        if not (self.is_script and is_plain):
            return None
        discovery, apart = self.discovery, _checked_apart(stack)
        stack = discovery.with_edits(stack)
        edits = patching.draft(stack, discovery.statuses[0], self.runner, self.has_patch)
        lower = next(filter(None, map(discovery.computes_in, stack)), None)
        # A script's own option may do more than its name says. The tolerance of 16 bits could hide
        # that, and so could the replayed batches of a plugin with other random numbers.
        may_hide = lower or any(plugin.changes == "random_draws" for plugin in stack)
        is_our_code = all(method.is_our_code for method in edits.confirmed)
        script = None if self._would_miss_later_trainings(edits) else edits.script()
        if not script or (may_hide and not is_our_code):
            return None
        if apart and (self.why_numerics_fail(apart) or "unclear" in self._answers):
            return None
        self.on_activity("checking that it trains the same")
        edited = [method.plugin for method in edits.confirmed]
        try:
            checked = self.runner.check_program(edits.plugins, script, ask=edited)
        except WorkerFailed:
            return None
        report, baseline = checked.report, self.runner.baseline_report
        if not (
            report
            and checked.judgement.answer == "same"
            and checked.precision == (lower or discovery.precision)
            and report.settings.get(BATCHES_SETTING) == baseline.settings.get(BATCHES_SETTING)
            and all(baseline.types.get(name, kind) == kind for name, kind in report.types.items())
            and all(answer.in_effect or answer.unavailable for answer in checked.answers)
            and False not in report.in_effect
        ):
            return None
        proposal = Proposal(stack, stack, numerics="same")
        edits.confirmation.numerics = "same"
        proposal.take(edits)
        return proposal

    def propose(self, stack: list[PluginInfo], may_withhold: bool = False) -> Proposal:
        """Build the proposal for a stack that has just passed the numerics check.

        For a script, this makes the edits and checks them. If there is no time for that, it raises
        `OutOfTime` or, with `may_withhold`, leaves the edits out.
        """
        stack = self.discovery.with_edits(stack)
        proposal = Proposal(stack, stack)
        one_offs = (self._one_offs.get(plugin.name, 0.0) for plugin in stack)
        proposal.one_off_seconds = max(one_offs, default=0.0)
        if self.is_script:
            self.on_activity("running the edits")
            status = self.discovery.statuses[0]
            edits = patching.prepare(stack, status, self.runner, self.has_patch, proposal.warnings)
            try:
                if edits.unrun and self.has_patch:  # the budget ended while they ran
                    raise OutOfTime
                why = ONLY_THE_FIRST if self._would_miss_later_trainings(edits) else None
                why = why or self._why_combination_fails(edits)
            except OutOfTime:
                if not may_withhold:
                    raise
                why = "there was no time to run it"
                edits.confirmation.withheld |= {method.plugin.name: why for method in edits.unrun}
            proposal.take(edits.withheld(why) if why else edits)
        proposal.numerics = self.numerics_of(stack)
        return proposal

    def numerics_of(self, stack: Sequence[PluginInfo]) -> Numerics:
        """Sum up the checks that this stack has just passed."""
        return "unclear" if "unclear" in self._answers or changing_batches(stack) else "same"

    def _why_combination_fails(self, edits: patching.Edits) -> str | None:
        """Return why the edits and the remaining plugins fail together, or None if they pass.

        Each has passed alone, but together they are applied in a different order.
        """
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
        """Benchmark the proposal against the user's original, in fresh processes."""
        self.on_activity("timing it against the original")
        return self.runner.benchmark_cross_process(
            [], proposal.plugins, budget, proposal.target, proposal.stack
        )

    @cached_property
    def original(self) -> Rehearsal:
        """The full rehearsal of the unchanged script. It runs on first use."""
        self.on_activity("running the original through validation and saving")
        with self.runner.cold_starts_if(True):
            return rehearse(self.runner, self.discovery, [], None, self.steps)

    def rehearse_the_original(self, beside: Proposal | None = None) -> None:
        """Rehearse the original far enough to compare its validation and saving with `beside`."""
        proposed = beside.rehearsal if beside else None
        # If the script does not validate between steps, only its end can be compared.
        has_only_an_end = proposed and proposed.has_ended and not proposed.times("validation")
        is_slow = beside and any(plugin.slow_start for plugin in beside.stack)
        speeds_it_up = beside and any("validation" in plugin.saves for plugin in beside.stack)
        is_whole = self.first_training and proposed and proposed.has_stopped
        needs_all = has_only_an_end or is_slow or speeds_it_up or is_whole
        if "original" in vars(self) or not proposed or needs_all:
            self.rehearsed_original = self.original
        elif self.rehearsed_original is None and any(map(proposed.times, BETWEEN_STEPS)):
            self.on_activity("running the original through validation and saving")
            is_brief = bool(self.first_training or self._cuts_epochs)
            rehearsal = rehearse(
                self.runner, self.discovery, [], None, self.steps, is_brief=is_brief
            )
            self.rehearsed_original = rehearsal

    def rehearse(
        self,
        stack: list[PluginInfo],
        plugins: list[PluginInfo],
        target: Target | None = None,
        may_fork: bool = False,
        is_brief: bool = False,
    ) -> Rehearsal:
        """Rehearse a stack, in the form of these `plugins` on `target`.

        If the original fails just as early with short epochs, the failure becomes a warning.
        """
        self.on_activity("running it through validation and saving")
        may_compile = any(plugin.slow_start for plugin in stack)
        # What is handed over must run once exactly as the user will start it, with its launcher.
        with self.runner.cold_starts_if(not may_fork or any(tried(stack))):
            run = rehearse(
                self.runner, self.discovery, plugins, target, self.steps, may_compile, is_brief
            )
        if run.has_timed_out:
            hung = Fault("hung", f"it was stuck between two steps for {run.seconds:.0f} s")
            run.failure = WorkerFailed(hung, stack, "")
        if stack and run.has_ended and len(run.laps) + 1 < self._steps_to_the_end():
            # The script may have caught an error that the stack caused, and stopped.
            try:
                if len(self.original.laps) > len(run.laps):
                    early = Fault("error", f"it ends early, after {len(run.laps) + 1} steps")
                    run.failure = WorkerFailed(early, stack, "")
                    return run
            except OutOfTime:
                self.warnings.append(
                    f"With the changes, the rehearsal ended after {len(run.laps) + 1} steps. "
                    "There was no time to check whether the original ends there too."
                )
        if run.failure and self.runner.original_fits:
            # If there is no time to rehearse the original, the failure stands.
            with contextlib.suppress(OutOfTime):
                if why := self._warning_if_original_fails(run, run.failure.fault):
                    self.warnings.append(why)
                    run.failure = None
        return run

    def _steps_to_the_end(self) -> float:
        """Return the steps that a rehearsal should take before the script ends."""
        steps, epoch = self.steps or math.inf, self.discovery.statuses[0].steps_per_epoch
        return STEPS_IN_AN_EPOCH * steps / epoch if epoch and self._cuts_epochs else steps

    def _warning_if_original_fails(self, run: Rehearsal, fault: Fault) -> str | None:
        """Return a warning if the original hangs or fails too, which clears the stack."""
        original = self.original
        consequence = "so the rest of the run was not tested with the changes"
        if run.has_timed_out and original.has_timed_out and len(original.laps) <= len(run.laps):
            return f"The script's work between two steps took too long to wait for, {consequence}."
        original_fault = original.failure.fault if original.failure else None
        if original_fault and (
            original_fault.is_like(fault) or 0 < original_fault.steps < fault.steps
        ):
            subject = "With short epochs the" if self._cuts_epochs else "The"
            return f"{subject} script itself fails, {consequence}: {original_fault.text}."
        return None

    def why_rehearsal_fails(self, stack: list[PluginInfo]) -> str | None:
        """Return why the stack fails a rehearsal as plugins, without edits, or else None."""
        failure = self.rehearse(stack, stack, may_fork=True).failure
        return FAILS_LATER + str(failure) if failure else None

    def blame(
        self, stack: list[PluginInfo], has_edits: bool, why: str
    ) -> tuple[PluginInfo, str] | None:
        """Return the optimization that broke a proposal and why, or None if only edits fail."""
        with contextlib.suppress(OutOfTime):
            if has_edits and not self.why_rehearsal_fails(stack):
                return None
            return find_culprit(stack, self.why_rehearsal_fails, why)
        return stack[-1], f"{why}; there was no time to tell which optimization is to blame"
