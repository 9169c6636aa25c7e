"""Finds the fastest setup that trains the same within a limit on memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from perfadvisor.errors import size_of
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast, prospects
from perfadvisor.measure.memory_run import MemoryRun
from perfadvisor.optimize.offers import MeasuredOffer
from perfadvisor.optimize.proving import FAILS, FAILS_LATER, Proposal, Prover, find_culprit
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import in_order
from perfadvisor.results.plugin_info import PluginInfo, stack_label
from perfadvisor.script.editing import patching

#: A setup must stay this far below the limit, since a long run's heap creeps up by a few percent.
MARGIN = 0.95
#: A change to the mathematics is offered if it saves this share of the peak.
MIN_OFFERED_SHARE = 0.1
MAX_PROOFS = 4


@dataclass
class Setup:
    """A stack, and the memory run of the program that would be handed over for it."""

    stack: list[PluginInfo]
    run: MemoryRun
    #: A rough run is enough to choose by. A figure for the user needs a heap that has settled.
    is_rough: bool = True

    @property
    def peak_bytes(self) -> float:
        return math.inf if self.run.failure else self.run.total_bytes

    @property
    def step_seconds(self) -> float:
        return self.run.report.step_seconds or math.inf


def lowers_precision(plugin: PluginInfo) -> bool:
    """Whether it is a usual way to compute in 16 bits, which halves most activations."""
    return bool(plugin.computes_in and "script" in plugin.default_for)


def _beside(stack: Sequence[PluginInfo], plugin: PluginInfo) -> list[PluginInfo]:
    """Return the stack with this plugin, in place of any that conflict with it."""
    return in_order([*(other for other in stack if not other.conflicts_with(plugin)), plugin])


@dataclass
class Fitter:
    """Tries each means of saving memory at the least strength that fits, and proves the fastest."""

    prover: Prover
    plugins: Sequence[PluginInfo]
    limit: int
    #: By optimization name: why it is not handed over.
    dropped: dict[str, str]
    #: What growth will add to each peak by the end of the run.
    growth_bytes: int = 0
    setups: dict[str, Setup] = field(default_factory=dict)
    proven: Proposal | None = None
    offers: list[MeasuredOffer] = field(default_factory=list)

    def fits(self, peak_bytes: float) -> bool:
        return peak_bytes + self.growth_bytes <= MARGIN * self.limit

    @property
    def least(self) -> Setup | None:
        """The setup with the lowest peak, of those that have not been ruled out."""
        ran = (setup for setup in self._usable() if not setup.run.failure)
        return min(ran, key=lambda setup: setup.peak_bytes, default=None)

    def _usable(self) -> list[Setup]:
        setups = self.setups.values()
        return [s for s in setups if not any(plugin.name in self.dropped for plugin in s.stack)]

    def _measure(self, stack: list[PluginInfo]) -> Setup:
        if (label := stack_label(stack)) not in self.setups:
            self.setups[label] = Setup(stack, self._follow(stack, is_rough=True))
        return self.setups[label]

    def _follow(self, stack: list[PluginInfo], is_rough: bool) -> MemoryRun:
        prover = self.prover
        prover.on_activity(f"measuring the memory with {stack_label(stack)}")
        edited = prover.discovery.with_edits(stack)
        edits = patching.draft(
            edited, prover.discovery.statuses[0], prover.runner, prover.has_patch
        )
        return prover.runner.follow_memory(edits.plugins, edits.script(), is_rough=is_rough)

    def _means(self) -> list[list[PluginInfo]]:
        """Return the variants of each optimization that saves memory, the weakest first."""
        discovery, means = self.prover.discovery, []
        for plugin in self.plugins:
            if lowers_precision(plugin) and not discovery.needs_no_trial(plugin):
                is_out = plugin.name in self.dropped or prospects.too_slow(plugin, discovery)
                means += [] if is_out else [[plugin]]
            if plugin.goal != "memory" or plugin.changes == "mathematics":
                continue
            if why := discovery.answer(plugin).unavailable:
                self.dropped.setdefault(plugin.name, why)
            if not (discovery.needs_no_trial(plugin) or plugin.name in self.dropped):
                choices = [] if plugin.choice else discovery.answer(plugin).choices
                means.append(list(map(plugin.choosing, choices)) or [plugin])
        return means

    def _weakest_that_fits(
        self, below: list[PluginInfo], variants: list[PluginInfo]
    ) -> list[Setup]:
        """Bisect the variants. A stronger one is taken to be slower, whatever a few steps show."""
        low, high, found = 0, len(variants), []
        while low < high:
            middle = (low + high) // 2
            setup = self._measure(_beside(below, variants[middle]))
            if setup.run.failure and not setup.run.is_out_of_memory:
                break
            if self.fits(setup.peak_bytes):
                high, found = middle, [setup]
            else:
                low = middle + 1
        return found

    def _search(self, free: list[PluginInfo], faster: list[PluginInfo]) -> list[Setup]:
        """Return the first setups that fit. The `faster` plugins go first, but may cost memory."""
        free, faster = (
            [p for p in stack if p.name not in self.dropped] for stack in (free, faster)
        )
        free = [plugin for plugin in free if not any(map(plugin.conflicts_with, faster))]
        means = self._means()
        for below in [in_order([*free, *faster]), free] if faster else [free]:
            if below and self.fits((setup := self._measure(below)).peak_bytes):
                return [setup]
            if found := [s for each in means for s in self._weakest_that_fits(below, each)]:
                return found
        stack = free
        for variants in means:
            if stack != free and (found := self._weakest_that_fits(stack, variants)):
                return found
            stack = _beside(stack, variants[-1])
        return [setup for setup in self._usable() if self.fits(setup.peak_bytes)]

    def run(self, free: list[PluginInfo], faster: list[PluginInfo], budget: Budget) -> None:
        """Find and prove a setup. `free` plugins save memory at no cost, and `faster` ones time."""
        for _ in range(MAX_PROOFS):
            fitting = self._search(free, faster)
            if not fitting or self._prove(min(fitting, key=lambda s: s.step_seconds), budget):
                break
        # The least that would fit is worth naming only if it trains the same.
        while not self.proven and (least := self.least) and least.is_rough:
            if self._drop_if_it_differs(least.stack):
                self._search(free, faster)
            else:
                least.run, least.is_rough = self._follow(least.stack, is_rough=False), False
        self._offer()

    def _drop_if_it_differs(self, stack: list[PluginInfo]) -> bool:
        prover = self.prover
        if stack and (reason := prover.why_numerics_fail(stack)):
            culprit, why = find_culprit(stack, prover.why_numerics_fail, reason)
            self.dropped[culprit.name] = why
            return True
        return False

    def _prove(self, setup: Setup, budget: Budget) -> bool:
        """Check, rehearse and time the setup as it is handed over. Return whether it passed."""
        prover, runner = self.prover, self.prover.runner
        if self._drop_if_it_differs(setup.stack):
            return False
        proposal = prover.propose(setup.stack)
        prover.on_activity("trying the longest batch and validation")
        with runner.cold_starts_if(True):
            setup.run = runner.follow_memory(proposal.plugins, proposal.target)
        setup.is_rough = False
        if not self.fits(setup.peak_bytes):
            return False
        run = proposal.rehearsal = prover.rehearse(
            proposal.stack, proposal.plugins, proposal.target, may_fork=True
        )
        if run.failure:
            why = FAILS_LATER + str(run.failure)
            culprit, why = prover.blame(proposal.stack, False, why) or (proposal.stack[-1], why)
            self.dropped[culprit.name] = why
            return False
        proposal.peak_bytes = setup.run.total_bytes + self.growth_bytes
        if not (setup.run.is_complete and setup.run.report.tried_largest_batch):
            proposal.warnings.append(
                "A larger batch, or the rest of validation, may need more than "
                f"{size_of(proposal.peak_bytes)}: there was no time to try them all."
            )
        script = prover.discovery.statuses[0].script
        may_validate = script and script.schedule.validates_every != 0
        if may_validate and not (setup.run.has_ended or setup.run.report.has_validated):
            proposal.warnings.append(
                "No validation was reached. If the script has one, it may need more memory."
            )
        self.proven = proposal
        if runner.original_fits:  # then the cost in time can be measured
            seconds = forecast.cross_process(prover.discovery).least
            try:
                proposal.outcome = prover.compare(
                    proposal, Budget(seconds, budget.strict, may_gain_much=False)
                )
            except WorkerFailed as failure:
                proposal.warnings.append(
                    f"It was not timed against the original: {FAILS}: {failure}."
                )
        return True

    def _offer(self) -> None:
        """Measure the changes to the mathematics that save memory, on top of the best setup."""
        discovery, least = self.prover.discovery, self.least
        if not (self.proven or least):
            return
        base = self.proven or Proposal([], least.stack if least else [])
        peak = base.peak_bytes or (least.peak_bytes if least else 0)
        for plugin in self.plugins:
            edited = [other for other in base.stack if other not in base.plugins]
            is_blocked = discovery.needs_no_trial(plugin) or any(map(plugin.conflicts_with, edited))
            if plugin.changes == "mathematics" and plugin.goal == "memory" and not is_blocked:
                self.prover.on_activity(f"measuring the memory with {plugin.name}")
                plugins = _beside(base.plugins, plugin)
                run = self.prover.runner.follow_memory(plugins, base.target)
                if not run.failure and run.total_bytes < (1 - MIN_OFFERED_SHARE) * peak:
                    self.offers.append(MeasuredOffer(plugin, plugins, peak_bytes=run.total_bytes))
