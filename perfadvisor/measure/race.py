"""Races two configurations: fresh pairs of workers, taking turns in random order."""

import contextlib
import math
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from perfadvisor.measure import prefetching, stats
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.interference import BUSY_SHARE, Monitor
from perfadvisor.measure.side import Side, Timeouts
from perfadvisor.measure.turns import Pace, pace_for
from perfadvisor.process.worker import OutOfTime, Worker, WorkerFailed
from perfadvisor.protocol import EPOCH_START, Status
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Figures, Round

MIN_ROUNDS = 2
#: Rounds for each pair, as a share of the time that the pair took to start. More pairs see more
#: of the processes' luck; more rounds see less noise.
MEASURE_PER_START = 0.6
ROUNDS_WANTED = 6
SECONDS_WANTED = 0.8
#: Without --budget, a race that may hide a large gain gets this many times its time again.
EXTENSION, THOROUGH_EXTENSION = 1.0, 2.0
#: A slow side takes fewer steps in a turn than a side that is this many times faster.
UNEQUAL_TURNS = 2.5

StartWorker = Callable[[], Worker]


@dataclass
class Outcome:
    rounds: list[Round]
    estimate: stats.Estimate
    reference: Figures
    candidate: Figures
    #: The candidate's weights went NaN or infinite while the reference's did not.
    diverged: bool = False
    seconds: float = 0.0
    #: For each side and each of its ranks, the seconds in each phase.
    phases_by_rank: list[list[dict[str, float]]] = field(default_factory=list)
    #: What the candidate's ranks last said of themselves.
    statuses: list[Status] = field(default_factory=list)
    #: The candidate's plugins, in the order that those statuses have them in.
    stack: list[Card] = field(default_factory=list)
    #: For each pair, the reference's milliseconds in each phase less the candidate's.
    phase_savings: list[dict[str, float]] = field(default_factory=list)

    @property
    def lacking_seconds(self) -> float:
        """How much longer it would have taken to settle an `unclear`."""
        return (stats.pairs_to_settle(self.estimate) / self.estimate.pairs - 1) * self.seconds


def _figures(sides: Sequence[Side], starts: Sequence[float]) -> Figures:
    phases: dict[str, float] = defaultdict(float)
    step_seconds = 0.0
    for side, start in zip(sides, starts, strict=True):
        share = side.per_step(start)
        step_seconds += (statistics.fmean(t.step_seconds for t in side.turns) + share) / len(sides)
        for turn in side.turns:
            for phase, seconds in turn.phases.items():
                phases[phase] += 1000 * seconds / turn.steps / len(side.turns) / len(sides)
        if share:
            phases[EPOCH_START] += 1000 * share / len(sides)
    turns = [turn for side in sides for turn in side.turns]
    steps = sum(turn.steps for turn in turns)
    return Figures(
        step_ms=1000 * step_seconds,
        samples_per_second=sum(turn.samples for turn in turns) / steps / step_seconds or None,
        phases_ms=phases,
        peak_memory_bytes=max(s.memory_bytes for side in sides for s in side.statuses),
        page_faults_per_step=sum(turn.page_faults for turn in turns) / steps,
        warm_up_seconds=max(side.warm_up_seconds for side in sides),
        epoch_start_ms=1000 * statistics.fmean(starts) or None,
        precision=sides[0].status.precision,
    )


def _phase_savings(pair: Sequence[Side]) -> dict[str, float]:
    before, after = (_figures([side], [0.0]).phases_ms or {} for side in pair)
    return {name: ms - after.get(name, 0.0) for name, ms in before.items()}


def _phases_by_rank(sides: Sequence[Side]) -> list[dict[str, float]]:
    sums: list[dict[str, float]] = [defaultdict(float) for _ in sides[0].statuses]
    for turn in (turn for side in sides for turn in side.turns):
        for total, phases in zip(sums, turn.phases_by_rank, strict=True):
            for phase, seconds in phases.items():
                total[phase] += seconds
    return sums


