"""What the probe saw, with the user's own lines: for the summary, and for the edits."""

from __future__ import annotations

import inspect
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from perfadvisor.protocol import Observation, Option, Site
from perfadvisor.worker.loops.feeds import Feed
from perfadvisor.worker.loops.source import Position, positions_of, stack_frames, training_frames
from perfadvisor.worker.probe.models import has_weights, unwrap
from perfadvisor.worker.probe.options import Options
from perfadvisor.worker.process import is_user_file
from perfadvisor.worker.recognition.holders import Holders, Names
from perfadvisor.worker.recognition.models import is_updated_by
from perfadvisor.worker.tensors import optimized

_GO_BETWEENS = ("torch.", "perfadvisor.")
_MOST_FRAMES = 8
_MOST_CALLS = 20


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(itertools.islice(value.items(), _MOST_CALLS))
    return list(enumerate(value[:_MOST_CALLS])) if isinstance(value, (tuple, list)) else []


def _is_inside(frame: FrameType, thing: Any) -> bool:
    return "self" in frame.f_code.co_varnames and frame.f_locals.get("self") is thing


def _is_called_directly(skip_inside: Any = None) -> bool:
    frames = (f for f in stack_frames() if skip_inside is None or not _is_inside(f, skip_inside))
    outside = (f for f in frames if not f.f_globals.get("__name__", "").startswith(_GO_BETWEENS))
    return any(is_user_file(frame.f_code.co_filename) for frame in itertools.islice(outside, 1))


def _keywords_of(kind: type) -> list[str] | None:
    parameters = inspect.signature(kind).parameters.values()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
    return None if takes_any else [each.name for each in parameters]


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
        "network": _wrapped_network(model, trained),
        "inner": next(filter(str.isidentifier, holders), ""),
    }


def _wrapped_network(model: torch.nn.Module, trained: list[Any]) -> str:
    """The class of the network in a task's or an adapter's wrapper, which may hold a copy too."""
    size = sum(weight.numel() for weight in model.parameters())
    for child in model.children():
        weights = {id(weight): weight.numel() for weight in child.parameters()}
        is_most = 2 * sum(weights.values()) >= size and all(id(w) in weights for w in trained)
        if trained and is_most and not type(child).__module__.startswith("torch."):
            return type(child).__name__
    return ""


def _batch_size(loader: Any) -> int | None:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if type(size) is int else None


def _data_of(loader: Any) -> list[int]:
    """A trainer may put a wrapper around the data set too."""
    return [id(loader.dataset), id(getattr(loader.dataset, "__dict__", {}).get("dataset"))]


@dataclass
class _Birth:
    sites: list[Site]
    is_direct: bool
    #: Of a module: for each site, the names in its frame; and the whole stack.
    names: list[Names]
    positions: list[Position]


