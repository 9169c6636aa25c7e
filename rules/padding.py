"""Much of what the model computes on is padding."""

import re

from perfadvisor import Finding, Profile, hookimpl

from .common import in_passes, of_step, total

#: Less padding than this is not reported, since even batching by length leaves about this much.
PADDED_SHARE = 0.1
#: A fix saves this much of the padding's share of the passes. The rest is overhead per call,
#: whatever the length.
_LIKELY_SHARE = 0.8
_ATTENTION = re.compile(r"(?i)attention|attn|flash|fmha|bmm|softmax")


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    counts = profile.live.get("padding") or {}
    if not counts.get("tokens") or (share := 1 - counts["real"] / counts["tokens"]) < PADDED_SHARE:
        return None
    evidence = f"{share:.0%} of the model's input tokens are padding, going by {counts['source']}."
    edit = "batch by length, or pack short rows"
    if (trimmable := 1 - counts["trimmed"] / counts["tokens"]) > share / 2:
        evidence += f" {trimmable:.0%} are in columns that no row uses."
        edit = f"pad each batch only to its longest row; then {edit}"
    # Attention's work grows with the pairs of tokens, and all other work with the tokens.
    passes = in_passes(profile)
    attention = min(passes, total(c for c in profile.costs if _ATTENTION.search(c.operator)))
    pair_share = 1 - counts["real_pairs"] / counts["pairs"]
    saving = share * (passes - attention) + pair_share * attention
    evidence += f" They account for {of_step(profile, saving)} of the step"
    evidence += f", including {pair_share:.0%} of attention's work." if attention else "."
    return Finding(
        id="padding",
        title="Padding",
        evidence=evidence,
        saving_ms=saving,
        likely_ms=in_passes(profile) * share * _LIKELY_SHARE,
        optimizations=["trim_padding"] * (trimmable > share / 2)
        + ["padding_free", "bucket_by_length"],
        edit=edit,
        where=profile.sites.get("loader") or profile.sites.get("forward"),
    )
