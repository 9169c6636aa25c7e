"""Notes which line of Python runs when. torch's and Python's own files count as their caller."""

from __future__ import annotations

import array
import contextlib
import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import pluggy
import torch
from torch.utils import checkpoint

from perfadvisor.worker import process
from perfadvisor.worker.profiling.messages import FETCHING, Frame, Node
from perfadvisor.worker.torch_compat import MODULE_CALL, IndexFetcher, hide_from_compile

#: Of 16 bytes each. A validation inside the followed steps would otherwise have no end.
MOST_VISITS = 2_000_000
_PASSED_OVER = (
    *(f"{Path(package.__file__ or '').parent}/" for package in (torch, pluggy)),
    *process.OUR_FOLDERS,
)
_FETCHING_FILE = IndexFetcher.fetch.__code__.co_filename
#: While lines are followed: the trace function of before, and whether garbage was collected.
_before: list[tuple[Any, bool]] = []


def stop_following() -> None:
    while _before:
        debugger, collects = _before.pop()
        sys.settrace(debugger)
        if collects:
            gc.enable()


os.register_at_fork(after_in_child=stop_following)  # a loader's worker may live for good


@functools.cache
def is_followed(file: str) -> bool:
    if "torchinductor" in file or "/inductor/" in file or file.startswith(_PASSED_OVER):
        return False
    if process.is_user_file(file):
        return True
    if file.startswith("<") or str(Path(file).resolve()).startswith(process.OUR_FOLDERS):
        return False
    return "-packages/" in file + str(Path(file).resolve())


def describe(code: CodeType, line: int) -> Frame:
    file = code.co_filename
    return Frame(file, line, code.co_name, process.is_user_file(file))


def frames_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


class LineTracer:
    def __init__(self, names: Mapping[int, str], is_loading: Callable[[], bool]) -> None:
        """`names` are those of the modules, by their ids."""
        self.nodes = [Node(-1)]
        #: A time, the node that runs from then on, and so on.
        self.visits = array.array("d")
        self._names, self._is_loading = names, is_loading
        self._current = 0
        self._lines: dict[tuple[int, int], tuple[CodeType, dict[int, int]]] = {}
        self._regions: dict[tuple[int, str, str], int] = {}

    def _region(self, parent: int, name: str = "", kind: str = "") -> int:
        if (parent, name, kind) not in self._regions:
            self._regions[parent, name, kind] = len(self.nodes)
            self.nodes.append(Node(parent, None, name, kind))
        return self._regions[parent, name, kind]

    def _go_to(self, node: int) -> None:
        self._current = node
        if len(self.visits) < 2 * MOST_VISITS:
            self.visits.extend((time.perf_counter(), node))
            self.nodes[node].events += 1
        else:
            stop_following()

    def _on_call(self, frame: FrameType, event: str = "call", _: Any = None) -> Any:
        """Returns the frame's own trace function, if it has any use for one."""
        code, caller = frame.f_code, self._current
        parent, has_lines = caller, is_followed(code.co_filename)
        # A transform is known by its class, since the lines of all are alike.
        if code is MODULE_CALL or (has_lines and code.co_name == "__call__" and self._is_loading()):
            owner = frame.f_locals.get("self")
            name, kind = self._names.get(id(owner)), type(owner).__name__
            parent = self._region(caller, f"{name} ({kind})" if name else kind, kind)
        elif code.co_name == "checkpoint" and code.co_filename == checkpoint.__file__:
            parent = self._region(caller)
        elif code.co_name == "fetch" and code.co_filename == _FETCHING_FILE:
            parent = self._region(caller, kind=FETCHING)
        elif not has_lines:
            self.nodes[caller].events += 1
            return None
        known = self._lines.setdefault((parent, id(code)), (code, {}))[1]

        def on_event(frame: FrameType, event: str, _: Any) -> Any:
            if event == "return":
                self._go_to(caller)
            elif event == "line":
                if (node := known.get(frame.f_lineno)) is None:
                    node = known[frame.f_lineno] = len(self.nodes)
                    self.nodes.append(Node(parent, describe(code, frame.f_lineno or 0)))
                self.nodes[node].runs += 1
                self._go_to(node)
            return frame.f_trace

        frame.f_trace_lines = has_lines
        if has_lines and event == "running":
            on_event(frame, "line", None)
        else:
            self._go_to(parent)
        return on_event

    @contextlib.contextmanager
    def following(self, with_callers: bool = True) -> Iterator[None]:
        inner = (each for each in self._on_call.__code__.co_consts if isinstance(each, CodeType))
        own = (self._on_call, self._go_to, self._region, describe, is_followed.__wrapped__)
        hide_from_compile([*inner, *(function.__code__ for function in own)])
        frames = frames_of(sys._getframe()) if with_callers else []
        # Those of a notebook's kernel or a launcher say nothing.
        while frames and not process.is_user_file(frames[0].f_code.co_filename):
            del frames[0]
        frames = [frame for frame in frames if is_followed(frame.f_code.co_filename)]
        earlier = {id(frame): frame.f_trace for frame in frames}
        self._current = 0
        for frame in frames:
            frame.f_trace = self._on_call(frame, "running")
        del frames  # or their tensors would outlive them
        _before.append((sys.gettrace(), gc.isenabled()))
        gc.disable()  # a collection would be blamed on whichever line set it off
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            stop_following()
            self._go_to(0)
            for frame in frames_of(sys._getframe()):
                frame.f_trace, frame.f_trace_lines = earlier.get(id(frame), frame.f_trace), True
