"""From the profile to the optimizations that are worth trying, the likeliest first."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure.policy import prospects
from perfadvisor.measure.survey import Survey
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.cards import Card

#: The least share of a step that an optimization must be likely to save.
WORTH_TRYING = 0.01
#: Both the cost of compiling and its gain are guesses, so the run must pay it back this often.
PAYBACK_MARGIN = 2


@dataclass
class Candidate:
    card: Card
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


def _share_by_findings(card: Card, findings: Sequence[Recommendation]) -> float | None:
    named = [each for each in findings if card.is_among(each.optimizations)]
    return max((1 - 1 / (each.likely_speedup or 1) for each in named), default=None)


def shortlist(
    cards: Sequence[Card],
    usual: Collection[str],
    asked: Collection[str],
    survey: Survey,
    findings: Sequence[Recommendation],
    steps: int | None,
) -> Shortlist:
    """`usual` are tried without a finding, and `asked` whatever the profile says."""
    found = Shortlist()
    for card in (card for card in cards if not survey.settles(card)):
        by_findings = _share_by_findings(card, findings)
        share = by_findings or prospects.likely_share(card, survey.phases)
        is_asked = card.name in asked
        keeps_the_training = card.changes != "batches" and card.goal != "memory"
        if is_asked:
            found.candidates.append(Candidate(card, share, is_asked=True))
        elif not (keeps_the_training and (by_findings or card.name in usual)):
            continue
        elif reason := prospects.too_slow(card, survey):
            found.left_out[card.name] = reason
        elif share < WORTH_TRYING:
            continue
        elif not card.slow_start:
            found.candidates.append(Candidate(card, share, bool(by_findings)))
        elif steps is None:
            found.break_even[card.name] = prospects.steps_to_pay_back(survey, share)
        elif reason := prospects.cannot_pay_back(card, survey, share / PAYBACK_MARGIN, steps):
            found.left_out[card.name] = reason
        else:
            found.candidates.append(Candidate(card, share, bool(by_findings)))
    # What compiles comes last, since it must see the model as the others leave it.
    found.candidates.sort(key=lambda each: (each.card.slow_start, -each.share))
    return found
