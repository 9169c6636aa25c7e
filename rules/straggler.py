"""One rank has more work than the others, and they wait for it."""

from perfadvisor import Finding, Profile, hookimpl


def _work_ms(rank: Profile) -> float:
    return rank.compute_ms + rank.loader_wait_ms


def _describe_time(rank: Profile) -> str:
    rest = rank.step_ms - _work_ms(rank) - rank.communication_wait_ms
    return (
        f"Rank {rank.rank} computes for {rank.compute_ms:,.1f} ms, loads for "
        f"{rank.loader_wait_ms:,.1f}, idles or copies for {rest:,.1f}, and waits for others for "
        f"{rank.communication_wait_ms:,.1f}."
    )


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if profile.straggler is None:
        return None
    others = sorted(
        (rank for rank in profile.ranks if rank is not profile),
        key=lambda rank: rank.step_ms - rank.communication_wait_ms,
    )
    typical = others[len(others) // 2]
    saving = typical.communication_wait_ms - profile.communication_wait_ms
    saving += profile.step_ms - typical.step_ms
    evidence = f"{_describe_time(profile)} {_describe_time(typical)}"
    extra_work = _work_ms(profile) - _work_ms(typical)
    edit = "even out the ranks' batches and shards, and check that rank's GPU and disk"
    if extra_work < saving / 2:
        edit = "its host is the slow part: check that rank's cores, and any work that only it does"
    if len(profile.ranks) < profile.world_size:
        # With ranks this uneven, an untraced one may be slower still, and explain all the waiting.
        saving = max(saving, typical.communication_wait_ms)
        evidence += f" Only {len(profile.ranks)} of {profile.world_size} ranks were traced."
    return Finding(
        id="straggler",
        title=f"Rank {profile.rank}{profile.node and f', on {profile.node},'} is a straggler",
        evidence=evidence,
        saving_ms=saving,
        edit=edit,
    )
