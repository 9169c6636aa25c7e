"""Each step adds memory that never comes back."""

from perfadvisor import Finding, Profile, hookimpl

from .common import mebibytes


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    memory = profile.live.get("memory")
    if not (memory and (growth := memory.growth)):
        return None
    kept = "tensors with their autograd graphs" if growth.has_graphs else "a tensor or an array"
    evidence = f"Memory grows by {mebibytes(growth.bytes_per_step)} a step: this line keeps {kept}"
    evidence += " until the epoch ends." if growth.ends_with_epoch else " from every step."
    evidence += f" At that rate it runs out at about step {growth.runs_out_at_step:,}"
    if growth.lasts_steps and growth.lasts_steps < growth.runs_out_at_step:
        span = "An epoch" if growth.ends_with_epoch else "The run"
        evidence += f". {span} has {growth.lasts_steps:,} steps, so it only gets to "
        evidence += mebibytes(memory.peak_bytes)
    edit = (
        "keep only what you need of it, such as a running sum or the latest few, or save it to disk"
    )
    return Finding(
        id="memory_growth",
        title="Memory grows in every step",
        evidence=evidence + ".",
        saving_ms=0.0,
        memory_bytes=growth.bytes_per_step * (growth.lasts_steps or growth.runs_out_at_step),
        edit="call detach() on what you keep, or item() on a number" if growth.has_graphs else edit,
        where=growth.where,
    )
