"""From the ranks' figures to the advice on a whole run."""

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
from perfadvisor.findings import Finding, Profile
from perfadvisor.integration import integrations
from perfadvisor.results.advice import AdviseResult, GpuFigures, Recommendation
from perfadvisor.results.base import Environment

#: A rank is named when its own work is longer than a typical other's by this share of the step.
STRAGGLER_SHARE = 0.02
#: No fix removes a whole step.
_MOST_OF_A_STEP = 0.99
#: A ladder cannot show a smaller gain.
LEAST_SHARE = 0.02
_EDITED = "THE EDITED COMMAND"
_SCRIPT = ("--", "python", "YOUR_SCRIPT.py")


@dataclasses.dataclass(frozen=True)
class Subject:
    """The training that was traced, as far as it is known."""

    #: What `ladder` needs to run it.
    arguments: Sequence[str] = _SCRIPT
    #: Optimizations that are on already, or cannot run.
    ruled_out: Collection[str] = ()
    #: What the proof must stand on.
    stack: Sequence[str] = ()
    #: The names of the integrations that took part in it.
    frameworks: Sequence[str] = ()


class Live(Protocol):
    """What a running training has shown beyond its traces."""

    def plain(self, timeline: Timeline) -> UnprofiledSteps | None: ...

    def node_of(self, rank: int) -> str: ...

    def add_to(self, profile: Profile) -> dict[str, Any]:
        """Returns more fields for the result."""


def _own_ms(profile: Profile) -> float:
    return profile.step_ms - profile.communication_wait_ms


def _doubts(summary: Summary) -> list[str]:
    figures = summary.figures
    if summary.lacks_device:
        return [
            "It ran on an accelerator, but has no CUDA or ROCm kernels, so nothing is diagnosed. "
            "On those, record with ProfilerActivity.CUDA."
        ]
    if summary.is_too_short:
        return ["The trace is too short to judge. Record at least 3 whole steps."]
    unmarked = "The trace has no marked steps, so figures are of all of it. Call profiler.step()."
    doubts = [] if figures.steps else [unmarked]
    if summary.is_start_up:
        return [
            *doubts,
            "It looks like start-up only, so nothing is diagnosed. Record later steps.",
        ]
    if summary.skipped_steps:
        doubts.append(f"Left out as start-up: the first {summary.skipped_steps} of the steps.")
    if figures.step_ms and figures.step_ms.count == 1:
        doubts.append("It is short: one step may not be typical. Record at least 3.")
    if not summary.is_training:
        doubts.append("It has no backward pass: it is inference, or only a part of a step.")
    return doubts


def _proof(finding: Finding, names: Sequence[str], subject: Subject) -> str | None:
    """The command that would show the gain."""
    arguments = list(subject.arguments)
    if names and not finding.variables:
        # They may be rivals, which a plain ladder would refuse.
        how = ["search"] if subject.stack else ["ladder", "--each"]
        how = how if len(names) > 1 else ["ladder"]
        opt = ",".join([*subject.stack, *names])
        return shlex.join(["perfadvisor", *how, "--opt", opt, *arguments])
    command = arguments[arguments.index("--") + 1 :] if "--" in arguments else []
    if command and finding.is_outside_step:  # which a race leaves out
        return shlex.join(["perfadvisor", "verify", "--candidate", _EDITED, "--", *command])
    if command:
        # A race pins the allocator on both sides, so there the baseline has to unset that.
        unset = [word for name in finding.variables for word in ("-u", name)]
        given = [f"{name}={value}" for name, value in finding.variables.items()]
        before = shlex.join(["env", *unset, *command] if unset else command)
        after = shlex.join(["env", *given, *command]) if given else _EDITED
        return shlex.join(["perfadvisor", "compare", "--baseline", before, "--candidate", after])
    if not finding.variables:
        return None
    run = shlex.join(["perfadvisor", "run", *arguments, "--json"])
    given = [f"{name}={shlex.quote(value)}" for name, value in finding.variables.items()]
    return f"{run} a.json; {' '.join(given)} {run} b.json; perfadvisor compare a.json b.json"


def _remedies(finding: Finding, subject: Subject) -> list[str]:
    """What the training's frameworks offer for it."""
    own = (each.remedies for each in integrations() if each.name in subject.frameworks)
    found = (remedies.get(name, "") for remedies in own for name in finding.optimizations)
    return [each for each in found if each not in str(finding.edit)]


