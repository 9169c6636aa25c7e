"""What a rung is likely to gain, before it is tried."""

import math
from collections.abc import Mapping

from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.ladder import forecast
from perfadvisor.results.plugin_info import PluginInfo

#: What a plugin that does not say is taken to save of the step.
UNKNOWN_GAIN = 0.2
#: No smaller gain is called `faster`.
WORTH_TRYING = 0.02
#: A card's guess at its share of a phase may be this many times too low.
UNDERESTIMATE = 2.5
#: At this share of the baseline's rate for matrix products, a lower precision cannot win.
HOPELESS_RATE = 0.5


def _share_saved(plugin: PluginInfo, phases: Mapping[str, float], boost: float = 1.0) -> float:
    saved = sum(
        min(1.0, boost * share) * phases.get(name, 0.0) for name, share in plugin.saves.items()
    )
    return saved / (sum(phases.values()) or 1.0)


def likely_share(plugin: PluginInfo, phases: Mapping[str, float]) -> float:
    return _share_saved(plugin, phases) if plugin.saves else UNKNOWN_GAIN


def likely_gain(plugin: PluginInfo, phases: Mapping[str, float]) -> float:
    # One that compiles is worth as much, but takes the time of several others to try.
    return likely_share(plugin, phases) / (4 if plugin.slow_start else 1)


def most_saved(plugin: PluginInfo, phases: Mapping[str, float]) -> float:
    """Known only for our own cards, whose phases we know to be all that they act on."""
    return (
        _share_saved(plugin, phases, UNDERESTIMATE) if plugin.is_built_in and plugin.saves else 1.0
    )


def too_short(plugin: PluginInfo, phases: Mapping[str, float]) -> str | None:
    if (most := most_saved(plugin, phases)) >= WORTH_TRYING:
        return None
    phase = max(plugin.saves, key=lambda name: plugin.saves[name]).replace("_", " ")
    return f"the {phase} phase is too short: it could save at most {most:.1%} of the step"


def too_slow(plugin: PluginInfo, discovery: Discovery) -> str | None:
    precision = discovery.computes_in(plugin)
    own, usual = (
        discovery.matmul_rates.get(name or "") for name in (precision, discovery.precision)
    )
    if own and usual and own < HOPELESS_RATE * usual:
        return f"matrix products are {usual / own:.1f} times slower in {precision} here"
    return None


def steps_to_pay_back(discovery: Discovery, share: float) -> int:
    """Of compiling, if that saves this share of a step."""
    return math.ceil(forecast.compile_seconds(discovery) / (discovery.step_seconds * share))


def cannot_pay_back(
    plugin: PluginInfo, discovery: Discovery, share: float, steps: int | None
) -> str | None:
    if plugin.slow_start and steps and share and steps < steps_to_pay_back(discovery, share):
        return f"compiling would not pay back in {steps:,} steps"
    return None
