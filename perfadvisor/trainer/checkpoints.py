"""Writes checkpoints, deletes outdated ones, and finds the newest that is intact."""

import io
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from perfadvisor.errors import BadInput
from perfadvisor.files import write_atomically
from perfadvisor.trainer.out_folder import OutFolder

FORMAT, VERSION = "perfadvisor checkpoint", 1
KEEP_LATEST = KEEP_BEST = 3
Checkpoint = dict[str, Any]


class Damaged(Exception):
    """The file is not an intact checkpoint."""


def encode(content: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def decode(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def read(path: Path) -> Checkpoint:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    try:
        # torch.load does not look at the checksums, so a flipped bit would become a weight.
        if zipfile.ZipFile(io.BytesIO(content)).testzip():
            raise Damaged("its checksum is wrong")
        checkpoint: Checkpoint = decode(content)
        is_ours, version = checkpoint.get("format") == FORMAT, int(checkpoint.get("version", 0))
    except Damaged:
        raise
    except Exception:  # a damaged archive or pickle can raise almost anything
        raise Damaged("it is cut off, or is another kind of file") from None
    if not is_ours:
        raise Damaged("perfadvisor train did not write it")
    if version > VERSION:
        raise BadInput(
            f"{path} has version {version}, from a newer perfadvisor; this one reads up to "
            f"version {VERSION}. Upgrade perfadvisor."
        )
    return checkpoint


def newest_intact(
    folder: OutFolder, notice: Callable[[str], None]
) -> tuple[Path, Checkpoint] | None:
    """Return the newest checkpoint that can be read, and rename newer ones to *.damaged."""
    damaged: list[tuple[Path, Damaged]] = []
    files = [*folder.saved(), *folder.saved("best")]
    for path in sorted(files, key=lambda path: path.name, reverse=True):
        try:
            checkpoint = read(path)
        except Damaged as error:
            damaged.append((path, error))
            continue
        for bad, why in damaged:
            notice(f"{bad} is damaged: {why}. Falling back to {path}.")
            bad.replace(bad.with_suffix(".damaged"))
        return path, checkpoint
    if damaged:
        raise BadInput(
            f"{damaged[0][0]} is damaged ({damaged[0][1]}), and there is no intact checkpoint "
            "before it. Give --resume-from FILE, or another --out to start again."
        )
    return None


def write(folder: OutFolder, checkpoint: Checkpoint, best_steps: Sequence[int]) -> None:
    steps = checkpoint["steps"]
    content = encode({"format": FORMAT, "version": VERSION, **checkpoint})
    # Write to best/ first, so that no checkpoint names a best model that is not on disk.
    for kind in ("best", "checkpoints") if steps in best_steps else ("checkpoints",):
        (folder.path / kind).mkdir(exist_ok=True)
        write_atomically(folder.file_for(steps, kind), content, durable=True)
    best = {folder.file_for(step, "best") for step in best_steps}
    for outdated in [*folder.saved()[KEEP_LATEST:], *set(folder.saved("best")) - best]:
        outdated.unlink()
