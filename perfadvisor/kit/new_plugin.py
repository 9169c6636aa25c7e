"""`perfadvisor new-plugin`: creates a plugin package from the templates beside this file."""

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
    plugin_name = re.sub(r"^perfadvisor_", "", re.sub(r"[-. ]", "_", folder.name.lower()))
    if not re.fullmatch(r"[a-z]([a-z0-9_]{0,60}[a-z0-9])?", plugin_name):
        raise BadInput(
            f"{name!r} is not a valid plugin name. Use letters, digits and _, as in my_idea."
        )
    module = f"perfadvisor_{plugin_name}"
    with Scratch() as scratch:
        is_known = any(
            plugin.answers_to(plugin_name) for plugin in read_catalog(scratch, []).plugins
        )
    if is_known or plugin_name in _RESERVED or importlib.util.find_spec(module):
        raise BadInput(f"the name {plugin_name} is taken. Choose another.")
    if folder.exists() or not folder.parent.is_dir():
        problem = "already exists" if folder.exists() else "has no parent folder"
        raise BadInput(f"{folder} {problem}. Choose another name or place.")
    files = {
        "plugin.py": f"{module}.py",
        "pyproject.toml": "pyproject.toml",
        "README.md": "README.md",
        "test.py": f"tests/test_{plugin_name}.py",
    }
    substitutions = {"name": plugin_name, "module": module, "package": module.replace("_", "-")}
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=folder.parent) as partial:
        draft = Path(partial, "package")
        (draft / "tests").mkdir(parents=True)
        for template, target in files.items():
            content = (resources.files("perfadvisor.kit") / f"{template}.template").read_text()
            (draft / target).write_text(string.Template(content).substitute(substitutions))
        draft.rename(folder)
    print(f"Wrote {folder}/. Next:\n")
    print(f"  cd {shlex.quote(str(folder))} && pip install -e . pytest && pytest")
    print(f"  perfadvisor ladder --model convnet --opt {plugin_name}")
