"""Tracks a ladder's rungs so far, and the stack of optimizations that it has kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.measure.ladder import recommending
from perfadvisor.measure.ladder.drift import DriftCorrection
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import LadderResult, Rung


@dataclass
class LadderState:
    #: A resumed ladder starts with the rungs that it had finished.
    result: LadderResult
    #: Every optimization on the ladder, in the order in which they are applied.
    plugins: list[PluginInfo]

    def __post_init__(self) -> None:
        change_batches = {rung.name for rung in self.result.rungs if rung.another_training}
        for plugin in self.plugins:
            if plugin.name in change_batches:
                plugin.changes = "batches"
        self.drift = DriftCorrection(self.result.rungs[1:], self.plugins)

    @property
    def has_timed_a_rung(self) -> bool:
        return any(rung.speedup for rung in self.result.rungs)

    def in_order(self, stack: Sequence[PluginInfo]) -> list[PluginInfo]:
        by_name = {plugin.name: plugin for plugin in stack}
        return [by_name[plugin.name] for plugin in self.plugins if plugin.name in by_name]

    def rung_of(self, plugin: PluginInfo) -> Rung:
        return next(rung for rung in self.result.rungs[1:] if rung.name == plugin.name)

    def kept(self) -> list[PluginInfo]:
        """Return the kept optimizations in order, each with the value that was chosen for it."""
        choices = {rung.name: rung.choice for rung in self.result.rungs[1:] if rung.kept}
        return [
            plugin.choosing(choices[plugin.name])
            for plugin in self.plugins
            if plugin.name in choices
        ]

    def kept_beside(self, plugin: PluginInfo) -> list[PluginInfo]:
        """Return the kept stack without what conflicts with `plugin`, even by a prerequisite."""
        kept = self.kept()
        return [
            other
            for other in kept
            if not any(map(plugin.conflicts_with, [other, *prerequisites(other, kept)]))
        ]

    def missing_prerequisite(self, plugin: PluginInfo) -> str | None:
        """Return the reason if `plugin` requires a rung that is neither kept nor already on."""
        for needed in prerequisites(plugin, self.plugins):
            rung = self.rung_of(needed)
            if not rung.kept and rung.verdict != "already_on":
                return f"it requires {needed.name}, which was not kept"
        return None

    def drop(self, plugin: PluginInfo, reason: str) -> None:
        """Stop keeping this optimization, and every one that requires it."""
        rung = self.rung_of(plugin)
        rung.kept, rung.reason = False, reason
        for other in self.kept():
            if plugin.name in (needed.name for needed in prerequisites(other, self.plugins)):
                self.drop(other, f"it requires {plugin.name}, which was dropped")

    def resolve_conflicts(self) -> None:
        """Keep only the fastest of any conflicting rungs, so that the whole stack can run."""

        def speedup(plugin: PluginInfo) -> float:
            interval = self.rung_of(plugin).speedup
            return interval.value if interval else 0.0

        winners: list[PluginInfo] = []
        for plugin in sorted(self.kept(), key=speedup, reverse=True):
            if faster := next(filter(plugin.conflicts_with, winners), None):
                self.drop(plugin, f"it conflicts with {faster.name}, which was kept")
            else:
                winners.append(plugin)

    def winners(self, wins: Callable[[Rung], bool]) -> list[PluginInfo]:
        """Return the kept optimizations whose rung `wins`, with the ones that they need."""
        return recommending.stack_of(self.kept(), self.result.rungs[1:], wins)
