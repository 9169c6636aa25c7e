"""Brief trials that only guide the choice of a stack. Their times are never reported as proof."""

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
MIN_ROUNDS, MAX_ROUNDS = 2, 12
#: With fewer rounds than this, their standard deviation cannot be measured, and this one is
#: assumed. It is wide because the two stacks get different batches.
ROUNDS_FOR_A_SPREAD, SPREAD_OF_BATCHES = 3, 0.25
#: The shortest trial is one warm-up step, and one step of each stack in each round.
MIN_TRIAL_STEPS = 1 + 2 * MIN_ROUNDS


class TrialEstimate(NamedTuple):
    """A share of the step that was saved, and its standard error."""

    share: float
    error: float

    def weighed_with(self, guess: float) -> float:
        """Blend the trial's share with the `guess` made before it, by how precise each is.

        A few noisy steps must not overrule a likely gain. Guesses are rough and tend to be high, so
        only half of one counts.
        """
        trust = guess**2 / (guess**2 + self.error**2) if guess and self.error else 1.0
        return trust * self.share + (1 - trust) * guess / 2


def on_equal_batches(*stacks: list[TimedBlock]) -> list[list[TimedBlock]]:
    """Scale the time of each block's passes to the mean number of tokens in a step.

    The stacks of a trial get different batches, and one batch of text can be twice as long as the
    next. That would hide most gains in a few steps.
    """
    sizes = [block.padded_tokens / block.steps for blocks in stacks for block in blocks]
    if not all(sizes):
        return list(stacks)
    mean_size = statistics.fmean(sizes)

    def scaled(block: TimedBlock) -> TimedBlock:
        factor = mean_size * block.steps / block.padded_tokens
        passes = {name: factor * block.phases.get(name, 0.0) for name in ("forward", "backward")}
        added = sum(spent - block.phases.get(name, 0.0) for name, spent in passes.items())
        return replace(block, phases=block.phases | passes, seconds=block.seconds + added)

    return [list(map(scaled, blocks)) for blocks in stacks]


def _saved(
    before: Sequence[TimedBlock], after: Sequence[TimedBlock], changed: Sequence[PluginInfo]
) -> float:
    """Return the seconds saved in a step.

    If it is known which phases the change acts on, only those count, since the others would only
    add noise.
    """

    def saved_in(phases: Collection[str]) -> float:
        def seconds(block: TimedBlock) -> float:
            total = sum(spent for name, spent in block.phases.items() if name in phases)
            return total / block.steps

        return statistics.median(map(seconds, before)) - statistics.median(map(seconds, after))

    overall = saved_in({name for block in (*before, *after) for name in block.phases})
    if not all(plugin.is_built_in and plugin.saves for plugin in changed):
        return overall
    phases = {name for plugin in changed for name in plugin.saves}
    # Loading in the background may slow the other phases by as much as it saves in its own.
    return min(saved_in(phases), overall) if "data" in phases else saved_in(phases)


@dataclass
class Trials:
    """Runs brief trials of one stack against another, inside one process where that is possible."""

    runner: Runner
    discovery: Discovery
    #: The two stacks of each trial so far.
    made: list[tuple[list[PluginInfo], list[PluginInfo]]] = field(default_factory=list)

    def switches(self, stack: Sequence[PluginInfo]) -> bool:
        """Whether all of these plugins can be tried inside one process."""
        return all(self.discovery.switches(plugin) and not plugin.slow_start for plugin in stack)

    def cost(self, changed: Sequence[PluginInfo]) -> float:
        """Return about how many seconds a trial of these plugins takes."""
        discovery, step = self.discovery, self.discovery.step_seconds
        if self.switches(changed):
            return max(TRIAL_SECONDS, MIN_TRIAL_STEPS * step)
        is_cold = any(plugin.is_tried for plugin in changed)
        start = discovery.start_seconds if is_cold else discovery.restart_seconds
        return 2 * start + max(TRIAL_SECONDS, 12 * step)

    def share_saved(self, before: list[PluginInfo], after: list[PluginInfo]) -> TrialEstimate:
        """Return the share of a step that `after` saves over `before`. Raises `WorkerFailed`."""
        self.made.append((before, after))
        changed = [
            plugin for plugin in (*before, *after) if (plugin in before) != (plugin in after)
        ]
        if not self.switches(changed):
            budget = Budget(self.cost(changed), strict=True)
            estimate = self.runner.benchmark_cross_process(before, after, budget).estimate
            return TrialEstimate(1 - 1 / estimate.interval.value, estimate.half_width / 2)
        stacks = [
            [plugin for plugin in stack if self.switches([plugin])] for stack in (before, after)
        ]
        while True:
            try:
                return self._try_in_process(stacks, changed)
            except WorkerFailed as failure:
                self.runner.close_idle_worker()
                if not self.runner.timeouts.learn_step_limit(failure):
                    raise

    def _try_in_process(
        self, stacks: list[list[PluginInfo]], changed: list[PluginInfo]
    ) -> TrialEstimate:
        """Run the trial on the reusable worker, switching between the two stacks."""
        steps = round(BLOCK_SECONDS / self.discovery.step_seconds)
        size = BlockSize(max(1, min(steps, self.runner.timeouts.step_limit // 8)))
        first = self.runner.idle_worker(1 + 2 * MIN_ROUNDS * size.steps)
        off, on = (replace(first, stack=stack, warm_up=[], blocks=[]) for stack in stacks)
        # This untimed step sets up the new stack's kernels.
        on.run_block(BlockSize(1), lead_in_after_switch=False)
        until = time.monotonic() + TRIAL_SECONDS
        for number in range(MAX_ROUNDS):
            has_room = first.has_room_for(replace(size, steps=2 * size.steps))
            if number and (not has_room or (number >= MIN_ROUNDS and time.monotonic() > until)):
                break
            # The order is on, off, off, on, so that drift favours neither stack.
            for worker in (off, on) if number % 2 else (on, off):
                worker.blocks.append(worker.run_block(size, lead_in_after_switch=False))
            if on.blocks[-1].step_seconds > 3 * max(block.step_seconds for block in off.blocks):
                break
        before, after = on_equal_batches(off.blocks, on.blocks)
        step = statistics.median(block.step_seconds for block in before)
        rounds = [_saved([a], [b], changed) / step for a, b in zip(before, after, strict=True)]
        is_few = len(rounds) < ROUNDS_FOR_A_SPREAD
        spread = SPREAD_OF_BATCHES if is_few else statistics.stdev(rounds)
        return TrialEstimate(_saved(before, after, changed) / step, spread / len(rounds) ** 0.5)
