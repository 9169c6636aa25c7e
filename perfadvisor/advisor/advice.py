"""Combines the figures of all ranks, runs the rules on them, and builds the advice."""

import dataclasses
import shlex
import statistics
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from perfadvisor import __version__
from perfadvisor.advisor.figures import Summary, summarise
from perfadvisor.advisor.rules import apply_rules, likely_ms
from perfadvisor.advisor.scaling import UnprofiledSteps
from perfadvisor.advisor.timeline import Timeline
from perfadvisor.errors import plural
from perfadvisor.findings import Finding, Profile
from perfadvisor.integration import integrations
from perfadvisor.results.advice import AdviseResult, GpuFigures, Recommendation
from perfadvisor.results.base import Environment

#: A rank is a straggler if it works longer than the median other rank by this share of a step.
STRAGGLER_SHARE = 0.02
#: No fix removes a whole step.
_MAX_SAVED_SHARE = 0.99
#: A finding that saves a smaller share of the time is minor: a ladder could not show its gain.
MIN_GAIN_SHARE = 0.02
#: A finding that saves this share of the peak memory comes first.
MIN_MEMORY_SHARE = 0.1
_EDITED_COMMAND = "THE EDITED COMMAND"
_EXAMPLE_SCRIPT = ("--", "python", "YOUR_SCRIPT.py")


@dataclasses.dataclass(frozen=True)
class Subject:
    """What is known about the training that was traced."""

    #: The command-line arguments with which `ladder` can run this training.
    arguments: Sequence[str] = _EXAMPLE_SCRIPT
    #: Optimizations that are on already, or cannot run.
    ruled_out: Collection[str] = ()
    #: The optimizations that the training ran with. A suggested command keeps them on.
    stack: Sequence[str] = ()
    #: The names of the integrations that were active in the training.
    frameworks: Sequence[str] = ()
    #: The optimizations that exist only as edits, which a ladder cannot measure.
    only_as_edits: Collection[str] = ()


class Live(Protocol):
    """The data that a live profile has in addition to its traces."""

    def unprofiled_steps(self, timeline: Timeline) -> UnprofiledSteps | None: ...

    def node_of(self, rank: int) -> str: ...

    def add_to(self, profile: Profile) -> dict[str, Any]:
        """Add the live data to `profile`, and return more fields for the result."""


def _work_ms(profile: Profile) -> float:
    """Return the step time without the wait for other ranks."""
    return profile.step_ms - profile.communication_wait_ms


def _trace_warnings(summary: Summary) -> list[str]:
    figures = summary.figures
    if summary.lacks_device:
        return [
            "The training ran on an accelerator, but the trace has no CUDA or ROCm kernels, so "
            "nothing is diagnosed. On a CUDA or ROCm GPU, record with ProfilerActivity.CUDA. "
            "Under nsys, which keeps the kernels for itself, advise on its report instead."
        ]
    if summary.is_too_short:
        return ["The trace is too short to judge. Record at least 3 whole steps."]
    unmarked = (
        "The trace has no marked steps, so the figures cover all of it. Call profiler.step()."
    )
    warnings = [] if figures.steps else [unmarked]
    if summary.is_start_up:
        return [
            *warnings,
            "The trace seems to cover only start-up, so nothing is diagnosed. Record later steps.",
        ]
    if summary.skipped_steps:
        warnings.append(f"The figures leave out {plural(summary.skipped_steps, 'start-up step')}.")
    if figures.step_ms and figures.step_ms.count == 1:
        warnings.append("The trace has only one step, which may not be typical. Record at least 3.")
    if not summary.is_training:
        warnings.append("The trace has no backward pass: it shows inference, or part of a step.")
    return warnings


