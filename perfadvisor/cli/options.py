"""Options that several commands share."""

import math
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perfadvisor.errors import BadInput, Failure


class DeviceName(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


Opt = Annotated[
    list[str] | None,
    Option(
        "--opt", metavar="A,B", help="Optimizations, in order. `perfadvisor plugins` lists them."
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
    str | None, Option(metavar="NAME", help="resnet50 (the default), or the small convnet.")
]
Data = Annotated[
    str | None,
    Option(
        metavar="cifar100|synthetic|PATH",
        help="Download CIFAR-100, generate images, or read a folder. "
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
JsonFile = Annotated[
    Path | None, Option("--json", metavar="FILE", help="Write the result as JSON.")
]
BudgetSeconds = Annotated[
    float | None,
    Option(
        "--budget", metavar="SECONDS", help="For the whole command. [default: about 1 min a rung]"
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
AllowUnprotected = Annotated[
    bool,
    Option("--allow-unprotected", help="Go on where this system cannot fully protect your files."),
]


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
