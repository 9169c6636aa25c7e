"""Defers a tensor's computation, in case the operations that follow have a cheaper equivalent.

An `Expression`, called a plan below, describes a tensor that has not been computed. `Shadows`
follows plans alongside a real forward pass, to find where they end in a cheaper equivalent. In
those places a `Deferred` then stands in for the tensor. It computes the tensor as written as soon
as an operation is applied that its plan does not know.
"""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from perfadvisor.worker import torch_compat

_SYNONYMS = {"truediv": "div", "true_divide": "div", "rmul": "mul", "radd": "add"}
#: These attributes and methods read no tensor values.
_METADATA = ("size", "dim", "shape", "dtype", "device", "ndim", "is_cuda", "requires_grad", "numel")
_OPERATORS = "add sub mul truediv floordiv matmul pow mod"
_OTHER_METHODS = "getitem setitem neg abs lt le gt ge eq ne len iter repr array reduce_ex deepcopy"
#: A function that computes the final result in the cheaper way.
Ending = Callable[[], Any]


class Expression:
    """Describes a tensor that has not been computed. Subclasses are frozen dataclasses."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def after(self, name: str, args: Any, kwargs: Any) -> Expression | Ending | None:
        """Return the outcome of a call whose `args` include this plan.

        That is the next plan, a function that computes the result, or None for an unknown call.
        """
        return None

    def summary(self) -> Any:
        """Return what a `Trail` should remember of this plan. It must hold no tensor."""
        return None

    def is_first_of(self, args: Any) -> bool:
        return bool(args) and args[0] is self

    def cast(self, name: str, args: Any, kwargs: Any) -> torch.dtype | None:
        """Return the dtype after the call, or None if the call changes more than the dtype."""
        if name in ("clone", "contiguous"):
            return self.dtype
        if name not in ("to", "type", "type_as", "float"):
            return None
        kind = self.dtype if name == "to" else torch.float32 if name == "float" else None
        for value in (*args[1:], *kwargs.values()):
            kind = value if isinstance(value, torch.dtype) else getattr(value, "dtype", kind)
            place = (
                value if isinstance(value, (str, torch.device)) else getattr(value, "device", None)
            )
            if place is not None and torch.device(place).type != self.device.type:
                return None
        return kind if kind is not None and kind.is_floating_point else None


def plain_name(name: str) -> tuple[str, bool]:
    """Return the canonical name of an operation, and whether this spelling works in place."""
    is_in_place = name in ("__iadd__", "__imul__", "__itruediv__")
    plain = name[3:-2] if is_in_place else name.strip("_")
    return _SYNONYMS.get(plain, plain), is_in_place or (name[-1:] == "_" and name[0] != "_")


def argument(args: Any, kwargs: Any, place: int, name: str, default: Any = None) -> Any:
    """Return a call's argument, whether it was passed by position or by keyword."""
    return args[place] if len(args) > place else kwargs.get(name, default)


def unpacked(name: str, args: Any) -> Any:
    """Return the arguments with an einsum's operands unpacked, if they came as a list."""
    is_packed = name == "einsum" and len(args) == 2 and isinstance(args[1], (tuple, list))
    return [args[0], *args[1]] if is_packed else args


def given_one_tensor(args: Any, kwargs: Any) -> bool:
    """Return whether all of a call's arguments, apart from None, are one and the same tensor."""
    given = [value for value in (*args, *kwargs.values()) if value is not None]
    return (
        bool(given) and isinstance(given[0], Tensor) and all(value is given[0] for value in given)
    )


