"""`perfadvisor.apply`: the probe of `run -- COMMAND`, put in place by the script itself."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput, Failure
from perfadvisor.measure import cards
from perfadvisor.measure.catalog import completed, given_cards, installed_cards
from perfadvisor.worker.plugin import Plugin
from perfadvisor.worker.process import describe_error


def _read(card: cards.Card) -> cards.Card:
    try:
        return completed(card, {"card": dataclasses.asdict(Plugin(card.location).card())})
    except Exception as error:  # it matters only if this plugin was asked for
        return completed(card, {"error": describe_error(error)})


def apply_here(asked: Sequence[str], settings: Mapping[str, Any]) -> None:
    importlib.import_module("torch")  # first: under a ladder, that is when its probe arrives
    from perfadvisor.attach.probe.attach import probe_of_this_process

    words = [word.strip() for each in map(str, asked) for word in each.split(",")]
    files = {w: _read(given_cards([Path(w)])[0]) for w in words if w.endswith(".py")}
    known = [*map(_read, installed_cards()), *files.values()]
    nested: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        plugin, _, name = key.rpartition(".")
        nested.setdefault(plugin, {})[name] = value
    names = [files[word].name if word in files else word for word in words]
    chosen = cards.select(cards.with_settings(known, nested), names)
    for card in chosen:
        if card.error:
            raise Failure(f"{card.name} ({card.source}) {card.error}")
    probe = probe_of_this_process()
    if probe.has_begun:
        raise BadInput("the training has begun. Call perfadvisor.apply at the top of the script.")
    probe.applied += [card.to_load() for card in chosen]