class Observations:
    """Does nothing unless `watching`, since reading the stack is slow."""

    def __init__(self, watching: bool, copied_under: str, reads_options: bool) -> None:
        self.is_watching = watching
        self._copied_under = copied_under
        self._births: dict[int, _Birth] = {}
        self._modules: MutableMapping[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._holders = Holders()
        self._loaders: list[Any] = []
        self._calls: dict[str, Observation] = {}
        self._options = Options() if reads_options else None
        #: Other modules that ran without gradients: in this step, the last one, and in both.
        self._ran: list[MutableMapping[int, torch.nn.Module]]
        self._ran = [weakref.WeakValueDictionary() for _ in range(3)]
        #: The frames that have called a model since the last backward pass.
        self._callers: list[FrameType] = []

    def options(self, of_frameworks: list[Option]) -> list[Option]:
        return self._options.report(of_frameworks) if self._options else []

    def ran_without_gradients(self, module: torch.nn.Module) -> None:
        if self.is_watching and has_weights(module):
            self._ran[0][id(module)] = module

    def step_ended(self, steps: int) -> None:
        if not self.is_watching:
            return
        self._holders.read()
        now, before, both = self._ran
        both.update({key: module for key, module in now.items() if key in before})
        self._ran = [weakref.WeakValueDictionary(), now, both]
        if steps == 1:  # they may have been a demo's, and the real ones will come again
            self._calls = {k: call for k, call in self._calls.items() if call.kind != "forward"}
            self._callers = []

    def forget_calls(self) -> None:
        self._calls.clear()

    def bookmark(self) -> Callable[[], None]:
        """Returns what forgets the calls that are noted from now on."""
        kept = dict(self._calls)

        def go_back() -> None:
            self._calls, self._callers = kept, []

        return go_back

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
        own = (frame for frame in stack_frames() if is_user_file(frame.f_code.co_filename))
        self._callers = [*self._callers[-_MOST_CALLS:], *itertools.islice(own, 1)]

    def types_held(self) -> dict[str, str]:
        """At a backward pass: see `CheckReport.types`."""
        frames, self._callers = self._callers, []
        variables = [pair for frame in frames for pair in frame.f_locals.items()]
        return dict(each for name, value in variables for each in _types_in(name, value, depth=3))

    def site(self, filename: str, line: int) -> Site:
        return Site(os.path.realpath(filename).removeprefix(self._copied_under), line)

    def _site(self, frame: FrameType) -> Site:
        site = self.site(frame.f_code.co_filename, frame.f_lineno)
        if hasattr(frame.f_code, "co_positions"):
            positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
            _, site.end_line, _, site.end_column = next(positions)
        return site

    def _own_frames(self, skip_inside: Any = None) -> list[FrameType]:
        """The user's, innermost first, without the object's own constructors."""
        frames = [frame for frame in stack_frames() if is_user_file(frame.f_code.co_filename)]
        constructors = (f for f in frames if f.f_code.co_name in ("__init__", "__post_init__"))
        own = {frame for frame in constructors if _is_inside(frame, skip_inside)}
        return [frame for frame in frames if frame not in own][:_MOST_FRAMES]

    def _stack(self, skip_inside: Any = None) -> list[Site]:
        return list(map(self._site, self._own_frames(skip_inside)))

    def born(self, thing: Any) -> None:
        if not self.is_watching:
            return
        frames = self._own_frames(skip_inside=thing)
        birth = self._births[id(thing)] = _Birth(list(map(self._site, frames)), True, [], [])
        if isinstance(thing, torch.nn.Module):
            self._modules[id(thing)] = thing
            birth.names = self._holders.watch(frames, running=stack_frames())
            birth.positions = positions_of(training_frames())
            return
        birth.is_direct = _is_called_directly(skip_inside=thing)
        if isinstance(thing, DataLoader):
            self._loaders[:] = [*self._loaders[1 - _MOST_CALLS :], thing]

    def made_at(self, models: list[torch.nn.Module]) -> list[Position]:
        """Where the first of them was made."""
        return next((self._births[id(m)].positions for m in models if id(m) in self._births), [])

    def configured(self, thing: Any) -> Observation:
        """Inside a call that gives a framework its options."""
        is_direct = _is_called_directly(skip_inside=thing)
        return Observation("options", self._stack(thing), type(thing).__name__, is_direct=is_direct)

    def feed(self, feed: Feed) -> Observation:
        code = feed.codes[0]
        sites = [self.site(code.co_filename, code.co_firstlineno)]
        return Observation("feed", sites * is_user_file(code.co_filename), feed.name)

    def called(self, kind: str, **facts: Any) -> None:
        if not self.is_watching or len(self._calls) >= _MOST_CALLS:
            return
        stack = self._stack(skip_inside=self)
        self._calls.setdefault(f"{kind} {stack[:1]}", Observation(kind, stack, **facts))

    def take_back(self, kind: str) -> None:
        """This call has turned out to be a part of every step."""
        if self.is_watching:
            self._calls.pop(f"{kind} {self._stack(skip_inside=self)[:1]}", None)

    def _describe(self, kind: str, thing: Any, **facts: Any) -> Observation:
        birth = self._births.get(id(thing), _Birth([], False, [], []))
        named = [replace(s, holders=names.of(thing)) for s, names in zip(birth.sites, birth.names)]
        seen = Observation(kind, named or birth.sites, type(thing).__name__, **facts)
        if birth.sites and not isinstance(thing, torch.nn.Module):
            seen.is_direct, seen.accepts = birth.is_direct, _keywords_of(type(thing))
        return seen

    def _is_rebuilt(self, loader: Any) -> bool:
        return id(loader) in self._births and not self._births[id(loader)].is_direct

    def _as_written(self, loader: Any) -> Any:
        """For one that a library rebuilt, the script's own."""
        own = [each for each in reversed(self._loaders) if not self._is_rebuilt(each)]
        alike = [each for each in own if id(each.dataset) in _data_of(loader)]
        alike.sort(key=lambda each: each.batch_sampler is not loader.batch_sampler)
        return alike[0] if self._is_rebuilt(loader) and alike else loader

    def _owner(self, trained: list[Any], optimizers: list[Any], named: list[Any]) -> Any:
        """The smallest module that holds all trained ones, if the steps call only its parts."""

        def holds_them(module: torch.nn.Module) -> bool:
            return set(map(id, trained)) <= set(map(id, module.modules())) - {id(module)}

        updated = {id(weight) for optimizer in optimizers for weight in optimized(optimizer)}
        is_whole = len(trained) == 1 and updated <= set(map(id, trained[0].parameters()))
        candidates = named or ([] if is_whole else list(self._modules.values()))
        owners = filter(holds_them, map(unwrap, candidates)) if trained else ()
        return min(owners, key=lambda each: len(list(each.modules())), default=None)

    def _models(
        self, models: list[Any], optimizers: list[Any], named: list[Any]
    ) -> list[Observation]:
        trained = [each for each in models if is_updated_by(each, optimizers)] or [
            each for each in models if any(weight.requires_grad for weight in each.parameters())
        ]
        trained_ids = set(map(id, trained))
        found = [
            self._describe(
                "model" if id(each) in trained_ids else "frozen",
                each,
                **_model_facts(each, optimizers),
            )
            for each in models
        ]
        parts = {id(part) for each in models for part in each.modules()}
        if self._births and (owner := self._owner(trained, optimizers, named)) is not None:
            names = [name for name, part in owner.named_modules() if id(part) in trained_ids]
            found.append(
                self._describe("owner", owner, parts=names, **_model_facts(owner, optimizers))
            )
            parts.add(id(owner))
        others = (unwrap(each) for each in self._ran[2].values())
        return found + [self._describe("teacher", each) for each in others if id(each) not in parts]

    def report(
        self, models: list[Any], optimizers: list[Any], loaders: list[Any], named: list[Any]
    ) -> list[Observation]:
        """`named` are the models that the frameworks name as theirs."""
        # A trainer may wrap or rebuild a loader, so they are matched by their data set.
        loaders = list(map(self._as_written, loaders))
        others = [
            each for each in self._loaders if all(each.dataset is not o.dataset for o in loaders)
        ]
        fused = [bool(optimizer.param_groups[0].get("fused")) for optimizer in optimizers]
        describe = self._describe
        return [
            *self._models(models, optimizers, named),
            *(describe("optimizer", each, fused=flag) for each, flag in zip(optimizers, fused)),
            *(describe("loader", e, batch=_batch_size(e), workers=e.num_workers) for e in loaders),
            *(describe("other_loader", each) for each in reversed(others)),
            *self._calls.values(),
        ]
