"""The optimizations of a command that runs one configuration."""

import sys
from collections.abc import Sequence

from perfadvisor.measure import cards
from perfadvisor.measure.catalog import Catalog


def choose_stack(catalog: Catalog, names: Sequence[str] | None) -> list[cards.Card]:
    chosen = cards.select_working(catalog.cards, names or [])
    for card in catalog.cards:
        if card.is_file and all(card.location != each.location for each in chosen):
            print(f"{card.source} is not on: add --opt {card.name}", file=sys.stderr)
    return chosen
