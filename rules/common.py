"""Thresholds and helpers shared by several rules."""

import collections
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from typing import Any, TypeVar

from perfadvisor import Finding, Profile, Where

#: A ladder cannot show a gain under 2%, so a finding must promise about that much.
WORTH_SHARE = 0.02
#: A GPU with an empty queue starts a kernel 5 to 20 µs after its launch; with a queue, far later.
PROMPT_LAG_US = 50
#: If the GPU idles for a smaller share of the step than this, it is the bottleneck.
STARVED_SHARE = 0.15
#: A wait that occurs fewer times per step than this comes from logging, or from stopping the
#: profiler.
EVERY_STEP = 0.5
#: Logging and bookkeeping take a few percent of most steps, and are seldom worth removing.
STALLED_SHARE = 0.1
PASSES = ("forward", "backward")
Key = TypeVar("Key")
#: This matches the operators and kernels of the model's core work, which an edit seldom makes much
#: cheaper.
_PRODUCT = re.compile(
    r"(?i)mm_?$|matmul|linear|conv(?!ert)|gemm|gemv|[dw]grad|xmma|cutlass|nvjet|winograd|^Cijk"
    r"|flash|fmha|_rnn|lstm|Compiled|triton"
)
_WAITS = r"(Stream|Device|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream|DtoH)?$"
CLEANUP = re.compile(r"\b(gc\.collect|empty_cache)\(")
FREEING = r"^(cuda|cu|hip)(Free|MemFree)"


def is_worth(profile: Profile, ms: float, share: float = WORTH_SHARE) -> bool:
    """Whether `ms` is a large enough share of the step to report."""
    return ms >= share * profile.step_ms


def of_step(profile: Profile, ms: float) -> str:
    return f"{ms:,.1f} ms ({ms / profile.step_ms:.0%})"


def is_launch_bound(profile: Profile) -> bool:
    """Whether the GPU starts each kernel at once and then idles.

    Many tiny kernels alone would not prove that launching is the bottleneck.
    """
    is_prompt = profile.launch_lag_us is not None and profile.launch_lag_us < PROMPT_LAG_US
    return is_prompt and is_worth(profile, profile.short_gaps_ms, STARVED_SHARE)


def gpu_gain(profile: Profile, ms: float) -> tuple[float, str]:
    """Return what saving `ms` of kernel time is worth, and a caveat if the GPU is starved."""
    if is_launch_bound(profile):
        busy = profile.compute_ms / (profile.compute_ms + profile.short_gaps_ms)
        return ms * busy, " It is worth little until the host is faster."
    if is_worth(profile, profile.loader_wait_ms, STARVED_SHARE):
        busy = profile.compute_ms / profile.step_ms
        return ms * busy, " It is worth more once the loader keeps up."
    return ms, ""


def host_waits(profile: Profile) -> list[Any]:
    """Return the calls that block the host in every step.

    A copy to pageable memory is one of them, even if it is asynchronous.
    """
    reads_back = profile.count("copy", "DtoH.*Pageable") >= EVERY_STEP
    calls = profile.find("call", f"{_WAITS}|MemcpyAsync$" if reads_back else _WAITS)
    return [call for call in calls if call.count >= EVERY_STEP]


def stalled_ms(profile: Profile) -> float:
    """Return the GPU's time in long gaps outside the phases, or 0 if it is too small to report.

    A gap inside a phase belongs to that phase's finding.
    """
    idle = profile.short_gaps_ms + profile.long_gaps_ms
    inside = sum(ms for phase, ms in profile.idle_in_phase_ms.items() if phase != "data")
    stalled = min(profile.long_gaps_ms, idle - inside) - profile.compile_ms
    stalled -= sum(wait.ms for wait in host_waits(profile))
    return stalled if is_worth(profile, stalled, STALLED_SHARE) else 0.0


def phase_cost(profile: Profile, phase: str) -> float:
    """Return the ms that a phase adds to the step. On a GPU, these are kernels and idle time."""
    if profile.device == "cpu":
        return profile.phases_ms.get(phase, 0.0)
    busy = profile.ms("kernel", phase=phase) + profile.ms("copy", phase=phase)
    return busy + profile.idle_in_phase_ms.get(phase, 0.0)


def is_product(cost: Any) -> bool:
    return bool(_PRODUCT.search(cost.operator))


def is_in_module(cost: Any, names: Collection[str]) -> bool:
    """Whether the cost belongs to one of these modules. `Cost.module` may add the class's name."""
    return bool(cost.module) and (cost.module in names or cost.module.rpartition(" (")[0] in names)


def total(costs: Iterable[Any]) -> float:
    return float(sum(cost.ms for cost in costs))


def grouped(costs: Iterable[Any], by: Callable[[Any], Key]) -> list[tuple[Key, list[Any]]]:
    """Group the costs by a key, and return the groups with the most time first."""
    groups = collections.defaultdict(list)
    for cost in costs:
        groups[by(cost)].append(cost)
    return sorted(groups.items(), key=lambda group: -total(group[1]))


def busiest_line(costs: Iterable[Any]) -> Where | None:
    """Return the line that takes the most time, as the user's own line where there is one."""
    return next((where for where, _ in grouped(costs, lambda c: c.where) if where.line), None)


def in_passes(profile: Profile) -> float:
    """Return the ms that the forward and backward passes add to the step."""
    return sum(phase_cost(profile, phase) for phase in PASSES)


def with_trial_figures(profile: Profile, finding: Finding) -> Finding | None:
    """Fill in the finding from a short trial of its optimization. Return None if none gained."""
    name = finding.optimizations[0]
    ms = in_passes(profile)
    if (trial := profile.live.get("trials", {}).get(name)) is None:
        return None
    evidence = (
        f"In {trial['steps']} steps with {name}, the passes were {trial['likely']:.0%} shorter."
    )
    return replace(
        finding, evidence=evidence, saving_ms=trial["most"] * ms, likely_ms=trial["likely"] * ms
    )


def mebibytes(byte_count: float) -> str:
    return f"{byte_count / 2**20:,.{0 if byte_count >= 10 * 2**20 else 2}f} MiB"
