"""`perfadvisor run`: runs one configuration, with NVTX ranges and optionally a trace."""

import gzip
import re
import sys
from dataclasses import replace
from pathlib import Path

from perfadvisor.commands._job import Job
from perfadvisor.commands._setup import choose_stack, validate
from perfadvisor.files import require_writable, write_atomically
from perfadvisor.measure.single_run import run_briefly
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Mode, Profiling
from perfadvisor.report.folder import ResultFolder
from perfadvisor.results.timing import RunResult
from perfadvisor.script.real_run import run_script
from perfadvisor.script.staging import stage
from perfadvisor.script.target import ScriptTarget
from perfadvisor.workload.target import WorkloadTarget

TRACED_SCRIPT_STEPS = 10
_NO_STEP = "no step ran after the warm-up"
#: For each device, the steps inside the PROFILE range and the warm-up steps before it.
DEFAULTS = {"cpu": (10, 3), "cuda": (100, 20)}


def _with_defaults(
    profiling: Profiling, warm_up: int | None, defaults: tuple[int | None, int]
) -> Profiling:
    return replace(
        profiling,
        steps=profiling.steps or defaults[0],
        warm_up=defaults[1] if warm_up is None else warm_up,
    )


def _keep_traces(folder: Path, target: Path) -> None:
    """Copy the traces to `target`. Ranks other than 0 get their rank added to the file name."""
    if not (files := sorted(folder.glob("rank*.json"))):
        print(f"perfadvisor: {target} was not written: {_NO_STEP}.", file=sys.stderr)
    for file in files:
        name = re.sub(r"(\.json(?!.*\.json).*)?$", rf".{file.stem}\1", target.name, count=1)
        path = target if file.stem == "rank0" else target.with_name(name)
        require_writable(path)
        content = file.read_bytes()
        write_atomically(path, gzip.compress(content, 3) if path.suffix == ".gz" else content)
        print(f"Trace: {path}", file=sys.stderr)


def run(job: Job, requested: Profiling, warm_up: int | None, trace: Path | None) -> None:
    validate(job, trace)
    code = 0
    result: RunResult | None
    with ResultFolder.create("run", job.outputs) as folder, Scratch() as scratch:
        catalog = job.catalog(scratch)
        chosen = choose_stack(job, catalog)
        traces = scratch.new_folder() if trace else None
        requested = replace(requested, trace_into=str(traces) if traces else None)
        if job.command:
            defaults = (TRACED_SCRIPT_STEPS if trace else None, 3)
            mode = Mode(pin_allocator=False, profiling=_with_defaults(requested, warm_up, defaults))
            script = ScriptTarget(
                job.command, stage(scratch.new_folder(), chosen), scratch.folder, None
            )
            code, result = run_script(script, chosen, mode, scratch.new_folder())
        else:
            target = WorkloadTarget.prepare(job.config, catalog.machine, scratch.folder)
            defaults, config = DEFAULTS[target.placement.device], target.config
            if config.enable_profiling:  # Use the steps that `train` would profile.
                steps = config.profiling_iters_per_epoch
                defaults = steps, steps * (config.profiling_epoch_start - 1)
                requested = replace(requested, sync_ranges=True)
            profiling = _with_defaults(requested, warm_up, defaults)
            mode = Mode(
                pin_allocator=False, show_output=True, keep_losses=True, profiling=profiling
            )
            result = run_briefly(scratch, target, chosen, mode)
            result = result if target.placement.is_first else None
            if result:
                # This import is late, so that a script's run does not wait for it.
                from perfadvisor.report.printing import print_result

                print_result(result)
        if trace and traces:
            _keep_traces(traces, trace)
        if result:
            folder.save(result)
            folder.print_location()
    sys.exit(code if code >= 0 else 128 - code)
