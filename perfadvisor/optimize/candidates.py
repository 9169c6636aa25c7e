"""From the profile to the optimizations that are worth trying, the likeliest first."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.ladder import prospects
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.plugin_info import PluginInfo

#: The least share of a step that an optimization must be likely to save.
WORTH_TRYING = 0.01
#: Both the cost of compiling and its gain are guesses, so the run must pay it back this often.
PAYBACK_MARGIN = 2


@dataclass
class Candidate:
    plugin: PluginInfo
    #: Of a step: a guess at first, and then what its trial showed.
    share: float
    #: A finding has named it; the user has.
    is_found: bool = False
    is_asked: bool = False


@dataclass
class Shortlist:
    candidates: list[Candidate] = field(default_factory=list)
    #: By optimization: why it is not tried, although it could run here.
    left_out: dict[str, str] = field(default_factory=dict)
    #: Those that compile, where the run's length is unknown: about how many steps pay that back.
    break_even: dict[str, int] = field(default_factory=dict)


def _share_by_findings(plugin: PluginInfo, findings: Sequence[Recommendation]) -> float | None:
    named = [each for each in findings if plugin.is_among(each.optimizations)]
    return max((1 - 1 / (each.likely_speedup or 1) for each in named), default=None)


def shortlist(
    plugins: Sequence[PluginInfo],
    usual: Collection[str],
    asked: Collection[str],
    discovery: Discovery,
    findings: Sequence[Recommendation],
    steps: int | None,
) -> Shortlist:
    """`usual` are tried without a finding, and `asked` whatever the profile says."""
    found = Shortlist()
    for plugin in (plugin for plugin in plugins if not discovery.needs_no_trial(plugin)):
        by_findings = _share_by_findings(plugin, findings)
        share = by_findings or prospects.likely_share(plugin, discovery.phases)
        is_asked = plugin.name in asked
        keeps_the_training = plugin.changes != "batches" and plugin.goal != "memory"
        if is_asked:
            found.candidates.append(Candidate(plugin, share, is_asked=True))
        elif not (keeps_the_training and (by_findings or plugin.name in usual)):
            continue
        elif reason := prospects.too_slow(plugin, discovery):
            found.left_out[plugin.name] = reason
        elif share < WORTH_TRYING:
            continue
        elif not plugin.slow_start:
            found.candidates.append(Candidate(plugin, share, bool(by_findings)))
        elif steps is None:
            found.break_even[plugin.name] = prospects.steps_to_pay_back(discovery, share)
        elif reason := prospects.cannot_pay_back(plugin, discovery, share / PAYBACK_MARGIN, steps):
            found.left_out[plugin.name] = reason
        else:
            found.candidates.append(Candidate(plugin, share, bool(by_findings)))
    # What compiles comes last, since it must see the model as the others leave it.
    found.candidates.sort(key=lambda each: (each.plugin.slow_start, -each.share))
    return found
