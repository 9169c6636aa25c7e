"""Measures a change to the batches on top of what is handed over, for the user to decide on."""

from dataclasses import dataclass

from perfadvisor.measure.benchmark.cross_process import SECONDS_WANTED_BY_WORK
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.ladder import forecast
from perfadvisor.measure.stats import MIN_PAIRS
from perfadvisor.optimize.proving import CHANGES, FAILS, FAILS_LATER, NO_OPTION, Proposal, Prover
from perfadvisor.optimize.rehearsal import STEPS_IN_AN_EPOCH
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.results.base import Interval
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script.editing import patching
from perfadvisor.script.target import ScriptTarget

#: An offer must be this many times as fast as the same training with what is recommended.
MIN_ADVANTAGE = 1.03
#: Other batches are noisy, so a verdict on them usually needs this much more than the least time.
OFFER_TIMING_SECONDS = 2 * MIN_PAIRS * SECONDS_WANTED_BY_WORK


@dataclass
class MeasuredOffer:
    plugin: PluginInfo
    #: The plugins that its command turns on.
    plugins: list[PluginInfo]
    #: Tokens or samples a second, against the original. None for an offer that saves memory.
    speedup: Interval | None = None
    peak_bytes: int | None = None
    #: The script's command, if one of its own options makes the change.
    own_command: list[str] | None = None


def offer_seconds(prover: Prover) -> float:
    """Return the least time in which an offer can be checked, rehearsed and timed."""
    discovery = prover.discovery
    rehearsing = discovery.restart_seconds + 3 * STEPS_IN_AN_EPOCH * discovery.step_seconds
    timing = 3 * forecast.cross_process(discovery).least
    return forecast.check_seconds(discovery) + rehearsing + timing


def _by_own_option(prover: Prover, proven: Proposal | None, plugin: PluginInfo) -> Proposal | str:
    """Return the checked program in which the script's own option makes the change, or why not."""
    plugin = plugin.choosing(plugin.choice or prover.discovery.timed_choices(plugin)[0])
    status, edits = prover.discovery.statuses[0], proven.edits if proven else None
    if not (target := patching.with_own_option(plugin, edits, status, prover.runner)):
        return NO_OPTION
    prover.on_activity(f"checking {plugin.name}")
    checked = prover.runner.check_program([plugin], target)
    if checked.judgement.answer == "differs":
        return f"{CHANGES}: {checked.judgement.reason}"
    if checked.in_effect is False:
        return NO_OPTION
    below, kept = (proven.stack, proven.plugins) if proven else ([], [])
    return Proposal([*below, plugin], kept, target)


def _by_plugin(prover: Prover, proven: Proposal | None, plugin: PluginInfo) -> Proposal | str:
    """Return the checked program in which `perfadvisor run` makes the change, or why not."""
    below, kept = (proven.stack, proven.plugins) if proven else ([], [])
    if any(plugin.conflicts_with(other) for other in below if other not in kept):
        return "it conflicts with an edit"
    plugins = [*(other for other in kept if not plugin.conflicts_with(other)), plugin]
    program = Proposal([*below, plugin], plugins, proven.target if proven else None)
    return prover.why_numerics_fail([plugin]) or program


def measure_offer(
    prover: Prover, proven: Proposal | None, plugin: PluginInfo, budget: Budget
) -> MeasuredOffer | str:
    """Return the offer if it runs and is clearly faster than `proven`, or else why it is not."""
    try:
        program = (_by_own_option if plugin.only_as_edit else _by_plugin)(prover, proven, plugin)
        if isinstance(program, str):
            return program
        plugins, target = program.plugins, program.target
        run = prover.rehearse(program.stack, plugins, target, may_fork=True, is_brief=True)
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
        offer = MeasuredOffer(plugin, plugins, speedup)
        if plugin.only_as_edit and isinstance(target, ScriptTarget):
            offer.own_command = target.command
        return offer
    return f"no further gain was shown ({speedup.low:.2f}–{speedup.high:.2f}× the original)"
