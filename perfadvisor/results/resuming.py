"""Keeps the unmasked command for `--resume`, since the saved result has its secrets masked.

The command is encrypted with a one-time key that is stored outside the result's folder, so that the
folder can be shared. Both files are deleted when the ladder finishes.
"""

import secrets
from pathlib import Path

from perfadvisor.files import write_atomically

_FILE = "command.encrypted"


def _key_file(folder: Path) -> Path:
    return folder.with_name(f".key-of-{folder.name}")


def _xor(content: bytes, key: bytes) -> bytes:
    return bytes(a ^ b for a, b in zip(content, key, strict=False))


def keep(folder: Path, content: bytes) -> None:
    write_atomically(_key_file(folder), key := secrets.token_bytes(len(content)), is_private=True)
    write_atomically(folder / _FILE, _xor(content, key), is_private=True)


def kept(folder: Path) -> bytes | None:
    if not (folder / _FILE).exists():
        return None
    return _xor((folder / _FILE).read_bytes(), _key_file(folder).read_bytes())


def forget(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)
    _key_file(folder).unlink(missing_ok=True)
