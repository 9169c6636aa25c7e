"""One rank has more work than the others, and they wait for it."""

from perfadvisor import Finding, Profile, hookimpl

from ._shared import of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if profile.straggler is None:
        return None
    others = sorted(
        (each for each in profile.ranks if each is not profile),
        key=lambda each: each.step_ms - each.communication_wait_ms,
    )
    typical = others[len(others) // 2]
    saving = typical.communication_wait_ms - profile.communication_wait_ms
    saving += profile.step_ms - typical.step_ms
    evidence = (
        f"Rank {profile.rank} computes for {profile.compute_ms:,.1f} ms and waits "
        f"{profile.loader_wait_ms:,.1f} ms for its loader. Rank {typical.rank} takes "
        f"{typical.compute_ms:,.1f} and {typical.loader_wait_ms:,.1f} ms, and then waits for "
        f"{of_step(profile, typical.communication_wait_ms)}."
    )
    if len(profile.ranks) < profile.world_size:
        # Ranks this uneven may have a slower one among those not seen, which explains all waiting.
        saving = max(saving, typical.communication_wait_ms)
        evidence += f" Only {len(profile.ranks)} of {profile.world_size} ranks were traced."
    return Finding(
        id="straggler",
        title=f"Rank {profile.rank} is a straggler",
        evidence=evidence,
        saving_ms=saving,
        edit="even out the ranks' batches and shards, and check that rank's GPU, cores and disk",
    )
