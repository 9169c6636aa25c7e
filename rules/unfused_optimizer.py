"""The optimizer goes over the parameters several times, or one by one."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step, phase_cost

_FUSED = r"_fused_|Fused(Sgd|Adam|Optimizer|SGD|LAMB)|(Adam|SGD|LAMB\w*)Functor|^triton_"
_PLUGINS = {r"#SGD\.": "fused_sgd", r"#AdamW?\.": "fused_adam"}
#: A fused update reads and writes each value once, and an unfused one about three times.
SAVED_SHARE = 0.65


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    def seen(pattern: str) -> bool:
        return any(
            profile.count(kind, pattern, "optimizer") for kind in ("kernel", "operator", "range")
        )

    cost = phase_cost(profile, "optimizer")
    unit = "kernel" if profile.device == "cuda" else "operator"
    count = profile.count(unit, phase="optimizer")  # type: ignore[arg-type]
    plugins = [name for pattern, name in _PLUGINS.items() if seen(pattern)]
    if not seen(r"^Optimizer\.step#"):  # under nsys the optimizer has no name
        plugins = list(_PLUGINS.values())
    if not plugins or not count or seen(_FUSED) or not is_worth(profile, SAVED_SHARE * cost):
        return None
    return Finding(
        id="unfused_optimizer",
        title="Unfused optimizer",
        evidence=f"The update takes {of_step(profile, cost)}, in {count:,.0f} {unit}s.",
        saving_ms=cost,
        likely_ms=SAVED_SHARE * cost,
        optimizations=plugins,
        where=profile.sites.get("optimizer"),
    )
