"""How a ladder on a script ends: the edits, the patch, and a race to confirm the patch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.attach.edits import advise
from perfadvisor.attach.host import ScriptHost
from perfadvisor.files import write_atomically
from perfadvisor.measure.cards import Card
from perfadvisor.measure.lab import Lab, Survey
from perfadvisor.measure.worker import WorkerFailed
from perfadvisor.report.results import LadderResult, Patch


def conclude(
    result: LadderResult,
    recommended: Sequence[Card],
    survey: Survey,
    lab: Lab,
    patch_file: Path | None,
    seconds: float,
    strict: bool,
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
    folder = lab.scratch.new_folder()
    replacements = {file: str(folder / str(number)) for number, file in enumerate(changed)}
    for file, content in changed.items():
        Path(replacements[file]).write_bytes(content)
    assert isinstance(lab.host, ScriptHost)
    patched = dataclasses.replace(lab.host, replacements=replacements)
    try:
        outcome = lab.race([], [], seconds, strict, candidate_host=patched)
    except WorkerFailed as failure:
        result.patch.verdict, result.patch.reason = "failed", failure.cause
        return
    result.patch.speedup, result.patch.verdict = outcome.estimate.interval, outcome.estimate.verdict
    if outcome.diverged:
        result.patch.verdict, result.patch.reason = "changes_results", "its weights became NaN"
    result.patch.rounds = outcome.rounds
