"""One turn of one worker, and how long turns should be."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from perfadvisor.process.worker import Worker
from perfadvisor.protocol import EPOCH_START, FIRST_BATCH, BlockTiming, RunBlock

# Short turns put both sides under the same noise. On a GPU each turn refills the launch queue
# once, so turns are longer there.
BLOCK_SECONDS = {"cpu": 0.025, "cuda": 0.4}
MIN_CUDA_STEPS = 8
# A switch takes time of its own, and a step to settle.
IN_PROCESS_BLOCK_SECONDS = 0.12
# Above this share of the step, the loader's rhythm decides the step time.
LOADER_MATTERS = 0.05
# A CPU step this long is not changed by cold caches, and needs no lead-in.
LONG_STEP_SECONDS = 0.1


@dataclass(frozen=True)
class TimedBlock:
    steps: int
    seconds: float
    samples: int
    page_faults: int
    phases: dict[str, float]
    #: The clock was stopped for these: epochs that began, and the time their loaders took to start.
    epoch_starts: int
    epoch_start_seconds: float
    phases_by_rank: Sequence[dict[str, float]] = ()
    tokens: int = 0

    @property
    def step_seconds(self) -> float:
        return self.seconds / self.steps

    @property
    def loader_share(self) -> float:
        return self.phases.get("data", 0.0) / self.seconds


@dataclass(frozen=True)
class BlockSize:
    steps: int
    lead_in: int = 0
    empties_queue: bool = False


def _combine(steps: int, replies: list[BlockTiming]) -> TimedBlock:
    # While one rank validates or saves, the others wait for it inside their own steps.
    most_paused = max(replies, key=lambda reply: sum(seconds for _, seconds in reply.pauses))
    pauses = most_paused.pauses
    wall = max(reply.seconds for reply in replies)
    return TimedBlock(
        steps=steps,
        seconds=wall - sum(seconds for _, seconds in pauses),
        samples=sum(reply.samples for reply in replies),
        tokens=sum(reply.tokens for reply in replies),
        page_faults=max(reply.page_faults for reply in replies),
        phases=(most_paused if pauses else max(replies, key=lambda r: r.seconds)).phases,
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
    loader_bound = loader_workers > 0 and loader_share > LOADER_MATTERS
    seconds = max(BLOCK_SECONDS[device], in_one_process * IN_PROCESS_BLOCK_SECONDS)
    steps = max(1, round(seconds / step_seconds))
    if device == "cuda":
        steps = max(steps, min(MIN_CUDA_STEPS, math.ceil(4 / step_seconds)))
    elif step_seconds > LONG_STEP_SECONDS and not loader_bound:
        return BlockSize(steps)
    # N workers deliver N batches at once. A frozen worker's sleep or I/O still completes, so the
    # first batch of each is not counted.
    cycle = max(1, loader_workers)
    return BlockSize(
        math.ceil(steps / cycle) * cycle, cycle if loader_bound else int(not in_one_process)
    )
