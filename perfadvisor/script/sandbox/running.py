"""Puts a command, or each fork of a fork server, into its sandbox.

There are three methods. `overlay` is described in `overlay.py`. With `landlock`, the script runs in
a copy of its folder, and the kernel refuses writes elsewhere. With `copy`, there is only the copy.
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
    """Gives a command, or a fork server and each fork, overlays whose writes no other can see."""

    def __init__(self) -> None:
        self._project, self._sockets = Path.cwd(), network.socket_files()
        self._unprivileged = system.enter_own_mounts()
        self._original_mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)

    def mount_new_layers(self, plan: SandboxPlan, worker_folder: Path) -> Layers:
        system.call("a mount namespace", "setns", self._original_mounts, system.NEW_MOUNTS)
        system.call("a mount namespace", "unshare", system.NEW_MOUNTS)
        sockets = network.open_sockets(self._sockets)
        layers = Layers(self._project, plan, worker_folder, self._unprivileged)
        layers.mount()
        network.restore_or_block(sockets, plan.closes_network)
        if plan.closes_network:
            network.close(worker_folder)
        return layers

    def confine_script(self, worker_folder: Path) -> None:
        """Give this process its own overlays and network, and then drop its privileges."""
        plan = SandboxPlan.read(worker_folder)
        layers = self.mount_new_layers(plan, worker_folder)
        _replace_files(plan.replacements)
        os.close(self._original_mounts)
        layers.refuse_writes_to_later_mounts()
        block_signals_to_others()
        if self._unprivileged:
            system.drop_capabilities()


def _enter_a_copy(plan: SandboxPlan, worker_folder: Path, command: list[str]) -> None:
    project, scratch, root = Path.cwd(), Path(plan.scratch), worker_folder / "copy"
    if plan.closes_network:
        sockets = network.socket_files()
        system.enter_own_mounts()
        network.restore_or_block(network.open_sockets(sockets), is_closed=True)
        network.close(worker_folder)
    copying.copy_project(project, root, scratch, link_large=plan.method == "landlock")
    if plan.method == "landlock":
        system.write_only_in([scratch])
    os.chdir(f"{root}{project}")
    project_path = re.compile(rf"(?:^|(?<==)){re.escape(str(project))}(?=/|$)")
    command[1:] = [
        project_path.sub(lambda match: f"{root}{match[0]}", word) for word in command[1:]
    ]
    os.environ["PWD"] = f"{root}{project}"
    replacements = {f"{root}{path}": source for path, source in plan.replacements.items()}
    if any(not Path(path).resolve().is_relative_to(root) for path in replacements):
        raise OSError(0, "a patched file is outside the copied folder")
    _replace_files(replacements)
    block_signals_to_others()


def main(plan_file: Path, command: list[str]) -> None:
    worker_folder = plan_file.parent
    if (plan := SandboxPlan.read(worker_folder)).method == "overlay":
        Overlays().confine_script(worker_folder)
    else:
        _enter_a_copy(plan, worker_folder, command)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
