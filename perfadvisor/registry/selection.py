"""From the names that a user gave to the optimizations, in the order to apply them in."""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from perfadvisor.errors import BadInput, Failure, unknown
from perfadvisor.hooks import HostName
from perfadvisor.results.cards import Card, spelling


def namesakes(cards: Sequence[Card], name: str) -> list[Card]:
    return [card for card in cards if spelling(card.name) == spelling(name)]


def find(cards: Sequence[Card], name: str) -> Card:
    matches = namesakes(cards, name) or [card for card in cards if card.answers_to(name)]
    if len(matches) > 1:
        raise BadInput(
            f"two plugins are named {name!r}: one from {matches[0].source} and one from "
            f"{matches[1].source}. Rename or remove one of them."
        )
    if matches:
        return matches[0]
    broken_files = [card for card in cards if card.is_file and card.error]
    if len(broken_files) == 1:  # it failed before it could say its name
        return broken_files[0].model_copy(update={"name": name})
    raise unknown("optimization", name, (card.name for card in cards))


def with_settings(cards: Sequence[Card], given: Mapping[str, Mapping[str, Any]]) -> list[Card]:
    """Each value gets the type of the setting's default."""
    changed: dict[str, dict[str, Any]] = {}
    for name, values in given.items():
        card = find(cards, name)
        own = changed.setdefault(card.location, dict(card.settings))
        for key, value in () if card.error else values.items():
            if key not in own:
                raise unknown(f"setting of {card.name}", key, own, "" if own else "it has none")
            try:
                own[key] = TypeAdapter(type(card.settings[key])).validate_python(value)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].replace("Input should", "it should")
                raise BadInput(f"{card.name}.{key} cannot be {value!r}: {problem}.") from None
    return [
        card.model_copy(update={"settings": changed.get(card.location, card.settings)})
        for card in cards
    ]


def _with_requirements(chosen: list[Card], cards: Sequence[Card]) -> list[Card]:
    for card in chosen:  # grows as it goes
        for name in card.requires:
            if not any(other.answers_to(name) for other in chosen):
                if not any(other.answers_to(name) for other in cards):
                    raise BadInput(f"{card.name} requires {name}, which is not installed.")
                chosen.append(find(cards, name))
    return chosen


def in_order(chosen: list[Card]) -> list[Card]:
    """The order given, except where a card must follow another."""
    ordered: list[Card] = []

    def add(card: Card, waiting: list[Card]) -> None:
        if card in waiting:
            circle = " after ".join(c.name for c in [*waiting[waiting.index(card) :], card])
            raise BadInput(f"no order has {circle}. Leave one out, or change its `after`.")
        if card not in ordered:
            for other in chosen:
                if other.is_among([*card.after, *card.requires]):
                    add(other, [*waiting, card])
            ordered.append(card)

    for card in chosen:
        add(card, [])
    return ordered


def refuse_conflicts(chosen: Sequence[Card]) -> None:
    for index, card in enumerate(chosen):
        for other in chosen[:index]:
            if card.conflicts_with(other):
                raise BadInput(f"{other.name} and {card.name} conflict. Choose one of them.")


def select(cards: Sequence[Card], names: Sequence[str], allow_rivals: bool = False) -> list[Card]:
    """The optimizations asked for by name, with those that they require, in order."""
    chosen: list[Card] = []
    for entry in names:
        name, _, choice = entry.partition("=")
        if spelling(name) in ("none", "baseline") and not namesakes(cards, name):
            continue
        if asks_for_all([name]) and not namesakes(cards, name):
            raise BadInput(
                "--opt all is for ladder and search, which settle the rivals among them."
            )
        card = find(cards, name.strip())
        if all(card.location != other.location for other in chosen):
            chosen.append(card.choosing(choice.strip() or None))
    ordered = in_order(_with_requirements(chosen, cards))
    if not allow_rivals:
        refuse_conflicts(ordered)
    return ordered


def select_defaults(cards: Sequence[Card], target: HostName) -> list[Card]:
    """What a ladder tries without --opt. Installed rivals are settled as it climbs."""
    refuse_conflicts([card for card in cards if card.is_file])
    return _select_many(cards, [c for c in cards if target in c.default_for or c.is_file])


def select_working(cards: Sequence[Card], names: Sequence[str]) -> list[Card]:
    """For a command that cannot go on without one of them."""
    chosen = select(cards, names)
    for card in chosen:
        if card.error:
            raise Failure(f"{card.name} ({card.source}) {card.error}")
    return chosen


def asks_for_all(names: Sequence[str]) -> bool:
    return any(spelling(name) == "all" for name in names)


def select_all(cards: Sequence[Card], names: Sequence[str]) -> list[Card]:
    """For `--opt all`. Other names beside it give a choice, or add what `all` leaves out."""
    named = select(cards, [name for name in names if not asks_for_all([name])], allow_rivals=True)
    cards_for_speed = (c for c in cards if c.goal != "memory" and c.changes != "batches")
    others = [c for c in cards_for_speed if all(c.name != n.name for n in named)]
    return _select_many(cards, others, named)


def _select_many(
    cards: Sequence[Card], wanted: Sequence[Card], named: Sequence[Card] = ()
) -> list[Card]:
    others = [
        find(cards, c.name).unnamed() for c in wanted if c.unless_named != "skip" or c.is_file
    ]
    chosen = sorted([*named, *others], key=lambda card: card.order)
    for card in chosen:
        missing = [name for name in card.requires if not any(c.answers_to(name) for c in cards)]
        if missing:
            card.error, card.requires = f"it requires {missing[0]}, which is not installed", []
    return in_order(_with_requirements(chosen, cards))


def prerequisites(card: Card, ladder: Sequence[Card]) -> list[Card]:
    """Everything that `card` needs, directly or not, in ladder order."""
    needed = [card]
    for other in reversed(ladder):
        if other.name != card.name and any(other.is_among(c.requires) for c in needed):
            needed.append(other)
    return needed[:0:-1]


def needs(card: Card, other: Card, ladder: Sequence[Card]) -> bool:
    """Directly or not."""
    return any(each.name == other.name for each in prerequisites(card, ladder))
