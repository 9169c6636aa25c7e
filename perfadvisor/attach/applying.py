"""`perfadvisor.apply`: the probe of `run -- COMMAND`, put in place by the script itself."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput
from perfadvisor.measure import cards
from perfadvisor.measure.catalog import completed, given_cards, installed_cards
from perfadvisor.worker.plugin import Plugin
from perfadvisor.worker.process import describe_error
from perfadvisor.workload.request import read_plugin_settings

_applied: list[cards.Card] = []


def _read(card: cards.Card) -> cards.Card:
    try:
        return completed(card, {"card": dataclasses.asdict(Plugin(card.location).card())})
    except (Exception, SystemExit) as error:  # it matters only if this plugin was asked for
        return completed(card, {"error": describe_error(error)})


def _needed(names: list[str], known: list[cards.Card]) -> list[cards.Card]:
    """Imports a plugin only if a name calls for it: this is the user's own process."""
    unread = installed_cards()
    for name in names:  # grows as it goes
        for card in sorted(unread, key=lambda c: (not c.answers_to(name), c.source != "built in")):
            if any(each.answers_to(name) for each in known):
                break
            unread.remove(card)
            known.append(_read(card))
        names += [
            needed
            for card in known
            for needed in card.requires
            if card.answers_to(name) and needed not in names
        ]
    return known


def apply_here(asked: Sequence[str], settings: Mapping[str, Any]) -> None:
    importlib.import_module("torch")  # first: under a ladder, that is when its probe arrives
    from perfadvisor.attach.probe.attach import probe_of_this_process

    words = [word.strip() for each in map(str, asked) for word in each.split(",")]
    files = {w: _read(given_cards([Path(w)])[0]) for w in words if w.endswith(".py")}
    names = [files[word].name if word in files else word for word in words]
    own_settings = read_plugin_settings(settings)
    known = _needed([*(n.partition("=")[0] for n in names), *own_settings], [*files.values()])
    chosen = cards.select_working(cards.with_settings(known, own_settings), names)
    probe = probe_of_this_process()
    if probe.has_begun:
        raise BadInput("the training has begun. Call perfadvisor.apply at the top of the script.")
    # What a ladder is trying on top of this script counts as a rival too.
    tried = [_read(cards.Card(name="tried", location=each["location"])) for each in probe.asked]
    cards.refuse_conflicts([*_applied, *chosen, *tried])
    _applied.extend(chosen)
    probe.applied += [card.to_load() for card in chosen]
