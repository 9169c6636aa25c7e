"""The GPU is mostly idle, for a reason that no other rule explains."""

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

#: The rule applies if compute takes at most this share of the step.
MAX_BUSY_SHARE = 0.5
UNEXPLAINED_SHARE = 0.25
#: The likely saving is set low, so that another rule's finding of similar size ranks higher.
_LIKELY_SHARE = 0.3


def _cause(profile: Profile) -> tuple[str, str]:
    """Return a sentence on the probable cause, and what to do about it."""
    lag, kernels = profile.launch_lag_us, profile.count("kernel")
    profile_live = "profile it live, with advise -- COMMAND, to see which lines run meanwhile"
    if lag is None or not kernels:
        return "That is unexplained: the trace has no launches from the host.", profile_live
    if lag >= PROMPT_LAG_US:
        waits = f"Yet a kernel waits {lag:,.0f} µs from its launch to its start, as when"
        cause = f"{waits} other processes use the GPU, or the trace lacks some kernels."
        return cause, "run on a GPU that nothing else uses; nvidia-smi lists its processes"
    cause = "That is unexplained: it is in pauses of over 2 ms, with no loading in them."
    return cause, profile_live


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if profile.device != "cuda" or profile.compute_ms > MAX_BUSY_SHARE * profile.step_ms:
        return None
    ms = profile.long_gaps_ms + (0 if is_launch_bound(profile) else profile.short_gaps_ms)
    ms -= profile.compile_ms + stalled_ms(profile) + profile.ms("call", FREEING)
    if not is_worth(profile, ms, UNEXPLAINED_SHARE):
        return None
    phases = sorted(profile.idle_in_phase_ms.items(), key=lambda item: -item[1])
    idle_in = " and ".join(name for name, idle in phases[:2] if name != "data" and idle > ms / 10)
    mostly_in = f", most in {idle_in}" if idle_in else ""
    cause, edit = _cause(profile)
    return Finding(
        id="gpu_idle",
        title="The GPU is mostly idle",
        evidence=f"It idles for {of_step(profile, ms)}{mostly_in}. {cause}",
        saving_ms=ms,
        likely_ms=_LIKELY_SHARE * ms,
        edit=edit,
        where=busiest_line(cost for cost in profile.costs if not cost.device_ms),
    )
