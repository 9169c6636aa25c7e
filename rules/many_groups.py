"""The optimizer has many parameter groups with equal settings, and pays overhead for each."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step, phase_cost

MIN_SPARE_GROUPS = 20
#: A group costs about this long beyond its arithmetic. On a GPU, it has its own kernels to launch.
_GROUP_MS = {"cpu": 0.02, "cuda": 0.1}


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    inspection = profile.live.get("inspection")
    if (
        not inspection
        or (spare := inspection.groups - inspection.distinct_groups) < MIN_SPARE_GROUPS
    ):
        return None
    ms = phase_cost(profile, "optimizer")
    likely = min(0.8 * ms, spare * _GROUP_MS[profile.device])
    if not is_worth(profile, likely):
        return None
    return Finding(
        id="many_groups",
        title="Many optimizer groups",
        evidence=f"The optimizer has {inspection.groups:,} parameter groups, where "
        f"{inspection.distinct_groups:,} would do. Its update takes {of_step(profile, ms)}.",
        saving_ms=ms,
        likely_ms=likely,
        optimizations=["merge_groups"],
        edit="make one group for each distinct set of settings",
        where=profile.sites.get("optimizer"),
    )
