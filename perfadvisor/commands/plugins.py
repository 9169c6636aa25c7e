"""`perfadvisor plugins`."""

import json
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import require_writable, write_atomically
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.registry.selection import with_name
from perfadvisor.report.terminal import Grid, console, text
from perfadvisor.results.base import SCHEMA


def plugins(files: Sequence[Path], json_file: Path | None) -> None:
    if json_file:
        require_writable(json_file)
    with Scratch() as scratch:
        plugins = read_catalog(scratch, files, fresh=True).plugins
    listing = Grid(["optimization", "what it does", "from", "runs here"], unbroken=1)
    entries = []
    for plugin in plugins:
        twins = [each.source for each in with_name(plugins, plugin.name) if each is not plugin]
        clash = f"{twins[0]} has the same name" if twins else None
        reason = plugin.error or plugin.unavailable or clash
        status = text(f"no: {reason}", "yellow") if reason else text("yes", "green")
        listing.add(text(plugin.name, "bold"), plugin.summary, plugin.source, status)
        shown = {
            key: getattr(plugin, key) for key in ("name", "summary", "source", "changes", "hurts")
        }
        entries.append({**shown, "edit": plugin.recipe, "available": not reason, "reason": reason})
    console().print(listing)
    if json_file:
        write_atomically(json_file, json.dumps({"schema": SCHEMA, "plugins": entries}, indent=1))
