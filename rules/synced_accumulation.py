"""DDP all-reduces the gradients after every backward pass, where only the last needs it."""

from perfadvisor import Finding, Profile, hookimpl

from .common import of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    times = profile.live.get("reductions", 0)
    if times < 1.5:
        return None
    # The cost includes copying into the buckets and back. On a CPU, the exchange also occupies
    # cores.
    ms = profile.communication_wait_ms + profile.ms("operator", "^(torch::distributed|c10d)::")
    max_ms = max(ms, profile.ms("communication") + profile.ms("range", "^gloo:all_reduce"))
    needless_share = 1 - 1 / times
    return Finding(
        id="synced_accumulation",
        title="An all-reduce in every accumulation step",
        evidence=f"The gradients are exchanged {times:.0f} times for each update, and the step "
        f"waits {of_step(profile, ms)} for that.",
        saving_ms=max_ms * needless_share,
        likely_ms=ms * needless_share,
        optimizations=["accumulate_no_sync"],
        edit="run all but the last forward and backward pass under model.no_sync()",
        where=profile.sites.get("forward"),
    )
