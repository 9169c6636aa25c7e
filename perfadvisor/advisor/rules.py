"""Finds the advice rules and runs them. They are plugins, in the group `perfadvisor.rules`."""

import dataclasses
import importlib.metadata
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from perfadvisor.findings import Finding, Profile, Where
from perfadvisor.registry.catalog import file_plugins
from perfadvisor.results.places import place
from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.plugin import Plugin

GROUP = "perfadvisor.rules"


def rule_locations(files: Sequence[Path]) -> list[str]:
    locations = [entry.module for entry in importlib.metadata.entry_points(group=GROUP)]
    # Skip files that have no rule: loading one that only has an optimization would import torch.
    paths = [plugin.location for plugin in file_plugins(files)]
    locations += [path for path in paths if b"perfadvisor_advise" in Path(path).read_bytes()]
    return list(dict.fromkeys(locations))


def likely_ms(finding: Finding) -> float:
    return min(finding.saving_ms, math.inf if finding.likely_ms is None else finding.likely_ms)


def _checked(finding: object) -> Finding:
    """Validate what a rule returned, and fill in the source text of the line that it names."""
    if not isinstance(finding, Finding) or not math.isfinite(
        finding.saving_ms + likely_ms(finding)
    ):
        raise TypeError("it must return None, or a Finding with a finite saving_ms")
    if isinstance(finding.optimizations, str):
        raise TypeError("Finding.optimizations must be a list of names")
    if finding.where is None:
        return finding
    if not isinstance(where := finding.where, Where):
        raise TypeError("Finding.where must be a Where")
    if where.text or where.cell:
        return finding
    return dataclasses.replace(finding, where=place(str(where.file), int(where.line)))


def apply_rules(
    locations: Sequence[str], profile: Profile, warn: Callable[[str], None]
) -> list[Finding]:
    """Return all findings, the most valuable first. A rule that fails only causes a warning."""
    findings = []
    for location in locations:
        try:
            returned = Plugin(location).call("advise", profile=profile)
            if returned is not None:
                findings += list(
                    map(_checked, returned if isinstance(returned, list) else [returned])
                )
        except (Exception, SystemExit) as error:
            warn(f"The rule {Path(location).name} failed: {describe_error(error)}")
    return sorted(findings, key=lambda finding: -likely_ms(finding))
