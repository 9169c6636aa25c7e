"""Copies between the host and the GPU take time that no kernel overlaps."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step

#: A copy from pageable memory also blocks the host, so it matters sooner than a pinned one.
PAGEABLE_SHARE, PINNED_SHARE = 0.01, 0.05


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    total, pageable = profile.ms("copy", "HtoD|DtoH"), profile.ms("copy", "HtoD.*Pageable")
    is_pageable = pageable > total / 2
    share = PAGEABLE_SHARE if is_pageable else PINNED_SHARE
    if not total or not is_worth(profile, profile.copy_wait_ms, share):
        return None
    return Finding(
        id="copy_bound",
        title="Pageable copies" if is_pageable else "Excessive copies",
        evidence=f"{profile.count('copy', 'HtoD|DtoH'):,.0f} copies take {total:,.1f} ms, and "
        f"{of_step(profile, profile.copy_wait_ms)} of that overlaps no other work."
        + (f" {pageable / total:.0%} of the time is from pageable memory." if is_pageable else ""),
        saving_ms=profile.copy_wait_ms,
        optimizations=["pin_memory"] if is_pageable else [],
        edit="send bytes instead of floats, keep data on the GPU, or copy ahead on a second stream",
    )
