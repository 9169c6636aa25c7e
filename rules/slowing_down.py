"""The steps get slower and slower, because one line has more to do each time."""

from perfadvisor import Finding, Profile, hookimpl


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if "growth" not in profile.live:
        return None
    where, growth = profile.live["growth"]
    added_ms = growth.late_ms - growth.early_ms
    edit = "keep it from working on everything that earlier steps have collected"
    if "backward(" in where.text:
        edit = (
            "detach the tensors that one step passes to the next, so that the graph stops growing"
        )
    return Finding(
        id="slowing_down",
        title="The steps keep getting slower",
        evidence=f"This line took {growth.early_ms:,.1f} ms a step, and {growth.late_ms:,.1f} ms "
        f"{growth.steps_between:,} steps later. The saving is that of the steps seen so far, and "
        "grows as the run goes on.",
        # The profile's step time is the mean over the steps that were seen.
        saving_ms=added_ms / 2,
        edit=edit,
        where=where,
    )
