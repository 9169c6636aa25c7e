"""Puts the figures of all benchmarks on one scale, so that machine drift does not look like a gain.

The baseline keeps the times of its first benchmark. Every other stack's times are derived from
those and from the measured speedups. The raw times stay in the rounds.
"""

from collections.abc import Iterable, Sequence

from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Figures, Rung

_RATES = ("samples_per_second", "tokens_per_second")


def _rescaled(
    known: Figures, measured: Figures, other: Figures, speedup: float, work: float | None
) -> Figures:
    """Return the figures `other`, rescaled to the machine's speed when `known` was measured.

    `measured` and `other` come from one benchmark, in which `other` was `speedup` times as fast.
    `known` is the earlier figures of the same stack as `measured`. With `work`, a step of `other`
    processes that many times as many samples or tokens.
    """
    assert known.step_ms and measured.step_ms and other.step_ms
    step_ms, drift = known.step_ms / speedup * (work or 1), known.step_ms / measured.step_ms
    base, before, after = (figures.phases_ms or {} for figures in (known, measured, other))
    # A phase that shrank keeps its ratio, so that it stays above zero. A phase that grew keeps the
    # time that it added.
    phases = {
        name: base.get(name, 0.0) * ms / before[name]
        if ms < before.get(name, 0.0)
        else base.get(name, 0.0) + (ms - before.get(name, 0.0)) * drift
        for name, ms in after.items()
    }
    scale = step_ms / (sum(phases.values()) or 1.0)
    rates = {}
    for name in _RATES:
        rate, before_rate, after_rate = (
            getattr(figures, name) for figures in (known, measured, other)
        )
        rates[name] = rate and rate * speedup
        if work and rate and before_rate and after_rate:
            work_ratio = after_rate * other.step_ms / (before_rate * measured.step_ms)
            rates[name] *= work_ratio / work
    return other.model_copy(
        update={
            "step_ms": step_ms,
            **rates,
            "phases_ms": {name: ms * scale for name, ms in phases.items()},
        }
    )


class DriftCorrection:
    """Remembers each stack's figures, and rescales later benchmarks to match them."""

    def __init__(self, rungs: Sequence[Rung], plugins: Sequence[PluginInfo]) -> None:
        """`rungs` are the ones that a resumed ladder has already finished."""
        self._known: dict[frozenset[str], Figures] = {}
        by_name = {plugin.name: plugin for plugin in plugins}
        for rung in rungs:
            if not rung.reference or rung.name not in by_name:
                continue
            below = [name for name in rung.on_top_of if name in by_name]
            below = [name for name in below if not by_name[name].conflicts_with(by_name[rung.name])]
            self._known.setdefault(frozenset(rung.on_top_of), rung.reference or Figures())
            self._known[frozenset([*below, rung.name])] = rung.figures()

    def of(self, stack: Iterable[PluginInfo]) -> Figures | None:
        """Return the stack's corrected figures, or None if it has not been timed."""
        return self._known.get(frozenset(plugin.name for plugin in stack))

    def apply(
        self, old: Sequence[PluginInfo], new: Sequence[PluginInfo], outcome: BenchmarkResult
    ) -> None:
        """Rescale, in place, the figures of a benchmark of `new` against `old`. Remember them."""
        speedup, measured = outcome.estimate.interval.value, outcome.reference
        known, work = self.of(old), outcome.work_ratio
        if known is None:
            known_new = self.of(new)
            inverse = 1 / speedup, work and 1 / work
            known = (
                _rescaled(known_new, outcome.candidate, measured, *inverse)
                if known_new
                else measured
            )
        outcome.candidate = _rescaled(known, measured, outcome.candidate, speedup, work)
        times = {name: getattr(known, name) for name in ("step_ms", *_RATES, "phases_ms")}
        outcome.reference = measured.model_copy(update=times)
        self._known.setdefault(frozenset(plugin.name for plugin in old), outcome.reference)
        if new:
            self._known[frozenset(plugin.name for plugin in new)] = outcome.candidate
