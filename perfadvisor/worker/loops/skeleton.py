"""Reduces the loops around a step to a small program that only counts, and runs that.

The program keeps the loops, their counters, and the conditions that decide whether a step is taken
or a loop is left. It goes on from the step that the script is in, so it counts the steps that are
left. Accumulation, step limits and phases then need no rules of their own.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
import itertools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

from perfadvisor.worker.loops import activities, exits
from perfadvisor.worker.loops.expressions import FUNCTIONS, Translator
from perfadvisor.worker.loops.iterables import Iterables
from perfadvisor.worker.loops.scopes import (
    Scope,
    Unknown,
    arguments_by_name,
    assigned_in,
    is_variable,
)
from perfadvisor.worker.loops.source import (
    DEFINITIONS,
    Loop,
    blocks_of,
    called_name,
    calls_in,
    walk,
)
from perfadvisor.worker.process import is_user_file

#: A longer run is not counted to its end. This many passes take about a second.
MOST_PASSES = 5_000_000
_LOOPS = (ast.For, ast.While)
_ACTIVITIES = {"validations": activities.validates, "saves": activities.saves}
_NOT_TRAINING = re.compile(rf"{activities.VALIDATION.pattern}|\b(False|None)\b")


class _Exit(Exception):
    """The script has called `sys.exit`."""


@dataclass
class Count:
    #: With the one that the script is in.
    steps: int
    #: The counts of steps after which it validates, and saves. None if that is unknown.
    validations: list[int] | None
    saves: list[int] | None


@dataclass
class Skeleton:
    code: str
    values: dict[str, Any]
    constants: dict[str, str]
    #: False if a condition that cannot be followed may skip a step or leave a loop.
    is_exact: bool

    def run(self, passes: int, stride: int = 1, steps_at_the_end: bool = False) -> Count:
        """`passes` are those of the innermost loop so far. A library may step every `stride`."""

        def strided(start: int | None, length: int) -> Iterable[int]:
            start = min(stride, length) - 1 if start is None else start
            has_rest = (length - 1 - start) % stride
            if has_rest and not steps_at_the_end:
                raise Unknown
            return itertools.chain(
                range(max(0, start), length, stride), [length - 1] * bool(has_rest)
            )

        names = {**FUNCTIONS, **self.values, "Exit": _Exit, "Unknown": Unknown, "strided": strided}
        names |= {"steps": 0, "passes": passes, "fuel": MOST_PASSES, "resuming": True}
        names |= {prefix + name: set() for name in _ACTIVITIES for prefix in ("", "maybe_")}
        try:
            with contextlib.suppress(_Exit):
                exec(self.code, names)
        except Exception:
            raise Unknown from None
        found = [sorted(names[n]) if names[f"maybe_{n}"] <= names[n] else None for n in _ACTIVITIES]
        return Count(names["steps"], *found)


@dataclass
class _Level:
    """One frame of the stack."""

    scope: Scope
    #: The statements that run again and again.
    region: list[ast.stmt]
    #: The call that it is in, and what that gives to the parameters of the next level.
    call: ast.Call
    bound: list[tuple[Hashable, ast.expr]]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f" {line}" for line in lines] or [" pass"]


def _running_call(scope: Scope, callee: FrameType | None) -> ast.Call:
    statement = scope.path[-1]
    is_compound = any(blocks_of(statement))
    if is_compound or any(isinstance(node, ast.comprehension) for node in walk(statement)):
        raise Unknown
    if not (calls := calls_in(statement)):
        raise Unknown
    name = callee.f_code.co_name if callee else "step"
    return next((each for each in calls if called_name(each) == name), calls[0])


def _frames_that_decide(frames: Sequence[FrameType]) -> Iterator[tuple[FrameType, Scope]]:
    """A library's wrappers are left out. If one skips steps, the counts at two steps disagree."""
    for frame in frames:
        scope, code = Scope.of(frame), frame.f_code
        has_loop = any(isinstance(each, _LOOPS) for each in scope.path)
        if has_loop or (is_user_file(code.co_filename) and code.co_name != "<lambda>"):
            if not scope.path or code.co_flags & inspect.CO_GENERATOR:
                raise Unknown
            yield frame, scope


