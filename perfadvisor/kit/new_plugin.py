"""Writes the package of `perfadvisor new-plugin`, from the templates beside this file."""

import importlib.util
import re
import shlex
import string
import tempfile
from importlib import resources
from pathlib import Path

from perfadvisor.errors import BadInput
from perfadvisor.files import PARTIAL_PREFIX
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog

_RESERVED = ("all", "none", "baseline")


def new_plugin(name: str) -> None:
    folder = Path(name)
    own = re.sub(r"^perfadvisor_", "", re.sub(r"[-. ]", "_", folder.name.lower()))
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,60}[a-z0-9])?", own):
        raise BadInput(
            f"{name!r} is no name for a plugin. Use letters, digits and _, as in my_idea."
        )
    module = f"perfadvisor_{own}"
    with Scratch() as scratch:
        is_known = any(plugin.answers_to(own) for plugin in read_catalog(scratch, []).plugins)
    if is_known or own in _RESERVED or importlib.util.find_spec(module):
        raise BadInput(f"the name {own} is taken. Choose another.")
    if folder.exists() or not folder.parent.is_dir():
        problem = "exists already" if folder.exists() else "has no folder to be made in"
        raise BadInput(f"{folder} {problem}. Choose another name or place.")
    files = {
        "plugin.py": f"{module}.py",
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "test.py": f"tests/test_{own}.py",
    }
    words = {"name": own, "module": module, "package": module.replace("_", "-")}
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.parent) as partial:
        (draft := Path(partial, "package")).joinpath("tests").mkdir(parents=True)
        for template, target in files.items():
            content = (resources.files("perfadvisor.kit") / f"{template}.template").read_text()
            (draft / target).write_text(string.Template(content).substitute(words))
        draft.rename(folder)
    print(f"Wrote {folder}/. Next:\n")
    print(f"  cd {shlex.quote(str(folder))} && pip install -e . pytest && pytest")
    print(f"  perfadvisor ladder --model convnet --opt {own}")
