"""A frozen part of the model is computed in every step, although no gradient flows through it."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, is_in_module, is_worth, of_step, total

MIN_SHARE = 0.15


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    names = set(getattr(profile.live.get("inspection"), "frozen_modules", ()))
    costs = [cost for cost in profile.costs if is_in_module(cost, names)]
    with_backward = {cost.module for cost in costs if cost.phase == "backward"}
    costs = [cost for cost in costs if cost.module not in with_backward]
    if "cache_frozen" in profile.live.get("ruled_out", ()):
        return None
    if not is_worth(profile, ms := total(costs), MIN_SHARE):
        return None
    return Finding(
        id="frozen_encoder",
        title="A frozen encoder runs in every epoch",
        evidence=f"Frozen layers with no backward pass take {of_step(profile, ms)}.",
        saving_ms=ms,
        likely_ms=0.8 * ms,
        optimizations=["cache_frozen"],
        edit="if their inputs come again and they use no dropout, compute their outputs once",
        where=busiest_line(costs),
    )
