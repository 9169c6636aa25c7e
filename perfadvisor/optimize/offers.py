"""Measures a change to the batches on top of what is handed over, for the user to decide on."""

from dataclasses import dataclass

from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.optimize.proving import FAILS, FAILS_LATER, Proposal, Prover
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
) -> MeasuredOffer | str:
    """Return the offer if it runs and is clearly faster than `proven`, or else why it is not."""
    below, kept = (proven.stack, proven.plugins) if proven else ([], [])
    if any(plugin.conflicts_with(other) for other in below if other not in kept):
        return "it conflicts with an edit"
    plugins = [*(other for other in kept if not plugin.conflicts_with(other)), plugin]
    program = Proposal([*below, plugin], plugins, proven.target if proven else None)
    try:
        if why := prover.why_numerics_fail([plugin]):
            return why
        run = prover.rehearse(program.stack, plugins, program.target, may_fork=True, is_brief=True)
        if run.failure:
            return FAILS_LATER + str(run.failure)
        timing = Budget(max(1.0, budget.left()), budget.strict, may_gain_much=False)
        timing.ends_when_clear = True
        outcome = prover.compare(program, timing)
    except WorkerFailed as failure:
        return f"{FAILS}: {failure}"
    except OutOfTime:
        return "there was no time to measure it"
    speedup = outcome.estimate.interval
    same_training = proven.outcome.estimate.interval.value if proven and proven.outcome else 1.0
    is_better = outcome.estimate.verdict == "faster" and not outcome.diverged
    if is_better and speedup.value > MIN_ADVANTAGE * same_training:
        return MeasuredOffer(plugin, plugins, speedup)
    return f"no further gain was shown ({speedup.low:.2f}–{speedup.high:.2f}× the original)"
