"""`perfadvisor verify`: compares the loss curves of full baseline and candidate runs."""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path

from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.commands._setup import (
    choose_stack,
    explain_failure,
    protected_script,
    validate,
)
from perfadvisor.errors import BadInput
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.protocol import Machine
from perfadvisor.report.folder import ResultFolder
from perfadvisor.report.printing import print_result
from perfadvisor.script.editing.patch_file import patched_copies
from perfadvisor.script.staging import parse_command, validate_command
from perfadvisor.trainer.messages import TrainPlan, TrainTarget
from perfadvisor.verify.verifier import Verifier
from perfadvisor.workload.cluster import require_no_launcher
from perfadvisor.workload.target import WorkloadTarget

WORKLOAD_STEPS = 200
_HOW_LONG = "The baseline runs at least three times and the candidate once, each {length}."


def _trainings(
    job: Job, machine: Machine, scratch: Scratch, steps: int
) -> tuple[Callable[[], Target], dict[str, str]]:
    """Return a factory for runs of the built-in workload, and the header that describes them.

    Each run validates and saves at its end, as `train` does.
    """
    target = WorkloadTarget.prepare(job.config, machine, scratch.folder, test=True)

    def training() -> Target:
        plan = TrainPlan(str(scratch.new_folder()), steps)
        return TrainTarget(**vars(target), plan=plan, optimizations=[])

    return training, target.header()


def verify(job: Job, steps: int | None, patch: Path | None, candidate: str | None) -> None:
    if not job.command:
        require_no_launcher("verify, on the built-in workload,")
    validate(job)
    if (patch or candidate) and not job.command:
        raise BadInput("--patch and --candidate are for your own script. Name it after --.")
    if not (job.names or patch or candidate):
        raise BadInput("there is nothing to verify. Give --opt A,B, or --patch FILE.")
    job.outputs.refuse_overwriting([patch] if patch else [])
    command = job.command
    if candidate is not None:
        validate_command(command := parse_command("--candidate", candidate))
        job.outputs.refuse_named_in(command)
    join(job, "verify", job.command, command)
    with ResultFolder.create("verify", job.outputs) as folder, Scratch(job.nodes) as scratch:
        copies = patched_copies(patch, scratch.new_folder()) if patch else {}
        catalog = job.catalog(scratch)
        stack = choose_stack(job, catalog)
        factories: tuple[Callable[[], Target], Callable[[], Target]]
        if job.command:
            script = protected_script(job, stack, scratch)
            changed = dataclasses.replace(script, command=command, replacements=copies)
            factories, header = (
                (lambda: script, lambda: changed),
                {"Script": shlex.join(job.command)},
            )
            length = f"for {steps:,} steps" if steps else "to its end; --steps N stops sooner"
        else:
            training, header = _trainings(job, catalog.machine, scratch, steps or WORKLOAD_STEPS)
            factories, length = (training, training), f"for {steps or WORKLOAD_STEPS:,} steps"
            steps = None  # The workload's plan already has the number of steps.
        changes = [
            candidate,
            patch and f"patched by {patch}",
            ", ".join(plugin.label for plugin in stack),
        ]
        header["Candidate"] = "; ".join(map(str, filter(None, changes)))
        with Display() as display:
            display.notice(_HOW_LONG.format(length=length))
            try:
                verifier = Verifier(
                    scratch,
                    *factories,
                    stack,
                    steps,
                    job.timeout,
                    display.activity,
                    folder.save_log,
                )
                result = verifier.result()
            except WorkerFailed as failure:
                subject = header.get("Script", "the baseline")
                raise explain_failure(failure, subject, folder, factories[0]()) from None
        result.header = header | ({"Network": script.network.describe()} if job.command else {})
        folder.save(result)
        print_result(result)
        folder.print_location()
    if result.verdict in ("differs", "failed"):
        raise SystemExit(1)
