"""The coordinator's half of the numerics check. It runs the workers that `numerics` judges."""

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
    GetStatus,
    Mode,
    WatchCasts,
)
from perfadvisor.results.plugin_info import PluginInfo, changing_batches, stack_label

Judge = Callable[[CheckReport, CheckReport, CheckReport], numerics.Judgement]


@dataclass
class Checked:
    """The result of one stack's numerics check."""

    judgement: numerics.Judgement
    #: Whether the last plugin of the stack says that it took effect.
    in_effect: bool | None
    detail: str | None = None
    #: How much longer its first steps took than the baseline's.
    one_off_seconds: float = 0.0
    precision: str = "fp32"
    #: The first rank's report.
    report: CheckReport | None = None
    #: The answers of the plugins that were asked about the training.
    answers: list[Answer] = field(default_factory=list)
    #: The length in steps of an edited script's whole training, if it is known.
    total_steps: int | None = None


@dataclass
class Checker:
    """Checks whether a stack trains the same as a recorded reference run.

    A control is a rerun of the reference with rounding-sized noise. Its distance from the reference
    sets the tolerance.
    """

    start: Callable[[Sequence[PluginInfo], Mode, Target | None], Worker]
    timeouts: Timeouts
    folder: str
    mode: Mode
    on_notice: Callable[[str], None]
    on_warning: Callable[[str], None]
    #: The plugins that are on in the reference run. With none, it is the baseline.
    reference: Sequence[PluginInfo] = ()

    def record(self, worker: Worker, lead_steps: int) -> None:
        """Record the reference's checked steps, on a worker that has warmed up for `lead_steps`."""
        self._lead_steps = lead_steps
        self.baseline = self._checked_steps(worker, record=True)
        self.mode.may_use_rng = any(report.drew for report in self.baseline)
        self._controls: dict[tuple[float, int], list[CheckReport]] = {}
        self._may_record_again = True

    def run_up_to_check(self, worker: Worker) -> float:
        """Run the warm-up steps. Return how much longer they took than the baseline's."""
        timed_worker = TimedWorker(worker, self.timeouts)
        timed_worker.wait_until_ready()
        seconds = timed_worker.run_block(BlockSize(self._lead_steps)).step_seconds
        slowdown = seconds / self.timeouts.step_seconds
        if worker.stack and seconds > 1 and slowdown > 5:
            self.on_notice(
                f"{stack_label(worker.stack)}: its first steps take {seconds:.1f} s each, "
                f"{slowdown:.0f}× the baseline's. A few more will show whether that lasts."
            )
        script = timed_worker.status.script
        first = script.first_step_seconds if script else 0.0
        return first + (seconds - self.timeouts.step_seconds) * self._lead_steps

    def _checked_steps(self, worker: Worker, **options: Any) -> list[CheckReport]:
        timeout = self.timeouts.seconds(worker.stack, steps=4)
        return worker.ask(CheckSteps(self.folder, **options), timeout)

    def _control(self, precisions: Sequence[str], stack: Sequence[PluginInfo]) -> list[CheckReport]:
        """Return the control's reports for the coarsest of these precisions. They are cached."""
        bits = min((numerics.BITS[name] for name in precisions if name in numerics.BITS), default=0)
        precisions = [*precisions, *("bf16" for plugin in stack if plugin.changes == "gradients")]
        noise = max(numerics.NOISE[name] for name in precisions)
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

    def _record_again_if_needed(self, controls: list[CheckReport]) -> bool:
        """Record the reference again if the control started differently. Return whether it did.

        That happens if the control is a fork, or if the script picks its own random seed.
        """
        pairs = list(zip(self.baseline, controls, strict=True))
        weights_differ = any(recorded.start != control.start for recorded, control in pairs)
        samples_differ = any(recorded.loaded != control.loaded for recorded, control in pairs)
        if not (self._may_record_again and (weights_differ or samples_differ)):
            return False
        if weights_differ:
            self.mode.spare_bytes = 0
        self._record_anew()
        self._may_record_again = False
        return True

    def _record_anew(self) -> None:
        with self.start(self.reference, self.mode, None) as worker:
            self.run_up_to_check(worker)
            self.record(worker, self._lead_steps)

    def against(self, stack: Sequence[PluginInfo], folder: str) -> "Checker":
        """Return a checker whose reference run has `stack` applied."""
        other = replace(self, folder=folder, mode=replace(self.mode), reference=stack)
        other._lead_steps = self._lead_steps
        other._record_anew()
        return other

    def _adds_casts(self, stack: Sequence[PluginInfo], report: CheckReport) -> bool:
        """Whether the stack is uncompiled, and uses a 16-bit type that the reference does not."""
        # Casts in compiled code cannot be observed, but a precision is first checked uncompiled.
        is_lower = (
            report.precision in ("bf16", "fp16") and self.baseline[0].precision != report.precision
        )
        return is_lower and not self.timeouts.may_compile(stack)

    def _observe_casts(self, worker: Worker) -> list[CastLoss]:
        """Return what casts to 16 bits lose. This can fail, so it is a worker's last job."""
        try:
            ranks = worker.ask(WatchCasts(), self.timeouts.seconds(worker.stack, steps=4))
        except WorkerFailed as failure:
            self.on_warning(
                f"The casts to 16 bits in {stack_label(worker.stack)} could not be checked for "
                f"lost precision: {failure}."
            )
            return []
        return [loss for losses in ranks for loss in losses]

    def _reference_casts(self) -> list[CastLoss]:
        with self.start(self.reference, self.mode, None) as worker:
            self.run_up_to_check(worker)
            return self._observe_casts(worker)

    def check(
        self,
        stack: Sequence[PluginInfo],
        target: Target | None = None,
        ask: Sequence[PluginInfo] = (),
    ) -> Checked:
        """Check `stack` against the reference. Raises `WorkerFailed`.

        With `target`, the stack runs on that training, such as an edited script. The plugins in
        `ask` are asked about the training after the checked steps.
        """
        different_rng = any(plugin.changes == "random_draws" for plugin in stack)
        with self.start(stack, self.mode, target) as worker:
            one_off = self.run_up_to_check(worker)
            reports = self._checked_steps(worker, replay=different_rng)
            seconds = self.timeouts.seconds(stack)
            # A length that comes from the script's loops is known only after a few steps.
            script = worker.ask(GetStatus(), seconds)[0].script if target else None
            length = script.schedule.steps if script else None
            answers = [worker.ask(AskPlugin(plugin.spec), seconds)[0] for plugin in ask]
            casts = self._observe_casts(worker) if self._adds_casts(stack, reports[0]) else []
        # The reference's plugins may use different random numbers too.
        different_rng |= any(plugin.changes == "random_draws" for plugin in self.reference)
        # In another target, the script's own options may pad or split the batches differently.
        judge: Judge = partial(
            numerics.judge_same_steps if target else numerics.judge, different_rng=different_rng
        )
        added = [plugin for plugin in stack if plugin not in self.reference]
        if changing_batches(added) or (len(added) == 1 and added[0].is_tried):
            judge = numerics.judge_own_batches
        elif any(plugin.is_tried for plugin in added):
            # Each --try option has already been judged alone, by the branch above.
            judge = partial(numerics.judge_same_steps, different_rng=different_rng)
        if len(reports) != len(self.baseline):
            return Checked(numerics.Judgement("differs", "its number of ranks differs"), None)
        noise_free = list(map(numerics.noise_free_control, self.baseline, reports))
        # A stack that passes at the tightest tolerance needs no control run.
        if (judgement := self._judge(reports, noise_free, judge)).answer != "same":
            controls = self._control([self.baseline[0].precision, reports[0].precision], stack)
            if self._record_again_if_needed(controls):
                # The second check finds the caches warm, so it may miss the one-off cost.
                second_check = self.check(stack, target, ask)
                return replace(
                    second_check, one_off_seconds=max(one_off, second_check.one_off_seconds)
                )
            judgement = self._judge(reports, controls, judge)
        if numerics.harmful_casts(casts):  # only then is it worth running the reference again
            harmful = numerics.harmful_casts(casts, self._reference_casts())
            if harmful:
                judgement = numerics.judge_cast(harmful[0])
        report = reports[0]
        in_effect, detail = (report.in_effect[-1], report.details[-1]) if stack else (None, None)
        return Checked(
            judgement, in_effect, detail, one_off, report.precision, report, answers, length
        )
