"""A race in fresh pairs of workers, each of which has a luck of its own."""

import contextlib
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from perfadvisor.measure import stats
from perfadvisor.measure.race import Race, is_hopeless, paces_of
from perfadvisor.measure.side import Side
from perfadvisor.measure.turns import Pace
from perfadvisor.process.worker import Worker

MIN_ROUNDS = 2
#: Rounds for each pair, as a share of the time that the pair took to start. More pairs see more
#: of the processes' luck; more rounds see less noise.
MEASURE_PER_START = 0.6
ROUNDS_WANTED = 6
SECONDS_WANTED = 0.8
#: An epoch that is this short is one turn, since its loader's pace differs from batch to batch.
EPOCH_TURN_SECONDS = 3.0

StartWorker = Callable[[], Worker]


def _fewest_rounds(round_seconds: float) -> int:
    """So that one pair can settle a large gain. Half of a round may be its lead-in."""
    return max(MIN_ROUNDS, min(stats.PLAIN_ROUNDS, math.ceil(stats.PLAIN_MS / 500 / round_seconds)))


@dataclass
class FreshRace(Race):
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

    def work_of(self, pair: Sequence[Side]) -> list[list[float | None]]:
        for unit in ("tokens", "samples") if self.by_work else ():
            counts = [[getattr(turn, unit) / turn.steps for turn in side.turns] for side in pair]
            if all(map(all, counts)):
                return counts
        return super().work_of(pair)

    def _next_pair(self) -> tuple[list[Side], list[bool]]:
        self.on_pair(len(self._pairs) + 1)
        self.monitor.before_pair()
        return self._alternate_runs() if self.one_at_a_time else self._take_turns()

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

    def _take_turns(self) -> tuple[list[Side], list[bool]]:
        began = time.monotonic()
        with contextlib.ExitStack() as workers:
            # Neither side is always the first to start or to warm up.
            order = random.sample((0, 1), 2)
            sides = {}
            for index in order:
                start = (self.start_reference, self.start_candidate)[index]
                sides[index] = Side(workers.enter_context(start()), self.timeouts)
                if self.staggered:
                    sides[index].wait_until_ready()
            for side in sides.values():
                if not side.statuses:
                    side.wait_until_ready()
            pair = [sides[0], sides[1]]
            while cold := [side for side in sides.values() if not side.is_warm]:
                pace = max((side.warm_up_pace() for side in cold), key=lambda each: each.steps)
                for side in sides.values() if self.in_step else cold:
                    side.turn(pace if self.in_step else side.warm_up_pace())
            with self.monitor.during([side.worker for side in pair]):
                orders = self._play_rounds(pair, time.monotonic() - began)
            if pair[1].turns[0].steps != pair[1].status.steps_per_epoch:
                self._try_loader(pair[1], pair[:1])
            return pair, orders

    @staticmethod
    def _whole_epoch(pair: list[Side]) -> Pace | None:
        epoch = pair[0].status.steps_per_epoch
        if not (epoch and any(side.status.loader_workers for side in pair)):
            return None
        is_short = epoch * min(turn.step_seconds for turn in pair[0].warm_up) < EPOCH_TURN_SECONDS
        has_room = all(side.has_room_for(Pace(MIN_ROUNDS * epoch)) for side in pair)
        return Pace(epoch) if is_short and has_room else None

    def _play_rounds(self, pair: list[Side], start_seconds: float) -> list[bool]:
        paces = paces_of(pair, rounds=self._rounds)
        if self.in_step:
            steps, lead_in = (max(getattr(p, name) for p in paces) for name in ("steps", "lead_in"))
            epoch = self._whole_epoch(pair)
            paces = [epoch or replace(each, steps=steps, lead_in=lead_in) for each in paces]
        last = [side.warm_up[-1] for side in pair]
        round_seconds = sum(
            (pace.steps + pace.lead_in) * turn.step_seconds
            for pace, turn in zip(paces, last, strict=True)
        )
        until = time.monotonic() + self._measuring_seconds(start_seconds, round_seconds)
        orders: list[bool] = []
        while (
            len(orders) < _fewest_rounds(round_seconds)
            or time.monotonic() + round_seconds / 2 < until
        ):
            if orders and not all(map(Side.has_room_for, pair, paces)):
                break  # the script is about to end: the next pair starts it again
            self._play_round(pair, paces, orders)
            if is_hopeless(pair):
                break
        for side in pair:
            side.refresh_status()
        return orders

    def _alternate_runs(self) -> tuple[list[Side], list[bool]]:
        candidate_first = bool(len(self._pairs) % 2)
        sides = {}
        rounds = 0
        for index in (1, 0) if candidate_first else (0, 1):
            began = time.monotonic()
            with (self.start_reference, self.start_candidate)[index]() as worker:
                side = sides[index] = Side(worker, self.timeouts)
                if self.in_step and rounds:  # the very steps that the other side took
                    side.wait_until_ready()
                    for each in sides[1 - index].warm_up:
                        side.turn(Pace(each.steps))
                else:
                    side.warm_up_alone()
                    [pace] = paces_of([side])
                turn_seconds = (pace.steps + pace.lead_in) * side.warm_up[-1].step_seconds
                if not rounds:
                    start_seconds = time.monotonic() - began
                    self._deadline -= start_seconds  # the other side has yet to start
                    seconds = self._measuring_seconds(2 * start_seconds, 2 * turn_seconds)
                    self._deadline += start_seconds
                    rounds = max(_fewest_rounds(2 * turn_seconds), int(seconds / 2 / turn_seconds))
                with self.monitor.during([worker]):
                    while len(side.turns) < rounds and (not side.turns or side.has_room_for(pace)):
                        side.turn(pace, measured=True)
                side.refresh_status()
                if index and not candidate_first:
                    self._try_loader(side, [sides[0]])
        return [sides[0], sides[1]], [candidate_first] * rounds
