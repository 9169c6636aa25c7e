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
    """The place that a frame was executing. Unlike the frame, it keeps no variables alive."""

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
    """Return the running frames, innermost first, without perfadvisor's own innermost ones.

    One of those will hold the list. If that frame were in the list too, the cycle would keep all of
    the script's variables alive until the next garbage collection.
    """
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frames or not str(frame.f_globals.get("__name__")).startswith("perfadvisor.worker."):
            frames.append(frame)
        frame = frame.f_back
    return frames


def training_frames() -> list[FrameType]:
    """Return the frames from the user's outermost one inwards.

    The frames of torch, of the standard library and of perfadvisor are left out.
    """
    frames = stack_frames()[::-1]
    first = next((n for n, f in enumerate(frames) if is_user_file(f.f_code.co_filename)), 0)
    return [frame for frame in frames[first:] if _may_hold_a_loop(frame.f_code.co_filename)]


def positions_of(frames: Sequence[FrameType]) -> list[Position]:
    return [Position(frame.f_code, frame.f_lineno) for frame in frames]


@functools.cache
def parse(filename: str) -> ast.Module:
    """Parse a file. The result is empty if its source is missing or invalid."""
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
    """Walk the tree like `ast.walk`, but skip nested functions, classes and lambdas."""
    if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from walk(child)


def calls_in(node: ast.AST) -> list[ast.Call]:
    return [child for child in walk(node) if isinstance(child, ast.Call)]


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _spans_line(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def locate(position: Position) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """Return the function's or module's body, and the nested statements that lead to the line."""
    body: list[ast.stmt] = parse(position.code.co_filename).body
    path: list[ast.stmt] = []
    inner = body
    while enclosing := next((node for node in inner if _spans_line(node, position.line)), None):
        inner = [statement for block in blocks_of(enclosing) for statement in block]
        if isinstance(enclosing, DEFINITIONS) and position.code.co_name != "<module>":
            body, path = enclosing.body, []
        else:
            path.append(enclosing)
    return body, path


def definition_of(code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(parse(code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            if first == code.co_firstlineno:
                return node
    return None


class EnclosingLoop(NamedTuple):
    #: The index of the loop's frame in the stack.
    depth: int
    #: The positions of the stack, up to and including that frame.
    positions: Sequence[Position]
    node: Loop

    def encloses(self, other: Sequence[Position]) -> bool:
        """Return whether the stack `other` reached this loop the same way, and is inside it."""
        return (
            len(other) > self.depth
            and list(other[: self.depth]) == list(self.positions[: self.depth])
            and other[self.depth].code is self.positions[self.depth].code
            and _spans_line(self.node, other[self.depth].line)
        )


def enclosing_loops(positions: Sequence[Position]) -> list[EnclosingLoop]:
    """Return the loops around the positions of a stack, outermost first."""
    return [
        EnclosingLoop(depth, positions[: depth + 1], node)
        for depth, position in enumerate(positions)
        for node in locate(position)[1][:-1]
        if isinstance(node, (ast.For, ast.While))
    ]


def outermost_training_loop(
    step: Sequence[Position], made_at: Sequence[Position]
) -> EnclosingLoop | None:
    """Return the outermost loop of one training, given where it steps and made its model.

    A loop that also creates the model repeats whole trainings, so it does not count.
    """
    return next((loop for loop in enclosing_loops(step) if not loop.encloses(made_at)), None)
