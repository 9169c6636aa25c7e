"""Turns a benchmark's result into a rung of the ladder's table. Pure functions."""

import math
import statistics
from collections.abc import Sequence

from perfadvisor.measure import stats
from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.measure.checker import Checked
from perfadvisor.measure.ladder.recommending import MIN_MEMORY_SAVING
from perfadvisor.measure.numerics import ANOTHER_TRAINING
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import PhaseSaving, Rung

#: An optimization acts on a phase if it expects to save more than this share of that phase.
MAIN_PHASE_SHARE = 0.5
#: A saving in one phase is reported only if it is surely this share of the whole step.
MIN_PHASE_SAVING = 0.01


def preempted_rung(plugin: PluginInfo, outcome: BenchmarkResult) -> Rung | None:
    """Return an `unavailable` rung if another plugin has taken over this one's hook, or None."""
    if preempted := outcome.statuses[0].preempted[outcome.stack.index(plugin)]:
        other, hook = preempted
        reason = f"its {hook} hook is never called, because {other} has taken that job"
        return Rung(name=plugin.name, verdict="unavailable", choice=plugin.choice, reason=reason)
    return None


def timed_rung(
    plugin: PluginInfo,
    checked: Checked | None,
    reference: Sequence[PluginInfo],
    outcome: BenchmarkResult,
) -> Rung:
    """Return the rung for a benchmark of a stack with `plugin` against the stack `reference`."""
    estimate = outcome.estimate
    rung = Rung(
        **dict(outcome.candidate),
        name=plugin.name,
        choice=plugin.choice,
        goal=plugin.goal,
        verdict=estimate.verdict,
        speedup=estimate.interval,
        numerics=checked.judgement.answer if checked else None,
        on_top_of=[other.name for other in reference],
        reference=outcome.reference,
        rounds=outcome.rounds,
        detail=outcome.statuses[0].details[outcome.stack.index(plugin)],
        switched=estimate.switched,
        phase_saving=_phase_saving(plugin, outcome),
    )
    # Whichever run compiles first finds every cache cold. That is usually the check.
    cold = checked if plugin.slow_start or plugin.is_tried else None
    if cold and plugin.slow_start and cold.detail and not rung.switched:
        rung.detail = f"the first run {cold.detail}; the last {rung.detail}"
    one_off = cold.one_off_seconds if cold else 0.0
    if any(other.slow_start and other not in outcome.stack for other in reference):
        # It replaces another compiler, whose start must not be subtracted from its own.
        one_off = max(one_off, rung.warm_up_seconds or 0.0)
    _add_costs(rung, one_off)
    _add_remarks(rung, plugin, checked)
    if outcome.diverged:
        rung.verdict, rung.numerics = "changes_results", "differs"
        rung.reason = "its weights became NaN or infinite, and the baseline's did not"
    return rung


def _add_remarks(rung: Rung, plugin: PluginInfo, checked: Checked | None) -> None:
    if plugin.changes == "batches":
        unit = "tokens" if rung.tokens_per_second else "samples"
        rung.another_training = True
        rung.reason = f"{ANOTHER_TRAINING}; the speedup is in {unit} a second"
    elif checked and checked.judgement.answer == "unclear":
        rung.reason = f"numerics unclear: {checked.judgement.reason}"
    more_memory = -(rung.memory_saved or 0)
    if plugin.goal == "speed" and more_memory > MIN_MEMORY_SAVING:
        rung.prepend_reason(f"it takes {more_memory:.0%} more memory")
    if rung.speedup and rung.verdict == "slower" and not rung.another_training:
        rung.prepend_reason(f"a step takes {1 / rung.speedup.value:.3g}× as long")


def _phase_saving(plugin: PluginInfo, outcome: BenchmarkResult) -> PhaseSaving | None:
    """Return the time saved in the plugin's main phase, which is far less noisy than the step."""
    phases = [name for name, share in plugin.saves.items() if share > MAIN_PHASE_SHARE]
    if len(phases) != 1 or len(outcome.phase_savings) < stats.MIN_PAIRS:
        return None
    saved = [savings.get(phases[0], 0.0) for savings in outcome.phase_savings]
    ms, width = statistics.fmean(saved), stats.half_width(saved)
    if ms - width < MIN_PHASE_SAVING * (outcome.reference.step_ms or 0):
        return None
    return PhaseSaving(phase=phases[0], ms=ms, low=ms - width, high=ms + width)


def _add_costs(rung: Rung, cold_seconds: float) -> None:
    """Fill in the memory saved, the one-off cost, and the steps that it takes to pay that back."""
    assert rung.reference and rung.speedup
    before, after = rung.reference.peak_memory_bytes, rung.peak_memory_bytes
    rung.memory_saved = 1 - after / before if before and after else None
    extra = (rung.warm_up_seconds or 0) - (rung.reference.warm_up_seconds or 0)
    rung.one_off_seconds = max(0.0, extra, cold_seconds)
    if rung.verdict == "faster" and rung.reference.step_ms:
        saved_ms = rung.reference.step_ms * (1 - 1 / rung.speedup.value)
        rung.pays_back_after_steps = math.ceil(1000 * rung.one_off_seconds / saved_ms)
