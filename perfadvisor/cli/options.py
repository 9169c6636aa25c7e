"""The flags that several commands share, each spelt and read in one place."""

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

    earlier = incomplete[: incomplete.rfind(",") + 1]
    return sorted(earlier + name for name in (*entry_points(group="perfadvisor").names, "all"))


def _complete_config() -> list[str]:
    from perfadvisor.workload.request import named_configs

    return list(named_configs())


def _positive(parameter: CallbackParam, value: float | None) -> float | None:
    if value is not None and not (value > 0 and math.isfinite(value)):
        raise BadInput(f"{parameter.opts[0]} must be a number above 0, not {value:g}.")
    return value


def flag(metavar: str, help: str, *names: str, positive: bool = False, **more: Any) -> Any:
    callback = _positive if positive else None
    default = more.pop("default", None)
    return Option(default, *names, metavar=metavar, help=help, callback=callback, **more)


def switch(name: str, help: str) -> Any:
    return Option(False, name, help=help)


PLUGINS = flag("FILE.py", "A plugin file. Repeatable.", "--plugin")
JSON = flag("FILE", "Write the result as JSON.", "--json")
HTML = flag("FILE", "Write it as one self-contained page.", "--html")
MARKDOWN = flag("FILE", "Write it for a pull request.", "--markdown")
_ALTERNATE = "Alternate whole runs: half the memory, more noise."
_OPT = "Optimizations, in order. `perfadvisor plugins` lists them."
_SCRIPT = "Your own training, such as: -- python train.py, or -- train.ipynb"
_BUDGET = "For the whole command. [default: enough for a verdict; for advise, start-up and 20 s]"
_TIMEOUT = "How long a worker may be silent before it counts as hung."
_TRY = "A rung that gives your script these arguments too. Repeatable."
_TRAINING = "Measure the Nth training of a script or notebook that has several. [default: 1]"
_TOTAL_STEPS = "The optimizer steps in your script's whole run. [default: as it shows them]"
_WRITES = "What one run of your script may write. [default: 16, or a quarter of the free disk]"
_UNPROTECTED = "Go on where this system cannot fully protect your files."
#: The type and the flag, by the field of `Job` that each fills.
_JOB: dict[str, tuple[Any, Any]] = {
    "command": (list[str], Argument(None, metavar="[-- COMMAND...]", help=_SCRIPT)),
    "opt": (list[str], flag("A,B", _OPT, autocompletion=_complete_optimization)),
    "plugins": (list[Path], PLUGINS),
    "budget": (float, flag("SECONDS", _BUDGET, positive=True)),
    "one_at_a_time": (bool, switch("--one-at-a-time", _ALTERNATE)),
    "patch": (Path, flag("FILE", "Write a script's edits as a diff, or a notebook's as a copy.")),
    "tries": (list[str], flag('"ARGS"', _TRY, "--try")),
    "try_env": (list[str], flag("NAME=VALUE", "A rung that sets this variable. Repeatable.")),
    "training": (int, flag("N", _TRAINING, positive=True)),
    "total_steps": (int, flag("N", _TOTAL_STEPS, positive=True)),
    "allow_unprotected": (bool, switch("--allow-unprotected", _UNPROTECTED)),
    "allow_network": (bool, switch("--allow-network", "Give your script the network at once.")),
    "no_network": (
        bool,
        switch("--no-network", "Stop, and do not ask, where the network cannot be closed."),
    ),
    "write_limit": (float, flag("GIB", _WRITES, positive=True)),
    "timeout": (float, flag("SECONDS", _TIMEOUT, positive=True)),
}
_CONFIG = "A named config, or a section of --config-file."
_FILE_FLAGS = "--config-file", "--yaml_config"
_GPUS = "N DDP ranks. With fewer GPUs they share; with none they use the CPU."
_DEVICE = "With cuda, having no GPU is an error. [default: auto]"
_MODEL = (
    "resnet50 (the default), the small convnet, fastresnet, cifar10_convnet, "
    "or a torchvision classifier."
)
_DATA = (
    "cifar100, cifar10 or mnist (downloaded once), synthetic, or a folder. "
    "[default: CIFAR-100 if it is on disk, else synthetic]"
)
_BATCH = "The global batch. [default: 256 on GPUs, 4 a rank on a CPU]"
_WORKERS = "Loader workers a rank. [default: 6, if the cores allow]"
#: The type and the flag, by the field of `Request` that each fills.
_WORKLOAD: dict[str, tuple[Any, Any]] = {
    "config": (str, flag("NAME", _CONFIG, autocompletion=_complete_config)),
    "config_file": (str, flag("FILE", "A YAML file of settings.", *_FILE_FLAGS)),
    "set": (list[str], flag("KEY=VALUE", "One setting. Repeatable.")),
    "gpus": (int, flag("N", _GPUS)),
    "device": (DeviceName, Option(None, case_sensitive=False, help=_DEVICE)),
    "model": (str, flag("NAME", _MODEL)),
    "data": (str, flag("NAME|PATH", _DATA)),
    "batch_size": (int, flag("N", _BATCH)),
    "workers": (int, flag("N", _WORKERS)),
    "seed": (int, flag("N", "Seeds weights and data. [default: 0]")),
}
_OUTPUTS = {"json": (Path, JSON), "html": (Path, HTML), "markdown": (Path, MARKDOWN)}
WORKLOAD = tuple(_WORKLOAD)
RUN = ("training", "total_steps")
SANDBOX = ("allow_unprotected", "allow_network", "no_network", "write_limit")
Command = Callable[..., None]


def _job(given: dict[str, Any]) -> Any:
    from perfadvisor.commands._job import Job
    from perfadvisor.measure.budget import Budget
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import WorkloadOptions

    request = WorkloadOptions(**{name: given.pop(name) for name in _WORKLOAD if name in given})
    outputs = Outputs(**{name: given.pop(name, None) for name in _OUTPUTS})
    outputs.refuse_overwriting(request.files)
    budget = Budget(given.get("budget", 0), strict=bool(given.pop("budget", 0)), began=_BEGAN)
    if "opt" in given:
        given["opt"] = split_names(given["opt"])
    return Job(request, outputs, budget, **given)


def takes(*names: str, needs_linux: bool = True) -> Callable[[Command], Command]:
    """Gives a command these shared flags, but for any that it has itself, and those of the outputs.

    It gets their values as its first argument, a `Job`.
    """

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        shared = {name: (_JOB | _WORKLOAD)[name] for name in names} | _OUTPUTS
        shared = {name: kind for name, kind in shared.items() if all(name != p.name for p in own)}

        @functools.wraps(command)
        def with_flags(**given: Any) -> None:
            if needs_linux:
                require_linux()
            values = {name: value for name in shared if (value := given.pop(name)) is not None}
            with (job := _job(values)).closing:
                command(job, **given)

        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=info, annotation=kind)
            for name, (kind, info) in shared.items()
        ]
        with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return with_flags

    return decorate


def _set_local_rank(rank: int | None) -> None:
    if rank is not None:
        os.environ["LOCAL_RANK"] = str(rank)


#: What torch.distributed.launch passes, in its older and its newer spelling.
LOCAL_RANK = Option(None, "--local_rank", "--local-rank", hidden=True, callback=_set_local_rank)


def split_names(values: Sequence[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def require_linux() -> None:
    if sys.platform != "linux":
        raise Failure(
            "this command needs Linux, to freeze and clean up worker processes. "
            "On Windows use WSL 2; on macOS, a Linux container."
        )
