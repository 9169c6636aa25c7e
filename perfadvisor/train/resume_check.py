"""Crashes a training, resumes it, and compares it step by step with an unbroken one."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput, Failure
from perfadvisor.measure.cards import Card
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.scratch import Scratch
from perfadvisor.report.train_results import Crash, Divergence, ResumeResult
from perfadvisor.train.ranks import Event, Plan, RankDied, Ranks
from perfadvisor.train.summary import training_header
from perfadvisor.workload.host import WorkloadHost

DEFAULT_STEPS = 30
#: In the order in which one leads to the next.
_COMPARED = ("data", "gradient norm", "weight norm")


def plan_crashes(steps: int | None, crashes: Sequence[int]) -> tuple[int, list[int]]:
    steps = steps or (max(crashes) + max(3, max(crashes) // 10) if crashes else DEFAULT_STEPS)
    crashes = sorted(set(crashes or (max(1, steps // 2), max(1, steps * 5 // 6))))
    if crashes[0] < 1 or crashes[-1] > steps:
        raise BadInput(f"--crash-at takes steps from 1 to --steps, which is {steps}.")
    return steps, crashes


def _read(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def first_divergence(
    unbroken: Sequence[dict[str, Any]], resumed: Sequence[dict[str, Any]]
) -> Divergence | None:
    expected = {(each["step"], each["rank"]): each for each in unbroken}
    found = [
        Divergence(
            step=each["step"],
            rank=each["rank"],
            what=what,
            unbroken=str(expected[each["step"], each["rank"]][what]),
            resumed=str(each[what]),
        )
        for each in resumed
        for what in _COMPARED
        if each[what] != expected[each["step"], each["rank"]][what]
    ]
    return min(found, key=lambda d: (d.step, _COMPARED.index(d.what), d.rank), default=None)


def check_resume(
    scratch: Scratch,
    host: WorkloadHost,
    cards: Sequence[Card],
    steps: int,
    crash_steps: Sequence[int],
    on_activity: Callable[[str], None],
) -> ResumeResult:
    # Often enough that the first crash has a checkpoint behind it, and steps to do again.
    every = min(host.config.checkpoint_every, max(1, crash_steps[0] * 2 // 3))
    config = host.config.unless_given({"checkpoint_every": every})
    if config.checkpoint_every >= crash_steps[-1]:
        config = config.model_copy(update={"checkpoint_every": every})
    config = config.model_copy(update={"save_checkpoint": True, "log_to_tensorboard": False})
    ranks = Ranks(scratch, dataclasses.replace(host, config=config), cards, None)
    starts: list[int] = []

    def note_start(event: Event) -> None:
        if event["event"] == "started":
            starts.append(event["steps"])

    def run(folder: Path, crash_at: int | None = None) -> Event:
        plan = Plan(str(folder), steps, None, str(folder / "fingerprints"), crash_at)
        return ranks.run(plan, note_start, saves_on_signal=False)

    whole, broken = scratch.new_folder(), scratch.new_folder()
    resumed_at = []
    try:
        on_activity(f"the unbroken run, {steps} steps")
        unbroken = run(whole)
        for step in crash_steps:
            on_activity(f"the run that crashes at step {step}")
            try:
                run(broken, step)
            except RankDied:
                if all(each["step"] != step for each in _read(broken / "fingerprints")):
                    raise
            resumed_at.append(starts[-1])
        on_activity("the last resume")
        resumed = run(broken)
    except RankDied as death:
        raise Failure(f"the training failed: {death}") from None
    resumed_at = [*resumed_at[1:], starts[-1]]
    if not any(resumed_at):
        raise BadInput(
            "every crash came before the first checkpoint, so no resume was checked. Crash later."
        )
    divergence = first_divergence(_read(whole / "fingerprints"), _read(broken / "fingerprints"))
    labels = [card.label for card in cards]
    warnings = []
    if divergence and divergence.step <= min(filter(None, resumed_at)):
        warnings.append("It differs before any resume: this training does not repeat itself.")
    return ResumeResult(
        environment=describe_environment(host, resumed["statuses"], pinned=False),
        settings={**host.settings(), "optimizations": labels, "steps": steps},
        header=training_header(host, labels),
        warnings=warnings,
        identical=not divergence and unbroken["weights_sha256"] == resumed["weights_sha256"],
        steps=steps,
        crashes=[Crash(step=s, resumed_at=r) for s, r in zip(crash_steps, resumed_at, strict=True)],
        first_difference=divergence,
        weights_sha256=unbroken["weights_sha256"],
        resumed_weights_sha256=resumed["weights_sha256"],
    )
