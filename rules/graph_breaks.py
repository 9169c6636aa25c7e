"""torch.compile cuts the model into several graphs, and runs Python between them."""

from perfadvisor import Finding, Profile, hookimpl

from .common import PASSES, is_product, total

#: What one graph in place of two typically saves, of the work around the products.
_OF_EACH_BREAK, _OF_ALL = 0.1, 0.4
_MOST_NAMED = 4


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    # torch keeps those of all that the process ever compiled.
    ran = {(line.file, line.cell) for line in profile.runs}
    breaks = [
        each for each in profile.live.get("graph_breaks", ()) if (each[0].file, each[0].cell) in ran
    ]
    if not (breaks and profile.count("operator", "Compiled")):
        return None
    costs = [cost for cost in profile.costs if cost.phase in (*PASSES, "other")]
    around = total(c for c in costs if "Compiled" in c.operator or not is_product(c))
    named = "; ".join(f"{where}: {reason[:100]}" for where, reason in breaks[:_MOST_NAMED])
    more = f"; and {len(breaks) - _MOST_NAMED} more" if len(breaks) > _MOST_NAMED else ""
    return Finding(
        id="graph_breaks",
        title="Graph breaks",
        evidence=f"The compiled code is cut at {named}{more}.",
        saving_ms=around,
        likely_ms=around * min(_OF_ALL, _OF_EACH_BREAK * len(breaks)),
        edit="move those calls out of the compiled code; fullgraph=True then keeps it whole",
        where=breaks[0][0],
    )
