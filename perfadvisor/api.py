"""The commands as functions. `ladder` and `advise` run in a process of their own, so that the
caller needs no `__main__` guard, keeps its signal handlers, and may have used the GPU."""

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


def _as_list(given: Any) -> list[Any]:
    is_one = isinstance(given, (str, os.PathLike)) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, given in options.items():
        flag = "--" + name.rstrip("_").replace("_", "-")  # `try` is a word of Python's own
        if isinstance(given, Mapping):
            given = [
                f"{key}={json.dumps(value, default=str) if isinstance(value, _NESTED) else value}"
                for key, value in given.items()
            ]
        for value in _as_list(given) or (["none"] if name == "opt" else []):
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


def _call(words: list[str], command: Command, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the result's fields."""
    from perfadvisor.cli.calling import call
    from perfadvisor.script.staging import parse_command

    if isinstance(command, str):
        command = parse_command("command", command)
    script = ["--", *map(os.fspath, _as_list(command))] if command else []
    json_file = options.pop("json", None)
    return dict(call([*words, *_flags(options)], script, json_file))


def ladder(command: Command = None, **options: Any) -> LadderResult:
    """`perfadvisor ladder`, on `command` or on the built-in workload.

    The options are its flags: `opt=["nhwc"], batch_size=64, keep_all=True, set={"lr": 0.1}`.
    """
    from perfadvisor.report.displayed import LadderResult

    return LadderResult(**_call(["ladder"], command, options))


def advise(*traces: Word | Sequence[Word], command: Command = None, **options: Any) -> AdviseResult:
    """`perfadvisor advise`, on `traces`, on `command`, or on the built-in workload."""
    from perfadvisor.report.displayed import AdviseResult

    paths = [os.fspath(path) for each in traces for path in _as_list(each)]
    words = [f"./{path}" if path.startswith("-") else path for path in paths]
    return AdviseResult(**_call(["advise", *words], command, options))


def profile() -> AbstractContextManager[AdviseResult]:
    """`with perfadvisor.profile() as result:` advises on the training steps run inside it.

    They run in this process and train as usual. `result` is filled when the block ends.
    """
    from perfadvisor.commands.profile import profile_here

    return profile_here()


def apply(*names: str, settings: Mapping[str, Any] | None = None) -> None:
    """Turn optimizations on for this script's training. Call it before the model is used.

    A name is as in `--opt`, or the path of a plugin's file. `settings` are as in `--set`.
    """
    from perfadvisor.commands.apply import apply_here

    apply_here(names, settings or {})
