"""Crashes a training, resumes it, and compares it step by step with an uninterrupted one."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from perfadvisor.errors import BadInput, Failure
from perfadvisor.measure.environment import describe_environment
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Sendable
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.training import Crash, Divergence, ResumeResult
from perfadvisor.trainer.messages import Ended, Fingerprint, Started, TrainPlan
from perfadvisor.trainer.running import RankDied, TrainingRun
from perfadvisor.trainer.summary import training_header
from perfadvisor.workload.target import WorkloadTarget

DEFAULT_STEPS = 30


def plan_crashes(steps: int | None, crashes: Sequence[int]) -> tuple[int, list[int]]:
    steps = steps or (max(crashes) + max(3, max(crashes) // 10) if crashes else DEFAULT_STEPS)
    crashes = sorted(set(crashes or (max(1, steps // 2), max(1, steps * 5 // 6))))
    if crashes[0] < 1 or crashes[-1] > steps:
        raise BadInput(f"--crash-at takes steps from 1 to --steps, which is {steps}.")
    return steps, crashes


def first_divergence(unbroken: list[Fingerprint], resumed: list[Fingerprint]) -> Divergence | None:
    expected = {(actual.step, actual.rank): actual.values for actual in unbroken}
    differences = {
        (actual.step, order, actual.rank): Divergence(
            step=actual.step,
            rank=actual.rank,
            what=what,
            unbroken=value,
            resumed=actual.values[what],
        )
        for actual in resumed
        for order, (what, value) in enumerate(expected[actual.step, actual.rank].items())
        if actual.values[what] != value
    }
    return differences[min(differences)] if differences else None


def check_resume(
    scratch: Scratch,
    target: WorkloadTarget,
    plugins: Sequence[PluginInfo],
    steps: int,
    crash_steps: Sequence[int],
    on_activity: Callable[[str], None],
) -> ResumeResult:
    # Save often enough that the first crash has a checkpoint to resume from, and steps to repeat.
    every = min(target.config.checkpoint_every, max(1, crash_steps[0] * 2 // 3))
    config = target.config.unless_given({"checkpoint_every": every})
    if config.checkpoint_every >= crash_steps[-1]:
        config = config.model_copy(update={"checkpoint_every": every})
    config = config.model_copy(update={"save_checkpoint": True, "log_to_tensorboard": False})
    training = TrainingRun(scratch, dataclasses.replace(target, config=config), plugins)
    unbroken_folder, crashed_folder = scratch.new_folder(), scratch.new_folder()
    starts: list[int] = []
    fingerprints: dict[Path, list[Fingerprint]] = {unbroken_folder: [], crashed_folder: []}

    def run(folder: Path, crash_at: int | None = None) -> Ended:
        def note(event: Sendable) -> None:
            if isinstance(event, Started):
                starts.append(event.steps)
            elif isinstance(event, Fingerprint):
                fingerprints[folder].append(event)

        plan = TrainPlan(str(folder), steps, fingerprints=True, crash_at=crash_at)
        return training.run(plan, note, saves_on_signal=False)

    resumed_at = []
    try:
        on_activity(f"the unbroken run, {steps} steps")
        unbroken = run(unbroken_folder)
        for step in crash_steps:
            on_activity(f"the run that crashes at step {step}")
            try:
                run(crashed_folder, step)
            except RankDied:
                if all(fingerprint.step != step for fingerprint in fingerprints[crashed_folder]):
                    raise
            resumed_at.append(starts[-1])
        on_activity("the last resume")
        resumed = run(crashed_folder)
    except RankDied as death:
        raise Failure(f"the training failed: {death}") from None
    resumed_at = [*resumed_at[1:], starts[-1]]
    if not any(resumed_at):
        raise BadInput(
            "every crash came before the first checkpoint, so no resume was checked. Crash later."
        )
    divergence = first_divergence(fingerprints[unbroken_folder], fingerprints[crashed_folder])
    labels = [plugin.label for plugin in plugins]
    warnings = []
    if divergence and divergence.step <= min(filter(None, resumed_at)):
        warnings.append("The runs differ before any resume, so this training is not deterministic.")
    return ResumeResult(
        environment=describe_environment(target, resumed.statuses, pinned=False),
        settings={**target.settings(), "optimizations": labels, "steps": steps},
        header=training_header(target, labels),
        warnings=warnings,
        identical=not divergence and unbroken.weights_sha256 == resumed.weights_sha256,
        steps=steps,
        crashes=[Crash(step=s, resumed_at=r) for s, r in zip(crash_steps, resumed_at, strict=True)],
        first_difference=divergence,
        weights_sha256=unbroken.weights_sha256,
        resumed_weights_sha256=resumed.weights_sha256,
    )