def paces_of(pair: Sequence[Side], in_one_process: bool = False) -> list[Pace]:
    times = [side.warm_up[-1].step_seconds for side in pair]
    equal = max(times) < UNEQUAL_TURNS * min(times)
    paces = []
    for side, seconds in zip(pair, times, strict=True):
        loading = max(each.warm_up[-1].loader_share for each in (pair if equal else [side]))
        status, step_seconds = side.status, statistics.fmean(times) if equal else seconds
        pace = pace_for(status.device, step_seconds, status.loader_workers, loading, in_one_process)
        if side.timeouts.empties_queues and status.loader_workers:
            pace = prefetching.from_an_empty_queue(side, seconds)
        paces.append(side.shortened(pace))
    return paces


def _fewest_rounds(round_seconds: float) -> int:
    """So that one pair can settle a large gain. Half of a round may be its lead-in."""
    return max(MIN_ROUNDS, min(stats.PLAIN_ROUNDS, math.ceil(stats.PLAIN_MS / 500 / round_seconds)))


def is_hopeless(pair: Sequence[Side]) -> bool:
    """Far slower, and so slow that one more round would try the user's patience."""
    best = min(turn.step_seconds for turn in (*pair[1].turns, pair[1].warm_up[-1]))
    return best > max(1.0, 5 * max(turn.step_seconds for turn in pair[0].turns))


class Flattered(Exception):
    """The rounds so far owe their gain to the loader's queue. Later ones will empty it first."""


