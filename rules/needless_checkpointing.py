"""Activations are computed twice, though there is room to keep them."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, of_step, total

#: The activations may take at most this share of the free memory, since a longer batch may come.
MAX_MEMORY_SHARE = 0.7
#: The saving can exceed the recomputed time by this factor, because checkpointing also runs hooks
#: and saves each tensor a second time.
_MAX_SAVING_FACTOR = 1.5


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    costs = [c for c in profile.costs if c.is_checkpointed and c.phase in ("forward", "other")]
    needed, free = profile.live.get("checkpointed_bytes", 0), profile.live.get("free_memory", 0)
    if not costs or not 0 < needed < MAX_MEMORY_SHARE * free:
        return None
    lines = (line for cost in costs for line in cost.stack if not line.is_library)
    calls = [line for line in lines if "checkpoint" in line.text]
    return Finding(
        id="needless_checkpointing",
        title="Gradient checkpointing, with memory to spare",
        evidence=f"{of_step(profile, total(costs))} of the forward pass is computed twice. Keeping "
        f"it would take at most {needed / 2**20:,.0f} MiB, and {free / 2**20:,.0f} MiB are free.",
        saving_ms=_MAX_SAVING_FACTOR * total(costs),
        likely_ms=total(costs),
        optimizations=["checkpointing_off"],
        edit="turn gradient checkpointing off",
        where=calls[0] if calls else busiest_line(costs),
    )
