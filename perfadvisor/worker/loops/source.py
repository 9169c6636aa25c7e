"""Finds the statements, and the loops around them, that the frames of a stack are running."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple, Union

import torch

from perfadvisor.worker.process import OUR_FOLDERS, is_user_file

Loop = Union[ast.For, ast.While]
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_PLUMBING = (*OUR_FOLDERS, f"{Path(torch.__file__).parent}/")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Position(NamedTuple):
    """Where a frame was. Unlike the frame, it keeps no variable alive."""

    code: CodeType
    line: int


@functools.cache
def _may_hold_a_loop(filename: str) -> bool:
    is_standard = filename.startswith(_STANDARD_LIBRARY) and "-packages/" not in filename
    is_plumbing = filename.startswith(_PLUMBING) or str(Path(filename).resolve()).startswith(
        _PLUMBING
    )
    return not (is_standard or is_plumbing)


def stack_frames() -> list[FrameType]:
    """All that are running, from the inside out, but for our own innermost ones.

    One of those will hold the list. Were it in the list too, that cycle would keep every variable
    of the script alive until the next garbage collection.
    """
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frames or not str(frame.f_globals.get("__name__")).startswith("perfadvisor.worker."):
            frames.append(frame)
        frame = frame.f_back
    return frames


def training_frames() -> list[FrameType]:
    """From the user's outermost frame inwards, without torch's, Python's and ours."""
    frames = stack_frames()[::-1]
    first = next((n for n, f in enumerate(frames) if is_user_file(f.f_code.co_filename)), 0)
    return [frame for frame in frames[first:] if _may_hold_a_loop(frame.f_code.co_filename)]


def positions_of(frames: Sequence[FrameType]) -> list[Position]:
    return [Position(frame.f_code, frame.f_lineno) for frame in frames]


@functools.cache
def parse(filename: str) -> ast.Module:
    """Empty if there is no source."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse("".join(linecache.getlines(filename)))
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def blocks_of(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for name in ("body", "orelse", "finalbody"):
        yield getattr(node, name, [])
    for part in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        yield part.body


def walk(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but not into the functions and classes that are only defined here."""
    if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from walk(child)


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [each for each in walk(node) if isinstance(each, ast.Call)]


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _holds(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def locate(position: Position) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """The body of its function or module, and the nested statements that lead to its line."""
    body: list[ast.stmt] = parse(position.code.co_filename).body
    path: list[ast.stmt] = []
    inner = body
    while found := next((each for each in inner if _holds(each, position.line)), None):
        inner = [statement for block in blocks_of(found) for statement in block]
        if isinstance(found, DEFINITIONS) and position.code.co_name != "<module>":
            body, path = found.body, []
        else:
            path.append(found)
    return body, path


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(parse(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            if first == code.co_firstlineno:
                return node
    return None


class EnclosingLoop(NamedTuple):
    #: The place of its frame in the stack, and the positions up to and including that frame.
    depth: int
    positions: Sequence[Position]
    node: Loop

    def encloses(self, other: Sequence[Position]) -> bool:
        """Whether that stack came the same way to this loop, and is inside it."""
        return (
            len(other) > self.depth
            and list(other[: self.depth]) == list(self.positions[: self.depth])
            and other[self.depth].code is self.positions[self.depth].code
            and _holds(self.node, other[self.depth].line)
        )


def enclosing_loops(positions: Sequence[Position]) -> list[EnclosingLoop]:
    """From the outside in."""
    return [
        EnclosingLoop(depth, positions[: depth + 1], node)
        for depth, position in enumerate(positions)
        for node in locate(position)[1][:-1]
        if isinstance(node, (ast.For, ast.While))
    ]


def own_loop(step: Sequence[Position], made: Sequence[Position]) -> EnclosingLoop | None:
    """The outermost loop of one training. A loop that also makes its model repeats trainings."""
    return next((loop for loop in enclosing_loops(step) if not loop.encloses(made)), None)
