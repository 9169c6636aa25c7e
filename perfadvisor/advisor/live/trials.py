"""Switches an optimization on for a few steps, where a trace cannot say what it would gain."""

import math
import re
import statistics
import time
from pathlib import Path

from perfadvisor.advisor.live.live_profile import SwitchTrial
from perfadvisor.measure.between_steps import observe_steps
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.protocol import Answer, Status, Switch
from perfadvisor.results.plugin_info import PluginInfo

TRIAL_SECONDS, _BLOCK_SECONDS = 1.8, 0.12
#: Steps with the optimization on, and as many with it off: the most in one block, the fewest in
#: all, and the number after which a trial that shows no gain is given up.
_MAX_BLOCK_STEPS, _MIN_STEPS, _GIVE_UP_STEPS = 4, 2, 12
#: So few steps cannot tell a smaller saving from noise, however little they vary.
_NOISE_SHARE = 0.05
_PHASES = ("forward", "backward")


def is_worth_a_trial(plugin: PluginInfo, answer: Answer, status: Status) -> bool:
    """Whether to try this optimization, which must act on the forward or backward pass.

    On a GPU, the kernel names already show what one that changes the arithmetic would gain.
    """
    if not (plugin.is_built_in and answer.switches and "script" in plugin.default_for):
        return False
    if plugin.slow_start or plugin.goal != "speed" or not set(plugin.saves) & set(_PHASES):
        return False
    if status.device == "cuda":
        return plugin.changes == "nothing"
    # On a CPU without bf16 instructions, one step in 16 bits could take a minute.
    return not plugin.computes_in or bool(re.search(r"bf16\b", Path("/proc/cpuinfo").read_text()))


def _run_block(timed_worker: TimedWorker, stack: list[PluginInfo], steps: int) -> list[float]:
    """Run `steps` with `stack` on, and return each one's seconds in forward and backward."""
    timed_worker.worker.ask(
        Switch([plugin.spec for plugin in stack]), timed_worker.timeouts.seconds(stack)
    )
    laps = observe_steps(timed_worker, steps)[0].laps
    return [sum(lap.phases.get(name, 0.0) for name in _PHASES) for lap in laps]


def try_briefly(
    timed_worker: TimedWorker, plugin: PluginInfo, step_seconds: float
) -> SwitchTrial | None:
    """Alternate blocks with the optimization on and off. Return None unless it seems to gain."""
    steps = max(1, min(_MAX_BLOCK_STEPS, round(_BLOCK_SECONDS / step_seconds)))
    until = time.monotonic() + TRIAL_SECONDS
    _run_block(timed_worker, [plugin], 1)  # a warm-up step, which sets up its kernels
    on: list[float] = []
    off: list[float] = []
    while len(on) < _MIN_STEPS or (time.monotonic() < until and len(on) < 3 * _GIVE_UP_STEPS):
        on += _run_block(timed_worker, [plugin], steps)
        off += _run_block(timed_worker, [], steps)
        is_behind = len(on) >= _GIVE_UP_STEPS and statistics.median(on) > statistics.median(off)
        if is_behind or min(on) > 2 * max(off):
            return None
    usual = statistics.median(off)
    saved = 1 - statistics.median(on) / usual
    spread = math.hypot(statistics.stdev(on), statistics.stdev(off)) / usual
    error = max(_NOISE_SHARE / 2, spread / math.sqrt(len(on)))
    return (
        SwitchTrial(saved, min(1.0, saved + _NOISE_SHARE + 2 * error), len(on))
        if saved > error
        else None
    )
