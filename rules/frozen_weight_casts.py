"""Autocast converts frozen weights to 16 bits in every step."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, is_in_module, is_worth, of_step, total

_CASTS = ("aten::_to_copy", "aten::copy_", "copy_kernel")


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    names = set(getattr(profile.live.get("inspection"), "frozen_modules", ()))
    linear = (cost for cost in profile.costs if cost.layer == "Linear" and cost.phase == "forward")
    costs = [c for c in linear if is_in_module(c, names) and any(n in c.operator for n in _CASTS)]
    is_autocast = profile.count("operator", "aten::_to_copy", "forward") >= len(
        {c.module for c in costs}
    )
    if not (is_autocast and is_worth(profile, ms := total(costs), 0.04)):
        return None
    return Finding(
        id="frozen_weight_casts",
        title="Frozen weights are converted in every step",
        evidence=f"Copies and casts in frozen linear layers take {of_step(profile, ms)}.",
        saving_ms=ms,
        likely_ms=0.6 * ms,
        optimizations=["half_frozen"],
        edit="load the frozen weights in bfloat16, and keep the trained ones in fp32",
        where=busiest_line(costs),
    )
