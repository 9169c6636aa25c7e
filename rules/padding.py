"""Much of what the model computes on is padding."""

from perfadvisor import Finding, Profile, hookimpl

from .common import in_passes

#: Batching by length leaves about this much.
PADDED_SHARE = 0.1
#: Of the padding's share of the passes. The rest is paid for each call, whatever its length.
_LIKELY = 0.8


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    seen = profile.live.get("padding") or {}
    if not seen.get("tokens") or (share := 1 - seen["real"] / seen["tokens"]) < PADDED_SHARE:
        return None
    evidence = f"{share:.0%} of the tokens that the model gets are padding, by {seen['source']}."
    edit = "batch by length, or pack short rows"
    if (in_every_row := 1 - seen["trimmed"] / seen["tokens"]) > share / 2:
        evidence += f" {in_every_row:.0%} are in columns that no row uses."
        edit = f"pad each batch only to its longest row; then {edit}"
    return Finding(
        id="padding",
        title="Padding",
        evidence=evidence,
        # Attention's work grows with the pairs of tokens.
        saving_ms=in_passes(profile) * (1 - seen["real_pairs"] / seen["pairs"]),
        likely_ms=in_passes(profile) * share * _LIKELY,
        optimizations=["trim_padding"] * (in_every_row > share / 2) or ["bucket_by_length"],
        edit=edit,
        where=profile.sites.get("loader") or profile.sites.get("forward"),
    )
