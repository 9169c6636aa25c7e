"""Decides how long to wait for a worker, and tracks how many steps its script has."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import MIN_SCRIPT_STEPS, Fault
from perfadvisor.results.plugin_info import PluginInfo

HANG_SECONDS = 60
SLOW_START_SECONDS = 1800
#: A rung may be this many times slower than the baseline before it counts as hung.
MAX_SLOWDOWN = 40
#: The timeout for the baseline, while nothing is known about its speed.
FIRST_START_SECONDS = 300


def script_error_warnings(error: Fault | None) -> list[str]:
    if error is None:
        return []
    return [
        f"The script itself fails after {error.steps:,} steps, so only those were measured: "
        f"{error.text}."
    ]


@dataclass
class Timeouts:
    """The limits that all workers of one training share, learned mostly from the baseline."""

    #: The timeout that the user gave, if any.
    given: float | None = None
    start_seconds: float = 0.0
    step_seconds: float = 0.0
    first_start_seconds: float = FIRST_START_SECONDS
    #: The command itself may compile, whatever the stack.
    slow_start: bool = False
    #: How many steps a script takes before it ends, once it has been seen to end.
    step_limit: int = sys.maxsize
    #: The monotonic time at which the command's budget is spent.
    deadline: float = math.inf
    #: Prefetch bias has been found, so every timed block first empties the loader's queue.
    empties_queues: bool = False
    #: Tells whether the unchanged script fails in the same way after the same number of steps.
    fails_by_itself: Callable[[Fault], bool] = lambda fault: True
    #: The error that the unchanged script runs into, after enough steps to be measured.
    script_error: Fault | None = None

    def learn_step_limit(self, failure: WorkerFailed) -> bool:
        """Lower `step_limit` if the failure was only the script's end, or its own late error.

        Returns whether it did, in which case the caller can start the script again.
        """
        fault = failure.fault
        if not MIN_SCRIPT_STEPS <= fault.steps < self.step_limit:
            return False
        if fault.kind != "finished":
            if not self.fails_by_itself(fault):
                return False
            self.script_error = fault
        self.step_limit = fault.steps
        return True

    def may_compile(self, stack: Sequence[PluginInfo]) -> bool:
        return self.slow_start or any(plugin.slow_start for plugin in stack)

    def seconds(self, stack: Sequence[PluginInfo], steps: int = 1, starting: bool = False) -> float:
        """Return how long to wait for a worker with this stack before calling it hung."""
        if self.given is not None:
            return self.given + (self.start_seconds if starting else 0) + steps * self.step_seconds
        if not self.step_seconds:
            return self.first_start_seconds if starting else FIRST_START_SECONDS
        if self.may_compile(stack):
            return SLOW_START_SECONDS
        expected = steps * self.step_seconds * MAX_SLOWDOWN + starting * 5 * self.start_seconds
        return max(HANG_SECONDS, expected)
