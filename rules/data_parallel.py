"""`nn.DataParallel` copies the model to each GPU in every step, and drives all from one process."""

from perfadvisor import Finding, Profile, hookimpl

from .common import of_step


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    devices = profile.live.get("data_parallel")
    is_in_trace = any(
        profile.count(kind, r"^DataParallel\.forward$") for kind in ("range", "operator")
    )
    if devices is None and not is_in_trace:
        return None
    is_active = (devices or 0) > 1 or bool(profile.count("operator", "^Broadcast$"))
    lost_ms = profile.short_gaps_ms + profile.long_gaps_ms + profile.communication_wait_ms
    lost_ms += profile.ms("copy", "PtoP")
    return Finding(
        id="data_parallel",
        title="nn.DataParallel",
        evidence=f"Copies between GPUs, and waiting for Python, take {of_step(profile, lost_ms)}."
        if is_active
        else "It does nothing here, but on several GPUs it copies the model in every step.",
        saving_ms=lost_ms if is_active else 0.0,
        edit="use DistributedDataParallel, started by torchrun",
        where=profile.sites.get("model") or profile.sites.get("forward"),
        only_on_gpu=not is_active,
    )
