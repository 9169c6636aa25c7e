"""The GPU has nothing to do for milliseconds, while the host does something else."""

from perfadvisor import Finding, Profile, hookimpl

from ._shared import host_waits, is_worth, of_step

#: Logging and bookkeeping take a few percent of most steps, and are seldom worth removing.
STALLED_SHARE = 0.1


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    # Inside a phase, the time belongs to that phase's own finding.
    idle = profile.short_gaps_ms + profile.long_gaps_ms
    inside = sum(ms for phase, ms in profile.idle_in_phase_ms.items() if phase != "data")
    stalled = min(profile.long_gaps_ms, idle - inside) - profile.compile_ms
    stalled -= sum(each.ms for each in host_waits(profile))
    if not is_worth(profile, stalled, STALLED_SHARE):
        return None
    return Finding(
        id="host_stalls",
        title="The host keeps the GPU waiting",
        evidence=f"The GPU idles for {of_step(profile, stalled)} in long gaps, outside the loader "
        "and the marked phases.",
        saving_ms=stalled,
        edit="move logging, saving and loading by hand out of the step; with_stack=True shows them",
    )
