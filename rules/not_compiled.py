"""On a CPU, the passes spend much of their time in small operators that a compiler could fuse."""

from perfadvisor import Finding, Profile, hookimpl

from .common import PASSES, is_product, is_worth, of_step, total

FUSABLE_SHARE = 0.35
#: Below this, checking torch.compile's guards costs as much as fusing saves.
MIN_MS = 3
_LIKELY_SHARE = 0.15


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    ms = total(cost for cost in profile.costs if cost.phase in PASSES and not is_product(cost))
    is_compiled = profile.count("operator", "Compiled")
    if profile.device != "cpu" or is_compiled or ms < MIN_MS:
        return None
    if not is_worth(profile, ms, FUSABLE_SHARE):
        return None
    return Finding(
        id="not_compiled",
        title="Not compiled",
        evidence=f"{of_step(profile, ms)} is Python and the operators around the products. "
        "Compiling takes about a minute, and was not tried.",
        saving_ms=ms,
        likely_ms=_LIKELY_SHARE * ms,
        optimizations=["compile"],
        where=profile.sites.get("model"),
    )
