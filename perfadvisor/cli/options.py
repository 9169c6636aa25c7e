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
from typing import Annotated, Any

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
    return Option(*names, metavar=metavar, help=help, callback=callback, **more)


def switch(name: str, help: str) -> Any:
    return Option(name, help=help)


PluginFiles = Annotated[
    list[Path] | None, flag("FILE.py", "A plugin file. Repeatable.", "--plugin")
]
JsonFile = Annotated[Path | None, flag("FILE", "Write the result as JSON.", "--json")]
HtmlFile = Annotated[Path | None, flag("FILE", "Write it as one self-contained page.", "--html")]
MarkdownFile = Annotated[Path | None, flag("FILE", "Write it for a pull request.", "--markdown")]
_OPT = "Optimizations, in order. `perfadvisor plugins` lists them."
_SCRIPT = "Your own training, such as: -- python train.py"
_BUDGET = "For the whole command. [default: enough for a verdict]"
_TIMEOUT = "How long a worker may be silent before it counts as hung."
_UNPROTECTED = "Go on where this system cannot fully protect your files."
#: By the field of `Job` that each fills.
_JOB = {
    "command": Annotated[list[str] | None, Argument(metavar="[-- COMMAND...]", help=_SCRIPT)],
    "opt": Annotated[list[str] | None, flag("A,B", _OPT, autocompletion=_complete_optimization)],
    "plugins": PluginFiles,
    "budget": Annotated[float | None, flag("SECONDS", _BUDGET, positive=True)],
    "one_at_a_time": Annotated[
        bool | None, switch("--one-at-a-time", "Alternate whole runs: half the memory, more noise.")
    ],
    "patch": Annotated[Path | None, flag("FILE", "Write the edits to a script as a unified diff.")],
    "allow_unprotected": Annotated[bool | None, switch("--allow-unprotected", _UNPROTECTED)],
    "timeout": Annotated[float | None, flag("SECONDS", _TIMEOUT, positive=True)],
}
_CONFIG = "A named config, or a section of --config-file."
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
#: By the field of `Request` that each fills.
_WORKLOAD = {
    "config": Annotated[str | None, flag("NAME", _CONFIG, autocompletion=_complete_config)],
    "config_file": Annotated[
        str | None, flag("FILE", "A YAML file of settings.", "--config-file", "--yaml_config")
    ],
    "set": Annotated[list[str] | None, flag("KEY=VALUE", "One setting. Repeatable.")],
    "gpus": Annotated[int | None, flag("N", _GPUS)],
    "device": Annotated[DeviceName | None, Option(case_sensitive=False, help=_DEVICE)],
    "model": Annotated[str | None, flag("NAME", _MODEL)],
    "data": Annotated[str | None, flag("NAME|PATH", _DATA)],
    "batch_size": Annotated[int | None, flag("N", _BATCH)],
    "workers": Annotated[int | None, flag("N", _WORKERS)],
    "seed": Annotated[int | None, flag("N", "Seeds weights and data. [default: 0]")],
}
_OUTPUTS = {"json": JsonFile, "html": HtmlFile, "markdown": MarkdownFile}
WORKLOAD = tuple(_WORKLOAD)
Command = Callable[..., None]


def _job(given: dict[str, Any]) -> Any:
    from perfadvisor.commands._job import Job
    from perfadvisor.measure.budget import Budget
    from perfadvisor.report.outputs import Outputs
    from perfadvisor.workload.request import Request

    request = Request(**{name: given.pop(name) for name in _WORKLOAD if name in given})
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
            command(_job(values), **given)

        keyword = inspect.Parameter.KEYWORD_ONLY
        added = [
            inspect.Parameter(n, keyword, default=None, annotation=k) for n, k in shared.items()
        ]
        with_flags.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return with_flags

    return decorate


def _set_local_rank(rank: int | None) -> None:
    if rank is not None:
        os.environ["LOCAL_RANK"] = str(rank)


#: What torch.distributed.launch passes, in its older and its newer spelling.
LocalRank = Annotated[
    int | None, Option("--local_rank", "--local-rank", hidden=True, callback=_set_local_rank)
]


def split_names(values: Sequence[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def require_linux() -> None:
    if sys.platform != "linux":
        raise Failure(
            "this command needs Linux, to freeze and clean up worker processes. "
            "On Windows use WSL 2; on macOS, a Linux container."
        )
