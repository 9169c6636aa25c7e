"""`perfadvisor plugins`."""

import json
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import require_writable, write_atomically
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import namesakes
from perfadvisor.report.terminal import Grid, console, text
from perfadvisor.results.base import SCHEMA


def plugins(files: Sequence[Path], json_file: Path | None) -> None:
    if json_file:
        require_writable(json_file)
    with Scratch() as scratch:
        cards = read_catalog(scratch, files, fresh=True).cards
    listing = Grid(["optimization", "what it does", "from", "runs here"], unbroken=1)
    entries = []
    for card in cards:
        twins = [each.source for each in namesakes(cards, card.name) if each is not card]
        clash = f"{twins[0]} has the same name" if twins else None
        reason = card.error or card.unavailable or clash
        status = text(f"no: {reason}", "yellow") if reason else text("yes", "green")
        listing.add(text(card.name, "bold"), card.summary, card.source, status)
        shown = card.model_dump(include={"name", "summary", "source", "changes", "hurts", "edit"})
        entries.append({**shown, "available": not reason, "reason": reason})
    console().print(listing)
    if json_file:
        write_atomically(json_file, json.dumps({"schema": SCHEMA, "plugins": entries}, indent=1))
