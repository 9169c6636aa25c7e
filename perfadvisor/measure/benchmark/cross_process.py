"""A race in fresh pairs of workers, each of which has a luck of its own."""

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
#: Rounds for each pair, as a share of the time that the pair took to start. More pairs see more
#: of the processes' luck; more rounds see less noise.
MEASURE_PER_START = 0.6
ROUNDS_WANTED = 6
SECONDS_WANTED = 0.8
#: An epoch that is this short is one turn, since its loader's pace differs from batch to batch.
EPOCH_BLOCK_SECONDS = 3.0

StartWorker = Callable[[], Worker]


def _fewest_rounds(round_seconds: float) -> int:
    """So that one pair can settle a large gain. Half of a round may be its lead-in."""
    return max(
        MIN_ROUNDS, min(stats.OBVIOUS_ROUNDS, math.ceil(stats.OBVIOUS_MS / 500 / round_seconds))
    )


@dataclass
class CrossProcessBenchmark(ABBenchmark):
    start_reference: StartWorker
    start_candidate: StartWorker
    #: Whole runs alternate, because two workers do not fit in memory.
    one_at_a_time: bool = False
    #: The second worker starts when the first is ready, so that neither autotunes under load.
    staggered: bool = False
    on_pair: Callable[[int], None] = lambda number: None
    #: The sides' batches differ, so it is tokens or samples a second that are compared.
    by_work: bool = False
    #: Both sides take the same steps in every turn, so that each round compares the same batches.
    in_step: bool = False

    def work_of(self, pair: Sequence[TimedWorker]) -> list[list[float | None]]:
        for unit in ("tokens", "samples") if self.by_work else ():
            counts = [
                [getattr(block, unit) / block.steps for block in timed.blocks] for timed in pair
            ]
            if all(map(all, counts)):
                return counts
        return super().work_of(pair)

    def _next_pair(self) -> tuple[list[TimedWorker], list[bool]]:
        self.on_pair(len(self._pairs) + 1)
        self.monitor.before_pair()
        return self._alternate_runs() if self.one_at_a_time else self._alternate_blocks()

    def _measuring_seconds(self, start_seconds: float, round_seconds: float) -> float:
        """Divide what is left evenly among as many pairs as fit, and at least three in all."""
        wanted = max(
            MEASURE_PER_START * start_seconds, ROUNDS_WANTED * round_seconds, SECONDS_WANTED
        )
        self._least_seconds = start_seconds + max(
            wanted / 3, _fewest_rounds(round_seconds) * round_seconds
        )
        left = self._deadline - time.monotonic() + start_seconds
        pairs = max(1, stats.MIN_PAIRS - len(self._pairs), round(left / (start_seconds + wanted)))
        pairs = max(
            1, min(pairs, int(left / self._least_seconds)), stats.MIN_PAIRS - len(self._pairs)
        )
        return min((1 if self.in_step else 2) * wanted, left / pairs - 1.05 * start_seconds)

    def _alternate_blocks(self) -> tuple[list[TimedWorker], list[bool]]:
        began = time.monotonic()
        with contextlib.ExitStack() as workers:
            # Neither side is always the first to start or to warm up.
            order = random.sample((0, 1), 2)
            timed_workers = {}
            for index in order:
                start = (self.start_reference, self.start_candidate)[index]
                timed_workers[index] = TimedWorker(workers.enter_context(start()), self.timeouts)
                if self.staggered:
                    timed_workers[index].wait_until_ready()
            for timed in timed_workers.values():
                if not timed.statuses:
                    timed.wait_until_ready()
            pair = [timed_workers[0], timed_workers[1]]
            while cold := [timed for timed in timed_workers.values() if not timed.is_warm]:
                size = max((timed.warm_up_size() for timed in cold), key=lambda each: each.steps)
                for timed in timed_workers.values() if self.in_step else cold:
                    timed.run_block(size if self.in_step else timed.warm_up_size())
            with self.monitor.during([timed.worker for timed in pair]):
                orders = self._play_rounds(pair, time.monotonic() - began)
            if pair[1].blocks[0].steps != pair[1].status.steps_per_epoch:
                self._try_loader(pair[1], pair[:1])
            return pair, orders

    @staticmethod
    def _whole_epoch(pair: list[TimedWorker]) -> BlockSize | None:
        epoch = pair[0].status.steps_per_epoch
        if not (epoch and any(timed.status.loader_workers for timed in pair)):
            return None
        is_short = (
            epoch * min(block.step_seconds for block in pair[0].warm_up) < EPOCH_BLOCK_SECONDS
        )
        has_room = all(timed.has_room_for(BlockSize(MIN_ROUNDS * epoch)) for timed in pair)
        return BlockSize(epoch) if is_short and has_room else None

    def _play_rounds(self, pair: list[TimedWorker], start_seconds: float) -> list[bool]:
        sizes = block_sizes(pair, rounds=self._rounds)
        if self.in_step:
            steps, lead_in = (max(getattr(p, name) for p in sizes) for name in ("steps", "lead_in"))
            epoch = self._whole_epoch(pair)
            sizes = [epoch or replace(each, steps=steps, lead_in=lead_in) for each in sizes]
        last = [timed.warm_up[-1] for timed in pair]
        round_seconds = sum(
            (size.steps + size.lead_in) * block.step_seconds
            for size, block in zip(sizes, last, strict=True)
        )
        until = time.monotonic() + self._measuring_seconds(start_seconds, round_seconds)
        orders: list[bool] = []
        while (
            len(orders) < _fewest_rounds(round_seconds)
            or time.monotonic() + round_seconds / 2 < until
        ):
            if orders and not all(map(TimedWorker.has_room_for, pair, sizes)):
                break  # the script is about to end: the next pair starts it again
            self._play_round(pair, sizes, orders)
            if is_hopeless(pair):
                break
        for timed in pair:
            timed.refresh_status()
        return orders

    def _alternate_runs(self) -> tuple[list[TimedWorker], list[bool]]:
        candidate_first = bool(len(self._pairs) % 2)
        timed_workers = {}
        rounds = 0
        for index in (1, 0) if candidate_first else (0, 1):
            began = time.monotonic()
            with (self.start_reference, self.start_candidate)[index]() as worker:
                timed = timed_workers[index] = TimedWorker(worker, self.timeouts)
                if self.in_step and rounds:  # the very steps that the other side took
                    timed.wait_until_ready()
                    for each in timed_workers[1 - index].warm_up:
                        timed.run_block(BlockSize(each.steps))
                else:
                    timed.warm_up_alone()
                    [size] = block_sizes([timed])
                block_seconds = (size.steps + size.lead_in) * timed.warm_up[-1].step_seconds
                if not rounds:
                    start_seconds = time.monotonic() - began
                    self._deadline -= start_seconds  # the other side has yet to start
                    seconds = self._measuring_seconds(2 * start_seconds, 2 * block_seconds)
                    self._deadline += start_seconds
                    rounds = max(
                        _fewest_rounds(2 * block_seconds), int(seconds / 2 / block_seconds)
                    )
                with self.monitor.during([worker]):
                    while len(timed.blocks) < rounds and (
                        not timed.blocks or timed.has_room_for(size)
                    ):
                        timed.run_block(size, measured=True)
                timed.refresh_status()
                if index and not candidate_first:
                    self._try_loader(timed, [timed_workers[0]])
        return [timed_workers[0], timed_workers[1]], [candidate_first] * rounds
