"""`perfadvisor plugins`: lists the optimizations, and whether each can run here."""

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
        installed = read_catalog(scratch, files, fresh=True).plugins
    listing = Grid(["optimization", "what it does", "from", "runs here"], unbroken=1)
    entries = []
    for plugin in installed:
        duplicates = [
            other.source for other in with_name(installed, plugin.name) if other is not plugin
        ]
        clash = f"{duplicates[0]} has the same name" if duplicates else None
        reason = plugin.error or plugin.unavailable or clash
        status = text(f"no: {reason}", "yellow") if reason else text("yes", "green")
        listing.add(text(plugin.name, "bold"), plugin.summary, plugin.source, status)
        metadata = {
            key: getattr(plugin, key) for key in ("name", "summary", "source", "changes", "hurts")
        }
        entries.append(
            {**metadata, "edit": plugin.recipe, "available": not reason, "reason": reason}
        )
    console().print(listing)
    if json_file:
        write_atomically(json_file, json.dumps({"schema": SCHEMA, "plugins": entries}, indent=1))
