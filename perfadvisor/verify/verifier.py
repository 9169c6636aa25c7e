"""Runs the baseline, the candidate and reruns of the baseline, and reaches the verdict."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from perfadvisor.measure import stats
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.timeouts import script_error_warnings
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.protocol import MIN_SCRIPT_STEPS, Fault, Proof
from perfadvisor.results.plugin_info import PluginInfo, describe_stack
from perfadvisor.results.verify import VerifyResult
from perfadvisor.verify import curves
from perfadvisor.verify.full_run import FullRun, run_whole

#: Two reruns may agree by chance, so it takes more of them to say `differs`.
MIN_RERUNS, MAX_RERUNS = 2, 5


def whole_speedup(baselines: Sequence[float], candidate: float) -> stats.Estimate:
    """Estimate the speedup from the seconds of whole runs.

    The runs are minutes apart and the candidate has only one, so the interval includes the largest
    variance between processes.
    """
    logs = sorted(map(math.log, baselines))
    middle = statistics.median(logs)
    width = math.hypot(stats.MAX_PROCESS_GAP, max(middle - logs[0], logs[-1] - middle))
    return stats.Estimate(middle - math.log(candidate), width, len(logs), is_obvious=True)


@dataclass
class Verifier:
    scratch: Scratch
    #: These make a new target for every run, so that no run finds another's checkpoints.
    baseline: Callable[[], Target]
    candidate: Callable[[], Target]
    stack: list[PluginInfo]
    #: The step at which a script is stopped, or None to let it finish.
    steps: int | None
    timeout: float | None
    on_activity: Callable[[str], None]
    save_log: Callable[[str, str], str]
    #: The error with which the baseline script itself ends, if it ran enough steps to compare.
    _own_error: Fault | None = None

    def _run(self, name: str, target: Target, stack: list[PluginInfo], rerun: int = 0) -> FullRun:
        different_rng = any(plugin.changes == "random_draws" for plugin in self.stack)
        run = run_whole(
            self.scratch,
            target,
            stack,
            Proof(self.steps, rerun, different_rng),
            self.timeout,
            lambda step: self.on_activity(f"{name}: step {step:,}"),
        )
        fault = run.failure and run.failure.fault
        is_first = not (rerun or self._own_error) and name == "the baseline"
        if fault and is_first and target.kind == "script" and fault.steps >= MIN_SCRIPT_STEPS:
            self._own_error = fault
        if fault and self._own_error and fault.is_like(self._own_error):
            run.failure = None
        return run

    def _baseline(self, rerun: int) -> FullRun:
        name = f"rerun {rerun} of the baseline" if rerun else "the baseline"
        run = self._run(name, self.baseline(), [], rerun)
        if run.failure:
            raise run.failure
        return run

    def result(self) -> VerifyResult:
        """Make the runs and return the verdict. Raises `WorkerFailed` if the baseline fails."""
        baseline, target = self._baseline(0), self.baseline()
        statuses = [status for _, status in sorted(baseline.statuses.items())]
        candidate = self._run("the candidate", self.candidate(), self.stack)
        result = VerifyResult(
            environment=describe_environment(target, statuses, pinned=True),
            settings={**target.settings(), **describe_stack(self.stack)},
            verdict="failed",
            steps=baseline.steps,
            candidate_seconds=candidate.seconds,
            baseline_seconds=[baseline.seconds],
        )
        result.warnings += script_error_warnings(self._own_error)
        if candidate.fallbacks:
            result.first_step, name, why = min(candidate.fallbacks)
            result.reason = (
                f"{name} cannot follow step {result.first_step}: {why}. `perfadvisor run` falls "
                "back and continues without it, but a script with its edit would not"
            )
        elif failure := candidate.failure:
            result.first_step = candidate.steps
            is_late = candidate.steps >= baseline.steps
            where = "after the last step" if is_late else f"at step {candidate.steps}"
            result.reason = f"{where}: {failure}"
            result.log = self.save_log("candidate", failure.output)
        else:
            self._compare(result, baseline, candidate)
        return result

    def _compare(self, result: VerifyResult, baseline: FullRun, candidate: FullRun) -> None:
        reruns: list[curves.Losses] = []
        for number in range(1, MAX_RERUNS + 1):
            rerun = self._baseline(number)
            reruns.append(rerun.losses)
            result.baseline_seconds.append(rerun.seconds)
            comparison = curves.compare(baseline.losses, candidate.losses, reruns)
            if number >= MIN_RERUNS and comparison.answer != "differs":
                break
        result.verdict, result.reason = comparison.answer, comparison.reason
        result.first_step, result.curves = comparison.first_step, comparison.curves
        speed = whole_speedup(result.baseline_seconds, candidate.seconds)
        result.speedup, result.speed_verdict = speed.interval, speed.verdict
