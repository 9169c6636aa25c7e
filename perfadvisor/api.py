"""The commands as functions. Each runs in a process of its own, so that the caller needs no
`__main__` guard, keeps its signal handlers, and may have imported torch and used the GPU."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from perfadvisor.errors import BadInput, Failure

if TYPE_CHECKING:
    from perfadvisor.report.advice import AdviseResult
    from perfadvisor.report.base import Result
    from perfadvisor.report.results import LadderResult

Word = str | os.PathLike[str]
Command = Word | Sequence[Word] | None
_NESTED = (list, tuple, dict, type(None))
_MESSAGE = "perfadvisor: "


def _as_list(given: Any) -> list[Any]:
    is_one = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)


def _flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, given in options.items():
        flag = "--" + name.replace("_", "-")
        if isinstance(given, Mapping):
            given = [
                f"{key}={json.dumps(value, default=str) if isinstance(value, _NESTED) else value}"
                for key, value in given.items()
            ]
        for value in _as_list(given) or ["none"] * (name == "opt"):
            if value is not None and value is not False:
                yield flag if value is True else f"{flag}={value}"


def _call(words: Sequence[Word], command: Command, options: dict[str, Any]) -> Result:
    import subprocess
    from pathlib import Path

    from perfadvisor.attach.staging import parse_command
    from perfadvisor.measure.scratch import Scratch
    from perfadvisor.report.store import read_result
    from perfadvisor.worker.process import die_with_parent

    script = (
        parse_command("command", command) if isinstance(command, str) else _as_list(command or ())
    )
    with Scratch() as scratch:
        options["json"] = options.get("json") or scratch.folder / "result.json"
        line = [sys.executable, "-P", "-m", "perfadvisor", *words, *_flags(options)]
        child = subprocess.Popen(
            [*line, *["--"] * bool(script), *script],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            preexec_fn=die_with_parent if sys.platform == "linux" else None,
        )
        message = ""
        with child:
            try:
                for said in child.stderr or ():
                    if message or said.startswith((_MESSAGE, "Usage: ")):
                        message += said
                    else:
                        sys.stderr.write(said)  # a notebook shows only what passes through here
            except BaseException:
                child.terminate()
                raise
        if child.returncode:
            cause = message.rpartition("\nError: ")[2].removeprefix(_MESSAGE).strip()
            raise (BadInput if child.returncode == 2 else Failure)(cause or "it ended early")
        return read_result(Path(options["json"]))


def ladder(command: Command = None, **options: Any) -> LadderResult:
    """`perfadvisor ladder`, on `command` or on the built-in workload.

    The options are its flags: `opt=["nhwc"], batch_size=64, keep_all=True, set={"lr": 0.1}`.
    """
    return cast("LadderResult", _call(["ladder"], command, options))


def advise(*traces: Word | Sequence[Word], command: Command = None, **options: Any) -> AdviseResult:
    """`perfadvisor advise`, on `traces`, on `command`, or on the built-in workload."""
    paths = [os.fspath(path) for each in traces for path in _as_list(each)]
    words = ["advise", *("./" * path.startswith("-") + path for path in paths)]
    return cast("AdviseResult", _call(words, command, options))


def apply(*names: str, settings: Mapping[str, Any] | None = None) -> None:
    """Turn optimizations on for this script's training. Call it before the model is used.

    A name is as in `--opt`, or the path of a plugin's file. `settings` are as in `--set`.
    """
    from perfadvisor.attach.applying import apply_here

    apply_here(names, settings or {})
