"""Predicts what an optimization may gain before it is tried, and whether it is worth trying."""

import math
from collections.abc import Mapping

from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.ladder import forecast
from perfadvisor.results.plugin_info import PluginInfo

#: The share of the step that a plugin is assumed to save, if its metadata does not say.
UNKNOWN_GAIN = 0.2
#: A smaller gain could never get the verdict `faster`.
WORTH_TRYING = 0.02
#: A plugin's own guess of the share of a phase that it saves may be this many times too low.
UNDERESTIMATE = 2.5
#: A lower precision cannot win if its matrix products run below this share of the baseline's rate.
HOPELESS_RATE = 0.5


def _share_saved(plugin: PluginInfo, phases: Mapping[str, float], boost: float = 1.0) -> float:
    saved = sum(
        min(1.0, boost * share) * phases.get(name, 0.0) for name, share in plugin.saves.items()
    )
    return saved / (sum(phases.values()) or 1.0)


def likely_share(plugin: PluginInfo, phases: Mapping[str, float]) -> float:
    """Return the share of the step that the plugin is likely to save."""
    return _share_saved(plugin, phases) if plugin.saves else UNKNOWN_GAIN


def likely_gain(plugin: PluginInfo, phases: Mapping[str, float]) -> float:
    """Return the plugin's priority: its likely share, discounted if it is slow to try."""
    # Trying a compiler takes as long as trying several other optimizations.
    return likely_share(plugin, phases) / (4 if plugin.slow_start else 1)


def most_saved(plugin: PluginInfo, phases: Mapping[str, float]) -> float:
    """Return an upper limit on the share of the step that the plugin could save.

    Only a built-in plugin is known to act on no other phases than those that it lists.
    """
    return (
        _share_saved(plugin, phases, UNDERESTIMATE) if plugin.is_built_in and plugin.saves else 1.0
    )


def too_short(plugin: PluginInfo, phases: Mapping[str, float]) -> str | None:
    """Return a reason if the phases that the plugin acts on are too short for a gain."""
    if (most := most_saved(plugin, phases)) >= WORTH_TRYING:
        return None
    phase = max(plugin.saves, key=lambda name: plugin.saves[name]).replace("_", " ")
    return f"the {phase} phase is too short: it could save at most {most:.1%} of the step"


def too_slow(plugin: PluginInfo, discovery: Discovery) -> str | None:
    """Return a reason if the plugin's precision is too slow on this device."""
    precision = discovery.computes_in(plugin)
    rate, baseline_rate = (
        discovery.matmul_rates.get(name or "") for name in (precision, discovery.precision)
    )
    if rate and baseline_rate and rate < HOPELESS_RATE * baseline_rate:
        return f"matrix products are {baseline_rate / rate:.1f} times slower in {precision} here"
    return None


def steps_to_pay_back(discovery: Discovery, share: float) -> int:
    """Return the steps after which compiling has paid back, if it saves this share of a step."""
    return math.ceil(forecast.compile_seconds(discovery) / (discovery.step_seconds * share))


def cannot_pay_back(
    plugin: PluginInfo, discovery: Discovery, share: float, steps: int | None
) -> str | None:
    if plugin.slow_start and steps and share and steps < steps_to_pay_back(discovery, share):
        return f"compiling would not pay back in {steps:,} steps"
    return None
