"""Benchmarks in fresh pairs of processes, so the interval covers the variance between processes."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from perfadvisor.measure import stats
from perfadvisor.measure.benchmark.ab_benchmark import ABBenchmark, block_sizes, is_hopeless
from perfadvisor.measure.blocks import BlockSize
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.process.worker import Worker

MIN_ROUNDS = 2
#: A pair is timed for this share of the time that it took to start. More pairs sample more of the
#: variance between processes, and more rounds average out more noise.
MEASURE_PER_START = 0.6
ROUNDS_WANTED = 6
SECONDS_WANTED = 0.8
#: Different batches vary far more than processes do, so such a pair is timed for longer.
SECONDS_WANTED_BY_WORK = 4.0
#: A pair's timing begins after a random number of steps, which take up to this long. Otherwise
#: every pair would miscount in the same way any work that comes every few steps, as a rollout does.
MAX_OFFSET_SECONDS, MAX_OFFSET_STEPS = 0.25, 64
#: A shorter epoch is timed as one block, since its loader's pace differs from batch to batch.
EPOCH_BLOCK_SECONDS = 3.0

StartWorker = Callable[[], Worker]


def _min_rounds(round_seconds: float) -> int:
    """Return the rounds that let one pair prove a large gain. Half of a round may be lead-in."""
    return max(
        MIN_ROUNDS, min(stats.OBVIOUS_ROUNDS, math.ceil(stats.OBVIOUS_MS / 500 / round_seconds))
    )


@dataclass
class CrossProcessBenchmark(ABBenchmark):
    """An A/B benchmark that starts a new baseline worker and candidate worker for every pair."""

    start_reference: StartWorker
    start_candidate: StartWorker
    #: Whole runs alternate, because two workers do not fit in memory.
    one_at_a_time: bool = False
    #: The second worker starts when the first is ready, so that neither autotunes under load.
    staggered: bool = False
    on_pair: Callable[[int], None] = lambda number: None
    #: The two have different batches, so tokens or samples a second are compared, not step times.
    by_work: bool = False
    #: Both workers take the same steps in every block, so that a round compares the same batches.
    lockstep: bool = False

    def _work_per_step(self, pair: Sequence[TimedWorker]) -> list[list[float | None]]:
        if not self.by_work:
            return super()._work_per_step(pair)
        for unit in ("tokens", "samples"):
            counts = [
                [getattr(block, unit) / block.steps for block in worker.blocks] for worker in pair
            ]
            if all(map(all, counts)):
                return counts
        return super()._work_per_step(pair)

    def _next_pair(self) -> tuple[list[TimedWorker], list[bool]]:
        self.on_pair(len(self._pairs) + 1)
        self.monitor.before_pair()
        return self._alternate_runs() if self.one_at_a_time else self._alternate_blocks()

    def _measuring_seconds(self, start_seconds: float, round_seconds: float) -> float:
        """Return how long to time this pair, and update the forecast of the next pair's cost.

        The remaining time is split evenly among as many pairs as fit, and at least `MIN_PAIRS` in
        all.
        """
        least = SECONDS_WANTED_BY_WORK if self.by_work else SECONDS_WANTED
        wanted = max(MEASURE_PER_START * start_seconds, ROUNDS_WANTED * round_seconds, least)
        self._next_pair_seconds = start_seconds + max(
            wanted / 3, _min_rounds(round_seconds) * round_seconds
        )
        left = self._deadline - time.monotonic() + start_seconds
        pairs = max(1, stats.MIN_PAIRS - len(self._pairs), round(left / (start_seconds + wanted)))
        pairs = max(
            1, min(pairs, int(left / self._next_pair_seconds)), stats.MIN_PAIRS - len(self._pairs)
        )
        return min((1 if self.lockstep else 2) * wanted, left / pairs - 1.05 * start_seconds)

    def _alternate_blocks(self) -> tuple[list[TimedWorker], list[bool]]:
        """Run a pair whose two workers are alive together and alternate short blocks."""
        began = time.monotonic()
        with contextlib.ExitStack() as workers:
            # Neither worker is always the first to start or to warm up.
            order = random.sample((0, 1), 2)
            timed_workers = {}
            for index in order:
                start = (self.start_reference, self.start_candidate)[index]
                timed_workers[index] = TimedWorker(workers.enter_context(start()), self.timeouts)
                if self.staggered:
                    timed_workers[index].wait_until_ready()
            for timed_worker in timed_workers.values():
                if not timed_worker.statuses:
                    timed_worker.wait_until_ready()
            pair = [timed_workers[0], timed_workers[1]]
            while cold := [
                timed_worker for timed_worker in timed_workers.values() if not timed_worker.is_warm
            ]:
                size = max(
                    (timed_worker.warm_up_size() for timed_worker in cold),
                    key=lambda size: size.steps,
                )
                for timed_worker in timed_workers.values() if self.lockstep else cold:
                    timed_worker.run_block(size if self.lockstep else timed_worker.warm_up_size())
            with self.monitor.during([timed_worker.worker for timed_worker in pair]):
                orders = self._run_rounds(pair, time.monotonic() - began)
            if pair[1].blocks[0].steps != pair[1].status.steps_per_epoch:
                self._check_prefetch_bias(pair[1], pair[:1])
            return pair, orders

    @staticmethod
    def _whole_epoch(pair: list[TimedWorker]) -> BlockSize | None:
        """Return a block of one whole epoch, if epochs are short and the loader has workers."""
        epoch = pair[0].status.steps_per_epoch
        if not (epoch and any(worker.status.loader_workers for worker in pair)):
            return None
        is_short = (
            epoch * min(block.step_seconds for block in pair[0].warm_up) < EPOCH_BLOCK_SECONDS
        )
        has_room = all(worker.has_room_for(BlockSize(MIN_ROUNDS * epoch)) for worker in pair)
        return BlockSize(epoch) if is_short and has_room else None

    def _with_an_offset(self, pair: list[TimedWorker], sizes: list[BlockSize]) -> list[BlockSize]:
        """Return the sizes for a pair's first round, with a longer lead-in where there is room."""
        if not self.lockstep or self._whole_epoch(pair):
            return sizes
        most = int(MAX_OFFSET_SECONDS / max(worker.warm_up[-1].step_seconds for worker in pair))
        offset = random.randint(0, min(most, MAX_OFFSET_STEPS))
        later = [replace(size, lead_in=size.lead_in + offset) for size in sizes]
        needed = [replace(size, steps=ROUNDS_WANTED * size.steps) for size in later]
        return later if all(map(TimedWorker.has_room_for, pair, needed)) else sizes

    def _run_rounds(self, pair: list[TimedWorker], start_seconds: float) -> list[bool]:
        sizes = block_sizes(pair, rounds=self._rounds)
        if self.lockstep:
            steps = max(size.steps for size in sizes)
            lead_in = max(size.lead_in for size in sizes)
            epoch = self._whole_epoch(pair)
            sizes = [epoch or replace(size, steps=steps, lead_in=lead_in) for size in sizes]
        last = [worker.warm_up[-1] for worker in pair]
        round_seconds = sum(
            (size.steps + size.lead_in) * block.step_seconds
            for size, block in zip(sizes, last, strict=True)
        )
        until = time.monotonic() + self._measuring_seconds(start_seconds, round_seconds)
        orders: list[bool] = []
        while (
            len(orders) < _min_rounds(round_seconds) or time.monotonic() + round_seconds / 2 < until
        ):
            if orders and not all(map(TimedWorker.has_room_for, pair, sizes)):
                break  # the script is about to end: the next pair starts it again
            self._run_round(pair, sizes if orders else self._with_an_offset(pair, sizes), orders)
            if is_hopeless(pair):
                break
        for worker in pair:
            worker.refresh_status()
        return orders

    def _alternate_runs(self) -> tuple[list[TimedWorker], list[bool]]:
        """Run a pair whose second worker starts only after the first has ended."""
        candidate_first = bool(len(self._pairs) % 2)
        timed_workers = {}
        rounds = 0
        for index in (1, 0) if candidate_first else (0, 1):
            began = time.monotonic()
            with (self.start_reference, self.start_candidate)[index]() as worker:
                timed_worker = timed_workers[index] = TimedWorker(worker, self.timeouts)
                # The second worker warms up on exactly the steps that the first one took.
                if self.lockstep and rounds:
                    timed_worker.wait_until_ready()
                    for block in timed_workers[1 - index].warm_up:
                        timed_worker.run_block(BlockSize(block.steps))
                else:
                    timed_worker.warm_up_alone()
                    [size] = block_sizes([timed_worker])
                block_seconds = (size.steps + size.lead_in) * timed_worker.warm_up[-1].step_seconds
                if not rounds:
                    start_seconds = time.monotonic() - began
                    self._deadline -= start_seconds  # the second worker has yet to start
                    seconds = self._measuring_seconds(2 * start_seconds, 2 * block_seconds)
                    self._deadline += start_seconds
                    rounds = max(_min_rounds(2 * block_seconds), int(seconds / 2 / block_seconds))
                with self.monitor.during([worker]):
                    while len(timed_worker.blocks) < rounds and (
                        not timed_worker.blocks or timed_worker.has_room_for(size)
                    ):
                        timed_worker.run_block(size, measured=True)
                timed_worker.refresh_status()
                if index and not candidate_first:
                    self._check_prefetch_bias(timed_worker, [timed_workers[0]])
        return [timed_workers[0], timed_workers[1]], [candidate_first] * rounds
