"""Finds the advice rules and runs them. They are plugins, in the group `perfadvisor.rules`."""

import importlib.metadata
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from perfadvisor.findings import Finding, Profile
from perfadvisor.registry.catalog import given_cards
from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.plugin import Plugin

GROUP = "perfadvisor.rules"


def rule_locations(files: Sequence[Path]) -> list[str]:
    locations = [entry.module for entry in importlib.metadata.entry_points(group=GROUP)]
    # A file with an optimization alone would import torch.
    paths = [card.location for card in given_cards(files)]
    locations += [path for path in paths if b"perfadvisor_advise" in Path(path).read_bytes()]
    return list(dict.fromkeys(locations))


def apply_rules(
    locations: Sequence[str], profile: Profile, warn: Callable[[str], None]
) -> list[Finding]:
    """The most valuable first. A broken rule costs only its own finding."""
    findings = []
    for location in locations:
        try:
            finding = Plugin(location).call("advise", profile=profile)
            if finding is None:
                continue
            if not isinstance(finding, Finding) or not math.isfinite(finding.saving_ms):
                raise TypeError("it must return None, or a Finding with a finite saving_ms")
            if isinstance(finding.optimizations, str):
                raise TypeError("its optimizations must be a list of names")
            findings.append(finding)
        except (Exception, SystemExit) as error:
            warn(f"The rule {Path(location).name} failed: {describe_error(error)}")
    return sorted(findings, key=lambda finding: -finding.saving_ms)
