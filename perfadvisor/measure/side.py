"""One side of a pair: a worker, its warm-up and its measured turns."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from perfadvisor.measure.turns import LOADER_MATTERS, Pace, Turn, pace_for, take_turn
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import MIN_SCRIPT_STEPS, Fault, GetStatus, Status, Switch, TakeTurn
from perfadvisor.results.cards import Card

HANG_SECONDS = 60
SLOW_START_SECONDS = 1800
#: A rung this many times slower than the baseline is still waited for.
SLOWEST_RUNG = 40
#: The baseline's limit, before anything is known of it.
FIRST_START_SECONDS = 300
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


def own_error_warnings(error: Fault | None) -> list[str]:
    if error is None:
        return []
    return [f"The script itself fails after {error.steps:,} steps, which were used: {error.text}."]


@dataclass
class Timeouts:
    """How long to wait for a worker before calling it hung, from what the baseline needed."""

    given: float | None = None
    start_seconds: float = 0.0
    step_seconds: float = 0.0
    first_start_seconds: float = FIRST_START_SECONDS
    #: The command itself may compile, whatever the stack.
    slow_start: bool = False
    #: How many steps a script takes before it ends, once it has been seen to end.
    step_limit: int = sys.maxsize
    #: When the command's budget is spent.
    deadline: float = math.inf
    #: A loader has been seen to set the pace, so every turn first empties its queue.
    empties_queues: bool = False
    #: Whether the script, as it stands, fails in the same way after as many steps.
    fails_by_itself: Callable[[Fault], bool] = lambda fault: True
    #: The error that the script comes to by itself, after enough steps to be measured.
    own_error: Fault | None = None

    def learn_length(self, failure: WorkerFailed) -> bool:
        """Whether a script came to its end or its own error, so that it can be started again."""
        fault = failure.fault
        if not MIN_SCRIPT_STEPS <= fault.steps < self.step_limit:
            return False
        if fault.kind != "finished":
            if not self.fails_by_itself(fault):
                return False
            self.own_error = fault
        self.step_limit = fault.steps
        return True

    def may_compile(self, stack: Sequence[Card]) -> bool:
        return self.slow_start or any(card.slow_start for card in stack)

    def seconds(self, stack: Sequence[Card], steps: int = 1, starting: bool = False) -> float:
        if self.given is not None:
            return self.given + (self.start_seconds if starting else 0) + steps * self.step_seconds
        if not self.step_seconds:
            return self.first_start_seconds if starting else FIRST_START_SECONDS
        if self.may_compile(stack):
            return SLOW_START_SECONDS
        expected = steps * self.step_seconds * SLOWEST_RUNG + starting * 5 * self.start_seconds
        return max(HANG_SECONDS, expected)


@dataclass
class Side:
    worker: Worker
    timeouts: Timeouts
    warm_up: list[Turn] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    statuses: list[Status] = field(default_factory=list)
    one_offs: list[Turn] = field(default_factory=list)
    steps_taken: int = 0
    #: What the worker is switched to for this side, if it serves both.
    stack: list[Card] | None = None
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
        request = Switch([card.spec for card in self.stack[self.fixed :]], forget_peak)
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

    def turn(self, pace: Pace, measured: bool = False, lead_in_after_switch: bool = True) -> Turn:
        if self.switch() and lead_in_after_switch:  # its first step meets what the other side left
            pace = replace(pace, lead_in=max(1, pace.lead_in))
        timeout = self.timeouts.seconds(self.worker.stack, pace.steps + pace.lead_in)
        # Cores differ in speed and a process tends to stay on one, which made identical workers
        # differ by several percent. So both sides start each round from the same core.
        core = len(self.turns) // 2 if measured and self.status.device == "cpu" else None
        core = core if self.stack is None else None
        request = TakeTurn(
            pace.steps, pace.lead_in, measured, core=core, empties_queue=pace.empties_queue
        )
        turn = take_turn(self.worker, request, timeout)
        self.steps_taken += pace.steps + pace.lead_in
        self.worker.steps_taken += pace.steps + pace.lead_in
        if measured and self._is_one_off(turn) and self.has_room_for(pace):
            self.one_offs.append(turn)
            return self.turn(pace, measured)
        (self.turns if measured else self.warm_up).append(turn)
        return turn

    def _is_one_off(self, turn: Turn) -> bool:
        """As when a short last batch recompiles. One that keeps coming back is counted."""
        return (
            self.timeouts.may_compile(self.worker.stack)
            and len(self.one_offs) < MAX_ONE_OFFS
            and turn.seconds > 1 + ONE_OFF * turn.steps * self.warm_up[-1].step_seconds
        )

    def has_room_for(self, pace: Pace) -> bool:
        return self.worker.steps_taken + pace.steps + pace.lead_in < self.timeouts.step_limit

    def shortened(self, pace: Pace) -> Pace:
        """So that a short script has room for a warm-up and a few turns."""
        most = max(1, self.timeouts.step_limit // 8)
        return replace(pace, steps=min(pace.steps, most), lead_in=min(pace.lead_in, most))

    def warm_up_once(self) -> None:
        self.turn(self.warm_up_pace())

    def warm_up_pace(self) -> Pace:
        steps = 1
        if self.warm_up:
            last = self.warm_up[-1]
            steps = max(1, round(WARM_UP_BLOCK_SECONDS / last.step_seconds))
            if steps > 1 or last.loader_share > LOADER_MATTERS:
                cycle = max(1, self.status.loader_workers)
                steps = math.ceil(steps / cycle) * cycle
        return self.shortened(Pace(steps))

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

    def warm_up_alone(self) -> Pace:
        self.wait_until_ready()
        while not self.is_warm:
            self.warm_up_once()
        last, status = self.warm_up[-1], self.status
        pace = pace_for(status.device, last.step_seconds, status.loader_workers, last.loader_share)
        return self.shortened(pace)

    def rough_step_seconds(self) -> float:
        pace = self.warm_up_alone()
        until = time.monotonic() + ROUGH_SECONDS
        while not self.turns or (time.monotonic() < until and self.has_room_for(pace)):
            self.turn(pace, measured=True)
        self.refresh_status()
        start = self.epoch_start(first=False) or self.epoch_start(first=True) or 0.0
        return statistics.fmean(turn.step_seconds for turn in self.turns) + self.per_step(start)

    def per_step(self, epoch_start: float) -> float:
        return epoch_start / steps if (steps := self.status.steps_per_epoch) else 0.0

    @property
    def warm_up_seconds(self) -> float:
        """What the first steps took beyond steady ones."""
        steady = statistics.fmean(turn.step_seconds for turn in self.turns)
        blocks = sum(block.seconds - block.steps * steady for block in self.warm_up + self.one_offs)
        first = self.status.script.first_step_seconds - steady if self.status.script else 0.0
        return max(0.0, blocks + first) + self.status.setup_seconds

    def epoch_start(self, first: bool) -> float | None:
        """The loader's start-up in the first epoch, or its mean in the later ones."""
        if first:
            before_ready = self.status.script and self.status.script.first_epoch_start
            return before_ready or sum(t.epoch_start_seconds for t in self.warm_up[:1]) or None
        turns = self.warm_up[1:] + self.turns
        count = sum(turn.epoch_starts for turn in turns)
        return sum(turn.epoch_start_seconds for turn in turns) / count if count else None
