"""Which rungs are kept so far, and the stacks that they make."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.measure.policy import recommending
from perfadvisor.registry.selection import prerequisites
from perfadvisor.results.cards import Card
from perfadvisor.results.races import LadderResult, Rung


@dataclass
class Standing:
    result: LadderResult
    cards: list[Card]

    def in_order(self, stack: Sequence[Card]) -> list[Card]:
        by_name = {card.name: card for card in stack}
        return [by_name[card.name] for card in self.cards if card.name in by_name]

    def rung_of(self, card: Card) -> Rung:
        return next(rung for rung in self.result.rungs[1:] if rung.name == card.name)

    def kept(self) -> list[Card]:
        kept = {rung.name: rung.choice for rung in self.result.rungs[1:] if rung.kept}
        return [c.choosing(kept[c.name]) for c in self.cards if c.name in kept]

    def without(self, stack: Sequence[Card], gone: Sequence[Card]) -> list[Card]:
        names = {card.name for card in gone}
        return [c for c in stack if not names & {e.name for e in (c, *prerequisites(c, stack))}]

    def clear_of(self, new: Sequence[Card]) -> list[Card]:
        kept = self.kept()
        return self.without(kept, [c for c in kept if any(map(c.conflicts_with, new))])

    def blocked(self, card: Card) -> str | None:
        for needed in prerequisites(card, self.cards):
            rung = self.rung_of(needed)
            if not rung.kept and rung.verdict != "already_on":
                return f"it requires {needed.name}, which was not kept"
        return None

    def unkeep(self, card: Card, reason: str) -> None:
        rung = self.rung_of(card)
        rung.kept, rung.reason = False, reason
        for other in self.kept():
            if card.name in (needed.name for needed in prerequisites(other, self.cards)):
                self.unkeep(other, f"it requires {card.name}, which was dropped")

    def keep_the_best_rivals(self) -> None:
        """So that the total is of a stack that can run."""

        def speedup(card: Card) -> float:
            interval = self.rung_of(card).speedup
            return interval.value if interval else 0.0

        winners: list[Card] = []
        for card in sorted(self.kept(), key=speedup, reverse=True):
            if rival := next((other for other in winners if card.conflicts_with(other)), None):
                self.unkeep(card, f"it conflicts with {rival.name}, which was kept")
            else:
                winners.append(card)

    def winners(self, wins: Callable[[Rung], bool]) -> list[Card]:
        return recommending.stack_of(self.kept(), self.result.rungs[1:], wins)
