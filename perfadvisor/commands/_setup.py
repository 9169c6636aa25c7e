"""Validation and set-up shared by the commands that start workers."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from perfadvisor.commands._job import Job
from perfadvisor.errors import BadInput, Failure
from perfadvisor.files import refuse_named_in, require_writable
from perfadvisor.masking import masked
from perfadvisor.measure.budget import suggest_budget_flag
from perfadvisor.measure.discovery import Discovery
from perfadvisor.measure.memory_run import DIVISORS
from perfadvisor.measure.timeouts import HANG_SECONDS
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import MIN_SCRIPT_STEPS
from perfadvisor.registry.catalog import Catalog
from perfadvisor.registry.selection import select_working
from perfadvisor.report.folder import ResultFolder
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.script.network_policy import Network
from perfadvisor.script.protection import Protection, strongest_protection
from perfadvisor.script.staging import stage, validate_command
from perfadvisor.script.target import ScriptTarget
from perfadvisor.workload.config import SCRIPT_KEYS
from perfadvisor.workload.target import WorkloadTarget

if TYPE_CHECKING:
    from perfadvisor.measure.runner import Runner

#: An error message quotes this many lines from the end of a failed worker's output.
LAST_LINES = 12


def validate(job: Job, *more_outputs: Path | None, takes_total_steps: bool = False) -> None:
    """Reject flags that do not fit the target, and output paths that are unsafe to write."""
    if job.command:
        if workload_keys := job.config.model_fields_set - SCRIPT_KEYS:
            key = min(workload_keys)
            flag = "--" + key.replace("_", "-")
            culprit = flag if flag in job.request.flags() else f"the setting {key}"
            raise BadInput(
                f"{culprit} is for the built-in workload. Give your script's flags after --."
            )
        validate_command(job.command)
    elif job.training or (job.total_steps and not takes_total_steps):
        flag = "--training" if job.training else "--total-steps"
        raise BadInput(f"{flag} is for your own script. Name it after --, or leave {flag} out.")
    paths = list(filter(None, [*job.outputs.paths, job.patch, *more_outputs]))
    for number, path in enumerate(paths):
        require_writable(
            path, [*job.request.files, *job.plugins, *paths[:number]], path is job.patch
        )
        refuse_named_in(path, [*job.command, *job.tries, *job.try_env])


def choose_stack(job: Job, catalog: Catalog) -> list[PluginInfo]:
    """Return the optimizations to turn on, for a command that runs a single configuration."""
    chosen = select_working(catalog.plugins, job.names or [])
    for plugin in catalog.plugins:
        if plugin.is_file and all(plugin.location != other.location for other in chosen):
            print(
                f"{plugin.source} is loaded but not turned on: add --opt {plugin.name}",
                file=sys.stderr,
            )
    return chosen


def plugin_flags(plugins: Sequence[PluginInfo]) -> list[str]:
    return [word for plugin in plugins if plugin.is_file for word in ("--plugin", plugin.source)]


def _network(job: Job, protection: Protection) -> Network:
    why_open = "--allow-network was given" if job.allow_network else ""
    if not why_open and job.is_on_several_nodes:
        why_open = "the job's nodes need it"
    if not why_open and protection.why_network_stays_open:
        why_open = f"this system cannot close it ({protection.why_network_stays_open})"
    if job.no_network and why_open:
        raise BadInput(f"--no-network cannot be enforced: {why_open}. Leave the flag out.")
    return Network(why_open, is_wanted=job.allow_network)


def _ask_about_gaps(job: Job, protection: Protection, network: Network) -> None:
    """Get the user's consent if the sandbox cannot protect the files or block the network."""
    gaps = []
    flag = "--allow-unprotected" if protection.gap else "--allow-network"
    if protection.gap:
        gaps.append(
            f"An overlay file system cannot be used here: {protection.cause}. "
            f"Instead, {protection.description}. Unprotected: {protection.gap}."
        )
    if network.why_open and not job.allow_network:
        gaps.append(
            f"The network stays open, because {network.why_open}. Whatever the script sends will "
            "be sent again each time it starts."
        )
    if not gaps:
        return
    notice = " ".join(["Measuring starts the script many times.", *gaps])
    if not (job.allow_unprotected or (sys.stdin.isatty() and sys.stderr.isatty())):
        raise BadInput(f"{notice} To continue, add {flag}.")
    print(notice, file=sys.stderr)
    if not job.allow_unprotected:
        typer.confirm("Continue?", abort=True, err=True)