def _proof_command(finding: Finding, names: Sequence[str], subject: Subject) -> str | None:
    """Return the command that would measure the finding's gain, if there is one."""
    arguments = list(subject.arguments)
    if finding.memory_bytes and not names:
        return None
    if names and set(names) <= set(subject.only_as_edits):
        return shlex.join(["perfadvisor", "optimize", *arguments])
    if names and not finding.variables:
        # The optimizations may conflict, and a ladder without --each would refuse that.
        subcommand = ["search"] if subject.stack else ["ladder", "--each"]
        subcommand = subcommand if len(names) > 1 else ["ladder"]
        # A ladder times steps and epoch starts, but no validation.
        subcommand = ["optimize"] if finding.id == "validation_with_gradients" else subcommand
        opt = ",".join([*subject.stack, *names])
        return shlex.join(["perfadvisor", *subcommand, "--opt", opt, *arguments])
    command = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    # A benchmark does not time work outside the step, but `verify` times whole runs.
    if command and finding.is_outside_step:
        return shlex.join(["perfadvisor", "verify", "--candidate", _EDITED_COMMAND, "--", *command])
    if command:
        # A benchmark sets the allocator's variables for both commands, so the baseline must unset
        # them.
        unset = [word for name in finding.variables for word in ("-u", name)]
        assignments = [f"{name}={value}" for name, value in finding.variables.items()]
        baseline = shlex.join(["env", *unset, *command] if unset else command)
        candidate = shlex.join(["env", *assignments, *command]) if assignments else _EDITED_COMMAND
        return shlex.join(
            ["perfadvisor", "compare", "--baseline", baseline, "--candidate", candidate]
        )
    if not finding.variables:
        return None
    run = shlex.join(["perfadvisor", "run", *arguments, "--json"])
    assignments = [f"{name}={shlex.quote(value)}" for name, value in finding.variables.items()]
    return f"{run} a.json; {' '.join(assignments)} {run} b.json; perfadvisor compare a.json b.json"


def _remedies(finding: Finding, subject: Subject) -> list[str]:
    """Return the fixes that the training's frameworks offer, unless the edit has them already."""
    tables = (
        integration.remedies
        for integration in integrations()
        if integration.name in subject.frameworks
    )
    fixes = (remedies.get(name, "") for remedies in tables for name in finding.optimizations)
    return [fix for fix in fixes if fix not in str(finding.edit)]


def _recommend(finding: Finding, judged: Summary, subject: Subject) -> Recommendation | None:
    ruled_out = {*subject.ruled_out, *judged.already_on}
    names = [name for name in finding.optimizations if name not in ruled_out]
    if finding.optimizations and not names and not finding.edit:
        return None
    step_ms = judged.profile.step_ms
    outside_ms = sum(work.ms_a_step for work in judged.profile.outside)
    run_ms = step_ms + outside_ms
    affected_ms = outside_ms if finding.is_outside_step else step_ms
    saving = min(max(0.0, finding.saving_ms), _MAX_SAVED_SHARE * affected_ms)
    return Recommendation(
        id=str(finding.id),
        title=str(finding.title),
        evidence=str(finding.evidence),
        where=finding.where,
        saving_ms=saving,
        saving_percent=100 * saving / run_ms,
        max_speedup=run_ms / (run_ms - saving),
        likely_speedup=run_ms / (run_ms - min(saving, max(0.0, likely_ms(finding)))),
        max_step_speedup=None if finding.is_outside_step else step_ms / (step_ms - saving),
        optimizations=names,
        memory_bytes=finding.memory_bytes,
        edit="; ".join(filter(None, [str(finding.edit), *_remedies(finding, subject)])) or None,
        command=_proof_command(finding, names, subject) if judged.is_training else None,
    )


