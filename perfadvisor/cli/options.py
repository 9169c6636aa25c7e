"""Defines and parses the flags that several commands share."""

import functools
import inspect
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Any

from typer import Argument, CallbackParam, Option

from perfadvisor.errors import BadInput, Failure

_BEGAN = time.monotonic()


class DeviceName(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


def _complete_optimization(incomplete: str) -> list[str]:
    from importlib.metadata import entry_points

    prefix = incomplete[: incomplete.rfind(",") + 1]
    return sorted(prefix + name for name in (*entry_points(group="perfadvisor").names, "all"))


def _complete_config() -> list[str]:
    from perfadvisor.workload.request import named_configs

    return list(named_configs())


def _positive(parameter: CallbackParam, value: float | None) -> float | None:
    if value is not None and not (value > 0 and math.isfinite(value)):
        raise BadInput(f"{parameter.opts[0]} must be a number above 0, not {value:g}.")
    return value


def flag(metavar: str, help: str, *names: str, positive: bool = False, **kwargs: Any) -> Any:
    """Define an option that takes a value."""
    callback = _positive if positive else None
    default = kwargs.pop("default", None)
    return Option(default, *names, metavar=metavar, help=help, callback=callback, **kwargs)


def switch(name: str, help: str) -> Any:
    """Define an on/off option, which is off by default."""
    return Option(False, name, help=help)


PLUGINS = flag("FILE.py", "Load a plugin from this file. Repeatable.", "--plugin")
JSON = flag("FILE", "Write the result as JSON.", "--json")
HTML = flag("FILE", "Write the result as a self-contained HTML page.", "--html")
MARKDOWN = flag("FILE", "Write the result as Markdown, for a pull request.", "--markdown")
_ALTERNATE = "Run the baseline and the candidate one at a time: half the memory, more noise."
_OPT = "The optimizations to use, in order. `perfadvisor plugins` lists them."
_SCRIPT = "Your training command, such as: -- python train.py, or -- train.ipynb"
_BUDGET = (
    "The time limit for the whole command. "
    "[default: enough for a verdict; for advise, start-up plus 20 s]"
)
_TIMEOUT = "How long a worker may be silent before it counts as hung."
_TRY = "Add a rung that passes these extra arguments to your script. Repeatable."
_TRAINING = "Measure the Nth training of a script or notebook that has several. [default: 1]"
_TOTAL_STEPS = "The number of optimizer steps in a full run. [default: detected from your script]"
_WRITES = (
    "How much one run of your script may write to disk. "
    "[default: 16, or a quarter of the free space]"
)
_MAX_MEMORY = "Find the fastest setup whose peak memory, for each rank, stays below this."
_UNPROTECTED = "Continue even if this system cannot fully protect your files from the script."
_TRY_ENV = "Add a rung that sets this environment variable. Repeatable."
_PATCH = "Write the edits to this file: a diff for a script, an edited copy for a notebook."
#: Maps each field of `Job` to the type and the definition of its flag.
_JOB: dict[str, tuple[Any, Any]] = {
    "command": (list[str], Argument(None, metavar="[-- COMMAND...]", help=_SCRIPT)),
    "opt": (list[str], flag("A,B", _OPT, autocompletion=_complete_optimization)),
    "plugins": (list[Path], PLUGINS),
    "budget": (float, flag("SECONDS", _BUDGET, positive=True)),
    "one_at_a_time": (bool, switch("--one-at-a-time", _ALTERNATE)),
    "patch": (Path, flag("FILE", _PATCH)),
    "tries": (list[str], flag('"ARGS"', _TRY, "--try")),
    "try_env": (list[str], flag("NAME=VALUE", _TRY_ENV)),
    "training": (int, flag("N", _TRAINING, positive=True)),
    "total_steps": (int, flag("N", _TOTAL_STEPS, positive=True)),
    "allow_unprotected": (bool, switch("--allow-unprotected", _UNPROTECTED)),
    "allow_network": (bool, switch("--allow-network", "Let your script use the network.")),
    "no_network": (
        bool,
        switch("--no-network", "Fail instead of asking if the network cannot be blocked."),
    ),
    "max_memory": (float, flag("GIB", _MAX_MEMORY, positive=True)),
    "write_limit": (float, flag("GIB", _WRITES, positive=True)),
    "timeout": (float, flag("SECONDS", _TIMEOUT, positive=True)),
}
_CONFIG = "A named config, or a section of --config-file."
_FILE_FLAGS = "--config-file", "--yaml_config"
_GPUS = "The number of DDP ranks. They share GPUs if there are too few, or the CPU if none."
_DEVICE = "The device to train on. With cuda, a missing GPU is an error. [default: auto]"
_MODEL = (
    "resnet50 (the default), the small convnet, fastresnet, cifar10_convnet, "
    "or a torchvision classifier."
)
_DATA = (
    "cifar100, cifar10 or mnist (downloaded once), synthetic, or a folder. "
    "[default: CIFAR-100 if it is on disk, else synthetic]"
)
_BATCH = "The global batch size. [default: 256 on GPUs, 4 per rank on a CPU]"
_WORKERS = "DataLoader workers per rank. [default: 6, if there are enough cores]"
#: Maps each field of `WorkloadOptions` to the type and the definition of its flag.
_WORKLOAD: dict[str, tuple[Any, Any]] = {
    "config": (str, flag("NAME", _CONFIG, autocompletion=_complete_config)),
    "config_file": (str, flag("FILE", "A YAML file of settings.", *_FILE_FLAGS)),
    "set": (list[str], flag("KEY=VALUE", "Override one setting. Repeatable.")),
    "gpus": (int, flag("N", _GPUS)),
    "device": (DeviceName, Option(None, case_sensitive=False, help=_DEVICE)),
    "model": (str, flag("NAME", _MODEL)),
    "data": (str, flag("NAME|PATH", _DATA)),
    "batch_size": (int, flag("N", _BATCH)),
    "workers": (int, flag("N", _WORKERS)),
    "seed": (int, flag("N", "The seed for weights and data. [default: 0]")),
}
_OUTPUTS = {"json": (Path, JSON), "html": (Path, HTML), "markdown": (Path, MARKDOWN)}
WORKLOAD = tuple(_WORKLOAD)
RUN = ("training", "total_steps")
SANDBOX = ("allow_unprotected", "allow_network", "no_network", "write_limit")
Command = Callable[..., None]


def _make_job(values: dict[str, Any]) -> Any:
    from perfadvisor.commands._job import Job
    from perfadvisor.measure.budget import Budget
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import WorkloadOptions

    request = WorkloadOptions(**{name: values.pop(name) for name in _WORKLOAD if name in values})
    outputs = Outputs(**{name: values.pop(name, None) for name in _OUTPUTS})
    outputs.refuse_overwriting(request.files)
    budget = Budget(values.get("budget", 0), strict=bool(values.pop("budget", 0)), began=_BEGAN)
    if "opt" in values:
        values["opt"] = split_names(values["opt"])
    return Job(request, outputs, budget, **values)


def takes(*names: str, needs_linux: bool = True) -> Callable[[Command], Command]:
    """Add the named shared flags and the output flags to a command.

    The command receives their values as its first argument, a `Job`. If it defines a flag of the
    same name itself, the shared one is left out.
    """

    def decorate(command: Command) -> Command:
        _, *own_parameters = inspect.signature(command).parameters.values()
        shared = {name: (_JOB | _WORKLOAD)[name] for name in names} | _OUTPUTS
        shared = {
            name: definition
            for name, definition in shared.items()
            if all(name != p.name for p in own_parameters)
        }

        @functools.wraps(command)
        def with_flags(**arguments: Any) -> None:
            if needs_linux:
                require_linux()
            values = {name: value for name in shared if (value := arguments.pop(name)) is not None}
            job = _make_job(values)
            with job.closing:
                command(job, **arguments)

        added = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=annotation
            )
            for name, (annotation, option) in shared.items()
        ]
        with_flags.__signature__ = inspect.Signature([*own_parameters, *added])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {p.name: p.annotation for p in (*own_parameters, *added)}
        return with_flags

    return decorate


def _set_local_rank(rank: int | None) -> None:
    if rank is not None:
        os.environ["LOCAL_RANK"] = str(rank)


#: torch.distributed.launch passes this flag. Its spelling depends on the torch version.
LOCAL_RANK = Option(None, "--local_rank", "--local-rank", hidden=True, callback=_set_local_rank)


def split_names(values: Sequence[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def require_linux() -> None:
    if sys.platform != "linux":
        raise Failure(
            "this command needs Linux, to freeze and clean up worker processes. "
            "On Windows use WSL 2; on macOS, a Linux container."
        )