def protected_script(job: Job, plugins: Sequence[PluginInfo], scratch: Scratch) -> ScriptTarget:
    """Return the user's script as a target that runs in the strongest available sandbox."""
    protection = strongest_protection(scratch, int((job.write_limit or 0) * 2**30))
    network = _network(job, protection)
    _ask_about_gaps(job, protection, network)
    staged = stage(scratch.new_folder(), plugins)
    target = ScriptTarget(job.command, staged, scratch.folder, protection, network=network)
    target.training, target.total_steps = job.training, job.total_steps
    return target


def measured_target(
    job: Job, catalog: Catalog, plugins: Sequence[PluginInfo], scratch: Scratch
) -> Target:
    if job.command:
        return protected_script(job, plugins, scratch)
    return WorkloadTarget.prepare(
        job.config, catalog.machine, scratch.folder, is_shared=job.is_on_several_nodes
    )


def discover_or_explain(
    job: Job,
    runner: "Runner",
    plugins: Sequence[PluginInfo],
    folder: ResultFolder,
    record: bool = True,
    may_shrink: bool = False,
) -> Discovery:
    """Do the discovery run. If it fails, raise an error that tells the user what to do.

    With `may_shrink`, a script that runs out of memory is run again with smaller batches.
    """
    if job.budget.strict and runner.target.kind == "script":
        runner.timeouts.first_start_seconds = max(HANG_SECONDS / 2, job.budget.seconds)
    try:
        return runner.discover(
            [plugin for plugin in plugins if not plugin.error], job.budget, record
        )
    except OutOfTime:
        flag = suggest_budget_flag(10 * job.budget.spent())
        raise Failure(
            f"a budget of {job.budget.seconds:g} s is too short for one verdict: the first few "
            f"steps took longer. Give {flag}, or leave --budget out."
        ) from None
    except WorkerFailed as failure:
        smaller = [divisor for divisor in DIVISORS if divisor > runner.batch_divisor]
        if may_shrink and smaller and failure.fault.kind == "out_of_memory":
            runner.batch_divisor, runner.original_fits = smaller[0], False
            return discover_or_explain(job, runner, plugins, folder, record, may_shrink)
        subject = runner.target.settings().get("command", "the baseline")
        raise explain_failure(failure, subject, folder, runner.target) from None


def explain_failure(
    failure: WorkerFailed, subject: str, folder: ResultFolder, target: Target
) -> Failure:
    """Turn a worker's failure into an error with a hint and the end of the worker's output."""
    message = f"cannot measure {subject}: {failure}"
    if failure.fault.kind == "too_old":
        return BadInput(f"{message}.")
    is_our_limit = "--write-limit" in message
    if failure.fault.kind == "finished":
        message += f", and at least {MIN_SCRIPT_STEPS} are needed. Give it more steps or epochs"
    elif failure.fault.kind == "out_of_memory":
        message += ". perfadvisor advise shows what takes the memory"
    elif isinstance(target, ScriptTarget) and not (target.network.is_wanted or is_our_limit):
        message += ". If it needs the network, add --allow-network"
    if lines := [line for line in failure.output[-(2**16) :].splitlines() if line.strip()]:
        last = "".join(f"\n  | {masked(line)[:300]}" for line in lines[-LAST_LINES:])
        log = folder.save_log("baseline", failure.output)
        message += f".\nIts last output (the full log is {log}):{last}"
    return Failure(message)
