"""The GPU finishes each kernel before the host has launched the next."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_launch_bound, of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if not is_launch_bound(profile):
        return None
    has_graphs = profile.count("call", "GraphLaunch")
    is_compiled = profile.count("kernel", "^triton_")
    return Finding(
        id="launch_bound",
        title="Launch-bound",
        evidence=f"The GPU idles for {of_step(profile, profile.short_gaps_ms)} between "
        f"{profile.count('kernel'):,.0f} kernels, which start {profile.launch_lag_us:.0f} µs "
        "after their launch.",
        saving_ms=profile.short_gaps_ms,
        optimizations=[] if has_graphs else ["compile_reduce_overhead", "cuda_graphs"],
        edit="use a larger batch"
        + ("" if is_compiled else ", or compile the model into fewer kernels"),
    )
