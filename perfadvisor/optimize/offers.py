"""Measures a change to the batches on top of what is handed over, for the user to decide on."""

import contextlib
from dataclasses import dataclass

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.optimize.proving import Proposal, Prover
from perfadvisor.optimize.rehearsal import STEPS_IN_AN_EPOCH
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import PluginInfo

#: An offer must be this many times as fast as the same training with what is recommended.
MIN_ADVANTAGE = 1.03


@dataclass
class MeasuredOffer:
    plugin: PluginInfo
    #: The plugins that its command turns on.
    plugins: list[PluginInfo]
    #: Tokens or samples a second, against the original. None for an offer that saves memory.
    speedup: Interval | None = None
    peak_bytes: int | None = None


def offer_seconds(prover: Prover) -> float:
    """Return the least time in which an offer can be checked, rehearsed and timed."""
    discovery = prover.discovery
    rehearsing = discovery.restart_seconds + 3 * STEPS_IN_AN_EPOCH * discovery.step_seconds
    timing = 3 * forecast.cross_process(discovery).least
    return forecast.check_seconds(discovery) + rehearsing + timing


def measure_offer(
    prover: Prover, proven: Proposal | None, plugin: PluginInfo, budget: Budget
) -> MeasuredOffer | None:
    """Return the offer if it runs, keeps its samples, and is clearly faster than `proven`."""
    below, kept = (proven.stack, proven.plugins) if proven else ([], [])
    if any(plugin.conflicts_with(other) for other in below if other not in kept):
        return None
    plugins = [*(other for other in kept if not plugin.conflicts_with(other)), plugin]
    program = Proposal([*below, plugin], plugins, proven.target if proven else None)
    with contextlib.suppress(WorkerFailed, OutOfTime):  # it then stays a suggestion
        if prover.why_numerics_fail([plugin]):
            return None
        run = prover.rehearse(program.stack, plugins, program.target, may_fork=True, is_brief=True)
        if run.failure:
            return None
        timing = Budget(max(1.0, budget.left()), budget.strict, may_gain_much=False)
        timing.ends_when_clear = True
        outcome = prover.compare(program, timing)
        speedup = outcome.estimate.interval
        same_training = proven.outcome.estimate.interval.value if proven and proven.outcome else 1.0
        is_better = outcome.estimate.verdict == "faster" and not outcome.diverged
        if is_better and speedup.value > MIN_ADVANTAGE * same_training:
            return MeasuredOffer(plugin, plugins, speedup)
    return None
