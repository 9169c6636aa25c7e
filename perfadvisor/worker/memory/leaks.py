"""Finds what keeps each step's tensors alive: a container that grows, or an autograd graph."""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from perfadvisor.worker import torch_compat
from perfadvisor.worker.memory import growing_names
from perfadvisor.worker.memory.sources import running_line
from perfadvisor.worker.profiling.lines import describe, is_followed
from perfadvisor.worker.profiling.messages import Frame
from perfadvisor.worker.recognition.datasets import is_array

_MAX_PARTS = 16
#: The graph of a running sum is looked for among this many tensors.
_MAX_GRAPHS = 64


def _newest(container: Any) -> Any:
    return next(reversed(container.values() if type(container) is dict else container))


def _arrays_in(item: Any, depth: int = 2) -> Iterator[Any]:
    if issubclass(type(item), Tensor) or (type(item).__name__ == "ndarray" and is_array(item)):
        yield item
    elif depth and issubclass(type(item), (tuple, list, dict)) and len(item) <= _MAX_PARTS:
        for part in dict.values(item) if isinstance(item, dict) else item:
            yield from _arrays_in(part, depth - 1)


def _bytes_of(array: Any) -> int:
    if isinstance(array, Tensor):
        values = torch_compat.stored_values(array)
        return values.numel() * values.element_size()
    return int(array.nbytes)


def _graph(ends: list[Any]) -> set[Any]:
    nodes, waiting = set(ends), list(ends)
    while waiting:
        for earlier, _ in waiting.pop().next_functions:
            if earlier is not None and earlier not in nodes:
                nodes.add(earlier)
                waiting.append(earlier)
    return nodes


def _tensors_with_graphs(objects: list[Any]) -> list[Tensor]:
    return [each for each in objects if issubclass(type(each), Tensor) and each.grad_fn]


class Census:
    """The lengths of all containers that end in a tensor or an array, and the live graphs' ends."""

    def __init__(self) -> None:
        objects = gc.get_objects()
        self.lengths: dict[int, tuple[Any, int]] = {}
        for each in objects:
            kind = type(each)
            if kind in (list, dict) or (kind is collections.deque and each.maxlen is None):
                with contextlib.suppress(RuntimeError, StopIteration):  # another thread changed it
                    if (
                        each
                        and each is not objects
                        and any(True for _ in _arrays_in(_newest(each)))
                    ):
                        self.lengths[id(each)] = each, len(each)
        with_graphs = _tensors_with_graphs(objects)[-_MAX_GRAPHS:]
        # The nodes are only marked. To keep them would keep their graphs' tensors alive.
        for tensor in with_graphs:
            tensor.grad_fn.metadata["perfadvisor"] = True  # type: ignore[union-attr,index]

    def release_unused(self) -> None:
        """Let go of the containers that the script has dropped, or their tensors would count."""
        for key in list(self.lengths):
            if sys.getrefcount(self.lengths[key][0]) <= 2:  # the entry, and this call
                del self.lengths[key]

    def suspects(self, steps: int) -> list[Suspect]:
        """Return what has grown in the `steps` since this census, the likeliest leak first."""
        found: list[Suspect] = []
        for container, length in self.lengths.values():
            if len(container) > length and (arrays := list(_arrays_in(_newest(container)))):
                has_graphs = any(getattr(array, "grad_fn", None) for array in arrays)
                rate = sum(map(_bytes_of, arrays)) * (len(container) - length) / steps
                # A dict of results with no graphs is a cache, which ends with its keys.
                if has_graphs or type(container) is not dict:
                    found.append(GrowingContainer(has_graphs, rate, container))
        for tensor in _tensors_with_graphs(gc.get_objects())[-_MAX_GRAPHS:]:
            end: Any = tensor.grad_fn
            if "perfadvisor" not in end.metadata and _reaches_a_marked_node(end):
                found.append(GrowingGraph(True, 0.0, tensor))
                break
        return sorted(found, key=lambda suspect: (not suspect.has_graphs, -suspect.bytes_per_step))


def _reaches_a_marked_node(end: Any) -> bool:
    nodes = _graph([end])
    return any("perfadvisor" in node.metadata for node in nodes if not hasattr(node, "variable"))


@dataclass
class Suspect:
    has_graphs: bool
    #: The bytes that it visibly adds in a step. A graph may hold far more.
    bytes_per_step: float
    holder: Any
    #: The line that makes it grow, once `finding_the_line` has seen that.
    frame: Frame | None = None

    def finding_the_line(self) -> contextlib.AbstractContextManager[Any]:
        raise NotImplementedError

    def size(self) -> int:
        raise NotImplementedError

    def is_bounded(self) -> bool:
        """Whether the script's source limits its length, perhaps to more than has been reached."""
        return False

    def is_reset_in_a_loop(self) -> bool:
        """Whether the script's source starts it afresh in an outer loop, as for each epoch."""
        return bool(self.frame and growing_names.is_reset(self.frame.file, self.frame.line))


class GrowingContainer(Suspect):
    def size(self) -> int:
        return len(self.holder)

    @contextlib.contextmanager
    def finding_the_line(self) -> Iterator[None]:
        length, earlier_tracer = len(self.holder), sys.gettrace()
        running: list[Any] = []

        def trace(frame: FrameType, event: str, _: Any) -> Any:
            if running and not self.frame and len(self.holder) > length:
                self.frame = describe(*running)
            if self.frame or not is_followed(frame.f_code.co_filename):
                return None
            source = frame.f_back if event == "return" and frame.f_back else frame
            if is_followed(source.f_code.co_filename):
                running[:] = source.f_code, source.f_lineno
            return trace

        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe()
        while frame:
            frames += [frame] if is_followed(frame.f_code.co_filename) else []
            frame = frame.f_back
        for frame in frames:
            frame.f_trace = trace
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(earlier_tracer)

    def is_bounded(self) -> bool:
        return bool(self.frame and growing_names.is_bounded(self.frame.file, self.frame.line))


class _Extending(TorchFunctionMode):
    """Notes the line that computes a new tensor from the end of a graph."""

    def __init__(self, suspect: Suspect) -> None:
        super().__init__()
        self._suspect = suspect

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, suspect = function(*args, **kwargs or {}), self._suspect
        if not suspect.frame and isinstance(result, Tensor) and result.grad_fn:
            # `total = total + loss` has replaced the tensor that was found.
            sums = (leaf for leaf in args if isinstance(leaf, Tensor) and leaf.numel() == 1)
            is_used = any(leaf is suspect.holder for leaf in torch_compat.tree_leaves(args))
            if is_used or any(s.grad_fn and _reaches_a_marked_node(s.grad_fn) for s in sums):
                suspect.frame = running_line()
        return result


class GrowingGraph(Suspect):
    """A tensor such as a running sum of losses, whose graph takes in that of every step."""

    def finding_the_line(self) -> contextlib.AbstractContextManager[Any]:
        return _Extending(self)

    def size(self) -> int:
        """Return the size of the live graphs, if they still reach back to the census."""
        self.holder = None
        ends = [tensor.grad_fn for tensor in _tensors_with_graphs(gc.get_objects())]
        nodes = [node for node in _graph(ends) if not hasattr(node, "variable")]
        return len(nodes) if any("perfadvisor" in node.metadata for node in nodes) else 0
