"""Manages a training's output folder: what is in it, and which run may write to it."""

import contextlib
import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput
from perfadvisor.files import PARTIAL_PREFIX, write_atomically
from perfadvisor.workload.config import STEP_KEYS, Config

RECORD_VERSION = 1
_SCHEDULE_KEYS = {
    "plateau": ("plateau_factor", "plateau_patience", "valid_every"),
    "piecewise": ("lr_milestones",),
    "constant": (),
}
_OUTPUTS = ("checkpoints", "best", "tensorboard", "metrics.csv", "result.json", "run.json")


def identity(config: Config, classes: int, checksum: str | None) -> dict[str, Any]:
    """Return the settings that identify a training. Optimizations, ranks and length may change."""
    keys = {*STEP_KEYS, "schedule", "lr_warmup_epochs", *_SCHEDULE_KEYS[config.schedule]}
    keys.add("enable_profiling")
    if config.enable_profiling:
        keys.add("profiling_iters_per_epoch")
    settings = config.model_dump(mode="json", include=keys - {"workers"})
    return {**settings, "num_classes": classes, "the data's checksum": checksum}


def describe_changes(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Describe the settings that differ.

    A key that only one side has is ignored: it follows from another key, or from a later release.
    """
    changed = [key for key in old if key in new and old[key] != new[key]]
    return "; ".join(f"{key} was {old[key]} and is now {new[key]}" for key in changed)


@dataclass(frozen=True)
class OutFolder:
    path: Path

    def file_for(self, steps: int, kind: str = "checkpoints") -> Path:
        return self.path / kind / f"step-{steps:08}.pt"

    def saved(self, kind: str = "checkpoints") -> list[Path]:
        """Return the checkpoint files, the newest first."""
        # Match our names exactly, so that a user's copy is neither deleted nor resumed from.
        return sorted((self.path / kind).glob(f"step-{'[0-9]' * 8}.pt"), reverse=True)

    def _record(self) -> dict[str, Any] | None:
        """Return the content of run.json, or None if it is missing, damaged or too new."""
        # Without a record, `check` refuses the folder unless it has checkpoints, and those hold
        # the settings too.
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            record = json.loads((self.path / "run.json").read_bytes())
            if record["version"] <= RECORD_VERSION:
                return {"settings": dict(record["settings"]), "origin": record["origin"]}
        return None

    def _outputs(self) -> list[Path]:
        return [self.path / name for name in _OUTPUTS if (self.path / name).exists()]

    def require_same(self, old: dict[str, Any], new: dict[str, Any]) -> None:
        if changes := describe_changes(old, new):
            raise BadInput(
                f"{self.path} holds a training with other settings: {changes}. "
                "Give another --out, or the same settings to resume it."
            )

    def has_started_from(self, origin: str) -> bool:
        """Whether this training began at `origin`, and has its own checkpoints by now."""
        record = self._record()
        return bool(record and record["origin"] == origin and self.saved())

    def check(self, settings: dict[str, Any]) -> None:
        """Refuse a folder that belongs to another run, or to another program."""
        record, outputs = self._record(), self._outputs()
        if record and len(outputs) > 1:
            self.require_same(record["settings"], settings)
        elif outputs and not record and not self.saved():
            raise BadInput(
                f"{outputs[0]} is not from this training, and would be overwritten. "
                "Give another --out."
            )

    def set_aside(self) -> Path | None:
        """Move an earlier run's files to a new subfolder, and return it if there were any."""
        files = [
            file
            for output in self._outputs()
            for file in (output.iterdir() if output.is_dir() else [output])
        ]
        names = (self.path / f"earlier-{number}" for number in itertools.count(1))
        backup = next(name for name in names if not name.exists())
        for file in files:
            target = backup / file.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
        return backup if files else None

    def claim(self, settings: dict[str, Any], origin: str | None) -> None:
        """Record in run.json that the folder belongs to this training."""
        for kind in (".", "checkpoints", "best"):
            for partial in (self.path / kind).glob(f"{PARTIAL_PREFIX}*"):
                partial.unlink()  # the run before was killed while it wrote this
        origin = origin or (self._record() or {}).get("origin")
        record = {"version": RECORD_VERSION, "settings": settings, "origin": origin}
        write_atomically(self.path / "run.json", json.dumps(record, indent=1))
