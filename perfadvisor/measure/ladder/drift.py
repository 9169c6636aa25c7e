"""Puts the figures of races from different minutes on one scale, so that no drift shows as a gain.

The baseline keeps the times of its first race. Every other stack's follow from those and the
paired ratios. The times as they were read stay in the rounds.
"""

from collections.abc import Iterable, Sequence

from perfadvisor.measure.benchmark.ab_benchmark import BenchmarkResult
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import Figures, Rung

_RATES = ("samples_per_second", "tokens_per_second")


def _moved(
    known: Figures, read: Figures, other: Figures, speedup: float, work: float | None
) -> Figures:
    """`other`, which was `speedup` times as fast as `read`, if that is as it is `known`.

    With `work`, each of its steps does that many times as much.
    """
    assert known.step_ms and read.step_ms and other.step_ms
    step_ms, drift = known.step_ms / speedup * (work or 1), known.step_ms / read.step_ms
    base, before, after = (each.phases_ms or {} for each in (known, read, other))
    # A phase that shrank keeps its ratio, so that it stays above zero; one that grew, its growth.
    phases = {
        name: base.get(name, 0.0) * ms / before[name]
        if ms < before.get(name, 0.0)
        else base.get(name, 0.0) + (ms - before.get(name, 0.0)) * drift
        for name, ms in after.items()
    }
    scale = step_ms / (sum(phases.values()) or 1.0)
    rates = {}
    for name in _RATES:
        rate, before_rate, after_rate = (getattr(each, name) for each in (known, read, other))
        rates[name] = rate and rate * speedup
        if work and rate and before_rate and after_rate:
            in_a_step = after_rate * other.step_ms / (before_rate * read.step_ms)
            rates[name] *= in_a_step / work
    return other.model_copy(
        update={
            "step_ms": step_ms,
            **rates,
            "phases_ms": {name: ms * scale for name, ms in phases.items()},
        }
    )


class DriftCorrection:
    def __init__(self, rungs: Sequence[Rung], plugins: Sequence[PluginInfo]) -> None:
        """`rungs` are those that an interrupted ladder has already."""
        self._known: dict[frozenset[str], Figures] = {}
        by_name = {plugin.name: plugin for plugin in plugins}
        for rung in (each for each in rungs if each.reference and each.name in by_name):
            stays = [n for n in rung.on_top_of if n in by_name]
            stays = [n for n in stays if not by_name[n].conflicts_with(by_name[rung.name])]
            self._known.setdefault(frozenset(rung.on_top_of), rung.reference or Figures())
            self._known[frozenset([*stays, rung.name])] = rung.figures()

    def of(self, stack: Iterable[PluginInfo]) -> Figures | None:
        return self._known.get(frozenset(plugin.name for plugin in stack))

    def apply(
        self, old: Sequence[PluginInfo], new: Sequence[PluginInfo], outcome: BenchmarkResult
    ) -> None:
        """Changes the outcome's figures, and remembers them."""
        speedup, read = outcome.estimate.interval.value, outcome.reference
        known, work = self.of(old), outcome.work_ratio
        if known is None:
            above = self.of(new)
            back = 1 / speedup, work and 1 / work
            known = _moved(above, outcome.candidate, read, *back) if above else read
        outcome.candidate = _moved(known, read, outcome.candidate, speedup, work)
        times = {name: getattr(known, name) for name in ("step_ms", *_RATES, "phases_ms")}
        outcome.reference = read.model_copy(update=times)
        self._known.setdefault(frozenset(plugin.name for plugin in old), outcome.reference)
        if new:
            self._known[frozenset(plugin.name for plugin in new)] = outcome.candidate
