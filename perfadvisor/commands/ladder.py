"""`perfadvisor ladder`: starts a new ladder, or resumes an interrupted one."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

from perfadvisor.commands._job import Job
from perfadvisor.commands._ladder_run import Asked, LadderRun
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._setup import validate
from perfadvisor.errors import BadInput
from perfadvisor.files import require_writable, state_folder
from perfadvisor.masking import remember
from perfadvisor.report.folder import ResultFolder
from perfadvisor.results import resuming
from perfadvisor.results.store import read_result
from perfadvisor.results.timing import LadderResult


def _find_interrupted(asked: Asked) -> tuple[Path, LadderResult, Asked]:
    """Return the folder, result and options of the newest interrupted ladder with these flags.

    If no flags were given, any ladder that was started in the current folder matches.
    """
    files = state_folder().glob("*-ladder-*/result.json")
    for file in sorted(files, key=os.path.getmtime, reverse=True):
        # Skip a ladder that is still running (its folder is locked) or that cannot be read.
        with contextlib.suppress(BadInput, OSError, ValueError), ResultFolder(file.parent):
            result = read_result(file)
            unmasked = resuming.kept(file.parent)
            earlier = Asked.model_validate(
                json.loads(unmasked) if unmasked else result.settings.get("asked")
            )
            matches = earlier == asked or (asked == Asked() and earlier.folder == asked.folder)
            if (
                matches
                and not earlier.no_measure
                and isinstance(result, LadderResult)
                and not result.complete
            ):
                return file.parent, result, earlier
    raise BadInput(
        "no interrupted ladder was started in this folder with these flags. Give the same flags "
        "as before, or only --resume for the latest, or leave --resume out to start a new one."
    )


def ladder(job: Job, keep_all: bool, each: bool, resume: bool, no_measure: bool) -> None:
    asked = Asked.of(job, "ladder", keep_all=keep_all, each=each, no_measure=no_measure)
    earlier = None
    validate(job)
    if resume and no_measure:
        raise BadInput("--no-measure has nothing to resume. Leave --resume out.")
    join(job, "ladder")
    if resume:
        path, earlier, asked = _find_interrupted(asked)
        remember([*asked.command, *asked.tries, *asked.try_env])
        job = dataclasses.replace(job, request=asked.workload)  # The copy drops the cached config.
        job.plugins, job.command, job.patch = asked.plugins, asked.command, asked.patch
        job.tries, job.try_env = asked.tries, asked.try_env
        job.training, job.total_steps = asked.training, asked.total_steps
        if job.patch:
            require_writable(job.patch, is_patch=True)
        folder = ResultFolder(path, job.outputs)
    else:
        folder = ResultFolder.create("ladder", job.outputs)
    with LadderRun(job, asked, folder) as ladder_run:
        ladder_run.run(earlier)
