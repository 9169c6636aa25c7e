"""Finds a gain that the loader could not keep up with.

Short turns hide a loader that is a little slower than the step: it starts with a full queue, and
its reads complete while it is frozen. From an empty queue, its own pace shows at once.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from perfadvisor.measure.blocks import BlockSize, TimedBlock
from perfadvisor.measure.timed_worker import TimedWorker

#: The cycles of the loader's workers in such a turn, and its least length.
CYCLES, SECONDS = 3, 0.4
#: A loader whose first batch took under this share of a cycle keeps up, even on busy cores.
AMPLE_LOADER_SPEED = 0.4
#: A longer wait counts from a third of the gain, but within these shares of the step.
LEAST_WAIT, MOST_WAIT = 0.015, 0.04
#: So that a single stall is not taken for the loader's pace.
LOOKS = 2


def from_an_empty_queue(timed: TimedWorker, step_seconds: float) -> BlockSize:
    workers, ready = timed.status.loader_workers, timed.status.prefetch_factor
    cycles = max(CYCLES, math.ceil(SECONDS / step_seconds / workers))
    return timed.shortened(BlockSize(cycles * workers, (ready + 1) * workers, empties_queue=True))


def _waiting_seconds(blocks: Sequence[TimedBlock]) -> float:
    return statistics.fmean(block.phases.get("data", 0.0) / block.steps for block in blocks)


def has_prefetch_bias(
    timed: TimedWorker, speedup: float, first_batch_seconds: float | None
) -> bool:
    """Whether `side`, whose turns were `speedup` times as fast as another's, owes it to that."""
    workers = timed.status.loader_workers
    step_seconds = statistics.fmean(block.step_seconds for block in timed.blocks)
    script = timed.status.script
    cycle_seconds = workers * step_seconds / max(1, script.backwards_per_step if script else 1)
    if not workers or (first_batch_seconds or math.inf) < AMPLE_LOADER_SPEED * cycle_seconds:
        return False
    share = min(MOST_WAIT, max(LEAST_WAIT, (speedup - 1) / 3))
    limit = _waiting_seconds(timed.blocks) + share * step_seconds
    size, spare = from_an_empty_queue(timed, step_seconds), replace(timed, warm_up=[])
    # A script that is too near its end to be tried gets no benefit of the doubt.
    return all(
        not spare.has_room_for(size) or _waiting_seconds([spare.run_block(size)]) > limit
        for _ in range(LOOKS)
    )
