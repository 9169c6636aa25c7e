"""Finds the places where a script seems to train again, after the training that is running."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType

from perfadvisor.worker.loops.activities import trains
from perfadvisor.worker.loops.expressions import Translator
from perfadvisor.worker.loops.iterables import Iterables
from perfadvisor.worker.loops.scopes import Scope, Unknown, assigned_in
from perfadvisor.worker.loops.source import EnclosingLoop, blocks_of, called_name, calls_in
from perfadvisor.worker.process import is_user_file


def _following(scope: Scope, path: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements that come after the running one, from the innermost block outwards."""
    blocks = [[scope.body], *(list(blocks_of(node)) for node in path)]
    for statement, candidates in reversed(list(zip(path, blocks))):
        block = next(candidate for candidate in candidates if statement in candidate)
        yield from block[block.index(statement) + 1 :]


def _may_run(statements: Sequence[ast.stmt], scope: Scope) -> Iterator[ast.stmt]:
    """Yield the statements, without the branches that a constant condition rules out."""
    translator = Translator()
    translator.changing.update(map(scope.key, assigned_in(statements)))
    for statement in statements:
        test = ""
        with contextlib.suppress(Unknown):
            test = translator.test(statement.test, scope) if isinstance(statement, ast.If) else ""
        if isinstance(statement, ast.If) and test in ("True", "False"):
            yield from _may_run(statement.body if test == "True" else statement.orelse, scope)
        else:
            yield statement


def _repeats(loop: ast.stmt, scope: Scope) -> bool:
    """Return whether a loop around a whole training may run it more than once."""
    if not isinstance(loop, ast.For):  # a `while` around a whole training only retries it
        return False
    translator = Translator()
    with contextlib.suppress(Unknown):
        length = Iterables(translator).items(loop.iter, None, scope).length
        return bool(translator.evaluate(length) > 1)
    return True


def later_trainings(
    frames: Sequence[FrameType], current_loop: EnclosingLoop | None
) -> Iterator[tuple[str, int]]:
    """Yield the file and line of each later training.

    `current_loop` is the outermost loop of the running training.
    """
    for depth, frame in enumerate(frames[: current_loop.depth + 1] if current_loop else frames):
        if not is_user_file(file := frame.f_code.co_filename):
            continue
        path = (scope := Scope.of(frame)).path
        running = calls_in(path[-1]) if path else []
        if current_loop and depth == current_loop.depth:
            path, running = path[: path.index(current_loop.node) + 1], []
        elif len(running) > 1 and depth + 1 < len(frames):
            name = frames[depth + 1].f_code.co_name
            running = [call for call in running if called_name(call) == name] or running[:1]

        def resembles_running_call(call: ast.Call, running: list[ast.Call] = running) -> bool:
            # `model.train()` only sets a mode, so the name `train` alone proves nothing.
            name_is_enough = called_name(call) != "train" or call.args or call.keywords
            return any(
                ast.unparse(call.func) == ast.unparse(other.func)
                or (name_is_enough and called_name(call) == called_name(other))
                for other in running[:1]
            )

        yield from ((file, outer.lineno) for outer in path[:-1] if _repeats(outer, scope))
        for statement in _may_run(list(_following(scope, path)), scope):
            if trains(statement, scope, resembles_running_call):
                yield file, statement.lineno
