"""Brief trials, which only choose the stack. Nothing that they time is reported, or confirms it."""

import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from perfadvisor.measure.blocks import BlockSize, TimedBlock
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.runner import Runner
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.results.plugin_info import PluginInfo

TRIAL_SECONDS, BLOCK_SECONDS = 2.5, 0.1
FEWEST_ROUNDS, MOST_ROUNDS = 2, 12
#: Fewer rounds cannot show their own spread, and the two sides get different batches.
ROUNDS_FOR_A_SPREAD, SPREAD_OF_BATCHES = 3, 0.25
#: Each side's first step after a switch, and the fewest rounds.
FEWEST_STEPS = 1 + 2 * FEWEST_ROUNDS


class TrialEstimate(NamedTuple):
    """A share of the step that was saved, and its standard error."""

    share: float
    error: float

    def weighed_with(self, guess: float) -> float:
        """A few noisy steps must not overrule a likely gain. Guesses are high, and very rough."""
        trust = guess**2 / (guess**2 + self.error**2) if guess and self.error else 1.0
        return trust * self.share + (1 - trust) * guess / 2


def _saved(
    before: Sequence[TimedBlock], after: Sequence[TimedBlock], changed: Sequence[PluginInfo]
) -> float:
    """Seconds of a step. Phases that the change does not act on would only add noise."""

    def saved_in(phases: Collection[str]) -> float:
        def seconds(block: TimedBlock) -> float:
            return sum(each for name, each in block.phases.items() if name in phases) / block.steps

        return statistics.median(map(seconds, before)) - statistics.median(map(seconds, after))

    in_all = saved_in({name for block in (*before, *after) for name in block.phases})
    if not all(plugin.is_built_in and plugin.saves for plugin in changed):
        return in_all
    phases = {name for plugin in changed for name in plugin.saves}
    # Loading in the background may take from the other phases what it saves in its own.
    return min(saved_in(phases), in_all) if "data" in phases else saved_in(phases)


@dataclass
class Trials:
    runner: Runner
    discovery: Discovery
    #: The two stacks of each trial so far.
    made: list[tuple[list[PluginInfo], list[PluginInfo]]] = field(default_factory=list)

    def switches(self, stack: Sequence[PluginInfo]) -> bool:
        return all(self.discovery.switches(plugin) and not plugin.slow_start for plugin in stack)

    def cost(self, changed: Sequence[PluginInfo]) -> float:
        """In seconds."""
        discovery, step = self.discovery, self.discovery.step_seconds
        if self.switches(changed):
            return max(TRIAL_SECONDS, FEWEST_STEPS * step)
        is_cold = any(plugin.is_tried for plugin in changed)
        start = discovery.start_seconds if is_cold else discovery.restart_seconds
        return 2 * start + max(TRIAL_SECONDS, 12 * step)

    def share_saved(self, before: list[PluginInfo], after: list[PluginInfo]) -> TrialEstimate:
        """Raises `WorkerFailed`."""
        self.made.append((before, after))
        changed = [
            plugin for plugin in (*before, *after) if (plugin in before) != (plugin in after)
        ]
        if not self.switches(changed):
            budget = Budget(self.cost(changed), strict=True)
            found = self.runner.benchmark_cross_process(before, after, budget).estimate
            return TrialEstimate(1 - 1 / found.interval.value, found.half_width / 2)
        stacks = [
            [plugin for plugin in stack if self.switches([plugin])] for stack in (before, after)
        ]
        while True:
            try:
                return self._switched(stacks, changed)
            except WorkerFailed as failure:
                self.runner.close_idle_worker()
                if not self.runner.timeouts.learn_length(failure):
                    raise

    def _switched(self, stacks: list[list[PluginInfo]], changed: list[PluginInfo]) -> TrialEstimate:
        steps = round(BLOCK_SECONDS / self.discovery.step_seconds)
        size = BlockSize(max(1, min(steps, self.runner.timeouts.step_limit // 8)))
        first = self.runner.idle_worker(1 + 2 * FEWEST_ROUNDS * size.steps)
        off, on = (replace(first, stack=s, warm_up=[], blocks=[]) for s in stacks)
        on.run_block(BlockSize(1), lead_in_after_switch=False)  # which sets up its kernels
        until = time.monotonic() + TRIAL_SECONDS
        for number in range(MOST_ROUNDS):
            has_room = first.has_room_for(replace(size, steps=2 * size.steps))
            if number and (not has_room or (number >= FEWEST_ROUNDS and time.monotonic() > until)):
                break
            # On, off, off, on: a drift then favours neither.
            for timed in (off, on) if number % 2 else (on, off):
                timed.blocks.append(timed.run_block(size, lead_in_after_switch=False))
            if on.blocks[-1].step_seconds > 3 * max(block.step_seconds for block in off.blocks):
                break
        step = statistics.median(block.step_seconds for block in off.blocks)
        rounds = [
            _saved([a], [b], changed) / step for a, b in zip(off.blocks, on.blocks, strict=True)
        ]
        is_few = len(rounds) < ROUNDS_FOR_A_SPREAD
        spread = SPREAD_OF_BATCHES if is_few else statistics.stdev(rounds)
        return TrialEstimate(
            _saved(off.blocks, on.blocks, changed) / step, spread / len(rounds) ** 0.5
        )
