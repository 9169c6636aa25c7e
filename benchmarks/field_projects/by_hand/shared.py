"""What the wrappers share. Each changes a few library functions, then runs the project's script.

Their edits are model-written.
"""

import functools
import runpy
import sys
from pathlib import Path


@functools.cache
def has_bf16() -> bool:
    """Whether this CPU has instructions for bf16."""
    return "bf16" in Path("/proc/cpuinfo").read_text()


def set_defaults(owner: type, method: str, **defaults: object) -> None:
    setattr(owner, method, functools.partialmethod(getattr(owner, method), **defaults))


def run_script() -> None:
    """Runs this process's arguments as `python` would: a script or `-m MODULE`, and the rest."""
    del sys.argv[0]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        sys.path[0] = str(Path.cwd())
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        script = Path(sys.argv[0]).resolve()
        sys.path[0] = str(script.parent)
        runpy.run_path(str(script), run_name="__main__")
