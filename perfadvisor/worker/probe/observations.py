"""What the probe saw, with the user's own lines: for the summary, and for the edits."""

from __future__ import annotations

import itertools
import os
import sys
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from perfadvisor.protocol import Observation, Site
from perfadvisor.worker.process import is_users_file

_FRAMEWORKS = {
    "/lightning/": "lightning",
    "/pytorch_lightning/": "lightning",
    "/transformers/trainer.py": "transformers",
}
_MOST_FRAMES = 8
_MOST_CALLS = 20


def _frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


class Observations:
    """Does nothing unless `watching`, since reading the stack is slow."""

    def __init__(self, watching: bool, copied_under: str) -> None:
        self._watching = watching
        self._copied_under = copied_under
        self._births: dict[int, list[Site]] = {}
        self._loaders: list[Any] = []
        self._calls: dict[str, Observation] = {}
        self.framework: str | None = None

    def _path(self, filename: str) -> str:
        return os.path.realpath(filename).removeprefix(self._copied_under)

    def _site(self, frame: FrameType) -> Site:
        site = Site(self._path(frame.f_code.co_filename), frame.f_lineno)
        if hasattr(frame.f_code, "co_positions"):
            positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
            _, site.end_line, _, site.end_column = next(positions)
        return site

    def _stack(self, skip_inside: Any = None) -> list[Site]:
        """The user's frames, innermost first, without the object's own constructors."""
        frames = [frame for frame in _frames() if is_users_file(frame.f_code.co_filename)]
        constructors = (frame for frame in frames if frame.f_code.co_name == "__init__")
        own = {frame for frame in constructors if frame.f_locals.get("self") is skip_inside}
        return [self._site(frame) for frame in frames if frame not in own][:_MOST_FRAMES]

    def born(self, thing: Any) -> None:
        if self._watching:
            self._births[id(thing)] = self._stack(skip_inside=thing)
            if isinstance(thing, DataLoader) and len(self._loaders) < _MOST_CALLS:
                self._loaders.append(thing)

    def called(self, kind: str, **facts: Any) -> None:
        if not self._watching or len(self._calls) >= _MOST_CALLS:
            return
        if kind == "backward" and not self.framework:
            files = [frame.f_code.co_filename for frame in _frames()]
            found = (name for part, name in _FRAMEWORKS.items() if any(part in f for f in files))
            self.framework = next(found, None)
        stack = self._stack(skip_inside=self)
        self._calls.setdefault(f"{kind} {stack[:1]}", Observation(kind, stack, **facts))

    def _describe(self, kind: str, thing: Any, **facts: Any) -> Observation:
        return Observation(kind, self._births.get(id(thing), []), type(thing).__name__, **facts)

    def report(
        self, models: list[Any], optimizers: list[Any], loaders: list[Any]
    ) -> list[Observation]:
        # A trainer may wrap or rebuild a loader, so they are matched by their data set.
        others = [
            each for each in self._loaders if all(each.dataset is not o.dataset for o in loaders)
        ]
        sizes = [sum(weight.numel() for weight in model.parameters()) for model in models]
        fused = [bool(optimizer.param_groups[0].get("fused")) for optimizer in optimizers]
        describe = self._describe
        return [
            *(describe("model", each, parameters=size) for each, size in zip(models, sizes)),
            *(describe("optimizer", each, fused=flag) for each, flag in zip(optimizers, fused)),
            *(describe("loader", e, batch=e.batch_size, workers=e.num_workers) for e in loaders),
            *(describe("other_loader", each) for each in others),
            *self._calls.values(),
        ]
