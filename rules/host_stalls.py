"""The GPU has nothing to do for milliseconds, while the host does something else."""

from perfadvisor import Finding, Profile, hookimpl

from .common import FREEING, busiest_line, of_step, stalled_ms


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    stalled = stalled_ms(profile)
    # Waiting for the driver to free memory is reported by `device_allocations`.
    if not stalled or profile.ms("call", FREEING) > stalled / 4:
        return None
    return Finding(
        id="host_stalls",
        title="The host keeps the GPU waiting",
        evidence=f"The GPU idles for {of_step(profile, stalled)} in long gaps, outside the loader "
        "and the marked phases.",
        saving_ms=stalled,
        edit="move logging, saving and manual data loading out of the step",
        where=busiest_line(cost for cost in profile.costs if cost.phase == "other"),
    )
