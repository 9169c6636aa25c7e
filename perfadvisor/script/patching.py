"""How a ladder on a script ends: the edits, the patch, and a race to confirm the patch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.files import write_atomically
from perfadvisor.measure.budget import Budget
from perfadvisor.measure.runner import Runner, Survey
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.results.cards import Card
from perfadvisor.results.races import LadderResult, Patch
from perfadvisor.script.edits import advise
from perfadvisor.script.target import ScriptTarget


def conclude(
    result: LadderResult,
    recommended: Sequence[Card],
    survey: Survey,
    runner: Runner,
    patch_file: Path | None,
    budget: Budget,
) -> None:
    result.edits, editor = advise(survey.statuses[0], recommended)
    if patch_file is None:
        return
    changed = editor.changed_files()
    if not changed:
        result.warnings.append(f"{patch_file} was not written: no recommended edit is mechanical.")
        return
    write_atomically(patch_file, editor.diff())
    result.patch = Patch(file=str(patch_file))
    folder = runner.scratch.new_folder()
    replacements = {file: str(folder / str(number)) for number, file in enumerate(changed)}
    for file, content in changed.items():
        Path(replacements[file]).write_bytes(content)
    assert isinstance(runner.target, ScriptTarget)
    patched = dataclasses.replace(runner.target, replacements=replacements)
    try:
        outcome = runner.race([], [], budget, candidate_target=patched)
    except WorkerFailed as failure:
        result.patch.verdict, result.patch.reason = "failed", str(failure)
        return
    result.patch.speedup, result.patch.verdict = outcome.estimate.interval, outcome.estimate.verdict
    if outcome.diverged:
        result.patch.verdict, result.patch.reason = "changes_results", "its weights became NaN"
    result.patch.rounds = outcome.rounds
