"""Detects prefetch bias: a measured gain that the data loader could not sustain in a real run.

Short blocks hide a loader that is a little slower than the step. It begins each block with a full
queue, and its reads complete while it is frozen. From an empty queue, its real pace shows at once.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from perfadvisor.measure.blocks import BlockSize, TimedBlock
from perfadvisor.measure.timed_worker import TimedWorker

#: A block from an empty queue takes at least this many batches from each loader worker, and lasts
#: at least this long.
CYCLES, SECONDS = 3, 0.4
#: A cycle is the time in which the training uses one batch from each loader worker. A loader whose
#: first batch took under this share of a cycle keeps up, even on busy cores.
AMPLE_LOADER_SPEED = 0.4
#: An extra wait for data is bias if it exceeds a third of the gain, clamped to these shares of the
#: step.
MIN_WAIT, MAX_WAIT = 0.015, 0.04
#: This many blocks must show the wait, so that a single stall is not taken for the loader's pace.
TEST_BLOCKS = 2


def from_an_empty_queue(worker: TimedWorker, step_seconds: float) -> BlockSize:
    """Return the size of a block whose lead-in uses up all the prefetched batches."""
    loader_workers, prefetched = worker.status.loader_workers, worker.status.prefetch_factor
    cycles = max(CYCLES, math.ceil(SECONDS / step_seconds / loader_workers))
    return worker.shortened(
        BlockSize(cycles * loader_workers, (prefetched + 1) * loader_workers, empties_queue=True)
    )


def _waiting_seconds(blocks: Sequence[TimedBlock]) -> float:
    return statistics.fmean(block.phases.get("data", 0.0) / block.steps for block in blocks)


def has_prefetch_bias(
    worker: TimedWorker, speedup: float, first_batch_seconds: float | None
) -> bool:
    """Whether the worker's measured `speedup` depends on starting each block with a full queue."""
    loader_workers = worker.status.loader_workers
    step_seconds = statistics.fmean(block.step_seconds for block in worker.blocks)
    script = worker.status.script
    cycle_seconds = (
        loader_workers * step_seconds / max(1, script.backwards_per_step if script else 1)
    )
    if not loader_workers or (first_batch_seconds or math.inf) < AMPLE_LOADER_SPEED * cycle_seconds:
        return False
    share = min(MAX_WAIT, max(MIN_WAIT, (speedup - 1) / 3))
    limit = _waiting_seconds(worker.blocks) + share * step_seconds
    size, probe = from_an_empty_queue(worker, step_seconds), replace(worker, warm_up=[])
    # If the script has too few steps left for the test, bias is assumed.
    return all(
        not probe.has_room_for(size) or _waiting_seconds([probe.run_block(size)]) > limit
        for _ in range(TEST_BLOCKS)
    )
