"""Finds the advice rules and runs them. They are plugins, in the group `perfadvisor.rules`."""

import importlib.metadata
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.files import expanded
from perfadvisor.findings import Finding, Profile
from perfadvisor.worker.plugin import Plugin
from perfadvisor.worker.process import describe_error

GROUP = "perfadvisor.rules"


def rule_locations(files: Sequence[Path]) -> list[str]:
    locations = [entry.module for entry in importlib.metadata.entry_points(group=GROUP)]
    for file in files:
        path = expanded(file).resolve()
        if not path.is_file() or path.suffix != ".py":
            raise BadInput(
                f"--plugin {file} is not a .py file. Give the path of the plugin's file."
            )
        if b"perfadvisor_advise" in path.read_bytes():  # an optimization alone would import torch
            locations.append(str(path))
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
