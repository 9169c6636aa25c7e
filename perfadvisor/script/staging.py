"""Validates a command, and puts the probe on its path even if its environment lacks perfadvisor."""

import contextlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.integration import MODULES_VARIABLE, installed_modules, integrations
from perfadvisor.registry.catalog import package_path
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script import startup
from perfadvisor.worker import notebook
from perfadvisor.worker.probe import import_hooks

LOST_PROBE = (
    "perfadvisor attaches through PYTHONPATH, which does not work with python's -I, -E or -S, or "
    "with a wrapper that resets PYTHONPATH. In a wrapper, write PYTHONPATH=yours:$PYTHONPATH"
)
_VERSIONS_SECONDS = 30
# This prints the version of any Python, even Python 2. It reads torch's version from a file, since
# importing torch takes seconds.
_PRINT_VERSIONS = """
import sys
sys.path[:] = filter(None, sys.path)
print("Python=%d.%d.%d" % sys.version_info[:3])
import importlib.util, runpy
folder = importlib.util.find_spec("torch").submodule_search_locations[0]
print("torch=" + runpy.run_path(folder + "/version.py")["__version__"])
"""


def parse_command(flag: str, text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"{flag} cannot be read: {str(error).lower()}.") from None
    if not words:
        raise BadInput(f'{flag} is empty. Give a command, such as "python train.py".')
    needs_shell = "=" in words[0] or any(sign in text for sign in "&|;<>$~*")
    return ["sh", "-c", text] if needs_shell else words


def _require_new_enough(python: str) -> None:
    """Refuse an old Python or torch before anything runs.

    If this check cannot run, or the command starts with another program, the probe makes the same
    check when the script imports torch.
    """
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run(
            [python, "-B", "-c", _PRINT_VERSIONS],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_VERSIONS_SECONDS,
        ).stdout.decode(errors="replace")
        for name, version in re.findall(r"^(Python|torch)=(\S+)$", output, re.MULTILINE):
            if refusal := startup.why_too_old(name, version):
                raise BadInput(f"{refusal}.")


def _split_variables(command: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split a command into its leading `env NAME=VALUE ...`, if it has one, and the rest."""
    count = len(list(takewhile(lambda word: re.match(r"\w+=", word), command[1:-1])))
    count = count + 1 if count and command[0] == "env" else 0
    return list(command[:count]), list(command[count:])


def notebook_of(command: Sequence[str]) -> Path | None:
    """Return the notebook that the command runs, as `train.ipynb` or `python train.ipynb`."""
    _, command = _split_variables(command)
    program = command[0]
    is_python = Path(program).name.startswith("python") and not program.endswith(notebook.SUFFIX)
    at = 1 if is_python else 0
    return next((Path(w) for w in command[at : at + 1] if w.endswith(notebook.SUFFIX)), None)


def runnable(command: Sequence[str]) -> list[str]:
    """Return the command to execute. A notebook is run through perfadvisor's notebook module."""
    if notebook_of(command) is None:
        return list(command)
    variables, command = _split_variables(command)
    python, *rest = [sys.executable, *command] if command[0].endswith(notebook.SUFFIX) else command
    return [*variables, python, "-m", notebook.__name__, *rest]


def validate_command(command: Sequence[str]) -> None:
    if path := notebook_of(command):
        try:
            notebook.read_cells(path)
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}. Check its path.") from None
        except ValueError as error:
            raise BadInput(f"cannot run {path}: {error}. Fix it in Jupyter, and save it.") from None
        command = runnable(command)
    program = command[0]
    if not shutil.which(program):
        hint = f"Did you mean python {program}?" if program.endswith(".py") else "Check its path."
        raise BadInput(f"cannot run {program!r}: it is not an executable program. {hint}")
    flags = {word.partition("=")[0] for word in command}
    if Path(program).name.startswith("deepspeed") or flags & {"--deepspeed", "--use_deepspeed"}:
        raise BadInput(
            "DeepSpeed is not supported. perfadvisor works with DDP, and with torch's own FSDP."
        )
    if Path(program).name.startswith("python"):
        for word in command[1:]:
            if not word.startswith("-") or word in ("-m", "-c"):
                if word.endswith(".py") and not Path(word).exists():
                    raise BadInput(f"{word} does not exist. Check the script's path.")
                break
            if re.fullmatch(r"-[a-zA-Z]*[IES][a-zA-Z]*", word) and word[1] not in "WX":
                raise BadInput(f"cannot attach to python {word}: {LOST_PROBE}.")
        _require_new_enough(program)


def stage(folder: Path, plugins: Sequence[PluginInfo]) -> dict[str, str]:
    """Stage the probe in `folder`. Return the variables that make every Python process load it."""
    first, last = folder / "first", folder / "last"
    first.mkdir()
    last.mkdir()
    shutil.copy(startup.__file__, first / "sitecustomize.py")
    shutil.copy(import_hooks.__file__, first / "perfadvisor_import_hooks.py")
    our_packages = ("perfadvisor", "perfadvisor_integrations", "perfadvisor_plugins")
    modules = installed_modules()
    locations = [*modules, *(plugin.location for plugin in plugins if not plugin.is_file)]
    for name in {*our_packages, "pluggy", *(location.partition(".")[0] for location in locations)}:
        if path := package_path(name):
            ((first if name in our_packages else last) / (name + path.suffix)).symlink_to(path)
    guarded = {
        name.partition(".")[0] for integration in integrations() for name in integration.guards
    }
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(first), os.environ.get("PYTHONPATH")))),
        MODULES_VARIABLE: json.dumps(modules),
        startup.GUARDED_VARIABLE: " ".join(sorted(guarded)),
    }
