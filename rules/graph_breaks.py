"""torch.compile cuts the model into several graphs, and runs Python between them."""

from perfadvisor import Finding, Profile, hookimpl

from .common import PASSES, is_product, total

#: Removing a break typically saves this share of the work around the products, up to a maximum.
_SAVED_PER_BREAK, _MAX_SAVED = 0.1, 0.4
_MAX_NAMED = 4


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    # torch lists the breaks of everything that the process ever compiled, so keep those that ran.
    ran = {(line.file, line.cell) for line in profile.runs}
    breaks = [
        entry
        for entry in profile.live.get("graph_breaks", ())
        if (entry[0].file, entry[0].cell) in ran
    ]
    if not (breaks and profile.count("operator", "Compiled")):
        return None
    costs = [cost for cost in profile.costs if cost.phase in (*PASSES, "other")]
    fusable_ms = total(
        cost for cost in costs if "Compiled" in cost.operator or not is_product(cost)
    )
    named = "; ".join(f"{where}: {reason[:100]}" for where, reason in breaks[:_MAX_NAMED])
    more = f"; and {len(breaks) - _MAX_NAMED} more" if len(breaks) > _MAX_NAMED else ""
    return Finding(
        id="graph_breaks",
        title="Graph breaks",
        evidence=f"The compiled code is cut at {named}{more}.",
        saving_ms=fusable_ms,
        likely_ms=fusable_ms * min(_MAX_SAVED, _SAVED_PER_BREAK * len(breaks)),
        edit="move those calls out of the compiled code; fullgraph=True then keeps it whole",
        where=breaks[0][0],
    )
