"""Records which of the user's lines create and call things, for the summary and the edits."""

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
from perfadvisor.worker.settings import batch_size_of
from perfadvisor.worker.tensors import optimized

_INTERMEDIARIES = ("torch.", "perfadvisor.")
_MAX_FRAMES = 8
_MAX_ITEMS = 20


def _items_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(itertools.islice(value.items(), _MAX_ITEMS))
    return list(enumerate(value[:_MAX_ITEMS])) if isinstance(value, (tuple, list)) else []


def _is_method_of(frame: FrameType, thing: Any) -> bool:
    return "self" in frame.f_code.co_varnames and frame.f_locals.get("self") is thing


def _is_called_directly(skip_inside: Any = None) -> bool:
    """Return whether the user's own code made the current call, and not a library on its behalf."""
    frames = (f for f in stack_frames() if skip_inside is None or not _is_method_of(f, skip_inside))
    outside = (f for f in frames if not f.f_globals.get("__name__", "").startswith(_INTERMEDIARIES))
    return any(is_user_file(frame.f_code.co_filename) for frame in itertools.islice(outside, 1))


def _keywords_of(kind: type) -> list[str] | None:
    """Return the names of a constructor's parameters, or None if it takes any keyword."""
    parameters = inspect.signature(kind).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return None if takes_any else [parameter.name for parameter in parameters]


