"""The GPU is mostly idle, for no reason that another rule knows."""

from perfadvisor import Finding, Profile, hookimpl

from ._shared import PROMPT_LAG_US, is_launch_bound, is_worth, of_step, stalled_ms

MOSTLY, UNEXPLAINED_SHARE = 0.5, 0.15


def _cause(profile: Profile, ms: float) -> str:
    if profile.launch_lag_us is None:
        return "That is unexplained: the trace has no launches from the host."
    kernels = profile.count("kernel")
    if profile.short_gaps_ms < ms / 2 or not kernels:
        return "That is unexplained: it is in pauses of over 2 ms, with no loading or waiting."
    pace = 1000 * (profile.short_gaps_ms + profile.compute_ms) / kernels
    cause = (
        f"A kernel comes every {pace:,.0f} µs, and takes {1000 * profile.compute_ms / kernels:,.0f}"
    )
    if profile.launch_lag_us < PROMPT_LAG_US:
        return f"{cause}: the host cannot keep up."
    return (
        f"{cause}. Yet each waits {profile.launch_lag_us:,.0f} µs to start, as when other "
        "processes use the GPU."
    )


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if profile.device != "cuda" or profile.compute_ms > MOSTLY * profile.step_ms:
        return None
    ms = profile.long_gaps_ms + (0 if is_launch_bound(profile) else profile.short_gaps_ms)
    ms -= profile.compile_ms + stalled_ms(profile)
    if not is_worth(profile, ms, UNEXPLAINED_SHARE):
        return None
    phases = sorted(profile.idle_in_phase_ms.items(), key=lambda each: -each[1])
    inside = ", ".join(f"{idle:,.1f} ms in {name}" for name, idle in phases[:3] if idle > ms / 10)
    are_launches = profile.short_gaps_ms >= ms / 2 and profile.launch_lag_us is not None
    has_graphs = profile.count("call", "GraphLaunch")
    return Finding(
        id="gpu_idle",
        title="The GPU is mostly idle",
        evidence=f"It idles for {of_step(profile, ms)}{inside and ': '}{inside}. "
        + _cause(profile, ms),
        saving_ms=ms,
        optimizations=["compile_reduce_overhead"] * (are_launches and not has_graphs),
        edit="have the GPU to yourself, and use a larger batch"
        if are_launches
        else "advise -- COMMAND shows the lines that run meanwhile",
    )
