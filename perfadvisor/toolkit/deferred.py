"""Puts a tensor's computation off, to see whether what follows has a cheaper way to its end.

A `Plan` says what is known of such a tensor. `Shadows` follows plans beside a real pass, to find
where they lead somewhere. There a `Deferred` then stands in for the tensor, and computes it as
written as soon as anything is asked of it that its plan does not know.
"""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfadvisor.worker import torch_compat

_OTHER_NAMES = {"truediv": "div", "true_divide": "div", "rmul": "mul", "radd": "add"}
#: These read no value.
_ABOUT = ("size", "dim", "shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "numel")
_OPERATORS = "add sub mul truediv floordiv matmul pow mod"
_OTHER_METHODS = "getitem setitem neg abs lt le gt ge eq ne len iter repr array reduce_ex deepcopy"
Ending = Callable[[], Any]


class Expression:
    """Subclasses are frozen dataclasses."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def after(self, name: str, args: Any, kwargs: Any) -> Expression | Ending | None:
        """Of a call whose `args` hold this plan: the next, a way to the result, or neither."""
        return None

    def is_first_of(self, args: Any) -> bool:
        return bool(args) and args[0] is self

    def cast(self, name: str, args: Any, kwargs: Any) -> torch.dtype | None:
        """The type that it has after the call, if that changes no more than its type."""
        if name in ("clone", "contiguous"):
            return self.dtype
        if name not in ("to", "type", "type_as", "float"):
            return None
        kind = self.dtype if name == "to" else torch.float32 if name == "float" else None
        for each in (*args[1:], *kwargs.values()):
            kind = each if isinstance(each, torch.dtype) else getattr(each, "dtype", kind)
            place = each if isinstance(each, (str, torch.device)) else getattr(each, "device", None)
            if place is not None and torch.device(place).type != self.device.type:
                return None
        return kind if kind is not None and kind.is_floating_point else None


def plain_name(name: str) -> tuple[str, bool]:
    """One for an operation's several spellings, and whether it is in place."""
    is_in_place = name in ("__iadd__", "__imul__", "__itruediv__")
    plain = name[3:-2] if is_in_place else name.strip("_")
    return _OTHER_NAMES.get(plain, plain), is_in_place or (name[-1:] == "_" and name[0] != "_")


def argument(args: Any, kwargs: Any, place: int, name: str, default: Any = None) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


def unpacked(name: str, args: Any) -> Any:
    """An einsum may be given its operands in a list."""
    is_packed = name == "einsum" and len(args) == 2 and isinstance(args[1], (tuple, list))
    return [args[0], *args[1]] if is_packed else args


def given_one_tensor(args: Any, kwargs: Any) -> bool:
    given = [each for each in (*args, *kwargs.values()) if each is not None]
    return bool(given) and isinstance(given[0], Tensor) and all(e is given[0] for e in given)


def result_type(tensor: Tensor) -> torch.dtype:
    """Of a matrix product."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def computed(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([computed(each) for each in value])
    return value.compute() if isinstance(value, Deferred) else value


class Deferred:
    def __init__(self, plan: Expression, as_written: Ending) -> None:
        self.plan, self._as_written = plan, as_written
        self._value: Any = None

    def compute(self) -> Any:
        if self._value is None:
            self._value = self._as_written()
        return self._value

    def apply_call(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        def run(mine: Deferred) -> Any:
            given = [computed(mine if each is self else each) for each in args]
            return function(*given, **{key: computed(each) for key, each in kwargs.items()})

        name, is_in_place = plain_name(name)
        if self._value is not None:
            return run(self)
        planned = [self.plan if each is self else computed(each) for each in args]
        found = self.plan.after(name, planned, kwargs)
        if not isinstance(found, Expression):
            return run(self) if found is None else found()
        if not is_in_place:
            return Deferred(found, lambda: run(self))
        before = Deferred(self.plan, self._as_written)
        self.plan, self._as_written = found, lambda: run(before)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = torch_compat.name_of(function)
        args, kwargs = unpacked(name, args), kwargs or {}
        for each in args:
            if isinstance(each, Deferred):
                return each.apply_call(name, function, args, kwargs)
        return function(*computed(args), **{key: computed(each) for key, each in kwargs.items()})

    def size(self, dim: int | None = None) -> Any:
        return torch.Size(self.plan.shape) if dim is None else self.plan.shape[dim]

    def dim(self) -> int:
        return len(self.plan.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "plan" or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("dtype", "device"):
            return getattr(self.plan, name)
        if name in ("shape", "ndim"):
            return self.size() if name == "shape" else self.dim()
        if not callable(getattr(Tensor, name)):
            return getattr(self.compute(), name)
        return lambda *args, **kwargs: _method(name)(self, *args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    def call(mine: Deferred, *args: Any, **kwargs: Any) -> Any:
        def as_written(value: Any, *rest: Any, **options: Any) -> Any:
            return getattr(value, name)(*rest, **options)

        return mine.apply_call(name, as_written, (mine, *args), kwargs)

    return call


for _name in (
    *(side + operator for side in ("", "r", "i") for operator in _OPERATORS.split()),
    *_OTHER_METHODS.split(),
):
    if hasattr(Tensor, f"__{_name}__"):
        setattr(Deferred, f"__{_name}__", _method(f"__{_name}__"))


@dataclass
class Trail:
    """What became of one plan, and of those that followed from it."""

    #: The module whose own code began it, and whether that was given a single tensor.
    module: nn.Module
    is_alone: bool
    began: str
    ended: str = ""
    last: Expression | None = None
    endings: int = 0
    has_other_uses: bool = False
    #: A tensor of it is returned to the script.
    is_returned: bool = False
    #: What was called on its result.
    then: set[str] = field(default_factory=set)


class Shadows(TorchFunctionMode):
    def __init__(
        self, begin: Callable[[str, Any, Any, Any], tuple[Expression, Tensor] | None]
    ) -> None:
        """`begin` gets each call's name, arguments and result."""
        super().__init__()
        self.trails: list[Trail] = []
        self.called: set[str] = set()
        self._begin, self._modules = begin, list[tuple[nn.Module, bool]]()
        # They hold their tensors, so that no id is used twice.
        self._plans: dict[int, tuple[Expression, Trail, Tensor]] = {}
        self._results: dict[int, tuple[Trail, Any]] = {}

    @contextlib.contextmanager
    def following(self) -> Any:
        modules = nn.modules.module
        with contextlib.ExitStack() as entered:
            entered.enter_context(modules.register_module_forward_pre_hook(self._enter))
            entered.enter_context(modules.register_module_forward_hook(self._leave))
            yield entered.enter_context(self)
        self._plans.clear()
        self._results.clear()

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._modules.append((module, given_one_tensor(args, {})))

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        del self._modules[-1:]
        for each in vars(module).values():
            if id(each) in self._plans:
                self._plans[id(each)][1].has_other_uses = True
        for each in () if self._modules else torch_compat.tree_leaves(output):
            if id(each) in self._plans:
                self._plans[id(each)][1].is_returned = True

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        owner = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
        name, _ = plain_name(getattr(owner, "__name__", ""))
        if name not in _ABOUT:
            self._follow(name, unpacked(name, args), kwargs, result)
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        self.called.add(name)
        given = [id(each) for each in torch_compat.tree_leaves((args, kwargs))]
        for key in filter(self._results.__contains__, given):
            self._results[key][0].then.add(name)
        first = next((each for each in args if id(each) in self._plans), None)
        for key in (key for key in given if key in self._plans and key != id(first)):
            self._plans[key][1].has_other_uses = True
        if first is not None:
            plan, trail, _ = self._plans[id(first)]
            found = plan.after(name, [plan if each is first else each for each in args], kwargs)
            trail.has_other_uses |= found is None
            if isinstance(found, Expression):
                self._plans[id(result)] = found, trail, result
            elif found is not None:
                trail.endings, trail.last = trail.endings + 1, plan
                trail.ended = torch_compat.current_user_line()
                self._results[id(result)] = trail, result
            if found is not None:
                return
        if self._modules and (begun := self._begin(name, args, kwargs, result)):
            self.trails.append(Trail(*self._modules[-1], torch_compat.current_user_line()))
            self._plans[id(begun[1])] = begun[0], self.trails[-1], begun[1]


class _Forward(functools.partial):  # type: ignore[type-arg]
    """A copy of its module, or a saved one, gets the forward pass as it was written."""

    def __reduce__(self) -> Any:
        usual = self.args[-1]
        if isinstance(usual, types.MethodType):  # which would be looked up on the instance
            return functools.partial, (usual.__func__, usual.__self__)
        return functools.partial, (usual,)


def replace_forward(module: nn.Module, run: functools.partial[Any]) -> Callable[[], object]:
    """`run` is given the old one first. Returns what puts that back.

    On the instance, so that a checkpoint's keys stay as they are.
    """
    before = vars(module).get("forward")
    module.forward = _Forward(run.func, *run.args, module.forward)
    return lambda: vars(module).update(forward=before) if before else vars(module).pop("forward")
