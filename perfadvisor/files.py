"""Locates perfadvisor's own folders, and writes files without destroying the user's."""

import contextlib
import gzip
import os
import re
import secrets
import tempfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from perfadvisor.errors import BadInput, Failure

PARTIAL_PREFIX = ".perfadvisor-"
CONFIG_HEADING = "# Written by perfadvisor search.\n"
_HEAD_BYTES = 2**16
#: Matches the start of each kind of output. Diffs from git and `diff -u` start differently.
_OUR_OUTPUT = re.compile(
    rb'\{\s*"schema": \d+,\s*"(created|plugins)":'
    rb"|<!doctype html>(?s:.{,500})<title>perfadvisor |## perfadvisor "
    rb"|--- a/[^\t\n]+\t?\n\+\+\+ b/[^\t\n]+\t?\n@@ "
    rb'|\s*\{\s*"schemaVersion"(?s:.*)"perfadvisor":|' + re.escape(CONFIG_HEADING.encode())
)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perfadvisor"


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "perfadvisor"


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111, since pathlib's raises on ~nobody


def is_our_output(path: Path) -> bool:
    """Return whether perfadvisor wrote this file. An unreadable file counts as the user's."""
    open_file = gzip.open if path.suffix == ".gz" else open
    with contextlib.suppress(OSError, EOFError, zlib.error), open_file(path, "rb") as file:
        return bool(_OUR_OUTPUT.match(file.read(_HEAD_BYTES)))
    return False


def _is_part_of_input(path: Path, input_path: Path) -> bool:
    """Return whether `path` is the input, or a file of the user's in that input folder."""
    with contextlib.suppress(OSError):  # `samefile` raises if `path` does not exist yet
        if input_path.is_dir():
            return (
                input_path.resolve() in path.resolve().parents
                and path.is_file()
                and not is_our_output(path)
            )
        return path.resolve() == input_path.resolve() or path.samefile(input_path)
    return False


def refuse_named_in(path: Path, command: Sequence[str]) -> None:
    """Refuse to write a file that `command` names, such as the script or its `--config=FILE`."""
    names = {*command, *(part for word in command for part in re.split(r"[\s=;'\"@]", word))}
    for name in filter(os.path.isfile, map(os.path.expanduser, names)):
        if _is_part_of_input(path, Path(name)):
            raise BadInput(
                f"writing {path} could overwrite your script's {name}. Give another name."
            )


def refuse_overwriting(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse to write over an input or a Python file.

    An input that is a folder stands for all files in it, except perfadvisor's earlier outputs.
    """
    if any(_is_part_of_input(path, input_path) for input_path in inputs):
        raise BadInput(
            f"writing {path} would overwrite a file that this command needs. Give another name."
        )
    if path.suffix == ".py":
        raise BadInput(f"writing {path} could overwrite your script. Give another name.")


def require_writable(path: Path, inputs: Iterable[Path] = (), is_patch: bool = False) -> None:
    """Fail now, not after minutes of measuring, if `path` could not be written."""
    target = path.resolve()
    refuse_overwriting(path, inputs)
    if target.is_dir():
        raise BadInput(f"cannot write {path}: it is a folder. Give a file name.")
    if path.exists() and not path.is_file():
        raise BadInput(f"cannot write {path}: it is not a regular file. Give a file name.")
    # A patched notebook is written under a free name, so an existing one is no obstacle.
    is_taken = path.is_file() and path.stat().st_size and not (is_patch and path.suffix == ".ipynb")
    if is_taken and not is_our_output(path):
        raise BadInput(
            f"{path} exists, and perfadvisor did not write it. Give another name, or remove it."
        )
    try:
        with tempfile.TemporaryFile(dir=target.parent):
            pass
    except OSError as error:
        raise BadInput(
            f"cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from None


def write_atomically(
    path: Path, content: str | bytes, durable: bool = False, is_private: bool = False
) -> None:
    """Write the file so that readers see either its old content or all of the new.

    With `durable`, that also holds after the machine loses power.
    """
    target = path.resolve()
    partial = target.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}")
    try:
        partial.touch(0o600 if is_private else 0o666)
        with partial.open("wb") as file:
            file.write(
                content.encode(errors="backslashreplace") if isinstance(content, str) else content
            )
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)
