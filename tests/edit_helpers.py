"""Hand-made observations of a script, for tests of its edits."""

from pathlib import Path

from helpers import built_in

from perfadvisor.protocol import Observation, ScriptFacts, Site, Status
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script.editing.methods import EditPlan, advise, methods_for
from perfadvisor.worker import notebook


def plugin_info(name, choice=None):
    return PluginInfo(**vars(built_in(name).metadata()), choice=choice)


def write(source):
    Path("train.py").write_text(f"import torch\n{source}\n")


def site(call, *holders, file="train.py"):
    """Where the last `call` in the file ends."""
    path = Path(file).resolve()
    is_notebook = path.suffix == notebook.SUFFIX
    source = notebook.as_script(notebook.read_cells(path)) if is_notebook else path.read_text()
    before = source[: source.rindex(call) + len(call)].split("\n")
    line = len(before) - call.count("\n")
    return Site(str(path), line, len(before), len(before[-1].encode()), list(holders))


def status_of(*observations, **facts):
    return Status("cpu", "3.11", "2.14", script=ScriptFacts(list(observations), **facts))


def seen_at(source, kind, call, options=(), holders=(), **facts):
    """The status of a script in which `call` was observed."""
    write(source)
    return status_of(Observation(kind, [site(call, *holders)], **facts), options=list(options))


def edited(seen, *plugins):
    changed = advise(seen, plugins)[1].changed_files()
    return b"".join(changed.values()).decode().removeprefix("import torch\n").strip()


def arguments(seen, given, *plugins):
    """The script's arguments after each plugin's preferred edit."""
    command = ["python", "train.py", *given.split()]
    methods = [method for each in plugins for method in methods_for(seen, command, each)[0][:1]]
    return " ".join(EditPlan(seen, command, methods).command[2:])
