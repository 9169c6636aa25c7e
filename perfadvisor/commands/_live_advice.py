"""Runs `perfadvisor advise` on a live script, or on the built-in workload."""

from collections.abc import Sequence
from typing import Literal

from perfadvisor import __version__
from perfadvisor.advisor import memory
from perfadvisor.advisor.advice import Subject, advise_on
from perfadvisor.advisor.live.recording import profile_training
from perfadvisor.advisor.reading import read_timelines
from perfadvisor.advisor.rules import rule_locations
from perfadvisor.commands._job import Job
from perfadvisor.commands._nodes.joining import join
from perfadvisor.commands._progress.measuring import Display
from perfadvisor.commands._setup import (
    explain_failure,
    measured_target,
    plugin_flags,
    validate,
)
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.memory_run import DIVISORS, MemoryRun, follow_memory
from perfadvisor.measure.timeouts import Timeouts
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import Mode
from perfadvisor.registry.selection import select_working
from perfadvisor.report.folder import ResultFolder
from perfadvisor.results.advice import AdviseResult
from perfadvisor.results.base import Environment
from perfadvisor.results.plugin_info import PluginInfo, describe_stack
from perfadvisor.script.target import ScriptTarget

#: The memory run gets this long after its first step, or this share of a budget that the user gave.
MEMORY_SECONDS, MEMORY_SHARE = 30, 0.35


def _follow_memory(
    job: Job, scratch: Scratch, target: Target, stack: Sequence[PluginInfo], divisor: int = 1
) -> MemoryRun:
    return follow_memory(
        lambda mode: Worker(scratch, target, stack, mode),
        Timeouts(job.timeout, slow_start=True),
        Mode(pin_allocator=False, follows_memory="tensors", batch_divisor=divisor),
        MEMORY_SHARE * job.budget.seconds if job.budget.strict else MEMORY_SECONDS,
    )


def _advise_on_a_failure(
    job: Job,
    scratch: Scratch,
    target: Target,
    stack: Sequence[PluginInfo],
    run: MemoryRun,
    arguments: Sequence[str],
) -> AdviseResult:
    """Return the advice for a training that ran out of memory."""
    figures, smaller = memory.memory_of(run), None
    may_help = target.kind == "script" and figures.activity == "training" and not figures.growth
    for divisor in DIVISORS if may_help and run.report.batch_size else ():
        if not (attempt := _follow_memory(job, scratch, target, stack, divisor)).failure:
            smaller = divisor, attempt
        if not attempt.is_out_of_memory or divisor >= (run.report.batch_size or 0):
            break
    device: Literal["cpu", "cuda"] = "cuda" if run.report.is_gpu else "cpu"
    return AdviseResult(
        environment=Environment(device=device, ranks=1, perfadvisor=__version__),
        settings={**target.settings(), **describe_stack(stack)},
        header={"Script": target.settings()["command"]} if target.kind == "script" else {},
        diagnosed=True,
        steps=0,
        step_ms=None,
        phases_ms={},
        loader_wait_percent=None,
        gpu=None,
        straggler=None,
        findings=[memory.out_of_memory(run, figures, smaller, arguments)],
        judged=0,
        ranks=[],
        memory=figures,
    )


def advise_on_training(job: Job) -> AdviseResult:
    validate(job)
    join(job, "advise")
    rules = rule_locations(job.plugins)
    with ResultFolder.create("advise", job.outputs) as folder, Scratch(job.nodes) as scratch:
        catalog = job.catalog(scratch)
        stack = select_working(catalog.plugins, job.names or [])
        usable = [plugin for plugin in catalog.plugins if not plugin.error]
        target = measured_target(job, catalog, usable, scratch)
        arguments = [*plugin_flags(usable), *job.training_flags, *job.target_arguments]
        subject = target.settings().get("command", "the workload")
        with Display() as display:
            display.activity("following the memory")
            run = _follow_memory(job, scratch, target, stack)
            if run.is_out_of_memory:
                display.activity("finding a batch that fits")
                result = _advise_on_a_failure(job, scratch, target, stack, run, arguments)
                folder.save(result)
                folder.print_location()
                return result
            if run.failure and run.report.steps < 1:
                raise explain_failure(run.failure, subject, folder, target)
            display.activity("tracing a few steps, and observing the run")
            budget = job.budget if job.budget.strict else job.budget.afresh()
            try:
                live = profile_training(scratch, target, stack, usable, budget, job.timeout)
            except WorkerFailed as failure:
                raise explain_failure(failure, subject, folder, target) from None
        status = live.statuses[0]
        steps = target.steps_in_the_run(status) if isinstance(target, ScriptTarget) else None
        if run.report.peak_bytes:
            live.memory = memory.memory_of(run, steps, status.steps_per_epoch)
            live.warnings += memory.warnings_of(run)
        conflicting = {plugin.name for plugin in usable if any(map(plugin.conflicts_with, stack))}
        warnings = live.warnings
        timelines = read_timelines([live.traces], warnings.append)
        labels = [plugin.label for plugin in stack]
        statuses, script = live.statuses, live.statuses[0].script
        frameworks = [framework.name for framework in script.frameworks] if script else []
        edits = [plugin.name for plugin in usable if plugin.only_as_edit]
        traced = Subject(arguments, live.ruled_out | conflicting, labels, frameworks, edits)
        result = advise_on(timelines, rules, traced, warnings, live)
        result.environment = describe_environment(target, statuses, pinned=False)
        result.settings = {**target.settings(), **describe_stack(stack)}
        result.header = target.header(statuses[0])
        result.total_steps = steps
        folder.save(result)
        folder.print_location()
    return result
