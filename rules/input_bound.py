"""The step waits for its next batch."""

from perfadvisor import Finding, Profile, hookimpl

from ._shared import busiest_line, grouped, is_worth, of_step, total

#: Handing over a batch that is ready takes a few percent of a short step by itself.
WAITING_SHARE = 0.05


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if not is_worth(profile, profile.loader_wait_ms, WAITING_SHARE):
        return None
    evidence = f"{of_step(profile, profile.loader_wait_ms)} is loading that nothing hides."
    has_none = any(
        profile.count(kind, "_SingleProcessDataLoader") for kind in ("range", "operator")
    )
    evidence += " The loader has no workers." if has_none else ""
    for (what, line), own in grouped(profile.loading, lambda c: (c.operator, c.where))[:1]:
        at = str(line) if line.line and not line.is_library else ""
        part = ", at ".join(filter(None, (what, at))) or "collating"
        evidence += (
            f" {total(own) / (total(profile.loading) or 1):.0%} of a batch's time is {part}."
        )
    own_lines = (cost for cost in profile.loading if not cost.where.is_library)
    return Finding(
        id="input_bound",
        title="Input-bound",
        evidence=evidence,
        saving_ms=profile.loader_wait_ms,
        optimizations=["workers", "batch_augment"] if profile.live else ["workers"],
        edit="raise the loader's num_workers, or make each sample cheaper to load",
        where=busiest_line(own_lines) or profile.sites.get("loader"),
    )
