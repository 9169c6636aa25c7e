"""`perfadvisor plugins`."""

import json

from perfadvisor.cli import options


def plugins(plugin: options.PluginFiles = None, json_file: options.JsonFile = None) -> None:
    """List the optimizations, and which can run here."""
    options.require_linux()
    from perfadvisor.files import require_writable, write_atomically
    from perfadvisor.measure.cards import namesakes
    from perfadvisor.measure.catalog import read_catalog
    from perfadvisor.measure.scratch import Scratch
    from perfadvisor.report.base import SCHEMA
    from perfadvisor.report.terminal import console, table, text

    if json_file:
        require_writable(json_file)
    with Scratch() as scratch:
        cards = read_catalog(scratch, plugin or [], fresh=True).cards
    listing = table(["optimization", "what it does", "from", "runs here"])
    listing.padding = (0, 1, 0, 0)
    listing.columns[0].no_wrap = True
    entries = []
    for card in cards:
        twins = [each.source for each in namesakes(cards, card.name) if each is not card]
        reason = (
            card.error or card.unavailable or (twins and f"{twins[0]} has the same name") or None
        )
        status = text(f"no: {reason}", "yellow") if reason else text("yes", "green")
        listing.add_row(text(card.name, "bold"), text(card.summary), text(card.source), status)
        shown = card.model_dump(include={"name", "summary", "source", "changes", "hurts", "edit"})
        entries.append({**shown, "available": not reason, "reason": reason})
    console().print(listing)
    if json_file:
        write_atomically(json_file, json.dumps({"schema": SCHEMA, "plugins": entries}, indent=1))
