"""Switches an optimization on for a few steps, where a trace cannot say what it would gain."""

import math
import re
import statistics
import time
from pathlib import Path

from perfadvisor.advisor.live.live_profile import SwitchTrial
from perfadvisor.measure.between_steps import watch_steps
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.protocol import Answer, Status, Switch
from perfadvisor.results.plugin_info import PluginInfo

TRIAL_SECONDS, _BLOCK_SECONDS = 1.8, 0.12
#: Of each side: in a turn, in all, and before a trial that shows no gain is given up.
_MAX_BLOCK_STEPS, _FEWEST_STEPS, _ENOUGH_STEPS = 4, 2, 12
#: So few steps cannot tell a smaller share from luck, whatever their own spread is.
_PROCESS_GAP = 0.05
_PHASES = ("forward", "backward")


def is_worth_a_trial(plugin: PluginInfo, answer: Answer, status: Status) -> bool:
    """Those that act on the two passes. On a GPU, the kernels' names tell without one."""
    if not (plugin.is_built_in and answer.switches and "script" in plugin.default_for):
        return False
    if plugin.slow_start or plugin.goal != "speed" or not set(plugin.saves) & set(_PHASES):
        return False
    if status.device == "cuda":
        return plugin.changes == "nothing"
    # Without the instructions, one step in 16 bits could take a minute.
    return not plugin.computes_in or bool(re.search(r"bf16\b", Path("/proc/cpuinfo").read_text()))


def _run_block(timed: TimedWorker, specs: list[PluginInfo], steps: int) -> list[float]:
    timed.worker.ask(Switch([plugin.spec for plugin in specs]), timed.timeouts.seconds(specs))
    laps = watch_steps(timed, steps)[0].laps
    return [sum(lap.phases.get(name, 0.0) for name in _PHASES) for lap in laps]


def try_briefly(timed: TimedWorker, plugin: PluginInfo, step_seconds: float) -> SwitchTrial | None:
    """None unless it seems to gain."""
    steps = max(1, min(_MAX_BLOCK_STEPS, round(_BLOCK_SECONDS / step_seconds)))
    until = time.monotonic() + TRIAL_SECONDS
    _run_block(timed, [plugin], 1)  # which sets up its kernels
    on: list[float] = []
    off: list[float] = []
    while len(on) < _FEWEST_STEPS or (time.monotonic() < until and len(on) < 3 * _ENOUGH_STEPS):
        on += _run_block(timed, [plugin], steps)
        off += _run_block(timed, [], steps)
        is_behind = len(on) >= _ENOUGH_STEPS and statistics.median(on) > statistics.median(off)
        if is_behind or min(on) > 2 * max(off):
            return None
    usual = statistics.median(off)
    saved = 1 - statistics.median(on) / usual
    spread = math.hypot(statistics.stdev(on), statistics.stdev(off)) / usual
    error = max(_PROCESS_GAP / 2, spread / math.sqrt(len(on)))
    return (
        SwitchTrial(saved, min(1.0, saved + _PROCESS_GAP + 2 * error), len(on))
        if saved > error
        else None
    )
