"""`perfadvisor advise`: finds where the time goes, in saved traces or in a live run."""

import gc
import shutil
from collections.abc import Sequence
from pathlib import Path

from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.commands._job import Job
from perfadvisor.errors import BadInput
from perfadvisor.report.printing import print_result
from perfadvisor.results.advice import AdviseResult


def _advise_on_files(job: Job, traces: Sequence[Path]) -> AdviseResult:
    live_options = {
        "--opt": job.opt,
        "--budget": job.budget.strict,
        "--training": job.training,
        "--total-steps": job.total_steps,
    }
    live_flags = [flag for flag, value in live_options.items() if value]
    if misplaced := [*job.request.flags(), *live_flags, *job.command]:
        raise BadInput(f"{misplaced[0]} is for a live profile, and cannot be used with traces.")
    if traces[0].suffix == ".ipynb":
        raise BadInput(f"{traces[0]} is not a trace. To profile a notebook: advise -- {traces[0]}")
    if traces[0].suffix == ".py" or (not traces[0].exists() and shutil.which(traces[0])):
        raise BadInput(
            f"{traces[0]} is not a trace. To profile a script: advise -- python train.py"
        )
    job.outputs.require_writable(inputs=traces)
    # Garbage collection would take a tenth of the time, and reading creates no cycles.
    gc.disable()
    warnings: list[str] = []
    timelines = read_timelines(traces, warnings.append)
    result = advise_on(timelines, rule_locations(job.plugins), Subject(), warnings)
    job.outputs.write_json(result)
    job.outputs.write_pages(result)
    return result


def advise(job: Job, traces: Sequence[Path]) -> None:
    if traces:
        result = _advise_on_files(job, traces)
    else:
        # This is imported late, so that reading traces starts quickly and works on any system.
        from perfadvisor.commands._live_advice import advise_on_training

        result = advise_on_training(job)
    print_result(result)
