"""`nn.DataParallel` copies the model to each GPU in every step, and drives all from one Python."""

from perfadvisor import Finding, Profile, hookimpl

from .common import of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    devices = profile.live.get("data_parallel")
    is_marked = any(
        profile.count(kind, r"^DataParallel\.forward$") for kind in ("range", "operator")
    )
    if devices is None and not is_marked:
        return None
    is_at_work = (devices or 0) > 1 or bool(profile.count("operator", "^Broadcast$"))
    lost = profile.short_gaps_ms + profile.long_gaps_ms + profile.communication_wait_ms
    lost += profile.ms("copy", "PtoP")
    return Finding(
        id="data_parallel",
        title="nn.DataParallel",
        evidence=f"Copies between GPUs, and waiting for Python, take {of_step(profile, lost)}."
        if is_at_work
        else "It does nothing here, but on several GPUs it copies the model in every step.",
        saving_ms=lost if is_at_work else 0.0,
        edit="use DistributedDataParallel, started by torchrun",
        where=profile.sites.get("model") or profile.sites.get("forward"),
        only_on_gpu=not is_at_work,
    )