def _types_in(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    """Yield the expression and the dtype of each tensor in `value`."""
    # isinstance asks an object for its class, which can trigger a lazy import.
    if issubclass(type(value), torch.Tensor):
        yield name, str(value.dtype)
    elif depth and issubclass(type(value), (dict, tuple, list)):
        for key, part in _items_of(value):
            if isinstance(key, (str, int)):
                yield from _types_in(f"{name}[{key!r}]", part, depth - 1)


def _is_fp32(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32


def _model_facts(model: torch.nn.Module, optimizers: list[Any]) -> dict[str, Any]:
    # Count neither frozen weights nor a running average of the trained ones.
    updated = {id(weight) for optimizer in optimizers for weight in optimized(optimizer)}
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    trained = [weight for weight in trained if id(weight) in updated] or trained
    weight_count = len(list(model.parameters()))
    holders = (
        n for n, child in model.named_children() if len(list(child.parameters())) == weight_count
    )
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
    """Return the class name of the network inside a task or adapter wrapper, or "".

    The wrapper may also hold a copy of the network, so half of the weights are enough.
    """
    size = sum(weight.numel() for weight in model.parameters())
    for child in model.children():
        weights = {id(weight): weight.numel() for weight in child.parameters()}
        is_most = 2 * sum(weights.values()) >= size and all(id(w) in weights for w in trained)
        if trained and is_most and not type(child).__module__.startswith("torch."):
            return type(child).__name__
    return ""


def _dataset_ids(loader: Any) -> list[int]:
    """Return the ids of the loader's data set and of the one inside, if a trainer wrapped it."""
    return [id(loader.dataset), id(getattr(loader.dataset, "__dict__", {}).get("dataset"))]


@dataclass
class _Origin:
    """Where an object was created."""

    sites: list[Site]
    is_direct: bool
    #: For a module, the expressions that refer to it in the frame of each site.
    names: list[Names]
    #: For a module, the whole stack.
    positions: list[Position]


class Observations:
    """Records nothing unless `is_observing` is set, since reading the stack is slow."""

    def __init__(self, is_active: bool, copied_under: str, reads_options: bool) -> None:
        self.is_observing = is_active
        self._copied_under = copied_under
        self._origins: dict[int, _Origin] = {}
        self._modules: MutableMapping[int, torch.nn.Module] = weakref.WeakValueDictionary()
        self._holders = Holders()
        self._loaders: list[Any] = []
        self._calls: dict[str, Observation] = {}
        self._options = Options() if reads_options else None
        #: Modules outside the training that ran without gradients: in this step, in the previous
        #: step, and in any two steps in a row.
        self._ran_without_grad: list[MutableMapping[int, torch.nn.Module]]
        self._ran_without_grad = [weakref.WeakValueDictionary() for _ in range(3)]
        #: The frames that have called a model since the last backward pass.
        self._callers: list[FrameType] = []

    def options(self, framework_options: list[Option]) -> list[Option]:
        return self._options.report(framework_options) if self._options else []

    def ran_without_gradients(self, module: torch.nn.Module) -> None:
        if self.is_observing and has_weights(module):
            self._ran_without_grad[0][id(module)] = module

    def step_ended(self, steps: int) -> None:
        if not self.is_observing:
            return
        self._holders.read()
        now, before, both = self._ran_without_grad
        both.update({key: module for key, module in now.items() if key in before})
        self._ran_without_grad = [weakref.WeakValueDictionary(), now, both]
        # These forward calls may have been a trial before training. The real ones will recur.
        if steps == 1:
            self._calls = {k: call for k, call in self._calls.items() if call.kind != "forward"}
            self._callers = []

    def forget_calls(self) -> None:
        self._calls.clear()

    def bookmark(self) -> Callable[[], None]:
        """Return a function that forgets the calls recorded from now on."""
        kept = dict(self._calls)

        def restore() -> None:
            self._calls, self._callers = kept, []

        return restore

    def saw_forward(self, args: Any, output: Any, device: torch.device) -> None:
        if not self.is_observing:
            return
        kinds = {torch.Tensor: "tensor", Mapping: "mapping", (tuple, list): "sequence"}
        gives = next((name for kind, name in kinds.items() if isinstance(output, kind)), "other")  # type: ignore[arg-type]
        parts = [(0, output)] if gives == "tensor" else _items_of(output)
        self.called(
            "forward",
            is_direct=_is_called_directly(),
            gives=gives,
            floats=[key for key, part in parts if _is_fp32(part) and isinstance(key, (str, int))],
            length=len(parts),
            tensor_arguments=[
                index
                for index, argument in enumerate(args)
                if isinstance(argument, torch.Tensor) and argument.device == device
            ],
        )
        user_frames = (frame for frame in stack_frames() if is_user_file(frame.f_code.co_filename))
        self._callers = [*self._callers[-_MAX_ITEMS:], *itertools.islice(user_frames, 1)]

    def types_held(self) -> dict[str, str]:
        """Return the dtypes of the tensors in the model's callers, for `CheckReport.types`."""
        frames, self._callers = self._callers, []
        variables = [pair for frame in frames for pair in frame.f_locals.items()]
        return dict(entry for name, value in variables for entry in _types_in(name, value, depth=3))

    def site(self, filename: str, line: int) -> Site:
        return Site(os.path.realpath(filename).removeprefix(self._copied_under), line)

    def _site(self, frame: FrameType) -> Site:
        site = self.site(frame.f_code.co_filename, frame.f_lineno)
        if hasattr(frame.f_code, "co_positions"):
            positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
            _, site.end_line, _, site.end_column = next(positions)
        return site

    def _user_frames(self, skip_inside: Any = None) -> list[FrameType]:
        """Return the user's frames, innermost first, without the constructors of `skip_inside`."""
        frames = [frame for frame in stack_frames() if is_user_file(frame.f_code.co_filename)]
        constructors = (f for f in frames if f.f_code.co_name in ("__init__", "__post_init__"))
        skipped = {frame for frame in constructors if _is_method_of(frame, skip_inside)}
        return [frame for frame in frames if frame not in skipped][:_MAX_FRAMES]

    def _stack(self, skip_inside: Any = None) -> list[Site]:
        return list(map(self._site, self._user_frames(skip_inside)))

    def note_creation(self, thing: Any) -> None:
        if not self.is_observing:
            return
        frames = self._user_frames(skip_inside=thing)
        origin = self._origins[id(thing)] = _Origin(list(map(self._site, frames)), True, [], [])
        if isinstance(thing, torch.nn.Module):
            self._modules[id(thing)] = thing
            origin.names = self._holders.follow(frames, running=stack_frames())
            origin.positions = positions_of(training_frames())
            return
        origin.is_direct = _is_called_directly(skip_inside=thing)
        if isinstance(thing, DataLoader):
            self._loaders[:] = [*self._loaders[1 - _MAX_ITEMS :], thing]

    def made_at(self, models: list[torch.nn.Module]) -> list[Position]:
        """Return the stack that created the first of these models whose creation was seen."""
        return next((self._origins[id(m)].positions for m in models if id(m) in self._origins), [])

    def configured(self, thing: Any) -> Observation:
        """Describe the running call, which passes a framework its options."""
        is_direct = _is_called_directly(skip_inside=thing)
        return Observation("options", self._stack(thing), type(thing).__name__, is_direct=is_direct)

    def feed(self, feed: Feed) -> Observation:
        code = feed.codes[0]
        site = self.site(code.co_filename, code.co_firstlineno)
        return Observation("feed", [site] if is_user_file(code.co_filename) else [], feed.name)

    def called(self, kind: str, **facts: Any) -> None:
        if not self.is_observing or len(self._calls) >= _MAX_ITEMS:
            return
        stack = self._stack(skip_inside=self)
        self._calls.setdefault(f"{kind} {stack[:1]}", Observation(kind, stack, **facts))

    def take_back(self, kind: str) -> None:
        """Forget the current call, which has turned out to be part of every step."""
        if self.is_observing:
            self._calls.pop(f"{kind} {self._stack(skip_inside=self)[:1]}", None)

    def _describe(self, kind: str, thing: Any, **facts: Any) -> Observation:
        origin = self._origins.get(id(thing), _Origin([], False, [], []))
        named = [
            replace(s, holders=names.of(thing)) for s, names in zip(origin.sites, origin.names)
        ]
        observation = Observation(kind, named or origin.sites, type(thing).__name__, **facts)
        if origin.sites and not isinstance(thing, torch.nn.Module):
            observation.is_direct, observation.accepts = origin.is_direct, _keywords_of(type(thing))
        return observation

    def _is_rebuilt(self, loader: Any) -> bool:
        return id(loader) in self._origins and not self._origins[id(loader)].is_direct

    def _as_written(self, loader: Any) -> Any:
        """Return the script's own loader if a library rebuilt this one from it, else `loader`."""
        written = [other for other in reversed(self._loaders) if not self._is_rebuilt(other)]
        same_data = [other for other in written if id(other.dataset) in _dataset_ids(loader)]
        same_data.sort(key=lambda other: other.batch_sampler is not loader.batch_sampler)
        return same_data[0] if self._is_rebuilt(loader) and same_data else loader

    def _owner(self, trained: list[Any], optimizers: list[Any], named: list[Any]) -> Any:
        """Return the smallest module holding all trained ones, if steps call only its parts."""

        def holds_trained(module: torch.nn.Module) -> bool:
            return set(map(id, trained)) <= set(map(id, module.modules())) - {id(module)}

        updated = {id(weight) for optimizer in optimizers for weight in optimized(optimizer)}
        is_whole = len(trained) == 1 and updated <= set(map(id, trained[0].parameters()))
        candidates = named or ([] if is_whole else list(self._modules.values()))
        owners = filter(holds_trained, map(unwrap, candidates)) if trained else ()
        return min(owners, key=lambda owner: len(list(owner.modules())), default=None)

    def _models(
        self, models: list[Any], optimizers: list[Any], named: list[Any]
    ) -> list[Observation]:
        trained = [model for model in models if is_updated_by(model, optimizers)] or [
            model for model in models if any(weight.requires_grad for weight in model.parameters())
        ]
        trained_ids = set(map(id, trained))
        observations = [
            self._describe(
                "model" if id(model) in trained_ids else "frozen",
                model,
                **_model_facts(model, optimizers),
            )
            for model in models
        ]
        parts = {id(part) for model in models for part in model.modules()}
        if self._origins and (owner := self._owner(trained, optimizers, named)) is not None:
            names = [name for name, part in owner.named_modules() if id(part) in trained_ids]
            observations.append(
                self._describe("owner", owner, parts=names, **_model_facts(owner, optimizers))
            )
            parts.add(id(owner))
        others = (unwrap(module) for module in self._ran_without_grad[2].values())
        return observations + [
            self._describe("teacher", module) for module in others if id(module) not in parts
        ]

    def report(
        self, models: list[Any], optimizers: list[Any], loaders: list[Any], named: list[Any]
    ) -> list[Observation]:
        """Return all observations. `named` holds the models that the frameworks report."""
        # A trainer may wrap or rebuild a loader, so they are matched by their data set.
        loaders = list(map(self._as_written, loaders))
        others = [
            other
            for other in self._loaders
            if all(other.dataset is not used.dataset for used in loaders)
        ]
        fused = [bool(optimizer.param_groups[0].get("fused")) for optimizer in optimizers]
        describe = self._describe
        return [
            *self._models(models, optimizers, named),
            *(
                describe("optimizer", optimizer, fused=flag)
                for optimizer, flag in zip(optimizers, fused)
            ),
            *(
                describe("loader", loader, batch=batch_size_of(loader), workers=loader.num_workers)
                for loader in loaders
            ),
            *(describe("other_loader", other) for other in reversed(others)),
            *self._calls.values(),
        ]
