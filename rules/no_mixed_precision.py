"""Matrix products and convolutions run on 32-bit values."""

from dataclasses import replace

from perfadvisor import Finding, Profile, hookimpl

from .common import gpu_gain, is_worth, of_step, with_trial_figures

_PRODUCTS = (
    r"gemm|gemv|conv(?!ert)|[dw]grad|xmma|cutlass|winograd|fft|^Cijk|nvjet|scudnn|flash|fmha"
)
# 16-bit kernels are recognised by the type in their name. `xmma` and `tensorop` prove nothing,
# because TF32 uses Tensor Cores too.
_HALF = (
    r"half|fp16|f16|bfloat|[hs]884|h1688|[hs]16816|hgemm|hcudnn|flash|fp8|e4m3|e5m2"
    r"|^Cijk_\w{4}_\w{4}_([HB][HBS]S?|F8)|^nvjet_(sm\d+_)?[htq]"
)
#: Under autocast, nearly all products are 16-bit. Without it, up to this share may be.
HALF_SHARE = 0.1
#: If products are a smaller share of the compute than this, Tensor Cores have little to do.
PRODUCT_SHARE = 0.15
#: 16 bits halve the bytes of every kernel. Products gain more, and casts take some back.
SAVED_SHARE = 0.5
#: 16-bit products run at twice TF32's rate, and the kernels around them gain a little too.
SAVED_OF_TF32 = 0.75


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    where = profile.sites.get("forward")
    finding = Finding("no_mixed_precision", "No mixed precision", "", 0.0, ["amp"], where=where)
    if by_trial := with_trial_figures(profile, finding):
        return by_trial
    products = profile.find("kernel", _PRODUCTS)
    total = sum(kernel.ms for kernel in products)
    half = sum(kernel.ms for kernel in set(products) & set(profile.find("kernel", _HALF)))
    if not total or half > HALF_SHARE * total or total < PRODUCT_SHARE * profile.compute_ms:
        return None
    is_tf32 = profile.ms("kernel", "tf32|s1688") > total / 2
    # Where products are few, most kernels are of kinds that autocast leaves in fp32.
    product_saving = total * (SAVED_OF_TF32 if is_tf32 else 1)
    saving, caveat = gpu_gain(profile, min(SAVED_SHARE * profile.compute_ms, product_saving))
    if not is_worth(profile, saving):
        return None
    kind = "TF32" if is_tf32 else "fp32, without Tensor Cores"
    evidence = f"Products and convolutions take {of_step(profile, total)}, in {kind}.{caveat}"
    return replace(finding, evidence=evidence, saving_ms=saving)
