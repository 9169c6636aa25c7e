"""The config that a search leaves behind."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import yaml

from perfadvisor.files import write_atomically
from perfadvisor.measure.cards import Card
from perfadvisor.report.results import SearchResult
from perfadvisor.workload.config import SWITCHES, Config
from perfadvisor.workload.request import CONFIG_VERSION


def write_winner(
    result: SearchResult,
    config: Config,
    cards: Sequence[Card],
    command: Sequence[str],
    paths: Sequence[Path],
) -> None:
    """With the settings that were given, so that it is the training that was measured."""
    given = config.model_dump(mode="json", include=config.model_fields_set - {*SWITCHES, "plugins"})
    for key in ("data", "data_path"):
        if given.get(key) and Path(given[key]).is_dir():
            given[key] = str(Path(given[key]).resolve())
    winners = [card for card in cards if card.name in result.recommended]
    stored = {"version": CONFIG_VERSION, **given, "opt": [card.label for card in winners]}
    if own := {card.name: card.settings for card in winners if card.settings}:
        stored["plugins"] = own
    for path in paths:
        write_atomically(path, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))
    result.config_file = str(paths[-1])
    if winners:
        words = ["perfadvisor", "run", "--config-file", result.config_file]
        words += [word for card in winners if card.is_file for word in ("--plugin", card.source)]
        result.command = shlex.join([*words, "--", *command] if command else words)