def _recommend(finding: Finding, judged: Summary, subject: Subject) -> Recommendation | None:
    ruled_out = {*subject.ruled_out, *judged.already_on}
    names = [name for name in finding.optimizations if name not in ruled_out]
    if finding.optimizations and not names and not finding.edit:
        return None
    step_ms = judged.profile.step_ms
    outside_ms = sum(each.ms_a_step for each in judged.profile.outside)
    run_ms, most = step_ms + outside_ms, outside_ms if finding.is_outside_step else step_ms
    saving = min(max(0.0, finding.saving_ms), _MOST_OF_A_STEP * most)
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
        edit="; ".join(filter(None, [str(finding.edit), *_remedies(finding, subject)])) or None,
        command=_proof(finding, names, subject) if judged.is_training else None,
    )


def _number_ranks(summaries: list[Summary], warn: Callable[[str], None]) -> bool:
    """Returns whether these are the ranks of one run."""
    if not all(each.has_own_rank for each in summaries):
        for number, each in enumerate(summaries):
            each.figures.rank = each.profile.rank = number
    summaries.sort(key=lambda each: each.profile.rank)
    latest = {each.profile.rank: each for each in summaries}
    if 1 < len(latest) < len(summaries):  # a schedule that repeats writes a file for each cycle
        warn("Some ranks have several traces. The last of each is used.")
        summaries[:] = latest.values()
    alike = {(each.profile.world_size, *each.already_on) for each in summaries}
    talk = any(each.profile.communication_wait_ms or each.has_own_rank for each in summaries)
    is_one_capture = len({each.figures.source for each in summaries}) == 1
    is_one_run = len(latest) == len(summaries) and len(alike) == 1 and (talk or is_one_capture)
    if len(summaries) > 1 and not is_one_run:
        warn("These do not show as the ranks of one run. The advice is for the slowest of them.")
    return is_one_run


def _straggler(judged: Profile) -> int | None:
    others = [_own_ms(each) for each in judged.ranks if each is not judged]
    behind = (
        others and _own_ms(judged) - statistics.median(others) > STRAGGLER_SHARE * judged.step_ms
    )
    return judged.rank if behind else None


def advise_on(
    timelines: Iterable[Timeline],
    rules: Sequence[str],
    subject: Subject,
    warnings: list[str],
    live: Live | None = None,
) -> AdviseResult:
    """Readers add to `warnings` as they go."""
    summaries = [summarise(each, live.plain(each) if live else None) for each in timelines]
    is_one_run = _number_ranks(summaries, warnings.append)
    for summary in summaries:
        summary.profile.node = live.node_of(summary.profile.rank) if live else ""
        summary.figures.node = summary.profile.node or None
    fit = [each for each in summaries if each.is_fit]
    # The others wait for the rank with the most work of its own, so that is the one to speed up.
    judged = max(fit or summaries, key=lambda each: _own_ms(each.profile))
    profile = judged.profile
    profile.ranks = [each.profile for each in fit] if is_one_run else [profile]
    profile.straggler = _straggler(profile)
    more = live.add_to(profile) if live and fit else {}
    found: dict[str, list[Recommendation]] = {
        "findings": [],
        "minor_findings": [],
        "gpu_findings": [],
    }
    for finding in apply_rules(rules, profile, warnings.append) if fit else []:
        if each := _recommend(finding, judged, subject):
            kind = (
                "findings"
                if 1 - 1 / (each.likely_speedup or 1) >= LEAST_SHARE
                else "minor_findings"
            )
            found["gpu_findings" if finding.only_on_gpu else kind].append(each)
    more |= found
    figures, count = judged.figures, len(summaries)
    return AdviseResult(
        environment=Environment(
            device=profile.device,
            ranks=max(count if is_one_run else 1, profile.world_size),
            gpus=[each.gpu_name for each in summaries if each.gpu_name],
            perfadvisor=__version__,
        ),
        settings={"traces": list(dict.fromkeys(each.figures.source for each in summaries))},
        warnings=[*warnings, *_doubts(judged)],
        diagnosed=bool(fit),
        steps=figures.steps,
        step_ms=figures.step_ms.mean if figures.step_ms else None,
        phases_ms=figures.phases_ms,
        loader_wait_percent=figures.loader_wait_percent,
        gpu=GpuFigures.over([each.figures.gpu for each in summaries if each.figures.gpu]),
        judged=summaries.index(judged),
        straggler=profile.straggler,
        profiled_step_ms=judged.profiled_step_ms if live else None,
        ranks=[each.figures for each in summaries],
        **more,
    )
