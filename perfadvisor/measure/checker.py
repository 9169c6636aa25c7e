"""The coordinator's half of the numerics check: the baseline's record, the controls, each stack."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from perfadvisor.measure import numerics
from perfadvisor.measure.blocks import BlockSize
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.target import Target
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import (
    Answer,
    AskPlugin,
    CastLoss,
    CheckReport,
    CheckSteps,
    Mode,
    WatchCasts,
)
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, stack_label

Judge = Callable[[CheckReport, CheckReport, CheckReport], numerics.Judgement]


@dataclass
class Checked:
    judgement: numerics.Judgement
    #: Whether the last plugin of the stack says that it took effect.
    in_effect: bool | None
    detail: str | None = None
    #: What its first steps took beyond the baseline's.
    one_off_seconds: float = 0.0
    precision: str = "fp32"
    #: What the first rank said.
    report: CheckReport | None = None
    #: The answers of the plugins that were asked about the training.
    answers: list[Answer] = field(default_factory=list)


@dataclass
class Checker:
    start: Callable[[Sequence[PluginInfo], Mode, Target | None], Worker]
    timeouts: Timeouts
    folder: str
    mode: Mode
    on_notice: Callable[[str], None]
    #: What is on in the run that others are compared with.
    reference: Sequence[PluginInfo] = ()

    def record(self, worker: Worker, lead_steps: int) -> None:
        """`worker` is a baseline that has taken `lead_steps` since it was ready."""
        self._lead_steps = lead_steps
        self.baseline = self._checked_steps(worker, record=True)
        self.mode.may_use_rng = any(report.drew for report in self.baseline)
        self._controls: dict[tuple[float, int], list[CheckReport]] = {}
        self._may_record_again = True

    def run_up_to_check(self, worker: Worker) -> float:
        """Returns what the steps took beyond the baseline's."""
        timed = TimedWorker(worker, self.timeouts)
        timed.wait_until_ready()
        seconds = timed.run_block(BlockSize(self._lead_steps)).step_seconds
        slowdown = seconds / self.timeouts.step_seconds
        if worker.stack and seconds > 1 and slowdown > 5:
            self.on_notice(
                f"{stack_label(worker.stack)}: its first steps take {seconds:.1f} s each, "
                f"{slowdown:.0f}× the baseline's. A few more will show whether that lasts."
            )
        first = timed.status.script.first_step_seconds if timed.status.script else 0.0
        return first + (seconds - self.timeouts.step_seconds) * self._lead_steps

    def _checked_steps(self, worker: Worker, **options: Any) -> list[CheckReport]:
        timeout = self.timeouts.seconds(worker.stack, steps=4)
        return worker.ask(CheckSteps(self.folder, **options), timeout)

    def _control(self, precisions: Sequence[str], stack: Sequence[PluginInfo]) -> list[CheckReport]:
        bits = min((numerics.BITS[p] for p in precisions if p in numerics.BITS), default=0)
        precisions = [*precisions, *("bf16" for plugin in stack if plugin.changes == "gradients")]
        noise = max(numerics.NOISE[each] for each in precisions)
        if (noise, bits) not in self._controls:
            with self.start(self.reference, self.mode, None) as worker:
                self.run_up_to_check(worker)
                self._controls[noise, bits] = self._checked_steps(worker, noise=noise, bits=bits)
        return self._controls[noise, bits]

    def _judge(
        self, reports: list[CheckReport], controls: list[CheckReport], judge: Judge
    ) -> numerics.Judgement:
        ranks = zip(self.baseline, reports, controls, strict=True)
        return numerics.worst_of([judge(*rank) for rank in ranks])

    def _recorded_again(self, controls: list[CheckReport]) -> bool:
        """If the control began otherwise: it is a fork, or the script draws a seed of its own."""
        pairs = list(zip(self.baseline, controls, strict=True))
        other_weights = any(mine.start != theirs.start for mine, theirs in pairs)
        other_samples = any(mine.loaded != theirs.loaded for mine, theirs in pairs)
        if not (self._may_record_again and (other_weights or other_samples)):
            return False
        if other_weights:
            self.mode.spare_bytes = 0
        self._record_anew()
        self._may_record_again = False
        return True

    def _record_anew(self) -> None:
        with self.start(self.reference, self.mode, None) as worker:
            self.run_up_to_check(worker)
            self.record(worker, self._lead_steps)

    def against(self, stack: Sequence[PluginInfo], folder: str) -> "Checker":
        """One that compares with `stack`, in place of the baseline."""
        other = replace(self, folder=folder, mode=replace(self.mode), reference=stack)
        other._lead_steps = self._lead_steps
        other._record_anew()
        return other

    def _adds_casts(self, stack: Sequence[PluginInfo], report: CheckReport) -> bool:
        # Compiled code cannot be watched, and a precision is checked without it first.
        is_lower = (
            report.precision in ("bf16", "fp16") and self.baseline[0].precision != report.precision
        )
        return is_lower and not self.timeouts.may_compile(stack)

    def _watch_casts(self, worker: Worker) -> list[CastLoss]:
        """A worker's last job, and allowed to fail: not every script can be followed."""
        with contextlib.suppress(WorkerFailed):
            ranks = worker.ask(WatchCasts(), self.timeouts.seconds(worker.stack, steps=4))
            return [each for rank in ranks for each in rank]
        return []

    def _baselines_casts(self) -> list[CastLoss]:
        with self.start(self.reference, self.mode, None) as worker:
            self.run_up_to_check(worker)
            return self._watch_casts(worker)

    def check(
        self,
        stack: Sequence[PluginInfo],
        target: Target | None = None,
        ask: Sequence[PluginInfo] = (),
    ) -> Checked:
        """With `target`, that training is checked in place of the baseline's own."""
        different_rng = any(plugin.changes == "random_draws" for plugin in stack)
        with self.start(stack, self.mode, target) as worker:
            one_off = self.run_up_to_check(worker)
            reports = self._checked_steps(worker, replay=different_rng)
            seconds = self.timeouts.seconds(stack)
            answers = [worker.ask(AskPlugin(plugin.spec), seconds)[0] for plugin in ask]
            casts = self._watch_casts(worker) if self._adds_casts(stack, reports[0]) else []
        # A script's own option may pad its samples otherwise.
        different_rng |= any(plugin.changes == "random_draws" for plugin in self.reference)
        judge: Judge = partial(
            numerics.judge, different_rng=different_rng, may_pad=target is not None
        )
        added = [plugin for plugin in stack if plugin not in self.reference]
        if changing_batches(added) or (len(added) == 1 and added[0].is_tried):
            judge = numerics.judge_own_switch
        elif any(plugin.is_tried for plugin in added):  # each of which has had that check alone
            judge = partial(numerics.judge_same_steps, different_rng=different_rng)
        if len(reports) != len(self.baseline):
            return Checked(numerics.Judgement("differs", "it has another number of ranks"), None)
        flawless = list(map(numerics.noise_free_control, self.baseline, reports))
        # What passes at the tightest tolerance needs no control to widen it.
        if (judgement := self._judge(reports, flawless, judge)).answer != "same":
            controls = self._control([self.baseline[0].precision, reports[0].precision], stack)
            if self._recorded_again(controls):
                again = self.check(stack, target, ask)  # which finds its caches warm
                return replace(again, one_off_seconds=max(one_off, again.one_off_seconds))
            judgement = self._judge(reports, controls, judge)
        if numerics.harmful_casts(casts):
            for worst in numerics.harmful_casts(casts, self._baselines_casts())[:1]:
                judgement = numerics.judge_cast(worst)
        said = reports[0]
        in_effect, detail = (said.in_effect[-1], said.details[-1]) if stack else (None, None)
        return Checked(judgement, in_effect, detail, one_off, said.precision, said, answers)
