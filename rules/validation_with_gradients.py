"""Validation records autograd graphs."""

from perfadvisor import Finding, Profile, hookimpl

from .common import mebibytes

#: Without a graph, validation is quicker by about this share, and at most by half.
_LIKELY_SHARE = 0.25


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    memory = profile.live.get("memory")
    where = (memory and memory.validates_with_gradients) or profile.live.get("validation_line")
    if not where:
        return None
    evidence, extra = "Validation calls the model with gradients on.", 0
    if memory and memory.activity == "validation":
        extra = memory.tensor_bytes.get("validation", 0) - memory.tensor_bytes.get("training", 0)
    if extra > 0:
        evidence += f" It sets the peak memory, with {mebibytes(extra)} more tensors than a step."
    ms = sum(work.ms_a_step for work in profile.outside if work.kind == "validation")
    return Finding(
        id="validation_with_gradients",
        title="Validation with gradients",
        evidence=evidence,
        saving_ms=ms / 2,
        likely_ms=_LIKELY_SHARE * ms,
        is_outside_step=True,
        memory_bytes=max(0, extra) or None,
        optimizations=["no_grad_validation"],
        edit="put the validation loop under torch.no_grad()",
        where=where,
    )
