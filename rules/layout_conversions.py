"""cuDNN, or oneDNN, converts NCHW tensors to channels-last and back around each convolution."""

from dataclasses import replace

from perfadvisor import Finding, Profile, hookimpl

from .common import gpu_gain, of_step, with_trial_figures

_CONVERSIONS = "nchwToNhwc|nhwcToNchw|batched_transpose"
#: A channels-last model still converts its first layer's 3 channels, which is about 1%.
CONVERTING_SHARE = 0.03


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    where = profile.sites.get("model")
    finding = Finding("layout_conversions", "Layout conversions", "", 0.0, ["nhwc"], where=where)
    if by_trial := with_trial_figures(profile, finding):
        return by_trial
    ms = profile.ms("kernel", _CONVERSIONS)
    is_on = profile.count("kernel", "batch_norm.*channels_last|batchnorm.*nhwc|bn_.*_nhwc")
    if is_on or not ms or ms < CONVERTING_SHARE * profile.compute_ms:
        return None
    saving, caveat = gpu_gain(profile, ms)
    return replace(
        finding,
        evidence=f"{profile.count('kernel', _CONVERSIONS):,.0f} conversions take "
        f"{of_step(profile, ms)}, which is {ms / profile.compute_ms:.0%} of the compute.{caveat}",
        saving_ms=saving,
    )
