"""Every step allocates and frees GPU memory through the driver, which waits for the whole GPU."""

from perfadvisor import Finding, Profile, hookimpl

from .common import FREEING, is_worth, of_step

_ALLOCATING = r"^(cuda|cu|hip)(Malloc|Free|MemAlloc|MemFree)"
ALLOCATING_SHARE = 0.05


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    frees = profile.count("call", FREEING)
    # The calls also wait for kernels, which have to run anyway.
    idle = profile.short_gaps_ms + profile.long_gaps_ms
    ms = profile.ms("call", _ALLOCATING)
    if frees < 1 or not is_worth(profile, min(ms, idle), ALLOCATING_SHARE):
        return None
    return Finding(
        id="device_allocations",
        title="GPU memory is allocated and freed in every step",
        evidence=f"The driver is asked to free memory {frees:,.0f} times a step. With the "
        f"allocations, that takes {of_step(profile, ms)}.",
        saving_ms=min(ms, idle),
        edit="keep torch's caching allocator on: unset PYTORCH_NO_CUDA_MEMORY_CACHING and "
        "PYTORCH_NO_HIP_MEMORY_CACHING, and do not call empty_cache() in the loop",
    )
