"""What the probe saw, with the user's own lines: for the summary, and for the edits."""

from __future__ import annotations

import itertools
import os
import sys
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from perfadvisor.worker.process import is_users_file

_FRAMEWORKS = {
    "/lightning/": "lightning",
    "/pytorch_lightning/": "lightning",
    "/transformers/trainer.py": "transformers",
}
_MOST_FRAMES = 8
_MOST_CALLS = 20

Site = dict[str, Any]


def _frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


class Sights:
    """Does nothing unless `watching`, since reading the stack is slow."""

    def __init__(self, watching: bool, copied_under: str) -> None:
        self._watching = watching
        self._copied_under = copied_under
        self._births: dict[int, list[Site]] = {}
        self._loaders: list[Any] = []
        self._calls: dict[tuple[Any, ...], dict[str, Any]] = {}
        self._framework: str | None = None

    def _path(self, filename: str) -> str:
        return os.path.realpath(filename).removeprefix(self._copied_under)

    def _site(self, frame: FrameType) -> Site:
        site: Site = {"file": self._path(frame.f_code.co_filename), "line": frame.f_lineno}
        if hasattr(frame.f_code, "co_positions"):
            positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
            _, site["end_line"], _, site["end_column"] = next(positions)
        return site

    def _stack(self, skip_inside: Any = None) -> list[Site]:
        """The user's frames, innermost first, without the object's own constructors."""
        frames = [
            frame
            for frame in _frames()
            if is_users_file(frame.f_code.co_filename)
            and not (
                frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is skip_inside
            )
        ]
        return [self._site(frame) for frame in frames[:_MOST_FRAMES]]

    def born(self, thing: Any) -> None:
        if self._watching:
            self._births[id(thing)] = self._stack(skip_inside=thing)
            if isinstance(thing, DataLoader) and len(self._loaders) < _MOST_CALLS:
                self._loaders.append(thing)

    def called(self, kind: str, **facts: Any) -> None:
        if not self._watching or len(self._calls) >= _MOST_CALLS:
            return
        if kind == "backward" and not self._framework:
            files = [frame.f_code.co_filename for frame in _frames()]
            found = (name for part, name in _FRAMEWORKS.items() if any(part in f for f in files))
            self._framework = next(found, None)
        stack = self._stack(skip_inside=self)
        key = (kind, *(stack[0].values() if stack else ()))
        self._calls.setdefault(key, {"kind": kind, "stack": stack, **facts})

    def _describe(self, kind: str, thing: Any, **facts: Any) -> dict[str, Any]:
        stack = self._births.get(id(thing), [])
        return {"kind": kind, "name": type(thing).__name__, "stack": stack, **facts}

    def report(
        self, models: list[Any], optimizers: list[Any], loaders: list[Any]
    ) -> dict[str, Any]:
        # A trainer may wrap or rebuild a loader, so they are matched by their data set.
        others = [
            each for each in self._loaders if all(each.dataset is not o.dataset for o in loaders)
        ]
        things = [
            *(
                self._describe("model", m, parameters=sum(p.numel() for p in m.parameters()))
                for m in models
            ),
            *(
                self._describe(
                    "optimizer", optimizer, fused=bool(optimizer.param_groups[0].get("fused"))
                )
                for optimizer in optimizers
            ),
            *(
                self._describe("loader", each, batch=each.batch_size, workers=each.num_workers)
                for each in loaders
            ),
            *(self._describe("other_loader", each) for each in others),
        ]
        return {"sights": [*things, *self._calls.values()], "framework": self._framework}
