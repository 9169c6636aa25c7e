"""Builds one stack from the shortlist, within the time that proving it leaves over."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.optimize.candidates import WORTH_TRYING, Candidate
from perfadvisor.optimize.trials import Trials
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import in_order, prerequisites
from perfadvisor.results.cards import Card

#: A trial in processes of their own is noisier, so it must show more.
WORTH_OF_A_FRESH_TRIAL = 0.04
#: With no time for its trial, one that no finding names must be likely to save this share.
WORTH_A_GUESS = 0.1


@dataclass
class Choice:
    #: The surest first.
    kept: list[Candidate] = field(default_factory=list)
    #: By optimization, why not.
    dropped: dict[str, str] = field(default_factory=dict)


def stack_of(kept: Sequence[Candidate], cards: Sequence[Card]) -> list[Card]:
    """With what they require, in the order of `cards`."""
    chosen = {each.card.name: each.card for each in kept}
    needed = {card.name: card for each in kept for card in prerequisites(each.card, cards)}
    return in_order([own for card in cards if (own := (needed | chosen).get(card.name))])


def _with_a_choice(card: Card, below: list[Card], trials: Trials, spare: float) -> Card:
    choices = trials.survey.answer(card).choices
    if card.choice or not choices:
        return card
    if len(choices) > 1 and spare > (len(choices) + 2) * trials.cost(card):
        return trials.runner.choose(below, [card.choosing(each) for each in choices])
    return card.choosing(choices[(len(choices) - 1) // 2])


def choose(
    candidates: Sequence[Candidate],
    cards: Sequence[Card],
    trials: Trials,
    spare_seconds: Callable[[], float],
    on_activity: Callable[[str], None],
) -> Choice:
    found = Choice()
    # Those that can be switched share one process, so they come first.
    for each in sorted(candidates, key=lambda each: not trials.switches([each.card])):
        card, below = each.card, stack_of(found.kept, cards)
        needed = prerequisites(card, cards)
        if any(own.conflicts_with(other) for own in (card, *needed) for other in below):
            continue
        if any(
            trials.survey.answer(own).unavailable or own.name in found.dropped for own in needed
        ):
            continue
        card = each.card = _with_a_choice(card, below, trials, spare_seconds())
        is_dear = card.slow_start or trials.cost(card) > spare_seconds()
        if is_dear or not {own.name for own in needed} <= {other.name for other in below}:
            # The comparison decides on it. One process cannot show what a loader's workers cost.
            is_likely = each.share >= WORTH_A_GUESS and "data" not in card.saves
            if each.is_named or is_likely or card.slow_start:
                found.kept.append(each)
            else:
                found.dropped[card.name] = "there was no time to try it"
            continue
        on_activity(f"trying {card.label}")
        try:
            each.share = trials.share_saved(below, card)
        except WorkerFailed as failure:
            found.dropped[card.name] = f"it fails: {failure}"
            continue
        if each.share >= (WORTH_TRYING if trials.switches([card]) else WORTH_OF_A_FRESH_TRIAL):
            found.kept.append(each)
        else:
            found.dropped[card.name] = "it gained nothing in a brief trial"
    trials.runner.rest()
    return found
