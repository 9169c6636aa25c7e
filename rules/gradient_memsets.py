"""Gradients are filled with zeros, and then added to, instead of being dropped."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step, phase_cost

#: The fix is one keyword, so even a small gain is worth naming.
FILLING_SHARE = 0.005


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    fills = profile.count("operator", "^aten::(zero_|_foreach_zero_)$", "zero_grad") or (
        profile.count("kernel", phase="zero_grad") + profile.count("copy", "Memset", "zero_grad")
    )
    cost = phase_cost(profile, "zero_grad")
    # Adding a gradient to zeros costs about as much again as writing the zeros did.
    if not fills or not is_worth(profile, 2 * cost, FILLING_SHARE):
        return None
    return Finding(
        id="gradient_memsets",
        title="Gradient memsets",
        evidence=f"{fills:,.0f} zero fills take {of_step(profile, cost)}, and the backward pass "
        "then has to add to the zeros.",
        saving_ms=2 * cost,
        optimizations=["set_to_none"],
        where=profile.sites.get("zero_grad"),
    )
