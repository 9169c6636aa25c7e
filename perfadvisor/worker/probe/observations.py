"""What the probe saw, with the user's own lines: for the summary, and for the edits."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from perfadvisor.protocol import Observation, Option, Site
from perfadvisor.worker.probe.options import Options
from perfadvisor.worker.process import is_users_file
from perfadvisor.worker.tensors import optimized

_FRAMEWORKS = {
    "/lightning/": "lightning",
    "/pytorch_lightning/": "lightning",
    "/transformers/trainer.py": "transformers",
}
_GO_BETWEENS = ("torch.", "perfadvisor.")
_MOST_FRAMES = 8
_MOST_CALLS = 20


def _frames() -> list[FrameType]:
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(itertools.islice(value.items(), _MOST_CALLS))
    return list(enumerate(value[:_MOST_CALLS])) if isinstance(value, (tuple, list)) else []


def _is_called_directly(skip_inside: Any = None) -> bool:
    frames = (
        f for f in _frames() if skip_inside is None or f.f_locals.get("self") is not skip_inside
    )
    outside = (f for f in frames if not f.f_globals.get("__name__", "").startswith(_GO_BETWEENS))
    return any(is_users_file(frame.f_code.co_filename) for frame in itertools.islice(outside, 1))


def _types_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    # Not isinstance: asking an object for its class can set off a lazy import.
    if issubclass(type(value), torch.Tensor):
        yield name, str(value.dtype)
    elif depth and issubclass(type(value), (dict, tuple, list)):
        for key, part in _parts(value):
            if isinstance(key, (str, int)):
                yield from _types_in(f"{name}[{key!r}]", part, depth - 1)


def _is_fp32(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _model_facts(model: torch.nn.Module, optimizers: list[Any]) -> dict[str, Any]:
    # Neither frozen weights nor a running average of the trained ones.
    updated = {id(weight) for optimizer in optimizers for weight in optimized(optimizer)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    trained = [weight for weight in trained if id(weight) in updated] or trained
    weights = len(list(model.parameters()))
    holders = (n for n, child in model.named_children() if len(list(child.parameters())) == weights)
    return {
        "parameters": sum(weight.numel() for weight in trained),
        "own_methods": [
            name
            for name in ("to", "compile")
            if getattr(type(model), name) is not getattr(torch.nn.Module, name)
        ],
        "inner": next(filter(str.isidentifier, holders), ""),
    }


def _data_of(loader: Any) -> list[int]:
    """A trainer may put a wrapper around the data set too."""
    return [id(loader.dataset), id(getattr(loader.dataset, "__dict__", {}).get("dataset"))]


class Observations:
    """Does nothing unless `watching`, since reading the stack is slow."""

    def __init__(self, watching: bool, copied_under: str, reads_options: bool) -> None:
        self.is_watching = watching
        self._copied_under = copied_under
        self._births: dict[int, list[Site]] = {}
        self._loaders: list[Any] = []
        self._calls: dict[str, Observation] = {}
        self.framework: str | None = None
        self._options = Options() if reads_options else None
        #: The ids of the loaders that a library made.
        self._rebuilt: set[int] = set()
        #: The frames that have called a model since the last backward pass.
        self._callers: list[FrameType] = []

    def options(self) -> list[Option]:
        return self._options.report(_frames()) if self._options else []

    def saw_forward(self, args: Any, output: Any, device: torch.device) -> None:
        if not self.is_watching:
            return
        kinds = {torch.Tensor: "tensor", Mapping: "mapping", (tuple, list): "sequence"}
        gives = next((name for kind, name in kinds.items() if isinstance(output, kind)), "other")  # type: ignore[arg-type]
        parts = [(0, output)] if gives == "tensor" else _parts(output)
        self.called(
            "forward",
            is_direct=_is_called_directly(),
            gives=gives,
            floats=[key for key, part in parts if _is_fp32(part) and isinstance(key, (str, int))],
            length=len(parts),
            tensor_arguments=[
                place
                for place, each in enumerate(args)
                if isinstance(each, torch.Tensor) and each.device == device
            ],
        )
        own = (frame for frame in _frames() if is_users_file(frame.f_code.co_filename))
        self._callers = [*self._callers[-_MOST_CALLS:], *itertools.islice(own, 1)]

    def types_held(self) -> dict[str, str]:
        """At a backward pass: see `CheckReport.types`."""
        frames, self._callers = self._callers, []
        variables = [pair for frame in frames for pair in frame.f_locals.items()]
        return dict(each for name, value in variables for each in _types_in(name, value, depth=3))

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
        if self.is_watching:
            self._births[id(thing)] = self._stack(skip_inside=thing)
            if isinstance(thing, DataLoader) and len(self._loaders) < _MOST_CALLS:
                self._loaders.append(thing)
                if not _is_called_directly(skip_inside=thing):
                    self._rebuilt.add(id(thing))

    def called(self, kind: str, **facts: Any) -> None:
        if not self.is_watching or len(self._calls) >= _MOST_CALLS:
            return
        if kind == "backward" and not self.framework:
            files = [frame.f_code.co_filename for frame in _frames()]
            found = (name for part, name in _FRAMEWORKS.items() if any(part in f for f in files))
            self.framework = next(found, None)
        stack = self._stack(skip_inside=self)
        self._calls.setdefault(f"{kind} {stack[:1]}", Observation(kind, stack, **facts))

    def take_back(self, kind: str) -> None:
        """This call has turned out to be a part of every step."""
        if self.is_watching:
            self._calls.pop(f"{kind} {self._stack(skip_inside=self)[:1]}", None)

    def _describe(self, kind: str, thing: Any, **facts: Any) -> Observation:
        return Observation(kind, self._births.get(id(thing), []), type(thing).__name__, **facts)

    def _as_written(self, loader: Any) -> Any:
        """For one that a library rebuilt, as accelerate does, the script's own."""
        own = [each for each in self._loaders if id(each) not in self._rebuilt]
        alike = [each for each in own if id(each.dataset) in _data_of(loader)]
        alike.sort(key=lambda each: each.batch_sampler is not loader.batch_sampler)
        return alike[0] if id(loader) in self._rebuilt and alike else loader

    def report(
        self, models: list[Any], optimizers: list[Any], loaders: list[Any]
    ) -> list[Observation]:
        # A trainer may wrap or rebuild a loader, so they are matched by their data set.
        loaders = list(map(self._as_written, loaders))
        others = [
            each for each in self._loaders if all(each.dataset is not o.dataset for o in loaders)
        ]
        fused = [bool(optimizer.param_groups[0].get("fused")) for optimizer in optimizers]
        describe = self._describe
        return [
            *(describe("model", each, **_model_facts(each, optimizers)) for each in models),
            *(describe("optimizer", each, fused=flag) for each, flag in zip(optimizers, fused)),
            *(describe("loader", e, batch=e.batch_size, workers=e.num_workers) for e in loaders),
            *(describe("other_loader", each) for each in others),
            *self._calls.values(),
        ]
