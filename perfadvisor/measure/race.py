"""Races two configurations, which take turns in random order, until the interval will do."""

import abc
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
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import EPOCH_START, Status
from perfadvisor.results.cards import Card
from perfadvisor.results.races import Figures, Round

#: Without --budget, a race that may hide a large gain gets this many times its time again,
#: up to these seconds. Where every start is slow, a ladder would otherwise take an hour.
EXTENSION, MOST_EXTENSION_SECONDS = 2.0, 40
#: A slow side takes fewer steps in a turn than a side that is this many times faster, once so
#: many turns have shown that.
UNEQUAL_TURNS, UNEQUAL_AFTER = 2.5, 3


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
    def work_ratio(self) -> float | None:
        """Of a candidate's step to a reference's, if the race was by tokens or samples."""
        before = sum(each.reference_work or 0 for each in self.rounds)
        return sum(each.candidate_work or 0 for each in self.rounds) / before if before else None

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
    steps, scripts = sum(turn.steps for turn in turns), [side.status.script for side in sides]
    return Figures(
        step_ms=1000 * step_seconds,
        samples_per_second=sum(turn.samples for turn in turns) / steps / step_seconds or None,
        tokens_per_second=sum(turn.tokens for turn in turns) / steps / step_seconds or None,
        phases_ms=phases,
        peak_memory_bytes=max(s.memory_bytes for side in sides for s in side.statuses),
        page_faults_per_step=sum(turn.page_faults for turn in turns) / steps,
        warm_up_seconds=max(side.warm_up_seconds for side in sides),
        start_seconds=min((e.start_seconds for e in scripts if e), default=None),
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


def paces_of(
    pair: Sequence[Side], in_one_process: bool = False, rounds: Sequence[Round] = ()
) -> list[Pace]:
    """Both sides take as many steps, unless each of one's turns so far has been far slower.

    Where one step in many does far more, as a rollout does, shorter turns would mostly miss it.
    """
    seen = [[turn.step_seconds for turn in side.warm_up[1:] or side.warm_up] for side in pair]
    times = [each[-1] for each in seen]
    if rounds:
        seen = [[r.reference_ms / 1000 for r in rounds], [r.candidate_ms / 1000 for r in rounds]]
        times = list(map(statistics.median, seen))
    slower = seen[times.index(max(times))]
    equal = len(slower) < UNEQUAL_AFTER or min(slower) < UNEQUAL_TURNS * min(times)
    paces = []
    for side, seconds in zip(pair, times, strict=True):
        loading = max(each.warm_up[-1].loader_share for each in (pair if equal else [side]))
        status, step_seconds = side.status, statistics.fmean(times) if equal else seconds
        pace = pace_for(status.device, step_seconds, status.loader_workers, loading, in_one_process)
        if side.timeouts.empties_queues and status.loader_workers:
            pace = prefetching.from_an_empty_queue(side, seconds)
        paces.append(side.shortened(pace))
    most = max(pace.steps for pace in paces)
    return [replace(p, steps=most) if equal and most % p.steps == 0 else p for p in paces]


def is_hopeless(pair: Sequence[Side]) -> bool:
    """Far slower, and so slow that one more round would try the user's patience."""
    best = min(turn.step_seconds for turn in (*pair[1].turns, pair[1].warm_up[-1]))
    return best > max(1.0, 5 * max(turn.step_seconds for turn in pair[0].turns))


class Flattered(Exception):
    """The rounds so far owe their gain to the loader's queue. Later ones will empty it first."""


@dataclass
class Race(abc.ABC):
    timeouts: Timeouts
    monitor: Monitor
    on_estimate: Callable[[stats.Estimate], None]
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
        #: What one more pair would take.
        self._least_seconds = 0.0
        self._pairs: list[list[Side]] = []
        self._rounds: list[Round] = []
        starts: list[list[float]] = []
        mark = self.monitor.mark()
        may_extend = not budget.strict and budget.seconds > 0
        enough_width = 0.0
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
            may_hide = budget.may_gain_much and found.may_hide_a_gain
            if out_of_time and may_extend and (wants_more or may_hide):
                # Once only, since each further look at the verdict would add to the errors.
                self._deadline += min(EXTENSION * budget.seconds, MOST_EXTENSION_SECONDS)
                out_of_time = may_extend = False
                enough_width = 0.0 if wants_more else stats.SHOWS_LARGE
            elif found.half_width < enough_width:
                break
            is_dear = self._least_seconds > self.dear_seconds
            # A stall uses up the time for the very blocks that would let it be trimmed.
            fewest = stats.TRIM_FROM_PAIRS if self.switches and not is_dear else stats.MIN_PAIRS
            has_enough = budget.strict or found.pairs >= fewest
            is_early = found.pairs < stats.MIN_PAIRS and found.verdict != "unclear"
            if out_of_time and has_enough and budget.ends_when_clear:
                final = stats.estimate(self._rounds, self.switches, is_final=True)
                found = replace(found, half_width=final.half_width)
                break
            if found.is_precise or found.is_far_slower or (out_of_time and has_enough):
                break
            if budget.ends_when_clear and found.is_clear:
                break
            if is_early and (out_of_time or (is_dear and not budget.ends_when_clear)):
                break
        return self.sum_up(found, starts, began)

    def sum_up(self, found: stats.Estimate, starts: list[list[float]], began: float) -> Outcome:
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

    @abc.abstractmethod
    def _next_pair(self) -> tuple[list[Side], list[bool]]:
        """Its sides with their turns, and for each round whether the candidate went first."""

    def _try_loader(self, candidate: Side, references: Sequence[Side]) -> None:
        """Once in a race, when the candidate looks faster. Its worker must still be there."""
        before = statistics.fmean(t.step_seconds for side in references for t in side.turns)
        speedup = before / statistics.fmean(turn.step_seconds for turn in candidate.turns)
        for side, sign in ((candidate, 1), *((each, -1 / len(references)) for each in references)):
            speedup *= statistics.fmean(work or 1 for work in self.work_of([side])[0]) ** sign
        if self._has_tried_loader or math.log(speedup) < stats.THRESHOLD:
            return
        if prefetching.flatters(candidate, speedup, self._epoch_starts([candidate] * 2)[0]):
            self.timeouts.empties_queues = True
            raise Flattered
        self._has_tried_loader = True

    def _epoch_starts(self, pair: Sequence[Side]) -> list[float]:
        """Each side's loader start-up: from later epochs if both had one, else the first's."""
        first = not all(side.epoch_start(first=False) for side in pair)
        return [side.epoch_start(first) or 0.0 for side in pair]

    def work_of(self, pair: Sequence[Side]) -> list[list[float | None]]:
        """For each side and turn, what a step's time is to be divided by."""
        return [[None] * len(side.turns) for side in pair]

    def _record(self, pair: list[Side], orders: list[bool], shares: list[float]) -> None:
        turns = zip(orders, pair[0].turns, pair[1].turns, *self.work_of(pair), strict=False)
        self._rounds += (
            Round(
                pair=len(self._pairs),
                candidate_first=candidate_first,
                reference_ms=1000 * (reference.step_seconds + shares[0]),
                candidate_ms=1000 * (candidate.step_seconds + shares[1]),
                reference_steps=reference.steps,
                candidate_steps=candidate.steps,
                reference_work=before,
                candidate_work=after,
            )
            for candidate_first, reference, candidate, before, after in turns
        )
        self._pairs.append(pair)

    def _play_round(self, pair: Sequence[Side], paces: Sequence[Pace], orders: list[bool]) -> None:
        """Adds to `orders` whether the candidate went first."""
        # Random, but balanced in each two rounds, so that going first favours neither.
        orders.append(not orders[-1] if len(orders) % 2 else random.random() < 0.5)
        for index in (1, 0) if orders[-1] else (0, 1):
            pair[index].turn(paces[index], measured=True)
            self.monitor.after_turn()
