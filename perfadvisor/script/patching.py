"""How a ladder on a script ends: the edits, the patch, and a race to confirm the patch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.policy.forecast import Cost
from perfadvisor.measure.runner import Runner
from perfadvisor.measure.survey import Survey
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.results.cards import Card
from perfadvisor.results.races import LadderResult, Patch
from perfadvisor.script.edits import advise
from perfadvisor.script.target import ScriptTarget


def write(
    result: LadderResult, cards: Sequence[Card], survey: Survey, runner: Runner, patch_file: Path
) -> ScriptTarget | None:
    """Returns the script as the patch leaves it."""
    _, editor = advise(survey.statuses[0], cards)
    changed = editor.changed_files()
    if not changed:
        why = "none of the edits is mechanical" if cards else "there is no optimization to keep"
        result.warnings.append(f"{patch_file} was not written: {why}.")
        return None
    write_atomically(patch_file, editor.diff())
    result.patch = Patch(file=str(patch_file))
    folder = runner.scratch.new_folder()
    replacements = {file: str(folder / str(number)) for number, file in enumerate(changed)}
    for file, content in changed.items():
        Path(replacements[file]).write_bytes(content)
    assert isinstance(runner.target, ScriptTarget)
    return dataclasses.replace(runner.target, replacements=replacements)


def check(result: LadderResult, runner: Runner, patched: ScriptTarget) -> None:
    patch = result.patch
    assert patch is not None
    try:
        runner.timeouts.slow_start = True
        judgement = runner.check([], patched).judgement
    except WorkerFailed as failure:
        patch.verdict, patch.reason = "failed", str(failure)
    except OutOfTime:
        patch.reason = "not checked: no time was left"
    else:
        patch.numerics = judgement.answer
        patch.verdict = "changes_results" if judgement.answer == "differs" else None
        patch.reason = "; ".join(
            filter(None, (f"numerics {judgement.answer}", judgement.reason, "not timed"))
        )


def race(
    result: LadderResult, runner: Runner, patched: ScriptTarget, cost: Cost, budget: Budget
) -> None:
    patch = result.patch
    assert patch is not None
    try:
        if budget.lacks(cost.least / 2):
            raise OutOfTime
        own = budget.portion() if budget.strict else Budget(cost.allowed, strict=False)
        outcome = runner.race([], [], own, candidate_target=patched)
    except WorkerFailed as failure:
        patch.verdict, patch.reason = "failed", str(failure)
    except OutOfTime:
        patch.reason = "not run: no time was left"
    else:
        patch.speedup, patch.verdict = outcome.estimate.interval, outcome.estimate.verdict
        patch.rounds = outcome.rounds
        if outcome.diverged:
            patch.verdict, patch.reason = "changes_results", "its weights became NaN"
        elif patch.verdict == "unclear":
            patch.reason = outcome.estimate.lack
