"""The GPU, or the CPU, waits on a collective with nothing to compute."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step

#: The last bucket's all-reduce always comes after the backward pass, and takes a few percent.
EXPOSED_SHARE = 0.05
_FOR_SHARDS = {
    "all-gather": ["fsdp_keep_gathered", "fsdp_prefetch", "fsdp_bf16"],
    "reduce-scatter": ["accumulate_no_sync", "fsdp_keep_gathered"],
}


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
    edit = "start the exchange earlier, with async_op=True, or send fewer bytes"
    parts = sorted(profile.collectives.items(), key=lambda each: -each[1][1])
    said = "; ".join(f"{name} {bare:,.1f} of its {ms:,.1f} ms" for name, (ms, bare) in parts)
    if parts and parts[0][0] in _FOR_SHARDS and "reduce-scatter" in profile.collectives:
        remedies, edit = _FOR_SHARDS[parts[0][0]], "shard larger blocks, or use a larger batch"
    elif is_all_reduce:
        edit = "accumulate gradients under no_sync(), or use a larger batch"
    else:
        remedies = []
    return Finding(
        id="exposed_communication",
        title="Exposed communication",
        evidence=f"{of_step(profile, exposed)} is communication that no compute hides."
        + (f" Exposed: {said}." if len(parts) > 1 else "")
        + (" Part of it may be a wait for a rank that was not traced." if unseen else ""),
        saving_ms=exposed,
        optimizations=remedies,
        edit=edit,
    )
