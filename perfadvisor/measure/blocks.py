"""Runs a timed block of steps on a worker, and chooses how many steps a block should have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from perfadvisor.process.worker import Worker
from perfadvisor.protocol import EPOCH_START, FIRST_BATCH, BlockTiming, RunBlock

#: Short blocks expose the baseline and the candidate to the same noise. Blocks are longer on a GPU,
#: where each one has to refill the launch queue.
BLOCK_SECONDS = {"cpu": 0.025, "cuda": 0.4}
MIN_CUDA_STEPS = 8
#: Blocks are longer in one process, since a switch takes time and needs a step to settle.
IN_PROCESS_BLOCK_SECONDS = 0.12
#: If a step waits for data for more than this share of its time, the loader sets the pace.
LOADER_BOUND_SHARE = 0.05
#: Cold caches make no difference to a CPU step this long, so it needs no lead-in.
LONG_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class TimedBlock:
    """The timing of one block of steps, combined over all ranks."""

    steps: int
    seconds: float
    samples: int
    page_faults: int
    phases: dict[str, float]
    #: How many epochs began, and how long their loaders took to start. `seconds` leaves that out.
    epoch_starts: int
    epoch_start_seconds: float
    phases_by_rank: Sequence[dict[str, float]] = ()
    tokens: int = 0
    padded_tokens: int = 0
    page_fault_seconds: float = 0.0

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps

    @property
    def loader_share(self) -> float:
        return self.phases.get("data", 0.0) / self.seconds


@dataclass(frozen=True)
class BlockSize:
    steps: int
    #: The untimed steps that come before the timed ones.
    lead_in: int = 0
    #: The lead-in uses up the batches that the loader has prefetched.
    empties_queue: bool = False


def _combine(steps: int, replies: list[BlockTiming]) -> TimedBlock:
    """Combine the ranks' timings. The block lasts as long as the slowest rank, without pauses."""
    # While one rank validates or saves, the others wait for it inside their own steps.
    most_paused = max(replies, key=lambda reply: sum(seconds for _, seconds in reply.pauses))
    pauses = most_paused.pauses
    wall = max(reply.seconds for reply in replies)
    return TimedBlock(
        steps=steps,
        seconds=wall - sum(seconds for _, seconds in pauses),
        samples=sum(reply.samples for reply in replies),
        tokens=sum(reply.tokens for reply in replies),
        padded_tokens=max(reply.padded_tokens for reply in replies),
        page_fault_seconds=max(reply.page_fault_seconds for reply in replies),
        page_faults=max(reply.page_faults for reply in replies),
        phases=(most_paused if pauses else max(replies, key=lambda reply: reply.seconds)).phases,
        phases_by_rank=[reply.phases for reply in replies],
        epoch_starts=sum(kind == EPOCH_START for kind, _ in pauses),
        epoch_start_seconds=sum(
            seconds for kind, seconds in pauses if kind in (EPOCH_START, FIRST_BATCH)
        ),
    )


def run_block(worker: Worker, request: RunBlock, timeout: float) -> TimedBlock:
    return _combine(request.steps, worker.ask(request, timeout))


def block_size_for(
    device: str,
    step_seconds: float,
    loader_workers: int,
    loader_share: float,
    in_one_process: bool = False,
) -> BlockSize:
    loader_bound = loader_workers > 0 and loader_share > LOADER_BOUND_SHARE
    seconds = max(BLOCK_SECONDS[device], in_one_process * IN_PROCESS_BLOCK_SECONDS)
    steps = max(1, round(seconds / step_seconds))
    if device == "cuda":
        steps = max(steps, min(MIN_CUDA_STEPS, math.ceil(4 / step_seconds)))
    elif step_seconds > LONG_STEP_SECONDS and not loader_bound:
        return BlockSize(steps)
    # N loader workers deliver N batches at once, so a block is a multiple of N steps. Their sleep
    # or I/O completes even while they are frozen, so the first batch of each is not timed.
    cycle = max(1, loader_workers)
    return BlockSize(
        math.ceil(steps / cycle) * cycle, cycle if loader_bound else int(not in_one_process)
    )
