"""The commands as Python functions.

`ladder` and `advise` run in a separate process, so the caller needs no `__main__` guard, keeps its
signal handlers, and may already have used the GPU.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from perfadvisor.report.displayed import AdviseResult, LadderResult

    Word = str | os.PathLike[str]
    Command = Word | Sequence[Word] | None

_NESTED = (list, tuple, dict, type(None))


def _as_list(value: Any) -> list[Any]:
    is_single = isinstance(value, (str, os.PathLike)) or not isinstance(value, Iterable)
    return [value] if is_single else list(value)


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    """Turn keyword arguments into command-line flags."""
    for name, option in options.items():
        flag = "--" + name.rstrip("_").replace("_", "-")  # `try_` stands for the keyword `try`
        if isinstance(option, Mapping):
            option = [
                f"{key}={json.dumps(value, default=str) if isinstance(value, _NESTED) else value}"
                for key, value in option.items()
            ]
        for value in _as_list(option) or (["none"] if name == "opt" else []):
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


def _call(words: list[str], command: Command, options: dict[str, Any]) -> dict[str, Any]:
    """Run a subcommand in a separate process, and return the fields of its result."""
    from perfadvisor.cli.calling import call
    from perfadvisor.script.staging import parse_command

    if isinstance(command, str):
        command = parse_command("command", command)
    script = ["--", *map(os.fspath, _as_list(command))] if command else []
    json_file = options.pop("json", None)
    return dict(call([*words, *_flags(options)], script, json_file))


def ladder(command: Command = None, **options: Any) -> LadderResult:
    """Run `perfadvisor ladder` on `command`, or on the built-in workload if there is none.

    The keyword arguments are its flags, as in `opt=["nhwc"], batch_size=64, keep_all=True,
    set={"lr": 0.1}`.
    """
    from perfadvisor.report.displayed import LadderResult

    return LadderResult(**_call(["ladder"], command, options))


def advise(*traces: Word | Sequence[Word], command: Command = None, **options: Any) -> AdviseResult:
    """Run `perfadvisor advise` on `traces`, on `command`, or on the built-in workload.

    The other keyword arguments are its flags, as for `ladder`.
    """
    from perfadvisor.report.displayed import AdviseResult

    paths = [os.fspath(path) for trace in traces for path in _as_list(trace)]
    words = [f"./{path}" if path.startswith("-") else path for path in paths]
    return AdviseResult(**_call(["advise", *words], command, options))


def profile() -> AbstractContextManager[AdviseResult]:
    """Profile the training steps inside `with perfadvisor.profile() as result:`.

    The steps run in this process and train as usual. `result` is filled with advice when the block
    ends.
    """
    from perfadvisor.commands.profile import profile_here

    return profile_here()


def apply(*names: str, settings: Mapping[str, Any] | None = None) -> None:
    """Turn optimizations on for this script's training. Call it before the model is used.

    Each name is written as for `--opt`, or is the path of a plugin's file. `settings` holds what
    `--set` would.
    """
    from perfadvisor.commands.apply import apply_here

    apply_here(names, settings or {})
