"""glibc gives freed memory back to the system, and each step faults it in again."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step

#: Every process has some page faults, so a smaller share of the step is not reported.
FAULTING_SHARE = 0.04
#: Faults are a symptom, so the likely saving is lower: making fewer large tensors also removes
#: them.
_LIKELY_SHARE = 0.7
_KEEP_MEMORY = {
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_MMAP_THRESHOLD_": "33554432",
    "MALLOC_TOP_PAD_": "67108864",
}


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    ms = profile.live.get("page_fault_ms", 0.0)
    if profile.live.get("allocator_is_tuned") or not is_worth(profile, ms, FAULTING_SHARE):
        return None
    # On a GPU, the host's faults cost only while the GPU idles.
    idle = profile.short_gaps_ms + profile.long_gaps_ms + profile.loader_wait_ms
    saving = min(ms, idle) if profile.device == "cuda" else ms
    return Finding(
        id="page_faults",
        title="Page faults",
        evidence=f"{profile.live['page_faults']:,.0f} page faults take {of_step(profile, ms)}.",
        saving_ms=saving,
        likely_ms=_LIKELY_SHARE * saving,
        optimizations=["pin_allocator"],
        edit="export " + " ".join(f"{name}={value}" for name, value in _KEEP_MEMORY.items()),
        variables=_KEEP_MEMORY,
    )
