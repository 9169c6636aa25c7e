"""The step waits for its next batch."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, grouped, is_worth, of_step, total

#: Handing over a batch that is ready takes a few percent of a short step by itself.
WAITING_SHARE = 0.05
#: Without a spare core, a fix probably saves only this share of the wait.
_LIKELY_WITHOUT_CORE = 0.7


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    if not is_worth(profile, profile.loader_wait_ms, WAITING_SHARE):
        return None
    evidence = f"{of_step(profile, profile.loader_wait_ms)} is spent waiting for data."
    has_no_workers = any(
        profile.count(kind, "_SingleProcessDataLoader") for kind in ("range", "operator")
    )
    evidence += " The loader has no workers." if has_no_workers else ""
    for (operator, line), costs in grouped(profile.loading, lambda c: (c.operator, c.where))[:1]:
        location = str(line) if line.line and not line.is_library else ""
        part = ", at ".join(filter(None, (operator, location))) or "collating"
        evidence += (
            f" {total(costs) / (total(profile.loading) or 1):.0%} of a batch's time is {part}."
        )
    likely, edit = None, "raise the loader's num_workers, or make each sample cheaper to load"
    optimizations = ["workers", "batch_augment"] if profile.live else ["workers"]
    if profile.device == "cpu" and profile.live.get("spare_cores", 1) < 1:
        evidence += " torch's threads use every core, so workers help only if loading waits on I/O."
        optimizations.reverse()
        likely = _LIKELY_WITHOUT_CORE * profile.loader_wait_ms
        edit = "make each sample cheaper: cache its transformed result, or transform whole batches"
    if profile.live:
        optimizations.insert(1, "cache_samples")
    user_costs = (cost for cost in profile.loading if not cost.where.is_library)
    return Finding(
        id="input_bound",
        title="Input-bound",
        evidence=evidence,
        saving_ms=profile.loader_wait_ms,
        optimizations=optimizations,
        likely_ms=likely,
        edit=edit,
        where=busiest_line(user_costs) or profile.sites.get("loader"),
    )
