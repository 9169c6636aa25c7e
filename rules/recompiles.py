"""torch.compile compiles again in steps that should be steady."""

from perfadvisor import Finding, Profile, hookimpl

from .common import is_worth, of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if not profile.compile_ms or not is_worth(profile, profile.compile_ms):
        return None
    return Finding(
        id="recompiles",
        title="Recompiles",
        evidence=f"{of_step(profile, profile.compile_ms)} goes to compiling, after the first step. "
        "If that stops later on, so does this cost.",
        saving_ms=profile.compile_ms,
        edit="TORCH_LOGS=recompiles says why. Pad to fixed shapes, give drop_last=True or "
        "dynamic=True, and pass changing numbers as tensors",
    )
