"""Reduces the loops around a step to a skeleton, a small program that only counts, and runs it.

The skeleton keeps the loops, their counters, and the conditions that decide whether a step is taken
or a loop is left. It resumes from the step that the script is in, so it counts the steps that
remain. Gradient accumulation, step limits and training phases then need no special cases.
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

#: Counting gives up after this many loop iterations, which take about a second.
MAX_PASSES = 5_000_000
_LOOPS = (ast.For, ast.While)
_ACTIVITIES = {"validations": activities.validates, "saves": activities.saves}
_NOT_TRAINING = re.compile(rf"{activities.VALIDATION.pattern}|\b(False|None)\b")


class _Exit(Exception):
    """The script has called `sys.exit`."""


@dataclass
class Count:
    #: The steps that remain, including the one that the script is in.
    steps: int
    #: The step counts after which the script validates, or None if they are unknown.
    validations: list[int] | None
    #: The step counts after which the script saves, or None if they are unknown.
    saves: list[int] | None


@dataclass
class Skeleton:
    code: str
    values: dict[str, Any]
    constants: dict[str, str]
    #: False if a condition that cannot be followed may skip a step or leave a loop.
    is_exact: bool

    def run(self, passes: int, stride: int = 1, steps_at_the_end: bool = False) -> Count:
        """Run the skeleton, and return what it counted. Raises `Unknown`.

        `passes` is the number of iterations of the innermost loop so far. A library may step the
        optimizer only once in `stride` iterations and, with `steps_at_the_end`, also on the last.
        """

        def strided(start: int | None, length: int) -> Iterable[int]:
            start = min(stride, length) - 1 if start is None else start
            remainder = (length - 1 - start) % stride
            if remainder and not steps_at_the_end:
                raise Unknown
            last = [length - 1] if remainder else []
            return itertools.chain(range(max(0, start), length, stride), last)

        names = {**FUNCTIONS, **self.values, "Exit": _Exit, "Unknown": Unknown, "strided": strided}
        names |= {"steps": 0, "passes": passes, "fuel": MAX_PASSES, "resuming": True}
        names |= {prefix + name: set() for name in _ACTIVITIES for prefix in ("", "maybe_")}
        try:
            with contextlib.suppress(_Exit):
                exec(self.code, names)
        except Exception:
            raise Unknown from None
        events = [
            sorted(names[n]) if names[f"maybe_{n}"] <= names[n] else None for n in _ACTIVITIES
        ]
        return Count(names["steps"], *events)


@dataclass
class _Level:
    """One frame of the stack, which becomes one function of the skeleton."""

    scope: Scope
    #: The statements that run repeatedly.
    region: list[ast.stmt]
    #: The call that the frame is executing.
    call: ast.Call
    #: The parameters of the next level that this call passes changing values to, with those values.
    bound: list[tuple[Hashable, ast.expr]]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f" {line}" for line in lines] or [" pass"]


def _running_call(scope: Scope, callee: FrameType | None) -> ast.Call:
    """Return the call that the scope is executing. Raises `Unknown`."""
    statement = scope.path[-1]
    is_compound = any(blocks_of(statement))
    if is_compound or any(isinstance(node, ast.comprehension) for node in walk(statement)):
        raise Unknown
    if not (calls := calls_in(statement)):
        raise Unknown
    name = callee.f_code.co_name if callee else "step"
    return next((call for call in calls if called_name(call) == name), calls[0])


def _deciding_frames(frames: Sequence[FrameType]) -> Iterator[tuple[FrameType, Scope]]:
    """Yield the frames that control the steps: the user's own, and any that is inside a loop.

    A library's wrappers are left out. If one of them skips steps, the counts made at two different
    steps disagree, and the result is discarded.
    """
    for frame in frames:
        scope, code = Scope.of(frame), frame.f_code
        has_loop = any(isinstance(statement, _LOOPS) for statement in scope.path)
        if has_loop or (is_user_file(code.co_filename) and code.co_name != "<lambda>"):
            if not scope.path or code.co_flags & inspect.CO_GENERATOR:
                raise Unknown
            yield frame, scope


class _Builder:
    """Generates the source code of a skeleton."""

    def __init__(self, frames: Sequence[FrameType], outermost: Loop, batches: int | None) -> None:
        self._translator = Translator()
        self._iterables = Iterables(self._translator, batches)
        self._levels: list[_Level] = []
        self._is_exact = True
        deciding = list(_deciding_frames(frames))
        for number, (frame, scope) in enumerate(deciding):
            callee = deciding[number + 1][0] if number + 1 < len(deciding) else None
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
        """Mark as changing the parameters to which the caller passes a changing value."""
        code = frame.f_code
        if called_name(caller.call) != code.co_name:
            return
        parameters = code.co_varnames[: code.co_argcount]
        for name, argument in arguments_by_name(caller.call, parameters).items():
            if self._translator.changes(argument, caller.scope):
                caller.bound.append((key := scope.key(ast.Name(name, ast.Load())), argument))
                self._translator.changing.add(key)

    def _note_changes(self, level: _Level) -> None:
        """Record the variables that this level changes.

        Whatever a function sets up before its loop is assumed to be the same in every call, unless
        it depends on a changing variable or is incremented.
        """
        scope, translator = level.scope, self._translator
        position = level.region.index(next(outer for outer in scope.path if outer in level.region))
        for statement in level.region[:position]:
            if translator.changes(statement, scope) or any(
                isinstance(node, ast.AugAssign) for node in walk(statement)
            ):
                translator.changing.update(map(scope.key, assigned_in([statement])))
        translator.changing.update(map(scope.key, assigned_in(level.region[position:])))

    def build(self) -> Skeleton:
        translator, sizes = self._translator, None
        # Translating may show that another variable is needed, or that one cannot be followed. So
        # repeat until neither happens.
        while sizes != (sizes := (len(translator.names), len(translator.unknown))):
            self._is_exact = True
            bodies = [self._block(level.region, n) for n, level in enumerate(self._levels)]
        for level in self._levels:
            nodes = (node for statement in level.region for node in walk(statement))
            handlers = (h for outer in level.scope.path for h in getattr(outer, "handlers", ()))
            if any(map(exits.raises_to_stop, nodes)) or any(
                map(exits.catches_the_end_of_data, handlers)
            ):
                self._is_exact = False
        shared = ", ".join(["steps", "fuel", "resuming", *translator.names.values()])
        lines = []
        for number, body in enumerate(bodies):
            lines += [f"def level_{number}():", *_indented([f"global {shared}", *body])]
        code = "\n".join([*lines, "level_0()"])
        return Skeleton(code, translator.values, translator.constants, self._is_exact)

    def _block(self, statements: Sequence[ast.stmt], level: int) -> list[str]:
        """Translate statements. Those before the running one are skipped while resuming."""
        path = self._levels[level].scope.path
        position = next((n for n, statement in enumerate(statements) if statement in path), 0)
        parts = [self._statement(statement, level) for statement in statements]
        before, rest = (
            list(itertools.chain(*group)) for group in (parts[:position], parts[position:])
        )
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
            else_clause = ["else:", *_indented(otherwise)] if otherwise else []
            return [*header, *_indented(body), *else_clause]
        if isinstance(node, ast.With):
            self._mark_unknown(
                [item.optional_vars for item in node.items if item.optional_vars], scope
            )
            return self._block(node.body, level)
        if isinstance(node, ast.Try):
            for handler in node.handlers:
                for statement in handler.body:
                    self._skip_uncertain(
                        statement, level, not exits.catches_the_end_of_data(handler)
                    )
            return self._block([*node.body, *node.orelse, *node.finalbody], level)
        if any(blocks_of(node)):
            self._skip_uncertain(node, level)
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
        """Return whether the statement makes the call that leads to the step. Raises `Unknown`."""
        running = self._levels[level].call
        same_function = [
            c for c in calls_in(node) if ast.unparse(c.func) == ast.unparse(running.func)
        ]
        other_arguments = [
            ast.unparse(call) for call in same_function if ast.unparse(call) != ast.unparse(running)
        ]
        # The same function with other arguments may validate, or may train on other data.
        if level + 1 < len(self._levels) and not all(map(_NOT_TRAINING.search, other_arguments)):
            raise Unknown
        scope, step = self._levels[level].scope, self._levels[-1].call
        # The statement also reaches the step through a different function.
        if not same_function and activities.calls_inside(node, scope, step):
            raise Unknown
        return len(same_function) > len(other_arguments)

    def _step(self, level: int) -> list[str]:
        if level + 1 == len(self._levels):
            return ["steps += 1", "resuming = False"]
        scope, bound = self._levels[level].scope, self._levels[level].bound
        assignments = [line for key, value in bound for line in self._assign(key, value, scope)]
        return ["if not resuming:", *_indented(assignments), f"level_{level + 1}()"]

    def _activities(self, node: ast.stmt, level: int) -> list[str]:
        scope = self._levels[level].scope
        return [
            f"{name}.add(steps)" for name, detects in _ACTIVITIES.items() if detects(node, scope)
        ]

    def _mark_unknown(self, nodes: Iterable[ast.AST], scope: Scope) -> None:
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
            self._mark_unknown([node], scope)
            return []
        if isinstance(node, ast.AugAssign):
            value = ast.BinOp(node.target, node.op, value)
        return [
            line for target in targets for line in self._assign(scope.key(target), value, scope)
        ]

    def _if(self, node: ast.If, level: int) -> list[str]:
        scope = self._levels[level].scope
        branches = [node.body, node.orelse]
        running = next(
            (b for b in branches if any(statement in scope.path for statement in b)), None
        )
        if running is None and not self._matters(node, level):
            return []
        try:
            test = self._translator.test(node.test, scope)
        except Unknown:
            uncertain = [
                statement for branch in branches if branch is not running for statement in branch
            ]
            for statement in uncertain:
                self._skip_uncertain(statement, level)
            self._is_exact &= running is None
            maybe = [
                f"maybe_{line}"
                for statement in uncertain
                for line in self._activities(statement, level)
            ]
            return maybe + self._block(running or [], level)
        if test in ("True", "False"):
            taken, dropped = branches if test == "True" else branches[::-1]
            if exits.has_a_way_out(dropped) and exits.may_be_changed_unseen(node.test, scope):
                self._is_exact = False
            return self._block(taken, level)
        if running is not None:
            test = f"{running is node.body} if resuming else {test}"
        body, otherwise = (_indented(self._block(branch, level)) for branch in branches)
        return [f"if {test}:", *body, "else:", *otherwise]

    def _matters(self, node: ast.stmt, level: int) -> bool:
        """Return whether the statement can affect the count.

        If it cannot, its condition is not evaluated, since that could run a user's property.
        """
        scope, jumps = self._levels[level].scope, (ast.Break, ast.Continue, ast.Return)
        return bool(
            any(isinstance(child, jumps) or exits.is_exit(child) for child in walk(node))  # type: ignore[arg-type]
            or any(
                scope.key(variable) in self._translator.names for variable in assigned_in([node])
            )
            or self._takes_a_step(node, level)
            or self._activities(node, level)
        )

    def _skip_uncertain(self, node: ast.stmt, level: int, after_an_error: bool = False) -> None:
        """Account for a statement that may or may not run, or a loop that is not around the step.

        The variables that it assigns become unknown. If it can jump out, the count is not exact.
        """
        scope = self._levels[level].scope
        if self._takes_a_step(node, level):
            raise Unknown
        # Another loop may reuse a name such as `i` without disturbing the training loop's counter.
        loop_targets = {
            id(n) for child in walk(node) if isinstance(child, ast.For) for n in walk(child.target)
        }
        outer_loops = [
            outer for outer in scope.path if isinstance(outer, ast.For) and node in walk(outer)
        ]
        counters = {scope.key(n) for loop in outer_loops for n in assigned_in([loop.target])}  # type: ignore[list-item]
        for variable in assigned_in([node]):
            if id(variable) not in loop_targets or scope.key(variable) in counters:
                self._translator.unknown.add(scope.key(variable))
        loops = [child for child in walk(node) if isinstance(child, _LOOPS)]
        in_inner_loops = {id(child) for loop in loops for child in walk(loop)}
        # Skipping a batch after an error is exceptional, so the count stays exact.
        jumps = (ast.Break,) if after_an_error else (ast.Break, ast.Continue)
        is_past_the_steps = level and node.lineno > (self._last_line(level))
        for child in walk(node):
            leaves = isinstance(child, ast.Return) and not is_past_the_steps
            if (
                leaves
                or exits.is_exit(child)
                or (isinstance(child, jumps) and id(child) not in in_inner_loops)
            ):
                self._is_exact = False

    def _last_line(self, level: int) -> int:
        return self._levels[level].scope.path[0].end_lineno or 0

    def _while(self, node: ast.While, level: int) -> list[str]:
        return [f"while resuming or {self._translator.test(node.test, self._levels[level].scope)}:"]

    def _for(self, node: ast.For, level: int) -> list[str]:
        scope, translator = self._levels[level].scope, self._translator
        items, name = self._iterables.items(node.iter, node.target, scope), f"_{node.lineno}"
        overwritten = set(map(scope.key, assigned_in(node.body)))
        counters = [
            counter for counter in items.counters if scope.key(counter[0]) not in overwritten
        ]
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
    """Build the skeleton of a training. Raises `Unknown`.

    `frames` run from the frame of the `outermost` loop to the step. `batches` is the length of the
    training's loader, if there is exactly one.
    """
    return _Builder(frames, outermost, batches).build()
