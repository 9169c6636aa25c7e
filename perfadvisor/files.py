"""Where perfadvisor keeps its own files, and how any file is written."""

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
#: How each kind of output begins. The diffs of git and of `diff -u` begin otherwise.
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
    opened = gzip.open if path.suffix == ".gz" else open
    with contextlib.suppress(OSError, EOFError, zlib.error), opened(path, "rb") as file:
        return bool(_OUR_OUTPUT.match(file.read(_HEAD_BYTES)))
    return False


def _is_read_with(path: Path, given: Path) -> bool:
    with contextlib.suppress(OSError):
        if given.is_dir():
            return (
                given.resolve() in path.resolve().parents
                and path.is_file()
                and not is_our_output(path)
            )
        return path.resolve() == given.resolve() or path.samefile(given)
    return False


def refuse_named_in(path: Path, command: Sequence[str]) -> None:
    """Such as the script itself, or the file in its `--config=FILE`."""
    names = {*command, *(part for word in command for part in re.split(r"[\s=;'\"@]", word))}
    for name in filter(os.path.isfile, map(os.path.expanduser, names)):
        if _is_read_with(path, Path(name)):
            raise BadInput(
                f"writing {path} could overwrite your script's {name}. Give another name."
            )


def refuse_overwriting(path: Path, inputs: Iterable[Path]) -> None:
    """An input that is a folder stands for the files in it, but for earlier outputs."""
    if any(_is_read_with(path, given) for given in inputs):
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
    # A notebook's copy finds a free name by itself.
    is_taken = path.is_file() and path.stat().st_size and not (is_patch and path.suffix == ".ipynb")
    if is_taken and not is_our_output(path):
        raise BadInput(
            f"{path} exists, and is no output of perfadvisor. Give another name, or remove it."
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
    """A `durable` file is also whole after the machine loses power."""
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
