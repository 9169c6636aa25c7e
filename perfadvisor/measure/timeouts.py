"""How long to wait for a worker, and how many steps its script has."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import MIN_SCRIPT_STEPS, Fault
from perfadvisor.results.plugin_info import PluginInfo

HANG_SECONDS = 60
SLOW_START_SECONDS = 1800
#: A rung this many times slower than the baseline is still waited for.
SLOWEST_RUNG = 40
#: The baseline's limit, before anything is known of it.
FIRST_START_SECONDS = 300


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

    def may_compile(self, stack: Sequence[PluginInfo]) -> bool:
        return self.slow_start or any(plugin.slow_start for plugin in stack)

    def seconds(self, stack: Sequence[PluginInfo], steps: int = 1, starting: bool = False) -> float:
        if self.given is not None:
            return self.given + (self.start_seconds if starting else 0) + steps * self.step_seconds
        if not self.step_seconds:
            return self.first_start_seconds if starting else FIRST_START_SECONDS
        if self.may_compile(stack):
            return SLOW_START_SECONDS
        expected = steps * self.step_seconds * SLOWEST_RUNG + starting * 5 * self.start_seconds
        return max(HANG_SECONDS, expected)