def result_type(tensor: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with this tensor, taking autocast into account."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def computed(value: Any) -> Any:
    """Return the value with each `Deferred` computed, also inside lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)([computed(item) for item in value])
    return value.compute() if isinstance(value, Deferred) else value


class Deferred:
    """Stands in for a tensor, and computes it only when an operation needs its values."""

    def __init__(self, plan: Expression, as_written: Ending) -> None:
        self.plan, self._as_written = plan, as_written
        self._value: Any = None

    def compute(self) -> Any:
        if self._value is None:
            self._value = self._as_written()
        return self._value

    def apply_call(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        def run(deferred: Deferred) -> Any:
            given = [computed(deferred if value is self else value) for value in args]
            return function(*given, **{key: computed(value) for key, value in kwargs.items()})

        name, is_in_place = plain_name(name)
        if self._value is not None:
            return run(self)
        planned = [self.plan if value is self else computed(value) for value in args]
        outcome = self.plan.after(name, planned, kwargs)
        if not isinstance(outcome, Expression):
            return run(self) if outcome is None else outcome()
        if not is_in_place:
            return Deferred(outcome, lambda: run(self))
        before = Deferred(self.plan, self._as_written)
        self.plan, self._as_written = outcome, lambda: run(before)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = torch_compat.function_name(function)
        args, kwargs = unpacked(name, args), kwargs or {}
        for value in args:
            if isinstance(value, Deferred):
                return value.apply_call(name, function, args, kwargs)
        return function(*computed(args), **{key: computed(value) for key, value in kwargs.items()})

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
    def call(deferred: Deferred, *args: Any, **kwargs: Any) -> Any:
        def as_written(value: Any, *rest: Any, **options: Any) -> Any:
            return getattr(value, name)(*rest, **options)

        return deferred.apply_call(name, as_written, (deferred, *args), kwargs)

    return call


for _name in (
    *(side + operator for side in ("", "r", "i") for operator in _OPERATORS.split()),
    *_OTHER_METHODS.split(),
):
    if hasattr(Tensor, f"__{_name}__"):
        setattr(Deferred, f"__{_name}__", _method(f"__{_name}__"))


@dataclass
class Trail:
    """Records what happened to one plan, and to the plans that were derived from it."""

    #: The module whose own code began the plan, and whether its input was a single tensor.
    module: nn.Module
    is_alone: bool
    #: The lines, as "file:line", at which the plan began and ended.
    began: str
    ended: str = ""
    #: The `summary` of the plan that led to the last ending.
    last: Any = None
    endings: int = 0
    has_other_uses: bool = False
    #: Whether one of its tensors is returned to the script.
    is_returned: bool = False
    #: The names of the operations that were applied to its result.
    then: set[str] = field(default_factory=set)


class Shadows(TorchFunctionMode):
    """Follows plans alongside a real forward pass, and records a `Trail` for each."""

    def __init__(
        self, begin: Callable[[str, Any, Any, Any], tuple[Expression, Tensor] | None]
    ) -> None:
        """`begin` gets each call's name, arguments and result. It may start a plan for a tensor."""
        super().__init__()
        self.trails: list[Trail] = []
        self.called: set[str] = set()
        self._begin, self._modules = begin, list[tuple[nn.Module, bool]]()
        # An entry is removed with its tensor, so that the pass needs no more memory than usual.
        self._plans: dict[int, tuple[Expression, Trail]] = {}
        self._results: dict[int, Trail] = {}
        self._finalizers: list[Any] = []

    @contextlib.contextmanager
    def following(self) -> Any:
        modules = nn.modules.module
        with contextlib.ExitStack() as entered:
            entered.enter_context(modules.register_module_forward_pre_hook(self._enter))
            entered.enter_context(modules.register_module_forward_hook(self._leave))
            yield entered.enter_context(self)
        for finalizer in self._finalizers:
            finalizer.detach()
        self._plans.clear()
        self._results.clear()

    def _note(self, table: dict[int, Any], tensor: Any, entry: Any) -> None:
        if isinstance(tensor, Tensor):
            table[id(tensor)] = entry
            self._finalizers.append(weakref.finalize(tensor, table.pop, id(tensor), None))

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._modules.append((module, given_one_tensor(args, {})))

    def _leave(self, module: nn.Module, _: Any, output: Any) -> None:
        del self._modules[-1:]
        for value in vars(module).values():
            if id(value) in self._plans:
                self._plans[id(value)][1].has_other_uses = True
        if self._modules:
            return
        for value in torch_compat.tree_leaves(output):
            if id(value) in self._plans:
                self._plans[id(value)][1].is_returned = True

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        owner = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
        name, _ = plain_name(getattr(owner, "__name__", ""))
        if name not in _METADATA:
            self._follow(name, unpacked(name, args), kwargs, result)
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        self.called.add(name)
        given = [id(value) for value in torch_compat.tree_leaves((args, kwargs))]
        for key in filter(self._results.__contains__, given):
            self._results[key].then.add(name)
        first = next((value for value in args if id(value) in self._plans), None)
        for key in (key for key in given if key in self._plans and key != id(first)):
            self._plans[key][1].has_other_uses = True
        if first is not None:
            plan, trail = self._plans[id(first)]
            outcome = plan.after(
                name, [plan if value is first else value for value in args], kwargs
            )
            trail.has_other_uses |= outcome is None
            if isinstance(outcome, Expression):
                self._note(self._plans, result, (outcome, trail))
            elif outcome is not None:
                trail.endings, trail.last = trail.endings + 1, plan.summary()
                trail.ended = torch_compat.current_user_line()
                self._note(self._results, result, trail)
            if outcome is not None:
                return
        if self._modules and (begun := self._begin(name, args, kwargs, result)):
            self.trails.append(Trail(*self._modules[-1], torch_compat.current_user_line()))
            self._note(self._plans, begun[1], (begun[0], self.trails[-1]))


class _Forward(functools.partial):  # type: ignore[type-arg]
    """A replaced forward method. Copying or pickling its module restores the original method."""

    def __reduce__(self) -> Any:
        usual = self.args[-1]
        if isinstance(usual, types.MethodType):  # pickle would look it up on the instance
            return functools.partial, (usual.__func__, usual.__self__)
        return functools.partial, (usual,)


@contextlib.contextmanager
def _with_own_forwards(model: nn.Module) -> Iterator[None]:
    """Remove the replaced methods for a while, from copies too. TorchScript needs the source."""
    with contextlib.ExitStack() as removed:
        for module in model.modules():
            forward = vars(module).get("forward")
            is_copied = getattr(forward, "func", None) is type(module).forward
            if isinstance(forward, _Forward) or is_copied:
                removed.callback(vars(module).update, forward=vars(module).pop("forward"))
        yield


def replace_forward(module: nn.Module, run: functools.partial[Any]) -> Callable[[], object]:
    """Replace a module's forward method with `run`, and return an undo function.

    `run` gets the old method after its bound arguments. The replacement is set on the instance, so
    that a checkpoint's keys stay as they are.
    """
    torch_compat.around_scripting(_with_own_forwards)
    before = vars(module).get("forward")
    module.forward = _Forward(run.func, *run.args, module.forward)
    return lambda: vars(module).update(forward=before) if before else vars(module).pop("forward")
