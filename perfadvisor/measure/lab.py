"""Runs the experiments that a ladder asks for, on real workers."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from perfadvisor.measure import numerics
from perfadvisor.measure.cards import Card, stack_label
from perfadvisor.measure.host import Host
from perfadvisor.measure.interference import Watch, second_worker_fits
from perfadvisor.measure.race import Outcome, Race
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.side import CUDA_WARM_UP_STEPS, Patience, Side
from perfadvisor.measure.turns import Pace
from perfadvisor.measure.worker import Mode, Reply, Worker, WorkerFailed

#: On a CPU, the numerics check comes after as many steps as fit in this time, up to the maximum.
CHECK_LEAD_SECONDS = 0.5
MAX_CHECK_LEAD_STEPS = 12
_CHECKING = Mode(checking=True)
ONE_AT_A_TIME = (
    "Whole runs alternate instead of short turns, {why}. The intervals are wider for it."
)


@dataclass
class Survey:
    """What one run of the baseline showed."""

    statuses: list[Reply]
    step_seconds: float
    samples_per_step: float
    start_seconds: float
    #: By optimization: "unavailable", "in_effect", or "failed" with the WorkerFailed.
    answers: dict[str, Reply] = field(default_factory=dict)


@dataclass
class Checked:
    judgement: numerics.Judgement
    #: Whether the last plugin of the stack says that it took effect.
    in_effect: bool | None


class Lab:
    def __init__(
        self,
        scratch: Scratch,
        host: Host,
        timeout: float | None = None,
        one_at_a_time: bool = False,
    ) -> None:
        self.scratch, self.host = scratch, host
        self.patience = Patience(timeout)
        self.watch = Watch()
        self.on_pair: Callable[[int], None] = lambda number: None
        self.on_notice: Callable[[str], None] = lambda text: None
        self._one_at_a_time = "as asked" if one_at_a_time else None
        self._staggered = False
        self._record = str(scratch.new_folder())
        self._controls: dict[float, list[Reply]] = {}

    def warnings(self) -> list[str]:
        alternating = [ONE_AT_A_TIME.format(why=self._one_at_a_time)] if self._one_at_a_time else []
        return alternating + self.watch.warnings()

    def _start(self, stack: Sequence[Card], mode: Mode) -> Worker:
        return Worker(self.scratch, self.host, stack, mode)

    def survey(self, cards: Sequence[Card]) -> Survey:
        """Run the baseline once: record it for the numerics check, and ask each plugin about it."""
        began = time.monotonic()
        with self._start([], _CHECKING) as worker:
            side = Side(worker, self.patience)
            side.wait_until_ready()
            start_seconds = time.monotonic() - began
            turn = side.turn(Pace(1))
            more = min(MAX_CHECK_LEAD_STEPS - 1, int(CHECK_LEAD_SECONDS / turn.seconds))
            if side.status["device"] == "cuda":
                more = CUDA_WARM_UP_STEPS
            if more:
                side.turn(Pace(more))
            self._lead_steps = 1 + more
            self._baseline = self._checked_steps(worker, record=True)
            turn = side.turn(Pace(max(1, more)))
            side.refresh_status()
            self.patience.start_seconds = start_seconds
            self.patience.step_seconds = turn.step_seconds
            if not self._one_at_a_time and not second_worker_fits(side.statuses):
                self._one_at_a_time = "because two workers do not fit in memory together"
            found = Survey(
                side.statuses, turn.step_seconds, turn.samples / turn.steps, start_seconds
            )
            unasked = self._ask_plugins(worker, cards, found)
        while unasked:  # a plugin took the worker down
            with self._start([], _CHECKING) as worker:
                self._lead_up(worker)
                unasked = self._ask_plugins(worker, unasked, found)
        self.watch.gpu_uuids = {status["gpu"]["uuid"] for status in found.statuses if status["gpu"]}
        self._staggered = bool(self.watch.gpu_uuids) and self.host.steps_before_ready > 0
        return found

    def _ask_plugins(self, worker: Worker, cards: Sequence[Card], found: Survey) -> list[Card]:
        for index, card in enumerate(cards):
            try:
                timeout = self.patience.seconds([])
                found.answers[card.name] = worker.ask("survey", timeout, location=card.location)[0]
            except WorkerFailed as failure:
                found.answers[card.name] = {"failed": failure}
                return list(cards[index + 1 :])
        return []

    def _lead_up(self, worker: Worker) -> None:
        side = Side(worker, self.patience)
        side.wait_until_ready()
        seconds = side.turn(Pace(self._lead_steps)).step_seconds
        slowdown = seconds / self.patience.step_seconds
        if worker.stack and seconds > 1 and slowdown > 5:
            self.on_notice(
                f"{stack_label(worker.stack)}: its first steps take {seconds:.1f} s each, "
                f"{slowdown:.0f}× the baseline's. A few more will show whether that lasts."
            )

    def _checked_steps(
        self, worker: Worker, noise: float | None = None, record: bool = False, replay: bool = False
    ) -> list[Reply]:
        timeout = self.patience.seconds(worker.stack, steps=4)
        arguments = {"folder": self._record, "noise": noise, "record": record, "replay": replay}
        return [{**r, "noise": noise} for r in worker.ask("check_steps", timeout, **arguments)]

    def _control(self, noise: float, started: Worker | None = None) -> list[Reply]:
        if noise not in self._controls:
            with started or self._start([], _CHECKING) as worker:
                self._lead_up(worker)
                self._controls[noise] = self._checked_steps(worker, noise)
        return self._controls[noise]

    def check(self, stack: Sequence[Card]) -> Checked:
        usual = numerics.NOISE[self._baseline[0]["precision"]]
        new_draws = any(card.changes == "random_draws" for card in stack)
        with contextlib.ExitStack() as workers:
            # It will likely need a new control, which can import torch meanwhile.
            spare = None
            if usual not in self._controls and not self._one_at_a_time:
                spare = workers.enter_context(self._start([], _CHECKING))
            with self._start(stack, _CHECKING) as worker:
                self._lead_up(worker)
                reports = self._checked_steps(worker, replay=new_draws)
            precisions = [self._baseline[0]["precision"], reports[0]["precision"]]
            if any(card.changes == "gradients" for card in stack):
                precisions.append("bf16")
            controls = self._control(max(numerics.NOISE[each] for each in precisions), spare)
        ranks = zip(self._baseline, reports, controls, strict=True)
        judgement = numerics.worst_of([numerics.judge(*rank, new_draws) for rank in ranks])
        return Checked(judgement, reports[0]["in_effect"][-1])

    def race(
        self, reference: Sequence[Card], candidate: Sequence[Card], seconds: float, strict: bool
    ) -> Outcome:
        def run() -> Outcome:
            return Race(
                lambda: self._start(reference, Mode()),
                lambda: self._start(candidate, Mode()),
                self.patience,
                self.watch,
                bool(self._one_at_a_time),
                self._staggered,
                self.on_pair,
            ).run(seconds, strict)

        try:
            return run()
        except WorkerFailed as failure:
            if self._one_at_a_time or not failure.out_of_memory:
                raise
        self._one_at_a_time = "because two workers ran out of memory together"
        try:
            return run()
        except WorkerFailed:
            self._one_at_a_time = None  # it was the rung's own fault
            raise
