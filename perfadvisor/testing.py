"""The contract test for plugin authors. It runs the same checks as `perfadvisor doctor --full`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.errors import unknown
from perfadvisor.kit.contract import CLAUSES, Contract
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry import selection
from perfadvisor.registry.catalog import read_catalog

__all__ = ["CLAUSES", "check_plugin"]


def check_plugin(
    plugin: str | os.PathLike[str],
    clauses: Sequence[str] = CLAUSES,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
) -> dict[str, str]:
    """Raise AssertionError unless the plugin, given by name or file, keeps the contract.

    Return "passed" or "skipped" for each clause. A clause is skipped if the plugin says that it is
    unavailable, so assert on the result to be sure that it ran.
    """
    __tracebackhide__ = True
    for clause in set(clauses) - set(CLAUSES):
        raise unknown("clause", clause, CLAUSES)
    name = os.fspath(plugin)
    logs: list[str] = []
    with Scratch() as scratch:
        catalog = read_catalog(scratch, [Path(name)] if name.endswith(".py") else [])
        for from_file in [info for info in catalog.plugins if info.is_file]:
            # The same plugin may also be installed, and then the file takes its place.
            catalog.plugins = [
                info for info in catalog.plugins if info is from_file or info.name != from_file.name
            ]
            name = from_file.name
        catalog.plugins = selection.with_settings(
            catalog.plugins, {name.partition("=")[0]: settings or {}}
        )
        metadata = selection.select(catalog.plugins, [name])[-1]
        contract = Contract(
            scratch, catalog, device, save_log=lambda _, output: logs.append(output)
        )
        checks = [
            check
            for clause in (["card"] if metadata.error else clauses)
            for check in contract.check([metadata], clause)
        ]
    if failed := [f"{c.clause}: {c.reason}" for c in checks if c.outcome == "failed"]:
        details = filter(None, [metadata.traceback, *logs[:1]])
        raise AssertionError(
            "\n".join([f"{metadata.name} breaks the contract.", *failed, *details])
        )
    return {check.clause: check.outcome for check in checks}