class _Builder:
    def __init__(self, frames: Sequence[FrameType], outermost: Loop, batches: int | None) -> None:
        self._translator = Translator()
        self._iterables = Iterables(self._translator, batches)
        self._levels: list[_Level] = []
        self._is_exact = True
        found = list(_frames_that_decide(frames))
        for number, (frame, scope) in enumerate(found):
            callee = found[number + 1][0] if number + 1 < len(found) else None
            level = _Level(scope, scope.body, _running_call(scope, callee), [])
            if number:
                self._bind(self._levels[-1], frame, scope)
            else:
                level.region = [outermost]
            self._note_changes(level)
            self._levels.append(level)
        loops = [n for level in self._levels for n in level.scope.path if isinstance(n, _LOOPS)]
        self._innermost = loops[-1]

    def _bind(self, caller: _Level, frame: FrameType, scope: Scope) -> None:
        code = frame.f_code
        if called_name(caller.call) != code.co_name:
            return
        parameters = code.co_varnames[: code.co_argcount]
        for name, given in arguments_by_name(caller.call, parameters).items():
            if self._translator.changes(given, caller.scope):
                caller.bound.append((key := scope.key(ast.Name(name, ast.Load())), given))
                self._translator.changing.add(key)

    def _note_changes(self, level: _Level) -> None:
        """What a function sets up before its loop is taken to be the same in every call."""
        scope, translator = level.scope, self._translator
        here = level.region.index(next(each for each in scope.path if each in level.region))
        for statement in level.region[:here]:
            if translator.changes(statement, scope) or any(
                isinstance(node, ast.AugAssign) for node in walk(statement)
            ):
                translator.changing.update(map(scope.key, assigned_in([statement])))
        translator.changing.update(map(scope.key, assigned_in(level.region[here:])))

    def build(self) -> Skeleton:
        translator, sizes = self._translator, None
        # Each pass may find that another variable is needed, or that one cannot be followed.
        while sizes != (sizes := (len(translator.names), len(translator.unknown))):
            self._is_exact = True
            bodies = [self._block(each.region, n) for n, each in enumerate(self._levels)]
        for level in self._levels:
            nodes = (node for statement in level.region for node in walk(statement))
            around = (h for each in level.scope.path for h in getattr(each, "handlers", ()))
            if any(map(exits.raises_to_stop, nodes)) or any(
                map(exits.catches_the_end_of_data, around)
            ):
                self._is_exact = False
        shared = ", ".join(["steps", "fuel", "resuming", *translator.names.values()])
        lines = []
        for number, body in enumerate(bodies):
            lines += [f"def level_{number}():", *_indented([f"global {shared}", *body])]
        code = "\n".join([*lines, "level_0()"])
        return Skeleton(code, translator.values, translator.constants, self._is_exact)

    def _block(self, statements: Sequence[ast.stmt], level: int) -> list[str]:
        path = self._levels[level].scope.path
        here = next((n for n, each in enumerate(statements) if each in path), 0)
        parts = [self._statement(each, level) for each in statements]
        before, rest = (list(itertools.chain(*each)) for each in (parts[:here], parts[here:]))
        return ["if not resuming:", *_indented(before), *rest] if before else rest

    def _statement(self, node: ast.stmt, level: int) -> list[str]:
        scope = self._levels[level].scope
        if isinstance(node, DEFINITIONS):
            return []
        if isinstance(node, ast.If):
            return self._if(node, level)
        if isinstance(node, _LOOPS) and node in scope.path:
            header = (
                self._for(node, level) if isinstance(node, ast.For) else self._while(node, level)
            )
            body = ["fuel -= 1", "if fuel < 0: raise Unknown", *self._block(node.body, level)]
            otherwise = self._block(node.orelse, level)
            return [
                *header,
                *_indented(body),
                *(["else:", *_indented(otherwise)] * bool(otherwise)),
            ]
        if isinstance(node, ast.With):
            self._lose([each.optional_vars for each in node.items if each.optional_vars], scope)
            return self._block(node.body, level)
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                for each in handler.body:
                    self._unforeseen(each, level, not exits.catches_the_end_of_data(handler))
            return self._block([*node.body, *node.orelse, *node.finalbody], level)
        if any(blocks_of(node)):
            self._unforeseen(node, level)
            return self._activities(node, level)
        return self._simple(node, level)

    def _simple(self, node: ast.stmt, level: int) -> list[str]:
        lines = (
            self._step(level) if self._takes_a_step(node, level) else self._activities(node, level)
        )
        lines += self._assignment(node, self._levels[level].scope)
        if isinstance(node, (ast.Break, ast.Continue, ast.Return)):
            lines.append(type(node).__name__.lower())
        return [*lines, "raise Exit"] if exits.is_exit(node) else lines

    def _takes_a_step(self, node: ast.stmt, level: int) -> bool:
        running = self._levels[level].call
        alike = [c for c in calls_in(node) if ast.unparse(c.func) == ast.unparse(running.func)]
        others = [ast.unparse(each) for each in alike if ast.unparse(each) != ast.unparse(running)]
        # The same function with other arguments may validate, or may train on other data.
        if level + 1 < len(self._levels) and not all(map(_NOT_TRAINING.search, others)):
            raise Unknown
        scope, step = self._levels[level].scope, self._levels[-1].call
        if not alike and activities.calls_inside(node, scope, step):  # it trains in another way
            raise Unknown
        return len(alike) > len(others)

    def _step(self, level: int) -> list[str]:
        if level + 1 == len(self._levels):
            return ["steps += 1", "resuming = False"]
        scope, bound = self._levels[level].scope, self._levels[level].bound
        given = [line for key, value in bound for line in self._assign(key, value, scope)]
        return ["if not resuming:", *_indented(given), f"level_{level + 1}()"]

    def _activities(self, node: ast.stmt, level: int) -> list[str]:
        scope = self._levels[level].scope
        return [f"{name}.add(steps)" for name, does in _ACTIVITIES.items() if does(node, scope)]

    def _lose(self, nodes: Iterable[ast.AST], scope: Scope) -> None:
        self._translator.unknown.update(map(scope.key, assigned_in(list(nodes))))  # type: ignore[arg-type]

    def _assign(self, key: Hashable, value: ast.expr, scope: Scope) -> list[str]:
        translator = self._translator
        if key in translator.names and key not in translator.unknown:
            try:
                return [f"{translator.names[key]} = {translator.translate(value, scope)}"]
            except Unknown:
                translator.unknown.add(key)
        return []

    def _assignment(self, node: ast.stmt, scope: Scope) -> list[str]:
        value = getattr(node, "value", None)
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        if value is None or not all(map(is_variable, targets)):
            self._lose([node], scope)
            return []
        if isinstance(node, ast.AugAssign):
            value = ast.BinOp(node.target, node.op, value)
        return [line for each in targets for line in self._assign(scope.key(each), value, scope)]

    def _if(self, node: ast.If, level: int) -> list[str]:
        scope = self._levels[level].scope
        branches = [node.body, node.orelse]
        running = next((b for b in branches if any(each in scope.path for each in b)), None)
        if running is None and not self._matters(node, level):
            return []
        try:
            test = self._translator.test(node.test, scope)
        except Unknown:
            unsure = [each for branch in branches if branch is not running for each in branch]
            for each in unsure:
                self._unforeseen(each, level)
            self._is_exact &= running is None
            maybe = [f"maybe_{line}" for each in unsure for line in self._activities(each, level)]
            return maybe + self._block(running or [], level)
        if test in ("True", "False"):
            taken, dropped = branches if test == "True" else branches[::-1]
            if exits.has_a_way_out(dropped) and exits.may_be_changed_unseen(node.test, scope):
                self._is_exact = False
            return self._block(taken, level)
        if running is not None:
            test = f"{running is node.body} if resuming else {test}"
        body, otherwise = (_indented(self._block(each, level)) for each in branches)
        return [f"if {test}:", *body, "else:", *otherwise]

    def _matters(self, node: ast.stmt, level: int) -> bool:
        """Or its condition need not be read, which may run a property of the user's."""
        scope, jumps = self._levels[level].scope, (ast.Break, ast.Continue, ast.Return)
        return bool(
            any(isinstance(each, jumps) or exits.is_exit(each) for each in walk(node))  # type: ignore[arg-type]
            or any(scope.key(each) in self._translator.names for each in assigned_in([node]))
            or self._takes_a_step(node, level)
            or self._activities(node, level)
        )

    def _unforeseen(self, node: ast.stmt, level: int, after_an_error: bool = False) -> None:
        """For a statement that may or may not run, or a loop that is not around the step."""
        scope = self._levels[level].scope
        if self._takes_a_step(node, level):
            raise Unknown
        # Another loop's `i` does not disturb that of the training loop.
        targets = {
            id(n) for each in walk(node) if isinstance(each, ast.For) for n in walk(each.target)
        }
        inside = [each for each in scope.path if isinstance(each, ast.For) and node in walk(each)]
        counters = {scope.key(each) for loop in inside for each in assigned_in([loop.target])}  # type: ignore[list-item]
        for variable in assigned_in([node]):
            if id(variable) not in targets or scope.key(variable) in counters:
                self._translator.unknown.add(scope.key(variable))
        loops = [each for each in walk(node) if isinstance(each, _LOOPS)]
        own = {id(each) for loop in loops for each in walk(loop)}
        # An error that makes it skip a batch is not planned for.
        jumps = (ast.Break,) if after_an_error else (ast.Break, ast.Continue)
        is_past_the_steps = level and node.lineno > (self._last_line(level))
        for each in walk(node):
            leaves = isinstance(each, ast.Return) and not is_past_the_steps
            if leaves or exits.is_exit(each) or (isinstance(each, jumps) and id(each) not in own):
                self._is_exact = False

    def _last_line(self, level: int) -> int:
        return self._levels[level].scope.path[0].end_lineno or 0

    def _while(self, node: ast.While, level: int) -> list[str]:
        return [f"while resuming or {self._translator.test(node.test, self._levels[level].scope)}:"]

    def _for(self, node: ast.For, level: int) -> list[str]:
        scope, translator = self._levels[level].scope, self._translator
        items, name = self._iterables.items(node.iter, node.target, scope), f"_{node.lineno}"
        overwritten = set(map(scope.key, assigned_in(node.body)))
        counters = [each for each in items.counters if scope.key(each[0]) not in overwritten]
        counted = {scope.key(target) for target, _ in counters}
        translator.unknown.update(set(map(scope.key, assigned_in([node.target]))) - counted)  # type: ignore[list-item]

        lines = [f"length{name} = {items.length}"]
        lines += [f"values{name}_{n} = {values}" for n, (_, values) in enumerate(counters)]
        start = f"(passes - 1) % length{name}" if node is self._innermost else "0"
        if counters:
            translator.values[f"now_{level}{name}"] = scope.value(counters[0][0])
            start = f"values{name}_0.index(now_{level}{name})"
        places = f"range({start} if resuming else 0, length{name})"
        if node is self._innermost:
            places = f"strided({start} if resuming else None, length{name})"
        lines.append(f"for place{name} in {places}:")
        for number, (target, _) in enumerate(counters):
            if variable := translator.names.get(scope.key(target)):
                lines.append(f" {variable} = values{name}_{number}[place{name}]")
        return lines


def skeleton_of(frames: Sequence[FrameType], outermost: Loop, batches: int | None) -> Skeleton:
    """`frames` go from that of the `outermost` loop to the step. Raises `Unknown`.

    `batches` is the length of the training's loader, if it has just one.
    """
    return _Builder(frames, outermost, batches).build()
