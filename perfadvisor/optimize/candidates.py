"""Picks from the profile the optimizations that are worth trying, the most promising first."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.ladder import prospects
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.plugin_info import PluginInfo

#: The least share of a step that an optimization must be likely to save.
WORTH_TRYING = 0.01
#: The cost of compiling and its gain are both guesses, so the run must repay the cost this many
#: times.
PAYBACK_MARGIN = 2
#: A finding names its most promising optimization first. Each later one counts this much less.
LATER_IN_A_FINDING = 0.9
#: A change to the batches is measured only if it is likely to save this share.
WORTH_OFFERING = 0.1
#: Without a finding, a measured waste counts if this share of the step could be saved.
LARGE_WASTE = 0.03
#: A plugin's own estimate of its saving counts for at most this share of a step.
MAX_SHARE = 0.5
#: A cache is tried only in a run of at least this many epochs.
MIN_EPOCHS = 1.5


@dataclass
class Candidate:
    """An optimization on the shortlist."""

    plugin: PluginInfo
    #: The share of a step that it saves: a guess at first, and then the result of its trial.
    share: float
    #: A finding of the profile recommends it.
    is_found: bool = False
    #: The user asked for it by name.
    is_asked: bool = False


@dataclass
class Shortlist:
    candidates: list[Candidate] = field(default_factory=list)
    #: By optimization name: why it is not tried, although it could run here.
    left_out: dict[str, str] = field(default_factory=dict)
    #: For each compiler, if the run's length is unknown: about how many steps would pay it back.
    break_even: dict[str, int] = field(default_factory=dict)
    #: The likeliest gain among the changes to the batches that a finding suggests.
    offer: Candidate | None = None


def _share_by_findings(plugin: PluginInfo, findings: Sequence[Recommendation]) -> float | None:
    shares = (
        (1 - 1 / (finding.likely_speedup or 1)) * LATER_IN_A_FINDING**position
        for finding in findings
        for position, name in enumerate(finding.optimizations)
        if plugin.answers_to(name)
    )
    return max(shares, default=None)


def _epoch(discovery: Discovery, steps: int) -> int:
    """Return the steps in which every rank has seen every sample."""
    return (discovery.statuses[0].steps_per_epoch or steps) * len(discovery.statuses)


def shortlist(
    plugins: Sequence[PluginInfo],
    usual: Collection[str],
    asked: Collection[str],
    discovery: Discovery,
    findings: Sequence[Recommendation],
    steps: int | None,
) -> Shortlist:
    """Return the optimizations to try, and why others are left out.

    The `usual` ones need no finding, and the `asked` ones are tried whatever the profile says.
    """
    result = Shortlist()
    for plugin in plugins:
        if discovery.needs_no_trial(plugin):
            continue
        by_findings = _share_by_findings(plugin, findings)
        if not by_findings and (waste := discovery.share_of_waste(plugin)) >= LARGE_WASTE:
            by_findings = waste
        share = by_findings or prospects.likely_share(plugin, discovery.phases)
        share = max(share, min(MAX_SHARE, discovery.answer(plugin).saving / discovery.step_seconds))
        if plugin.fills_a_cache and steps:
            share *= max(WORTH_TRYING, 1 - _epoch(discovery, steps) / steps)
        is_asked = plugin.name in asked
        keeps_the_training = plugin.changes != "batches" and plugin.goal != "memory"
        if is_asked:
            result.candidates.append(Candidate(plugin, share, is_asked=True))
        elif plugin.changes == "batches" and (by_findings or 0) >= WORTH_OFFERING:
            if not result.offer or share > result.offer.share:
                result.offer = Candidate(plugin, share, is_found=True)
        elif not (keeps_the_training and (by_findings or plugin.name in usual)):
            continue
        elif reason := prospects.too_slow(plugin, discovery):
            result.left_out[plugin.name] = reason
        elif share < WORTH_TRYING and not (plugin.fills_a_cache and by_findings):
            continue
        elif plugin.fills_a_cache and steps and steps < MIN_EPOCHS * _epoch(discovery, steps):
            result.left_out[plugin.name] = "the run is too short for its samples to come again"
        elif not plugin.slow_start:
            result.candidates.append(Candidate(plugin, share, bool(by_findings)))
        elif steps is None:
            result.break_even[plugin.name] = prospects.steps_to_pay_back(discovery, share)
        elif reason := prospects.cannot_pay_back(plugin, discovery, share / PAYBACK_MARGIN, steps):
            result.left_out[plugin.name] = reason
        else:
            result.candidates.append(Candidate(plugin, share, bool(by_findings)))
    # Compilers come last, since they must see the model after the others have changed it.
    result.candidates.sort(key=lambda candidate: (candidate.plugin.slow_start, -candidate.share))
    return result
