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
    blocks = [[scope.body], *(list(blocks_of(each)) for each in path)]
    for statement, around in reversed(list(zip(path, blocks))):
        block = next(each for each in around if statement in each)
        yield from block[block.index(statement) + 1 :]


def _may_run(statements: Sequence[ast.stmt], scope: Scope) -> Iterator[ast.stmt]:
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
    if not isinstance(loop, ast.For):  # a `while` around a whole training retries it
        return False
    translator = Translator()
    with contextlib.suppress(Unknown):
        length = Iterables(translator).items(loop.iter, None, scope).length
        return bool(translator.evaluate(length) > 1)
    return True


def later_trainings(
    frames: Sequence[FrameType], own: EnclosingLoop | None
) -> Iterator[tuple[str, int]]:
    """The file and the line of each. `own` is the outermost loop of this training."""
    for depth, frame in enumerate(frames[: own.depth + 1] if own else frames):
        if not is_user_file(file := frame.f_code.co_filename):
            continue
        path = (scope := Scope.of(frame)).path
        running = calls_in(path[-1]) if path else []
        if own and depth == own.depth:
            path, running = path[: path.index(own.node) + 1], []
        elif len(running) > 1 and depth + 1 < len(frames):
            name = frames[depth + 1].f_code.co_name
            running = [each for each in running if called_name(each) == name] or running[:1]

        def is_alike(call: ast.Call, running: list[ast.Call] = running) -> bool:
            # `model.train()` only sets a mode.
            is_plain = called_name(call) != "train" or call.args or call.keywords
            return any(
                ast.unparse(call.func) == ast.unparse(each.func)
                or (is_plain and called_name(call) == called_name(each))
                for each in running[:1]
            )

        yield from ((file, each.lineno) for each in path[:-1] if _repeats(each, scope))
        for statement in _may_run(list(_following(scope, path)), scope):
            if trains(statement, scope, is_alike):
                yield file, statement.lineno
