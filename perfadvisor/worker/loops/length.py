"""Works out the length of a training from the loops around its step."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Sequence
from types import FrameType

from perfadvisor.protocol import Schedule
from perfadvisor.worker.loops.scopes import Unknown
from perfadvisor.worker.loops.skeleton import Skeleton, skeleton_of
from perfadvisor.worker.loops.source import EnclosingLoop


def _period(after_steps: list[int] | None, steps: int) -> int | None:
    """Return the usual number of steps between the events that follow `after_steps`.

    If the loops show no event, a callback may still cause some. So the answer is then None
    (unknown), and not 0 (never).
    """
    if not after_steps or len(after_steps) == 1:
        return steps if after_steps == [steps] else None
    return statistics.median_low(b - a for a, b in zip(after_steps, after_steps[1:]))


class LoopLength:
    """Counts the steps starting from two different steps, and trusts the result if both agree."""

    def __init__(self) -> None:
        self._skeletons: dict[int, Skeleton] = {}

    def look(
        self, frames: Sequence[FrameType], loop: EnclosingLoop, steps: int, batches: int | None
    ) -> None:
        """Record the loops from inside step number `steps`. Raises `Unknown`."""
        self._skeletons[steps] = skeleton_of(frames[loop.depth :], loop.node, batches)

    def schedule(self, passes_in_a_step: Sequence[int], accumulation: int | None) -> Schedule:
        """Try each guess at how many iterations of the innermost loop make one step."""
        if len(self._skeletons) < 2:
            return Schedule()
        (early, first), (late, second) = self._skeletons.items()
        if (first.code, first.constants) != (second.code, second.constants):
            return Schedule()
        guesses = [(passes, stride) for passes in passes_in_a_step for stride in (1, passes)]
        if accumulation and accumulation > 1:
            guesses = [(accumulation, accumulation)]
        for passes, stride in dict.fromkeys(guesses):
            with contextlib.suppress(Unknown):
                count = first.run(early * passes, stride, stride == accumulation)
                steps = early - 1 + count.steps
                if (
                    late - 1 + second.run(late * passes, stride, stride == accumulation).steps
                    == steps
                ):
                    validation = _period(count.validations, count.steps)
                    saving = _period(count.saves, count.steps)
                    return Schedule(steps, first.is_exact, "its loops", validation, saving)
        return Schedule()
