"""Options that several commands share."""

import math
import os
import sys
import time
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from perfadvisor.errors import BadInput, Failure

if TYPE_CHECKING:
    from perfadvisor.measure.budget import Budget
    from perfadvisor.workload.config import Config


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


Opt = Annotated[
    list[str] | None,
    Option(
        "--opt",
        metavar="A,B",
        help="Optimizations, in order. `perfadvisor plugins` lists them.",
        autocompletion=_complete_optimization,
    ),
]
PluginFiles = Annotated[
    list[Path] | None, Option("--plugin", metavar="FILE.py", help="A plugin file. Repeatable.")
]
Gpus = Annotated[
    int | None,
    Option(
        metavar="N", help="N DDP ranks. With fewer GPUs they share; with none they use the CPU."
    ),
]
Device = Annotated[
    DeviceName | None,
    Option(case_sensitive=False, help="With cuda, having no GPU is an error. [default: auto]"),
]
Model = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="resnet50 (the default), the small convnet, fastresnet, cifar10_convnet, "
        "or a torchvision classifier.",
    ),
]
Data = Annotated[
    str | None,
    Option(
        metavar="NAME|PATH",
        help="cifar100, cifar10 or mnist (downloaded once), synthetic, or a folder. "
        "[default: CIFAR-100 if it is on disk, else synthetic]",
    ),
]
BatchSize = Annotated[
    int | None,
    Option(metavar="N", help="The global batch. [default: 256 on GPUs, 4 a rank on a CPU]"),
]
Workers = Annotated[
    int | None,
    Option(metavar="N", help="Loader workers a rank. [default: 6, if the cores allow]"),
]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds weights and data. [default: 0]")]
ConfigName = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="A named config, or a section of --config-file.",
        autocompletion=_complete_config,
    ),
]
ConfigFile = Annotated[
    str | None,
    Option("--config-file", "--yaml_config", metavar="FILE", help="A YAML file of settings."),
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")
]
JsonFile = Annotated[
    Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")
]
HtmlFile = Annotated[
    Path | None, Option("--html", metavar="FILE", help="Write it as one self-contained page.")
]
MarkdownFile = Annotated[
    Path | None, Option("--markdown", metavar="FILE", help="Write it for a pull request.")
]
BudgetSeconds = Annotated[
    float | None,
    Option(
        "--budget", metavar="SECONDS", help="For the whole command. [default: enough for a verdict]"
    ),
]
Timeout = Annotated[
    float | None,
    Option(metavar="SECONDS", help="How long a worker may be silent before it counts as hung."),
]
Command = Annotated[
    list[str] | None,
    Argument(metavar="[-- COMMAND...]", help="Your own training, such as: -- python train.py"),
]
OneAtATime = Annotated[
    bool, Option("--one-at-a-time", help="Alternate whole runs: half the memory, more noise.")
]
PatchFile = Annotated[
    Path | None, Option(metavar="FILE", help="Write the edits to a script as a unified diff.")
]
AllowUnprotected = Annotated[
    bool,
    Option("--allow-unprotected", help="Go on where this system cannot fully protect your files."),
]


def _set_local_rank(rank: int | None) -> None:
    if rank is not None:
        os.environ["LOCAL_RANK"] = str(rank)


#: What torch.distributed.launch passes, in its older and its newer spelling.
LocalRank = Annotated[
    int | None, Option("--local_rank", "--local-rank", hidden=True, callback=_set_local_rank)
]


def optimizations(opt: Sequence[str] | None, config: "Config") -> list[str] | None:
    """--opt wins over the config. None if neither names any."""
    if opt is None:
        return config.optimizations() or None
    return split_names(opt)


def start_budget(seconds: float | None) -> "Budget":
    require_positive("--budget", seconds)
    from perfadvisor.measure.budget import Budget

    return Budget(seconds or 0, strict=seconds is not None, began=_BEGAN)


def split_names(values: Sequence[str] | None) -> list[str]:
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


def require_positive(flag: str, value: float | None) -> None:
    if value is not None and not (value > 0 and math.isfinite(value)):
        raise BadInput(f"{flag} must be a number above 0, not {value:g}.")


def require_linux() -> None:
    if sys.platform != "linux":
        raise Failure(
            "this command needs Linux, to freeze and clean up worker processes. "
            "On Windows use WSL 2; on macOS, a Linux container."
        )