@dataclass
class Race:
    start_reference: StartWorker
    start_candidate: StartWorker
    timeouts: Timeouts
    monitor: Monitor
    #: Whole runs alternate, because two workers do not fit in memory.
    one_at_a_time: bool = False
    #: The second worker starts when the first is ready, so that neither autotunes under load.
    staggered: bool = False
    on_pair: Callable[[int], None] = lambda number: None
    on_estimate: Callable[[stats.Estimate], None] = lambda found: None
    switches: ClassVar[bool] = False
    #: A verdict from one pair is taken as it is, if another would cost this long.
    dear_seconds: ClassVar[float] = 10

    def run(self, budget: Budget) -> Outcome:
        """Unless the budget is strict, it takes longer if three pairs need that."""
        try:
            return self._run(budget)
        except Flattered:
            return self._run(budget if budget.strict else budget.afresh())

    def _run(self, budget: Budget) -> Outcome:
        began = time.monotonic()
        self._deadline = began + budget.left()
        self._has_tried_loader = self.timeouts.empties_queues
        self._pairs: list[list[Side]] = []
        self._rounds: list[Round] = []
        starts: list[list[float]] = []
        mark = self.monitor.mark()
        may_extend = not budget.strict and budget.seconds > 0
        while True:
            try:
                pair, orders = self._next_pair()
            except WorkerFailed as failure:
                if self.timeouts.learn_length(failure):
                    continue
                raise
            except OutOfTime:
                if self._pairs:
                    break
                raise
            starts.append(self._epoch_starts(pair))
            self._record(pair, orders, list(map(Side.per_step, pair, starts[-1])))
            found = stats.estimate(self._rounds, self.switches)
            # Beside a hog, one process of a pair can stall for as long as it lives.
            if self.monitor.busy_share(mark) > 2 * BUSY_SHARE and not is_hopeless(pair):
                found = replace(found, is_plain=False)
            out_of_time = time.monotonic() + self._least_seconds > self._deadline
            self.on_estimate(found)
            wants_more = found.verdict == "unclear" and budget.is_thorough
            if out_of_time and may_extend and (wants_more or found.may_hide_a_gain):
                # Once only, since each further look at the verdict would add to the errors.
                self._deadline += (THOROUGH_EXTENSION if wants_more else EXTENSION) * budget.seconds
                out_of_time = may_extend = False
            has_enough = budget.strict or found.pairs >= stats.MIN_PAIRS
            is_early = found.pairs < stats.MIN_PAIRS and found.verdict != "unclear"
            is_dear = self._least_seconds > self.dear_seconds
            if found.is_precise or found.is_far_slower or (out_of_time and has_enough):
                break
            if is_early and (is_dear or out_of_time):
                break
        return self._outcome(found, starts, began)

    def _outcome(self, found: stats.Estimate, starts: list[list[float]], began: float) -> Outcome:
        references, candidates = zip(*self._pairs, strict=True)
        return Outcome(
            self._rounds,
            found,
            _figures(references, [start[0] for start in starts]),
            _figures(candidates, [start[1] for start in starts]),
            diverged=any(r.status.finite and not c.status.finite for r, c in self._pairs),
            seconds=time.monotonic() - began,
            phases_by_rank=[_phases_by_rank(references), _phases_by_rank(candidates)],
            # Switched, the first warm-up is the one that found every cache cold.
            statuses=candidates[0 if self.switches else -1].statuses,
            stack=candidates[-1].stack or candidates[-1].worker.stack,
            phase_savings=list(map(_phase_savings, self._pairs)),
        )

    def _next_pair(self) -> tuple[list[Side], list[bool]]:
        """Its sides with their turns, and for each round whether the candidate went first."""
        self.on_pair(len(self._pairs) + 1)
        self.monitor.before_pair()
        return self._alternate_runs() if self.one_at_a_time else self._take_turns()

    def _try_loader(self, candidate: Side, references: Sequence[Side]) -> None:
        """Once in a race, when the candidate looks faster. Its worker must still be there."""
        before = statistics.fmean(t.step_seconds for side in references for t in side.turns)
        speedup = before / statistics.fmean(turn.step_seconds for turn in candidate.turns)
        if self._has_tried_loader or math.log(speedup) < stats.THRESHOLD:
            return
        self._has_tried_loader = True
        if prefetching.flatters(candidate, speedup, self._epoch_starts([candidate] * 2)[0]):
            self.timeouts.empties_queues = True
            raise Flattered

    def _epoch_starts(self, pair: Sequence[Side]) -> list[float]:
        """Each side's loader start-up: from later epochs if both had one, else the first's."""
        first = not all(side.epoch_start(first=False) for side in pair)
        return [side.epoch_start(first) or 0.0 for side in pair]

    def _record(self, pair: list[Side], orders: list[bool], shares: list[float]) -> None:
        turns = zip(orders, pair[0].turns, pair[1].turns, strict=False)
        self._rounds += (
            Round(
                pair=len(self._pairs),
                candidate_first=candidate_first,
                reference_ms=1000 * (reference.step_seconds + shares[0]),
                candidate_ms=1000 * (candidate.step_seconds + shares[1]),
                reference_steps=reference.steps,
                candidate_steps=candidate.steps,
            )
            for candidate_first, reference, candidate in turns
        )
        self._pairs.append(pair)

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
        return min(2 * wanted, left / pairs - 1.05 * start_seconds)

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
                for side in cold:
                    side.warm_up_once()
            with self.monitor.during([side.worker for side in pair]):
                orders = self._play_rounds(pair, time.monotonic() - began)
            self._try_loader(pair[1], pair[:1])
            return pair, orders

    def _play_rounds(self, pair: list[Side], start_seconds: float) -> list[bool]:
        paces = paces_of(pair)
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

    def _play_round(self, pair: Sequence[Side], paces: Sequence[Pace], orders: list[bool]) -> None:
        """Adds to `orders` whether the candidate went first."""
        # Random, but balanced in each two rounds, so that going first favours neither.
        orders.append(not orders[-1] if len(orders) % 2 else random.random() < 0.5)
        for index in (1, 0) if orders[-1] else (0, 1):
            pair[index].turn(paces[index], measured=True)
            self.monitor.after_turn()

    def _alternate_runs(self) -> tuple[list[Side], list[bool]]:
        candidate_first = bool(len(self._pairs) % 2)
        sides = {}
        rounds = 0
        for index in (1, 0) if candidate_first else (0, 1):
            began = time.monotonic()
            with (self.start_reference, self.start_candidate)[index]() as worker:
                side = sides[index] = Side(worker, self.timeouts)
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
