"""The GPU is mostly idle, for no reason that another rule knows."""

from perfadvisor import Finding, Profile, hookimpl

from .common import (
    FREEING,
    PROMPT_LAG_US,
    busiest_line,
    is_launch_bound,
    is_worth,
    of_step,
    stalled_ms,
)

MOSTLY, UNEXPLAINED_SHARE = 0.5, 0.25
#: The causes that other rules find are surer, and so come first where they are of like size.
_LIKELY = 0.3


def _cause(profile: Profile) -> tuple[str, str]:
    """And what to do."""
    lag, kernels = profile.launch_lag_us, profile.count("kernel")
    look = "profile it live, with advise -- COMMAND, for the lines that run meanwhile"
    if lag is None or not kernels:
        return "That is unexplained: the trace has no launches from the host.", look
    if lag >= PROMPT_LAG_US:
        waits = f"Yet a kernel waits {lag:,.0f} µs from its launch to its start, as when"
        cause = f"{waits} other processes use the GPU, or the trace lacks some kernels."
        return cause, "have the GPU to yourself; nvidia-smi lists who is on it"
    return "That is unexplained: it is in pauses of over 2 ms, with no loading in them.", look


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if profile.device != "cuda" or profile.compute_ms > MOSTLY * profile.step_ms:
        return None
    ms = profile.long_gaps_ms + (0 if is_launch_bound(profile) else profile.short_gaps_ms)
    ms -= profile.compile_ms + stalled_ms(profile) + profile.ms("call", FREEING)
    if not is_worth(profile, ms, UNEXPLAINED_SHARE):
        return None
    phases = sorted(profile.idle_in_phase_ms.items(), key=lambda each: -each[1])
    inside = " and ".join(name for name, idle in phases[:2] if name != "data" and idle > ms / 10)
    cause, edit = _cause(profile)
    return Finding(
        id="gpu_idle",
        title="The GPU is mostly idle",
        evidence=f"It idles for {of_step(profile, ms)}{inside and ', most in '}{inside}. {cause}",
        saving_ms=ms,
        likely_ms=_LIKELY * ms,
        edit=edit,
        where=busiest_line(cost for cost in profile.costs if not cost.device_ms),
    )
