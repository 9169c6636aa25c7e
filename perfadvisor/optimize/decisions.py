"""What only the user can decide, and why there was no gain, in words."""

import shlex
from collections.abc import Collection, Mapping, Sequence

from perfadvisor.measure.discovery import Discovery
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.plugin_info import PluginInfo

MOST_DECISIONS = 3
#: A finding that is likely to gain less is not worth the user's own work.
WORTH_DECIDING = 1.05


def _about_a_finding(
    finding: Recommendation, plugins: Sequence[PluginInfo], same: Sequence[str]
) -> str:
    where = f" ({finding.where})" if finding.where else ""
    text = f"{finding.title}{where}, at most {finding.max_speedup:.2f}×: {finding.edit}."
    for plugin in plugins:
        if plugin.changes == "batches" and plugin.is_among(finding.optimizations):
            command = shlex.join(["perfadvisor", "ladder", "--opt", plugin.name, *same])
            return f"{text} That changes the batches. To measure it: {command}"
    return text


def decisions(
    findings: Sequence[Recommendation],
    break_even: Mapping[str, int],
    handled: Collection[str],
    plugins: Sequence[PluginInfo],
    same_training: Sequence[str],
) -> list[str]:
    """`handled` are the optimizations that were tried, or ruled out."""
    found = [
        _about_a_finding(each, plugins, same_training)
        for each in findings
        if each.edit
        and (each.likely_speedup or 1) >= WORTH_DECIDING
        and not (each.optimizations and set(each.optimizations) <= set(handled))
    ]
    if break_even:
        name, steps = min(break_even.items(), key=lambda each: each[1])
        found[MOST_DECISIONS - 1 :] = [
            f"{name} may pay back after about {steps:,} steps, and this run's length is unknown. "
            "To have it tried, give --total-steps N."
        ]
    return found[:MOST_DECISIONS]


def share_of_the_limit(discovery: Discovery, step_seconds: float) -> float | None:
    """The step's arithmetic, over what this device does in large matrix products."""
    rate = discovery.matmul_rates.get(discovery.precision)
    return discovery.flops / step_seconds / rate if discovery.flops and rate else None


def shares_of_the_gain(
    stack: Sequence[PluginInfo], before: Mapping[str, float], after: Mapping[str, float]
) -> dict[str, float]:
    """Each phase's saving goes to the optimizations that act on it, by what each expects."""
    saved = dict.fromkeys((plugin.name for plugin in stack), 0.0)
    for phase, ms in before.items():
        claims = {
            plugin.name: plugin.saves.get(phase, 0.0) if plugin.saves else 0.1 for plugin in stack
        }
        for name, claim in claims.items() if any(claims.values()) else ():
            saved[name] += max(0.0, ms - after.get(phase, 0.0)) * claim / sum(claims.values())
    total = sum(saved.values())
    return {name: ms / total for name, ms in saved.items()} if total and len(stack) > 1 else {}
