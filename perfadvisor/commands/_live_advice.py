"""Runs `perfadvisor advise` on a live script, or on the built-in workload."""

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
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.worker import WorkerFailed
from perfadvisor.registry.selection import select_working
from perfadvisor.report.folder import ResultFolder
from perfadvisor.results.advice import AdviseResult
from perfadvisor.results.plugin_info import describe_stack
from perfadvisor.script.target import ScriptTarget


def advise_on_training(job: Job) -> AdviseResult:
    validate(job)
    join(job, "advise")
    rules = rule_locations(job.plugins)
    with ResultFolder.create("advise", job.outputs) as folder, Scratch(job.nodes) as scratch:
        catalog = job.catalog(scratch)
        stack = select_working(catalog.plugins, job.names or [])
        usable = [plugin for plugin in catalog.plugins if not plugin.error]
        target = measured_target(job, catalog, usable, scratch)
        with Display() as display:
            display.activity("tracing a few steps, and observing the run")
            try:
                live = profile_training(scratch, target, stack, usable, job.budget, job.timeout)
            except WorkerFailed as failure:
                subject = target.settings().get("command", "the workload")
                raise explain_failure(failure, subject, folder, target) from None
        conflicting = {plugin.name for plugin in usable if any(map(plugin.conflicts_with, stack))}
        arguments = [*plugin_flags(usable), *job.training_flags, *job.target_arguments]
        warnings = live.warnings
        timelines = read_timelines([live.traces], warnings.append)
        labels = [plugin.label for plugin in stack]
        statuses, script = live.statuses, live.statuses[0].script
        frameworks = [framework.name for framework in script.frameworks] if script else []
        traced = Subject(arguments, live.ruled_out | conflicting, labels, frameworks)
        result = advise_on(timelines, rules, traced, warnings, live)
        result.environment = describe_environment(target, statuses, pinned=False)
        result.settings = {**target.settings(), **describe_stack(stack)}
        result.header = target.header(statuses[0])
        if isinstance(target, ScriptTarget):
            result.total_steps = target.steps_in_the_run(statuses[0])
        folder.save(result)
        folder.print_location()
    return result
