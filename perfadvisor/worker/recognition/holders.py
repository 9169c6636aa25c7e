"""Finds the expressions that refer to a model in the frames that made it, for the edits."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import types
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch

from perfadvisor.worker.probe.models import unwrap

#: `self.trainer.model` is the longest expression.
_DEEPEST, _MOST_OBJECTS, _MOST_ITEMS = 2, 2000, 20
_OPAQUE = (types.ModuleType, types.FunctionType, type, torch.Tensor, str, int, float)


def _parts(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    # Not isinstance: asking an object for its class can set off a lazy import.
    kind = type(thing)
    if issubclass(kind, dict):
        keys = (key for key in itertools.islice(thing, _MOST_ITEMS) if type(key) is str)
        yield from ((f"{name}[{json.dumps(key)}]", dict.get(thing, key)) for key in keys)
    elif kind in (list, tuple):
        yield from ((f"{name}[{n}]", item) for n, item in enumerate(thing[:_MOST_ITEMS]))
    elif kind.__dictoffset__:
        attributes = dict(object.__getattribute__(thing, "__dict__"))
        attributes |= dict(thing.named_children()) if issubclass(kind, torch.nn.Module) else {}
        public = (key for key in attributes if str(key).isidentifier() and key[0] != "_")
        yield from ((f"{name}.{key}", attributes[key]) for key in public)


class Names:
    """The modules that one frame has referred to."""

    def __init__(self, frame: FrameType) -> None:
        self.frame: FrameType | None = frame
        self._line = frame.f_lineno
        self._found: dict[tuple[str, int], weakref.ref[torch.nn.Module]] = {}

    def read(self, is_last: bool) -> None:
        """Once for each line, since the next may give a name to something else."""
        if self.frame is None or not (is_last or self.frame.f_lineno != self._line):
            return
        variables = list(self.frame.f_locals.items())
        waiting = collections.deque((n, value, 0) for n, value in variables if n[:2] != "__")
        self._line, self.frame = self.frame.f_lineno, None if is_last else self.frame
        for _ in range(_MOST_OBJECTS):
            if not waiting:
                break
            name, thing, depth = waiting.popleft()
            if issubclass(type(thing), torch.nn.Module):
                if "training" not in vars(thing):
                    continue  # it is still being constructed
                model = unwrap(thing)
                self._found[name, id(model)] = weakref.ref(model)
            if depth < _DEEPEST and not issubclass(type(thing), _OPAQUE):
                with contextlib.suppress(Exception):  # the user's objects may do anything
                    waiting.extend((*part, depth + 1) for part in _parts(name, thing))

    def of(self, model: torch.nn.Module) -> list[str]:
        return [name for (name, _), found in self._found.items() if found() is model]


class Holders:
    """A frame is kept only until it has ended, so that what it held can be freed."""

    def __init__(self) -> None:
        self._open: dict[int, Names] = {}

    def watch(self, frames: Sequence[FrameType], running: Sequence[FrameType]) -> list[Names]:
        self.read(running)
        return [self._open.setdefault(id(frame), Names(frame)) for frame in frames]

    def read(self, running: Sequence[FrameType] = ()) -> None:
        """It lets go of all frames but the `running` ones."""
        kept = set(map(id, running))
        for key, names in list(self._open.items()):
            names.read(is_last=key not in kept)
            if key not in kept:
                del self._open[key]
