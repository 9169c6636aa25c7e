"""Each step updates a whole embedding table, although it reads only a few of its rows."""

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line, is_in_module, is_worth, of_step, phase_cost, total

#: A sparse update costs more per row, so it gains only if a step reads under this share of them.
MAX_READ_SHARE = 0.1
_LIKELY_SHARE = 0.9


@hookimpl
def perfadvisor_advise(profile: Profile) -> list[Finding]:
    findings = []
    for table in getattr(profile.live.get("inspection"), "tables", ()):
        costs = [cost for cost in profile.costs if is_in_module(cost, [table.module])]
        ms = table.share * (phase_cost(profile, "optimizer") + phase_cost(profile, "zero_grad"))
        ms += total(cost for cost in costs if cost.phase == "backward")
        if table.rows_read > MAX_READ_SHARE * table.rows or not is_worth(profile, ms):
            continue
        name = f"the embedding table {table.module!r}" if table.module else "the embedding table"
        findings.append(
            Finding(
                id="dense_table",
                title="A dense update of a sparse table",
                evidence=f"A step reads {table.rows_read:,} of the {table.rows:,} rows of {name}. "
                f"Its gradient and update cover all of them, and take {of_step(profile, ms)}.",
                saving_ms=ms,
                likely_ms=_LIKELY_SHARE * ms,
                edit="create the table with sparse=True, and give it a sparse optimizer such as "
                "SparseAdam. This changes the training: rows that a step does not read get no "
                "momentum or weight decay",
                where=busiest_line(costs) or profile.sites.get("model"),
            )
        )
    return findings
