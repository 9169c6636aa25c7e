"""The GPU or the CPU waits for a collective, with nothing to compute meanwhile."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step

#: The last bucket's all-reduce always comes after the backward pass, and takes a few percent.
EXPOSED_SHARE = 0.05
_FSDP_REMEDIES = {
    "all-gather": ["fsdp_keep_gathered", "fsdp_prefetch", "fsdp_bf16"],
    "reduce-scatter": ["accumulate_no_sync", "fsdp_keep_gathered"],
}


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    # This is the slowest traced rank, so none of this time is a wait for another traced rank.
    exposed = profile.communication_wait_ms
    if not is_worth(profile, exposed, EXPOSED_SHARE):
        return None
    total = profile.ms("communication")
    is_all_reduce = not total or profile.ms("communication", "AllReduce") > total / 2
    is_half = profile.ms("communication", "AllReduce.*(bf16|f16|half|bfloat)") > total / 2
    has_untraced_ranks = len(profile.ranks) < profile.world_size
    optimizations = ["ddp_bucket_size"] if is_half else ["ddp_compress", "ddp_bucket_size"]
    edit = "start the exchange earlier, with async_op=True, or send fewer bytes"
    collectives = sorted(profile.collectives.items(), key=lambda item: -item[1][1])
    breakdown = "; ".join(
        f"{name} {exposed_ms:,.1f} of its {ms:,.1f} ms" for name, (ms, exposed_ms) in collectives
    )
    if (
        collectives
        and collectives[0][0] in _FSDP_REMEDIES
        and "reduce-scatter" in profile.collectives
    ):
        optimizations = _FSDP_REMEDIES[collectives[0][0]]
        edit = "shard larger blocks, or use a larger batch"
    elif is_all_reduce:
        edit = "accumulate gradients under no_sync(), or use a larger batch"
    else:
        optimizations = []
    return Finding(
        id="exposed_communication",
        title="Exposed communication",
        evidence=f"{of_step(profile, exposed)} is communication that overlaps no compute."
        + (f" Exposed: {breakdown}." if len(collectives) > 1 else "")
        + (
            " Part of it may be a wait for a rank that was not traced."
            if has_untraced_ranks
            else ""
        ),
        saving_ms=exposed,
        optimizations=optimizations,
        edit=edit,
    )
