"""The host waits for the GPU inside the step, so it cannot queue kernels ahead of the GPU."""

from perfadvisor import Finding, Profile, hookimpl

from .common import EVERY_STEP, host_waits, is_worth, of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    counts = profile.live.get("host_reads", {}).items()
    reads = [line for line, count in counts if count >= EVERY_STEP]
    if lines := [read for read in profile.live.get("reads", ()) if read[2] >= EVERY_STEP]:
        reads = [f"{line} ({how})" for line, how, _ in lines]
    reads_sentence = f" The script reads a tensor at {', '.join(reads)}." if reads else ""
    waits = host_waits(profile)
    waited = sum(wait.ms for wait in waits)
    # Without the waits, the host could at best fill the GPU's idle time.
    saving = min(waited, profile.short_gaps_ms + profile.long_gaps_ms)
    if profile.device == "cpu" and reads:
        evidence = "It costs nothing on this CPU, but would stall a GPU in every step."
    elif waits and (reads or is_worth(profile, saving)):
        longest = max(waits, key=lambda wait: wait.ms)
        evidence = f"The host waits for {of_step(profile, waited)}, most of it in {longest.name}."
    else:
        return None
    return Finding(
        id="host_sync",
        title="Host synchronisation",
        evidence=evidence + reads_sentence,
        saving_ms=saving,
        edit="keep sums on the device, call .item() or .cpu() only every N steps, "
        "and copy with non_blocking=True",
        where=lines[0][0] if lines else None,
        only_on_gpu=profile.device == "cpu",
    )
