"""Records which line of Python runs when.

Time in the files of torch or of Python itself is charged to the line that called them.
"""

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

#: A visit takes 16 bytes. Without a limit, a validation among the traced steps could fill memory.
MAX_VISITS = 2_000_000
_SKIPPED_FOLDERS = (
    *(f"{Path(package.__file__ or '').parent}/" for package in (torch, pluggy)),
    *process.OUR_FOLDERS,
)
_FETCHING_FILE = IndexFetcher.fetch.__code__.co_filename
#: While lines are traced: the previous trace function, and whether garbage collection was on.
_saved_state: list[tuple[Any, bool]] = []


def stop_following() -> None:
    while _saved_state:
        previous_trace, was_gc_enabled = _saved_state.pop()
        sys.settrace(previous_trace)
        if was_gc_enabled:
            gc.enable()


os.register_at_fork(after_in_child=stop_following)  # a loader worker may never exit


@functools.cache
def is_followed(file: str) -> bool:
    if "torchinductor" in file or "/inductor/" in file or file.startswith(_SKIPPED_FOLDERS):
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
    """Return the frame and its callers, outermost first."""
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


class LineTracer:
    def __init__(self, names: Mapping[int, str], is_loading: Callable[[], bool]) -> None:
        """`names` maps the id of each module to its name."""
        self.nodes = [Node(-1)]
        #: Flat pairs of a time and the index of the node that runs from then on.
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
        if len(self.visits) < 2 * MAX_VISITS:
            self.visits.extend((time.perf_counter(), node))
            self.nodes[node].events += 1
        else:
            stop_following()

    def _on_call(self, frame: FrameType, event: str = "call", _: Any = None) -> Any:
        """Return a trace function for the frame, or None if it needs none."""
        code, caller = frame.f_code, self._current
        parent, has_lines = caller, is_followed(code.co_filename)
        # A data transform is labelled by its class, since the lines of all transforms look alike.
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
        inner = (
            constant
            for constant in self._on_call.__code__.co_consts
            if isinstance(constant, CodeType)
        )
        functions = (self._on_call, self._go_to, self._region, describe, is_followed.__wrapped__)
        hide_from_compile([*inner, *(function.__code__ for function in functions)])
        frames = frames_of(sys._getframe()) if with_callers else []
        # Drop the outer frames of a notebook kernel or a launcher, which say nothing useful.
        while frames and not process.is_user_file(frames[0].f_code.co_filename):
            del frames[0]
        frames = [frame for frame in frames if is_followed(frame.f_code.co_filename)]
        previous_traces = {id(frame): frame.f_trace for frame in frames}
        self._current = 0
        for frame in frames:
            frame.f_trace = self._on_call(frame, "running")
        del frames  # or this would keep their tensors alive
        _saved_state.append((sys.gettrace(), gc.isenabled()))
        gc.disable()  # a collection would be blamed on whichever line triggered it
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            stop_following()
            self._go_to(0)
            for frame in frames_of(sys._getframe()):
                frame.f_trace, frame.f_trace_lines = (
                    previous_traces.get(id(frame), frame.f_trace),
                    True,
                )
