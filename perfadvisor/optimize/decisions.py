"""Explains a result: the choices left to the user, and where the time and the gain went."""

import shlex
from collections.abc import Collection, Mapping, Sequence

from perfadvisor.measure.discovery import Discovery
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.plugin_info import PluginInfo

MAX_DECISIONS = 3
#: A finding that is likely to gain less is not worth the user's own work.
MIN_DECISION_SPEEDUP = 1.05


def _about_a_finding(
    finding: Recommendation, plugins: Sequence[PluginInfo], same_training: Sequence[str]
) -> str:
    where = f" ({finding.where})" if finding.where else ""
    text = f"{finding.title}{where}, at most {finding.max_speedup:.2f}×: {finding.edit}."
    for plugin in plugins:
        if plugin.changes == "batches" and plugin.is_among(finding.optimizations):
            text += " That changes the batches."
            command = shlex.join(["perfadvisor", "ladder", "--opt", plugin.name, *same_training])
            return text if plugin.only_as_edit else f"{text} To measure it: {command}"
    return text


def decisions(
    findings: Sequence[Recommendation],
    break_even: Mapping[str, int],
    handled: Collection[str],
    plugins: Sequence[PluginInfo],
    same_training: Sequence[str],
) -> list[str]:
    """Return a sentence for each possible gain that only the user can decide on.

    `handled` are the optimizations that were tried or ruled out. `same_training` are the arguments
    that select this training in a suggested command.
    """
    texts = [
        _about_a_finding(finding, plugins, same_training)
        for finding in findings
        if finding.edit
        and (finding.likely_speedup or 1) >= MIN_DECISION_SPEEDUP
        and not (finding.optimizations and set(finding.optimizations) <= set(handled))
    ]
    if break_even:
        name, steps = min(break_even.items(), key=lambda item: item[1])
        texts[MAX_DECISIONS - 1 :] = [
            f"{name} may pay back after about {steps:,} steps, and this run's length is unknown. "
            "To try it, give --total-steps N."
        ]
    return texts[:MAX_DECISIONS]


def share_of_matmul_rate(discovery: Discovery, step_seconds: float) -> float | None:
    """Return the step's FLOP/s, as a share of the device's measured matmul rate."""
    rate = discovery.matmul_rates.get(discovery.precision)
    return discovery.flops / step_seconds / rate if discovery.flops and rate else None


def gain_shares(
    stack: Sequence[PluginInfo], before: Mapping[str, float], after: Mapping[str, float]
) -> dict[str, float]:
    """Split the gain among a stack's optimizations, given its phase times `before` and `after`.

    Each phase's saving goes to the optimizations that act on it, in proportion to what each expects
    to save.
    """
    saved = dict.fromkeys((plugin.name for plugin in stack), 0.0)
    for phase, ms in before.items():
        claims = {
            plugin.name: plugin.saves.get(phase, 0.0) if plugin.saves else 0.1 for plugin in stack
        }
        if not any(claims.values()):
            continue
        for name, claim in claims.items():
            saved[name] += max(0.0, ms - after.get(phase, 0.0)) * claim / sum(claims.values())
    total = sum(saved.values())
    return {name: ms / total for name, ms in saved.items()} if total and len(stack) > 1 else {}
