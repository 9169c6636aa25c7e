"""Activations are computed twice, though there is room to keep them."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, of_step, total

#: Of the free memory. A longer batch may come.
ROOM = 0.7
#: Computing again also costs its hooks, and a second saving of each tensor.
_AT_MOST = 1.5


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    costs = [c for c in profile.costs if c.is_checkpointed and c.phase in ("forward", "other")]
    needed, free = profile.live.get("checkpointed_bytes", 0), profile.live.get("free_memory", 0)
    if not costs or not 0 < needed < ROOM * free:
        return None
    lines = (each for cost in costs for each in cost.stack if not each.is_library)
    calls = [each for each in lines if "checkpoint" in each.text]
    return Finding(
        id="needless_checkpointing",
        title="Gradient checkpointing, with memory to spare",
        evidence=f"{of_step(profile, total(costs))} of the forward pass is computed twice. Keeping "
        f"it would take at most {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB are free.",
        saving_ms=_AT_MOST * total(costs),
        likely_ms=total(costs),
        optimizations=["checkpointing_off"],
        edit="turn gradient checkpointing off",
        where=calls[0] if calls else busiest_line(costs),
    )
