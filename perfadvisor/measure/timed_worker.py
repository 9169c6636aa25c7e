"""One side of a pair: a worker, its warm-up and its measured turns."""

import math
import statistics
import time
from dataclasses import dataclass, field, replace

from perfadvisor.measure.blocks import (
    LOADER_MATTERS,
    BlockSize,
    TimedBlock,
    block_size_for,
    run_block,
)
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.worker import Worker
from perfadvisor.protocol import MIN_SCRIPT_STEPS, GetStatus, RunBlock, Status, Switch
from perfadvisor.results.plugin_info import PluginInfo

#: Warm-up ends when a block is no longer this much faster than the one before.
SETTLED = 1.25
WARM_UP_BLOCK_SECONDS = 0.1
MAX_WARM_UP_BLOCKS = 8
#: fp16's loss scale is found, and CUDA graphs are captured, within about this many steps.
CUDA_WARM_UP_STEPS = 20
#: Batches prefetched during start-up make steps too fast until the queue has drained.
DRAINING_STEPS_PER_WORKER = 10
MAX_DRAINING_SECONDS = 0.5
#: A turn this many times as slow as the warm ones is a late compilation, if the stack compiles.
ONE_OFF = 10
MAX_ONE_OFFS = 2
ROUGH_SECONDS = 0.8


@dataclass
class TimedWorker:
    worker: Worker
    timeouts: Timeouts
    warm_up: list[TimedBlock] = field(default_factory=list)
    blocks: list[TimedBlock] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)
    one_offs: list[TimedBlock] = field(default_factory=list)
    steps_taken: int = 0
    #: What the worker is switched to for this side, if it serves both.
    stack: list[PluginInfo] | None = None
    #: How many of those it was started with.
    fixed: int = 0

    def wait_until_ready(self, seconds: float | None = None) -> None:
        self.worker.wait_until_ready(
            seconds or self.timeouts.seconds(self.worker.stack, starting=True)
        )
        self.refresh_status()
        self.steps_taken = self.worker.steps_taken

    def switch(self, forget_peak: bool = False) -> bool:
        """Returns whether the worker was on the other side."""
        if self.stack is None or (self.stack == self.worker.stack and not forget_peak):
            return False
        self.worker.stack = self.stack
        request = Switch([plugin.spec for plugin in self.stack[self.fixed :]], forget_peak)
        self.worker.ask(request, self.timeouts.seconds(self.stack))
        return True

    def refresh_status(self) -> None:
        self.switch()
        self.statuses = self.worker.ask(GetStatus(), self.timeouts.seconds(self.worker.stack))
        if script := self.status.script:
            # So that no turn runs into the training's end, and into whatever follows that.
            steps = (script.schedule.steps or 0) - script.schedule.uncounted
            if MIN_SCRIPT_STEPS <= steps < self.timeouts.step_limit and steps > self.steps_taken:
                self.timeouts.step_limit = steps

    @property
    def status(self) -> Status:
        return self.statuses[0]

    def run_block(
        self, size: BlockSize, measured: bool = False, lead_in_after_switch: bool = True
    ) -> TimedBlock:
        if self.switch() and lead_in_after_switch:  # its first step meets what the other side left
            size = replace(size, lead_in=max(1, size.lead_in))
        timeout = self.timeouts.seconds(self.worker.stack, size.steps + size.lead_in)
        # Cores differ in speed and a process tends to stay on one, which made identical workers
        # differ by several percent. So both sides start each round from the same core.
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
        """As when a short last batch recompiles. One that keeps coming back is counted."""
        return (
            self.timeouts.may_compile(self.worker.stack)
            and len(self.one_offs) < MAX_ONE_OFFS
            and block.seconds > 1 + ONE_OFF * block.steps * self.warm_up[-1].step_seconds
        )

    def has_room_for(self, size: BlockSize) -> bool:
        return self.worker.steps_taken + size.steps + size.lead_in < self.timeouts.step_limit

    def shortened(self, size: BlockSize) -> BlockSize:
        """So that a short script has room for a warm-up and a few turns."""
        most = max(1, self.timeouts.step_limit // 8)
        return replace(size, steps=min(size.steps, most), lead_in=min(size.lead_in, most))

    def warm_up_once(self) -> None:
        self.run_block(self.warm_up_size())

    def warm_up_size(self) -> BlockSize:
        steps = 1
        if self.warm_up:
            last = self.warm_up[-1]
            steps = max(1, round(WARM_UP_BLOCK_SECONDS / last.step_seconds))
            if steps > 1 or last.loader_share > LOADER_MATTERS:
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
        workers = self.status.loader_workers
        draining = min(DRAINING_STEPS_PER_WORKER, MAX_DRAINING_SECONDS / last) * workers
        settled = len(blocks) >= MAX_WARM_UP_BLOCKS or before < last * SETTLED
        return bool(settled and self.steps_taken >= draining)

    def warm_up_alone(self) -> BlockSize:
        self.wait_until_ready()
        while not self.is_warm:
            self.warm_up_once()
        last, status = self.warm_up[-1], self.status
        size = block_size_for(
            status.device, last.step_seconds, status.loader_workers, last.loader_share
        )
        return self.shortened(size)

    def rough_step_seconds(self) -> float:
        size = self.warm_up_alone()
        until = time.monotonic() + ROUGH_SECONDS
        while not self.blocks or (time.monotonic() < until and self.has_room_for(size)):
            self.run_block(size, measured=True)
        self.refresh_status()
        start = self.epoch_start(first=False) or self.epoch_start(first=True) or 0.0
        return statistics.fmean(block.step_seconds for block in self.blocks) + self.per_step(start)

    def per_step(self, epoch_start: float) -> float:
        return epoch_start / steps if (steps := self.status.steps_per_epoch) else 0.0

    @property
    def warm_up_seconds(self) -> float:
        """What the first steps took beyond steady ones."""
        steady = statistics.fmean(block.step_seconds for block in self.blocks)
        extra = sum(block.seconds - block.steps * steady for block in self.warm_up + self.one_offs)
        first = self.status.script.first_step_seconds - steady if self.status.script else 0.0
        return max(0.0, extra + first) + self.status.setup_seconds

    def epoch_start(self, first: bool) -> float | None:
        """The loader's start-up in the first epoch, or its mean in the later ones."""
        if first:
            before_ready = self.status.script and self.status.script.first_epoch_start
            return before_ready or sum(t.epoch_start_seconds for t in self.warm_up[:1]) or None
        blocks = self.warm_up[1:] + self.blocks
        count = sum(block.epoch_starts for block in blocks)
        return sum(block.epoch_start_seconds for block in blocks) / count if count else None
