"""Finds the plugins and reads their metadata.

A subprocess does the reading, because plugins import torch and may be broken.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from perfadvisor.errors import BadInput, Failure
from perfadvisor.files import cache_folder, expanded, write_atomically
from perfadvisor.process.scratch import Scratch, torch_failure
from perfadvisor.protocol import Description, Machine, decode, encode
from perfadvisor.registry.selection import with_settings
from perfadvisor.results.plugin_info import PluginInfo, read_plugin_info
from perfadvisor.worker.faults import exit_fault

IMPORT_SECONDS = 45  # torch takes about 5 s from a local disk
TORCH_IMPORT_SECONDS = 600  # the first import from a cluster's file system can take minutes
_NAME = re.compile(r"[^,=\x00-\x1f]{1,100}")


@dataclass
class Catalog:
    plugins: list[PluginInfo]
    machine: Machine


def installed_plugins() -> list[PluginInfo]:
    plugins = {}
    # Each read of a name or version parses the package's whole metadata.
    name_and_version = functools.cache(lambda dist: (dist.name, dist.version))
    for entry in importlib.metadata.entry_points(group="perfadvisor"):
        name, version = name_and_version(entry.dist) if entry.dist else (None, None)
        package = f"{name} {version}" if entry.dist else entry.module
        is_ours = name == "perfadvisor"
        plugins[entry.module] = PluginInfo(
            name=entry.name,
            location=entry.module,
            source="built in" if is_ours else package,
            is_built_in=is_ours,
        )
    return sorted(plugins.values(), key=lambda plugin: plugin.name)


def file_plugins(files: Sequence[Path]) -> list[PluginInfo]:
    plugins = {}
    for file in files:
        path = expanded(file).resolve()
        if not path.is_file() or path.suffix != ".py":
            problem = "is not a .py file" if path.exists() else "does not exist"
            raise BadInput(f"--plugin {file} {problem}. Give the path of the plugin's .py file.")
        plugins[path] = PluginInfo(name=path.stem, location=str(path), source=str(file))
    return list(plugins.values())


def package_path(module: str) -> Path | None:
    """Return the file or folder of a module's top-level package, without importing it."""
    spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or [])
    return Path(folders[0] if folders else spec.origin or "")


def _cache_file(installed: Sequence[PluginInfo]) -> Path:
    """Return the cache's path. Its name is a hash of everything that could change an answer."""
    watched = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    for path in sorted({package_path(plugin.location) or Path() for plugin in installed}):
        if path.suffix:
            watched.append(path)
        elif path.name:
            watched += sorted(path.rglob("*.py"))
    facts = [
        sys.executable,
        [*PluginInfo.__dataclass_fields__, *Machine.__annotations__, *Description.__annotations__],
        [plugin.location for plugin in installed],
        [(str(path), path.stat().st_mtime_ns) for path in watched if path.exists()],
        Path("/proc/sys/kernel/random/boot_id").read_text(),
        sorted(os.sched_getaffinity(0)),
        Path("/proc/self/cgroup").read_text(),
        sorted(map(str, Path("/dev").glob("nvidia*"))),
        [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "PYTHONPATH")],
    ]
    return (
        cache_folder() / "plugins" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}.json"
    )


def _ask_once(scratch: Scratch, locations: Sequence[str], machine: bool) -> list[Any]:
    """Return the machine's facts, then each plugin's description.

    If a plugin crashes or hangs the subprocess, the list ends with that plugin's error.
    """
    folder = scratch.new_folder()
    answers, log = folder / "answers", folder / "log"
    answers.touch()
    command = [sys.executable, "-P", "-m", "perfadvisor.worker.describe", str(answers)]
    command += ["machine" if machine else "plugins", *locations]
    with log.open("wb") as output:
        tree = scratch.start(command, {**os.environ, "TMPDIR": str(folder)}, output)
    size, deadline = 0, time.monotonic() + TORCH_IMPORT_SECONDS
    while (code := tree.exit_code(wait_seconds=0.2)) is None and time.monotonic() < deadline:
        if answers.stat().st_size > size:
            size, deadline = answers.stat().st_size, time.monotonic() + IMPORT_SECONDS
    tree.kill()
    replies = [decode(line, object) for line in answers.read_bytes().splitlines()]
    output_text = log.read_text(errors="replace")
    if not replies:
        raise torch_failure(output_text)
    if len(replies) <= len(locations):
        hung = f"the process hung for {IMPORT_SECONDS} s"
        cause = hung if code is None else exit_fault("the process", code).text
        replies.append(Description(error=cause, traceback=output_text))
    return replies


def _ask(
    scratch: Scratch, plugins: Sequence[PluginInfo], machine: bool
) -> tuple[Machine, dict[str, Description]]:
    locations = [plugin.location for plugin in plugins]
    facts, *answers = _ask_once(scratch, locations, machine)
    while len(answers) < len(locations):
        answers += _ask_once(scratch, locations[len(answers) :], machine)[1:]
    return facts, dict(zip(locations, answers, strict=True))


def completed(plugin: PluginInfo, answer: Description) -> PluginInfo:
    """Return the plugin with the metadata from its description, or with the load error."""
    problem = answer.error
    if answer.metadata:
        try:
            info = read_plugin_info(answer.metadata)
        except ValidationError as error:
            fault = error.errors()[0]
            problem = f"its Optimization has a bad {fault['loc'][0]}: {fault['msg']}"
        else:
            if _NAME.fullmatch(info.name):
                return info.changed(
                    location=plugin.location,
                    source=plugin.source,
                    is_built_in=plugin.is_built_in,
                    unavailable=answer.unavailable or None,
                )
            problem = "its Optimization has a bad name: use 1 to 100 characters, and no comma or ="
    return plugin.changed(error=f"could not be loaded: {problem}", traceback=answer.traceback)


def read_catalog(
    scratch: Scratch,
    files: Sequence[Path],
    settings: Mapping[str, Mapping[str, Any]] | None = None,
    fresh: bool = False,
) -> Catalog:
    installed, given = installed_plugins(), file_plugins(files)
    cache = _cache_file(installed)
    machine, answers = None, {}
    if not fresh:
        with contextlib.suppress(OSError, ValueError):  # an unreadable cache is rebuilt below
            machine, answers = decode(cache.read_bytes(), list)
    if machine and not machine.gpus and Path("/dev/nvidiactl").exists():
        machine = None  # CUDA may have been fixed since
    unread = [plugin for plugin in installed + given if plugin.location not in answers]
    if unread or machine is None:
        facts, new = _ask(scratch, unread, machine is None)
        machine, answers = machine or facts, answers | new
        # Failures may be temporary, and a plugin file may import other files. Neither is cached.
        cacheable = {
            location: answer
            for location, answer in answers.items()
            if answer.metadata and not location.startswith("/")
        }
        with contextlib.suppress(OSError, Failure):  # a read-only home only makes it slower
            cache.parent.mkdir(parents=True, exist_ok=True)
            for outdated in sorted(cache.parent.glob("*.json"), key=os.path.getmtime)[:-20]:
                outdated.unlink()
            write_atomically(cache, encode([machine, cacheable]))
    plugins = [completed(plugin, answers[plugin.location]) for plugin in installed + given]
    plugins.sort(key=lambda plugin: plugin.order)
    return Catalog(with_settings(plugins, settings or {}), machine)
