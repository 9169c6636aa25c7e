"""The step waits for its next batch."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, grouped, is_worth, of_step, total

#: Handing over a batch that is ready takes a few percent of a short step by itself.
WAITING_SHARE = 0.05
_WITH_NO_CORE = 0.7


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
    likely, edit = None, "raise the loader's num_workers, or make each sample cheaper to load"
    if profile.device == "cpu" and profile.live.get("spare_cores", 1) < 1:
        evidence += " torch's threads have every core, so workers help only a loader that waits."
        likely = _WITH_NO_CORE * profile.loader_wait_ms
        edit = "make each sample cheaper: transform once and keep the result, or whole batches"
    own_lines = (cost for cost in profile.loading if not cost.where.is_library)
    return Finding(
        id="input_bound",
        title="Input-bound",
        evidence=evidence,
        saving_ms=profile.loader_wait_ms,
        optimizations=["workers", "batch_augment"] if profile.live else ["workers"],
        likely_ms=likely,
        edit=edit,
        where=busiest_line(own_lines) or profile.sites.get("loader"),
    )
