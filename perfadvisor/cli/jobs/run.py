"""The work behind `perfadvisor run`."""

import gzip
import sys
from pathlib import Path
from typing import Any

from perfadvisor.attach.host import ScriptHost, why_no_step
from perfadvisor.attach.real_run import run_script
from perfadvisor.attach.staging import stage
from perfadvisor.cli.jobs.choosing import choose_stack
from perfadvisor.cli.jobs.scripts import validate
from perfadvisor.files import write_atomically
from perfadvisor.measure.catalog import read_catalog
from perfadvisor.measure.run_job import run_briefly
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.worker import Mode
from perfadvisor.report import terminal
from perfadvisor.report.folder import Folder
from perfadvisor.report.outputs import Outputs
from perfadvisor.report.results import RunResult
from perfadvisor.report.tables import print_run
from perfadvisor.workload.config import Config
from perfadvisor.workload.host import WorkloadHost
from perfadvisor.workload.request import Request

TRACED_SCRIPT_STEPS = 10
DEFAULTS = {
    "cpu": {"steps": 10, "warm_up": 3},
    "cuda": {"steps": 100, "warm_up": 20},
    "script": {"warm_up": 3},
}


def _completed(profiling: dict[str, Any], kind: str) -> dict[str, Any]:
    return {name: DEFAULTS[kind].get(name) if v is None else v for name, v in profiling.items()}


def _with_config(profiling: dict[str, Any], config: Config) -> dict[str, Any]:
    """The steps that `train` would profile under this config."""
    if not config.enable_profiling:
        return profiling
    steps = config.profiling_iters_per_epoch
    wanted = {"steps": steps, "warm_up": steps * (config.profiling_epoch_start - 1)}
    unset = {name: value for name, value in wanted.items() if profiling[name] is None}
    return profiling | unset | {"sync_ranges": True}


def _keep_traces(folder: Path, target: Path) -> None:
    """The first rank's gets the name that was given, and each other's has its rank in it."""
    files = sorted(folder.glob("rank*.json"))
    if not files:
        print(
            f"perfadvisor: {target} was not written: no step came after the warm-up.",
            file=sys.stderr,
        )
    for file in files:
        stem, dot, suffixes = (
            target.name.rpartition(".json") if ".json" in target.name else (target.name, "", "")
        )
        path = (
            target
            if file.stem == "rank0"
            else target.with_name(f"{stem}.{file.stem}{dot}{suffixes}")
        )
        content = file.read_bytes()
        write_atomically(path, gzip.compress(content, 3) if path.suffix == ".gz" else content)
        print(f"Trace: {path}", file=sys.stderr)


def run_configuration(
    request: Request,
    command: list[str],
    names: list[str] | None,
    plugins: list[Path],
    profiling: dict[str, Any],
    outputs: Outputs,
    trace: Path | None,
) -> None:
    validate(request, command, [*outputs.paths, trace])
    config = request.read()
    code = 0
    result: RunResult | None
    with Folder.create("run", outputs) as folder, Scratch() as scratch:
        catalog = read_catalog(scratch, plugins, config.plugins)
        chosen = choose_stack(catalog, names)
        traces = scratch.new_folder() if trace else None
        if command:
            if trace and profiling["steps"] is None:
                profiling["steps"] = TRACED_SCRIPT_STEPS
            script = ScriptHost(command, stage(scratch.new_folder(), chosen), scratch.folder, None)
            own = scratch.new_folder()
            code, result = run_script(script, chosen, own, _completed(profiling, "script"), traces)
            if code == 0 and not any(own.glob("summary-*")):
                print(f"perfadvisor: nothing was applied, as {why_no_step(own)}.", file=sys.stderr)
        else:
            host = WorkloadHost.prepare(config, catalog, scratch.folder)
            given = _completed(_with_config(profiling, host.config), host.placement.device)
            steps, warm_up = given.pop("steps"), given.pop("warm_up")
            mode = Mode(pin_allocator=False, alone=True, show_output=True, **given)
            result = run_briefly(scratch, host, chosen, mode, steps, warm_up, traces)
            result = result if host.placement.is_first else None
            if result:
                print_run(terminal.console(), result)
                terminal.print_warnings(result)
        if trace and traces:
            _keep_traces(traces, trace)
        if result:
            folder.save(result)
            print(f"Saved to {folder.result_file}", file=sys.stderr)
    sys.exit(code if code >= 0 else 128 - code)
