"""Warms a worker up and times blocks of its steps."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace

from perfadvisor.measure.blocks import (
    LOADER_BOUND_SHARE,
    BlockSize,
    TimedBlock,
    block_size_for,
    run_block,
)
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.worker import Worker
from perfadvisor.protocol import MIN_SCRIPT_STEPS, GetStatus, RunBlock, Status, Switch
from perfadvisor.results.plugin_info import PluginInfo

#: Warm-up ends when a block is no longer this many times faster than the one before.
SETTLED_RATIO = 1.25
WARM_UP_BLOCK_SECONDS = 0.1
MAX_WARM_UP_BLOCKS = 8
#: fp16's loss scale is found, and CUDA graphs are captured, within about this many steps.
CUDA_WARM_UP_STEPS = 20
#: Batches prefetched during start-up make steps too fast until the queue has drained.
DRAINING_STEPS_PER_WORKER = 10
MAX_DRAINING_SECONDS = 0.5
#: If the stack compiles, a block this many times slower than a warm one is taken for a late
#: compilation.
ONE_OFF_SLOWDOWN = 10
MAX_ONE_OFFS = 2
#: How long `rough_step_seconds` times a worker for.
ROUGH_SECONDS = 0.8


@dataclass
class TimedWorker:
    """The baseline or the candidate of a benchmark: a worker, with the blocks timed on it.

    In an in-process benchmark, two of these share one worker, and each switches it to its own
    `stack`.
    """

    worker: Worker
    timeouts: Timeouts
    warm_up: list[TimedBlock] = field(default_factory=list)
    blocks: list[TimedBlock] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)
    #: Blocks that were left out of the measurement because they included a late compilation.
    one_offs: list[TimedBlock] = field(default_factory=list)
    steps_taken: int = 0
    #: The stack to switch a shared worker to. None if the worker is not shared.
    stack: list[PluginInfo] | None = None
    #: How many plugins at the front of `stack` the worker was started with. They stay on.
    fixed: int = 0

    def wait_until_ready(self, seconds: float | None = None) -> None:
        self.worker.wait_until_ready(
            seconds or self.timeouts.seconds(self.worker.stack, starting=True)
        )
        self.refresh_status()
        self.steps_taken = self.worker.steps_taken

    def switch(self, reset_peak: bool = False) -> bool:
        """Switch a shared worker to this stack. Return whether a switch was made."""
        if self.stack is None or (self.stack == self.worker.stack and not reset_peak):
            return False
        self.worker.stack = self.stack
        request = Switch([plugin.spec for plugin in self.stack[self.fixed :]], reset_peak)
        self.worker.ask(request, self.timeouts.seconds(self.stack))
        return True

    def refresh_status(self) -> None:
        self.switch()
        self.statuses = self.worker.ask(GetStatus(), self.timeouts.seconds(self.worker.stack))
        if script := self.status.script:
            # No block may run past the training's end, into whatever the script does next.
            steps = (script.schedule.steps or 0) - script.schedule.uncounted
            if MIN_SCRIPT_STEPS <= steps < self.timeouts.step_limit and steps > self.steps_taken:
                self.timeouts.step_limit = steps

    @property
    def status(self) -> Status:
        return self.statuses[0]

    def run_block(
        self, size: BlockSize, measured: bool = False, lead_in_after_switch: bool = True
    ) -> TimedBlock:
        """Run and record one block of steps. Unless it is `measured`, it counts as warm-up."""
        if self.switch() and lead_in_after_switch:
            # The first step after a switch is affected by the other stack, so it is not timed.
            size = replace(size, lead_in=max(1, size.lead_in))
        timeout = self.timeouts.seconds(self.worker.stack, size.steps + size.lead_in)
        # Cores differ in speed and a process tends to stay on one, which can make identical workers
        # differ by several percent. So both workers start each round on the same core.
        core = len(self.blocks) // 2 if measured and self.status.device == "cpu" else None
        core = core if self.stack is None else None
        request = RunBlock(
            size.steps, size.lead_in, measured, core=core, empties_queue=size.empties_queue
        )
        block = run_block(self.worker, request, timeout)
        self.steps_taken += size.steps + size.lead_in
        self.worker.steps_taken += size.steps + size.lead_in
        if measured and self._is_one_off(block) and self.has_room_for(size):
            self.one_offs.append(block)
            return self.run_block(size, measured)
        (self.blocks if measured else self.warm_up).append(block)
        return block

    def _is_one_off(self, block: TimedBlock) -> bool:
        """Whether the block included a late compilation, as a short last batch can cause.

        After `MAX_ONE_OFFS` of them, they count as part of the step time.
        """
        return (
            self.timeouts.may_compile(self.worker.stack)
            and len(self.one_offs) < MAX_ONE_OFFS
            and block.seconds > 1 + ONE_OFF_SLOWDOWN * block.steps * self.warm_up[-1].step_seconds
        )

    def has_room_for(self, size: BlockSize) -> bool:
        """Whether the script has enough steps left for such a block."""
        return self.worker.steps_taken + size.steps + size.lead_in < self.timeouts.step_limit

    def shortened(self, size: BlockSize) -> BlockSize:
        """Limit the size, so that a short script has steps for a warm-up and a few blocks."""
        max_steps = max(1, self.timeouts.step_limit // 8)
        return replace(size, steps=min(size.steps, max_steps), lead_in=min(size.lead_in, max_steps))

    def warm_up_once(self) -> None:
        self.run_block(self.warm_up_size())

    def warm_up_size(self) -> BlockSize:
        steps = 1
        if self.warm_up:
            last = self.warm_up[-1]
            steps = max(1, round(WARM_UP_BLOCK_SECONDS / last.step_seconds))
            if steps > 1 or last.loader_share > LOADER_BOUND_SHARE:
                cycle = max(1, self.status.loader_workers)
                steps = math.ceil(steps / cycle) * cycle
        return self.shortened(BlockSize(steps))

    @property
    def is_warm(self) -> bool:
        blocks = self.warm_up
        if len(blocks) < 2:
            return False
        if self.steps_taken >= self.timeouts.step_limit // 4:
            return True
        if self.status.device == "cuda" and self.steps_taken < CUDA_WARM_UP_STEPS:
            return False
        before, last = blocks[-2].step_seconds, blocks[-1].step_seconds
        loader_workers = self.status.loader_workers
        draining_steps = (
            min(DRAINING_STEPS_PER_WORKER, MAX_DRAINING_SECONDS / last) * loader_workers
        )
        settled = len(blocks) >= MAX_WARM_UP_BLOCKS or before < last * SETTLED_RATIO
        return bool(settled and self.steps_taken >= draining_steps)

    def warm_up_alone(self) -> BlockSize:
        """Wait for the worker, warm it up, and return a good size for its timed blocks."""
        self.wait_until_ready()
        while not self.is_warm:
            self.warm_up_once()
        last, status = self.warm_up[-1], self.status
        size = block_size_for(
            status.device, last.step_seconds, status.loader_workers, last.loader_share
        )
        return self.shortened(size)

    def rough_step_seconds(self) -> float:
        """Warm the worker up and time it briefly. The result includes a share of epoch starts."""
        size = self.warm_up_alone()
        until = time.monotonic() + ROUGH_SECONDS
        while not self.blocks or (time.monotonic() < until and self.has_room_for(size)):
            self.run_block(size, measured=True)
        self.refresh_status()
        start = self.epoch_start(first=False) or self.epoch_start(first=True) or 0.0
        return statistics.fmean(block.step_seconds for block in self.blocks) + self.per_step(start)

    def per_step(self, epoch_start: float) -> float:
        """Spread the seconds of one epoch's start over the steps of that epoch."""
        return epoch_start / steps if (steps := self.status.steps_per_epoch) else 0.0

    @property
    def warm_up_seconds(self) -> float:
        """The one-off cost: the setup, and how much longer the first steps took than later ones."""
        steady = statistics.fmean(block.step_seconds for block in self.blocks)
        extra = sum(block.seconds - block.steps * steady for block in self.warm_up + self.one_offs)
        first = self.status.script.first_step_seconds - steady if self.status.script else 0.0
        return max(0.0, extra + first) + self.status.setup_seconds

    def epoch_start(self, first: bool) -> float | None:
        """Return the loader's start-up time in the `first` epoch, or their mean in later ones."""
        if first:
            before_ready = self.status.script and self.status.script.first_epoch_start
            return (
                before_ready or sum(block.epoch_start_seconds for block in self.warm_up[:1]) or None
            )
        blocks = self.warm_up[1:] + self.blocks
        count = sum(block.epoch_starts for block in blocks)
        return sum(block.epoch_start_seconds for block in blocks) / count if count else None
