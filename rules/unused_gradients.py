"""The backward pass computes gradients that no optimizer reads."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, is_in_module, is_worth, of_step, total

#: Gradients may still have to flow through those layers, which is about half of their work.
_LIKELY_SHARE = 0.6


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    inspection = profile.live.get("inspection")
    if not (inspection and inspection.unused_modules):
        return None
    costs = [
        cost
        for cost in profile.costs
        if cost.phase == "backward" and is_in_module(cost, inspection.unused_modules)
    ]
    if not is_worth(profile, ms := total(costs)):
        return None
    return Finding(
        id="unused_gradients",
        title="Gradients that no optimizer reads",
        evidence=f"{inspection.unused_values:,} parameters are in no optimizer, but get gradients. "
        f"The backward pass of their layers takes {of_step(profile, ms)}.",
        saving_ms=ms,
        likely_ms=_LIKELY_SHARE * ms,
        optimizations=["freeze_unused"],
        edit="call requires_grad_(False) on those layers, unless the script clips or reads their "
        "gradients, or trains them later",
        where=busiest_line(costs),
    )
