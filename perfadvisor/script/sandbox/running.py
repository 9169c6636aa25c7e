"""Puts a command, or each fork of a template, into its sandbox.

`overlay`: see `overlay.py`. `landlock`: the script runs in a copy of its folder, and the kernel
refuses writes elsewhere. `copy`: the copy alone.
"""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path

from . import copying, network, system
from .overlay import Layers
from .plan import SandboxPlan
from .signals import block_signals_to_others


def _replace_files(replacements: dict[str, str]) -> None:
    for path, source in replacements.items():
        Path(path).write_bytes(Path(source).read_bytes())


class Overlays:
    """For a command; or for a template and its forks, none of which may see another's writes."""

    def __init__(self) -> None:
        self._project, self._sockets = Path.cwd(), network.socket_files()
        self._unprivileged = system.enter_own_mounts()
        self._uncovered = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    def mount_new_layers(self, plan: SandboxPlan, own: Path) -> Layers:
        system.call("a mount namespace", "setns", self._uncovered, system.NEW_MOUNTS)
        system.call("a mount namespace", "unshare", system.NEW_MOUNTS)
        held = network.hold(self._sockets)
        (layers := Layers(self._project, plan, own, self._unprivileged)).lay()
        network.settle(held, plan.closes_network)
        if plan.closes_network:
            network.close(own)
        return layers

    def hand_to_script(self, own: Path) -> None:
        """Its own layer and network, and none of the rights that making them took."""
        layers = self.mount_new_layers(plan := SandboxPlan.read(own), own)
        _replace_files(plan.replacements)
        os.close(self._uncovered)
        layers.refuse_writes_to_later_mounts()
        block_signals_to_others()
        if self._unprivileged:
            system.drop_capabilities()


def _enter_a_copy(plan: SandboxPlan, own: Path, command: list[str]) -> None:
    project, scratch, root = Path.cwd(), Path(plan.scratch), own / "copy"
    if plan.closes_network:
        held = network.socket_files()
        system.enter_own_mounts()
        network.settle(network.hold(held), is_closed=True)
        network.close(own)
    copying.copy_project(project, root, scratch, link_large=plan.method == "landlock")
    if plan.method == "landlock":
        system.write_only_in([scratch])
    os.chdir(f"{root}{project}")
    inside = re.compile(rf"(?:^|(?<==)){re.escape(str(project))}(?=/|$)")
    command[1:] = [inside.sub(lambda found: f"{root}{found[0]}", word) for word in command[1:]]
    os.environ["PWD"] = f"{root}{project}"
    replacements = {f"{root}{path}": source for path, source in plan.replacements.items()}
    if any(not Path(path).resolve().is_relative_to(root) for path in replacements):
        raise OSError(0, "a patched file is outside the copied folder")
    _replace_files(replacements)
    block_signals_to_others()


def main(plan_file: Path, command: list[str]) -> None:
    own = plan_file.parent
    if (plan := SandboxPlan.read(own)).method == "overlay":
        Overlays().hand_to_script(own)
    else:
        _enter_a_copy(plan, own, command)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
