"""Where perfadvisor keeps its own files, and how any file is written."""

import os
import secrets
import tempfile
from collections.abc import Iterable
from pathlib import Path

from perfadvisor.errors import BadInput, Failure

PARTIAL_PREFIX = ".perfadvisor-"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "perfadvisor"


def state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "perfadvisor"


def expanded(path: str | Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111, since pathlib's raises on ~nobody


def refuse_overwriting(path: Path, inputs: Iterable[Path]) -> None:
    if path.resolve() in map(Path.resolve, inputs):
        raise BadInput(
            f"writing {path} would overwrite a file that this command needs. Give another name."
        )
    if path.suffix == ".py":
        raise BadInput(f"writing {path} could overwrite your script. Give another name.")


def require_writable(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Fail now, not after minutes of measuring, if `path` could not be written."""
    target = path.resolve()
    refuse_overwriting(path, inputs)
    if target.is_dir():
        raise BadInput(f"cannot write {path}: it is a folder. Give a file name.")
    if path.exists() and not path.is_file():
        raise BadInput(f"cannot write {path}: it is not a regular file. Give a file name.")
    try:
        with tempfile.TemporaryFile(dir=target.parent):
            pass
    except OSError as error:
        raise BadInput(
            f"cannot write {path}: {error.strerror}. Choose a folder that exists and is writable."
        ) from None


def write_atomically(path: Path, content: str | bytes, durable: bool = False) -> None:
    """A `durable` file is also whole after the machine loses power."""
    target = path.resolve()
    partial = target.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}.") from None
    finally:
        partial.unlink(missing_ok=True)
