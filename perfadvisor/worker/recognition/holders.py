"""Finds the expressions that refer to a model in the frames that created it, for use in edits."""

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

#: Limits on the search. A depth of 2 reaches `self.trainer.model`.
_MAX_DEPTH, _MAX_OBJECTS, _MAX_ITEMS = 2, 2000, 20
_OPAQUE = (types.ModuleType, types.FunctionType, type, torch.Tensor, str, int, float)


def _members(name: str, thing: Any) -> Iterator[tuple[str, Any]]:
    """Yield the expression and the value of each item or public attribute of `thing`."""
    # isinstance asks an object for its class, which can trigger a lazy import.
    kind = type(thing)
    if issubclass(kind, dict):
        keys = (key for key in itertools.islice(thing, _MAX_ITEMS) if type(key) is str)
        yield from ((f"{name}[{json.dumps(key)}]", dict.get(thing, key)) for key in keys)
    elif kind in (list, tuple):
        yield from ((f"{name}[{n}]", item) for n, item in enumerate(thing[:_MAX_ITEMS]))
    elif kind.__dictoffset__:
        attributes = dict(object.__getattribute__(thing, "__dict__"))
        attributes |= dict(thing.named_children()) if issubclass(kind, torch.nn.Module) else {}
        public = (key for key in attributes if str(key).isidentifier() and key[0] != "_")
        yield from ((f"{name}.{key}", attributes[key]) for key in public)


class Names:
    """The expressions that have referred to modules in one frame."""

    def __init__(self, frame: FrameType) -> None:
        self.frame: FrameType | None = frame
        self._line = frame.f_lineno
        self._modules: dict[tuple[str, int], weakref.ref[torch.nn.Module]] = {}

    def read(self, is_last: bool) -> None:
        """Record the modules that the frame refers to now. With `is_last`, release the frame.

        The frame is read once per line, since the next line may rebind a name.
        """
        if self.frame is None or not (is_last or self.frame.f_lineno != self._line):
            return
        variables = list(self.frame.f_locals.items())
        queue = collections.deque((n, value, 0) for n, value in variables if n[:2] != "__")
        self._line = self.frame.f_lineno
        if is_last:
            self.frame = None
        for _ in range(_MAX_OBJECTS):
            if not queue:
                break
            name, thing, depth = queue.popleft()
            if issubclass(type(thing), torch.nn.Module):
                if "training" not in vars(thing):
                    continue  # it is still being constructed
                model = unwrap(thing)
                self._modules[name, id(model)] = weakref.ref(model)
            if depth < _MAX_DEPTH and not issubclass(type(thing), _OPAQUE):
                with contextlib.suppress(Exception):  # reading a user's object may raise anything
                    queue.extend((*part, depth + 1) for part in _members(name, thing))

    def of(self, model: torch.nn.Module) -> list[str]:
        return [name for (name, _), reference in self._modules.items() if reference() is model]


class Holders:
    """Follows the frames that create modules.

    A frame is released once it has ended, so that its variables can be freed.
    """

    def __init__(self) -> None:
        self._by_frame: dict[int, Names] = {}

    def follow(self, frames: Sequence[FrameType], running: Sequence[FrameType]) -> list[Names]:
        self.read(running)
        return [self._by_frame.setdefault(id(frame), Names(frame)) for frame in frames]

    def read(self, running: Sequence[FrameType] = ()) -> None:
        """Read every frame that is being followed, and release those that are not `running`."""
        running_ids = set(map(id, running))
        for key, names in list(self._by_frame.items()):
            names.read(is_last=key not in running_ids)
            if key not in running_ids:
                del self._by_frame[key]
