"""Finds the line that makes a training's steps slower and slower."""

import collections
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfadvisor.worker.profiling.messages import Frame, Lines

#: The observed steps are cut into this many parts, each of at least these steps.
PARTS, MIN_STEPS_IN_A_PART = 4, 5
#: The last part must be this many times as slow as the first.
MIN_GROWTH = 1.2
#: A busy machine slows all lines alike, so one line must grow this many times more than the rest.
MIN_EXCESS = 1.5


@dataclass(frozen=True)
class Growth:
    line: Frame
    #: The line's time in a step, early in the run and `steps_between` steps later.
    early_ms: float
    late_ms: float
    steps_between: int


def keeps_growing(step_seconds: Sequence[float]) -> bool:
    """Whether the steps got slower throughout, and not just once."""
    if (size := len(step_seconds) // PARTS) < MIN_STEPS_IN_A_PART:
        return False
    medians = [statistics.median(step_seconds[n * size : (n + 1) * size]) for n in range(PARTS)]
    is_steady = all(earlier < later for earlier, later in itertools.pairwise(medians))
    return is_steady and medians[-1] > MIN_GROWTH * medians[0]


def _ms_by_line(lines: Lines) -> dict[tuple[str, int], tuple[Frame, float]]:
    """Return the time of each of the user's lines, with the library code that it calls."""
    times, nodes = np.fromfile(lines.visits_file).reshape(-1, 2).T
    seconds = np.bincount(nodes[:-1].astype(np.intp), np.diff(times), len(lines.nodes))
    owners: list[Frame | None] = [None]
    for node in lines.nodes[1:]:  # each comes after its parent
        owners.append(node.frame if node.frame and node.frame.is_own else owners[node.parent])
    totals: dict[tuple[str, int], float] = collections.defaultdict(float)
    frames = {}
    for owner, spent in zip(owners, seconds.tolist(), strict=True):
        if owner:
            frames[owner.file, owner.line] = owner
            totals[owner.file, owner.line] += 1000 * spent
    return {key: (frames[key], ms) for key, ms in totals.items()}


def compare(early: Lines, late: Lines, steps: int, steps_between: int) -> Growth | None:
    """Return the line that grew most between two recordings of `steps` steps, if it stands out."""
    before = {key: ms for key, (_, ms) in _ms_by_line(early).items()}
    # A line that ran only in the second recording, such as validation, has not grown.
    after = {key: value for key, value in _ms_by_line(late).items() if key in before}
    if len(after) < 2:
        return None
    key = max(after, key=lambda key: after[key][1] - before[key])
    line, late_ms = after.pop(key)
    others = statistics.median(ms / (before[other] or ms or 1) for other, (_, ms) in after.items())
    if late_ms < MIN_EXCESS * max(1.0, others) * before[key]:
        return None
    return Growth(line, before[key] / steps, late_ms / steps, steps_between)
