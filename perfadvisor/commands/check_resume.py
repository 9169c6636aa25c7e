"""`perfadvisor check-resume`: checks that a killed and resumed training ends up identical."""

from collections.abc import Sequence

from perfadvisor.commands._job import Job
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.commands._setup import choose_stack
from perfadvisor.errors import Failure
from perfadvisor.process.scratch import Scratch
from perfadvisor.registry.catalog import read_catalog
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.printing import print_result
from perfadvisor.report.train_tables import describe_divergence
from perfadvisor.trainer import resume_check
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.target import WorkloadTarget


def check_resume(job: Job, steps: int | None, crashes: Sequence[int]) -> None:
    config = job.config
    require_no_launcher("check-resume")
    steps, crashes = resume_check.plan_crashes(steps, crashes)
    with ResultFolder.create("check-resume", job.outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, job.plugins, config.plugins)
        chosen = choose_stack(job, catalog)
        target = WorkloadTarget.prepare(config, catalog.machine, scratch.folder, test=True)
        with Display() as display:
            result = resume_check.check_resume(
                scratch, target, chosen, steps, crashes, display.activity
            )
        folder.save(result)
    print_result(result)
    if not result.identical:
        raise Failure(f"the resumed run differs: {describe_divergence(result)}.")