def _number_ranks(summaries: list[Summary], warn: Callable[[str], None]) -> bool:
    """Sort the summaries by rank in place, and return whether they are the ranks of one run.

    If any trace lacks a rank, all are numbered in order. Only the last trace of a rank is kept.
    """
    if not all(summary.has_own_rank for summary in summaries):
        for number, summary in enumerate(summaries):
            summary.figures.rank = summary.profile.rank = number
    summaries.sort(key=lambda summary: summary.profile.rank)
    latest = {summary.profile.rank: summary for summary in summaries}
    if 1 < len(latest) < len(summaries):  # a schedule that repeats writes a file for each cycle
        warn("Some ranks have several traces. The last of each is used.")
        summaries[:] = latest.values()
    setups = {(summary.profile.world_size, *summary.already_on) for summary in summaries}
    is_distributed = any(
        summary.profile.communication_wait_ms or summary.has_own_rank for summary in summaries
    )
    is_one_capture = len({summary.figures.source for summary in summaries}) == 1
    is_one_run = (
        len(latest) == len(summaries) and len(setups) == 1 and (is_distributed or is_one_capture)
    )
    if len(summaries) > 1 and not is_one_run:
        warn("These traces do not look like the ranks of one run. The advice is for the slowest.")
    return is_one_run


def _straggler(judged: Profile) -> int | None:
    others_ms = [_work_ms(rank) for rank in judged.ranks if rank is not judged]
    is_behind = (
        others_ms
        and _work_ms(judged) - statistics.median(others_ms) > STRAGGLER_SHARE * judged.step_ms
    )
    return judged.rank if is_behind else None


def advise_on(
    timelines: Iterable[Timeline],
    rules: Sequence[str],
    subject: Subject,
    warnings: list[str],
    live: Live | None = None,
) -> AdviseResult:
    """Return the advice on these timelines.

    `timelines` may be lazy, and its readers may append to `warnings` while it is consumed.
    """
    summaries = [
        summarise(timeline, live.unprofiled_steps(timeline) if live else None)
        for timeline in timelines
    ]
    is_one_run = _number_ranks(summaries, warnings.append)
    for summary in summaries:
        summary.profile.node = live.node_of(summary.profile.rank) if live else ""
        summary.figures.node = summary.profile.node or None
    usable = [summary for summary in summaries if summary.can_be_diagnosed]
    # The others wait for the rank with the most work of its own, so that is the one to speed up.
    judged = max(usable or summaries, key=lambda summary: _work_ms(summary.profile))
    profile = judged.profile
    profile.ranks = [summary.profile for summary in usable] if is_one_run else [profile]
    profile.straggler = _straggler(profile)
    extra_fields = live.add_to(profile) if live and usable else {}
    recommendations: dict[str, list[Recommendation]] = {
        "findings": [],
        "minor_findings": [],
        "gpu_findings": [],
    }
    findings = apply_rules(rules, profile, warnings.append) if usable else []
    for finding in findings:
        if recommendation := _recommend(finding, judged, subject):
            saved_share = 1 - 1 / (recommendation.likely_speedup or 1)
            kind = "findings" if saved_share >= MIN_GAIN_SHARE else "minor_findings"
            peak = getattr(profile.live.get("memory"), "seen_peak_bytes", None)
            if peak and (finding.memory_bytes or 0) >= MIN_MEMORY_SHARE * peak:
                recommendations["findings"].insert(0, recommendation)
            else:
                kind = "gpu_findings" if finding.only_on_gpu else kind
                recommendations[kind].append(recommendation)
    extra_fields |= recommendations
    figures, count = judged.figures, len(summaries)
    return AdviseResult(
        environment=Environment(
            device=profile.device,
            ranks=max(count if is_one_run else 1, profile.world_size),
            gpus=[summary.gpu_name for summary in summaries if summary.gpu_name],
            perfadvisor=__version__,
        ),
        settings={"traces": list(dict.fromkeys(summary.figures.source for summary in summaries))},
        warnings=[*warnings, *_trace_warnings(judged)],
        diagnosed=bool(usable),
        steps=figures.steps,
        step_ms=figures.step_ms.mean if figures.step_ms else None,
        phases_ms=figures.phases_ms,
        loader_wait_percent=figures.loader_wait_percent,
        gpu=GpuFigures.over([summary.figures.gpu for summary in summaries if summary.figures.gpu]),
        judged=summaries.index(judged),
        straggler=profile.straggler,
        profiled_step_ms=judged.profiled_step_ms if live else None,
        ranks=[summary.figures for summary in summaries],
        **extra_fields,
    )
