"""The GPU, or the CPU, waits on a collective with nothing to compute."""

from perfadvisor import Finding, Profile, hookimpl

from ._shared import is_worth, of_step

#: The last bucket's all-reduce always comes after the backward pass, and takes a few percent.
EXPOSED_SHARE = 0.05


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    # This is the slowest rank that was traced, so none of this is a wait for one of those.
    exposed = profile.communication_wait_ms
    if not is_worth(profile, exposed, EXPOSED_SHARE):
        return None
    total = profile.ms("communication")
    is_all_reduce = not total or profile.ms("communication", "AllReduce") > total / 2
    is_half = profile.ms("communication", "AllReduce.*(bf16|f16|half|bfloat)") > total / 2
    unseen = len(profile.ranks) < profile.world_size
    remedies = ["ddp_bucket_size"] if is_half else ["ddp_compress", "ddp_bucket_size"]
    return Finding(
        id="exposed_communication",
        title="Exposed communication",
        evidence=f"{of_step(profile, exposed)} is communication that no compute hides."
        + (" Part of it may be a wait for a rank that was not traced." if unseen else ""),
        saving_ms=exposed,
        optimizations=remedies if is_all_reduce else [],
        edit="accumulate gradients under no_sync(), or use a larger batch"
        if is_all_reduce
        else "start the exchange earlier, with async_op=True, or send fewer bytes",
    )
