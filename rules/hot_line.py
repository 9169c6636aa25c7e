"""One line, one loop or one operator takes much of the step."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from perfadvisor import Finding, Profile, Where, hookimpl

from .common import busiest_line, grouped, is_product, is_worth, of_step, total

#: Of the step, without products and convolutions; and with them, which some line has to do.
HOT_SHARE, HOT_WITH_PRODUCTS = 0.15, 0.5
#: Less than this could be the probe's own time.
LEAST_MS = 0.5
#: A line that runs this often, and this briefly, pays mostly for Python and for dispatching.
LOOP_RUNS, LOOP_MS = 16, 0.6
#: What an edit typically removes: of a loop, of other work, and of products.
_OF_A_LOOP, _OF_OTHER_WORK, _OF_PRODUCTS = 0.8, 0.6, 0.05
#: A line also slows those after it, through the caches and the allocator.
_WITH_SIDE_EFFECTS = 1.06
_MOST = 2
_OPERATOR = "One operator dominates"
_EDITS = {
    "bernoulli|dropout": "a dropout mask draws a number for every value: drop out a smaller "
    "tensor, only the non-zero values of a sparse one, or not at all",
    "copy|clone|::cat$": "avoid the copy, or make it once outside the step",
}
_BY_DEFAULT = "do it once if its result does not change, less often, or on fewer values"


def _own_costs(profile: Profile) -> list[Any]:
    """Loading, clearing and torch's own optimizers have rules of their own."""
    has_rule = profile.count("range", r"^Optimizer\.step#(SGD|AdamW?)\.")
    others = ("data", "zero_grad", "autograd", "compute", *["optimizer"] * bool(has_rule))
    costs = (cost for cost in profile.costs if cost.phase not in others and cost.where.line)
    # A trainer's own bookkeeping is no line that the user could change.
    return [cost for cost in costs if cost.module or not cost.where.is_library]


def _loops(profile: Profile, costs: Sequence[Any]) -> Iterator[tuple[float, list[Any]]]:
    """How often each goes round, and its costs."""

    def outermost_repeated(cost: Any) -> tuple[str, str, Any] | None:
        frames = (each for each in cost.stack if profile.runs.get(each, 0) >= LOOP_RUNS)
        return next(((each.file, each.function, each.cell) for each in frames), None)

    for function, own in grouped(costs, outermost_repeated):
        lines = {e for cost in own for e in cost.stack if (e.file, e.function, e.cell) == function}
        if lines:
            rounds = profile.runs[max(lines, key=lambda e: total(c for c in own if e in c.stack))]
            # A stack of layers is a loop too, but one that no edit removes.
            is_stack = total(cost for cost in own if "*" in cost.module) > total(own) / 2
            if rounds >= LOOP_RUNS and total(own) < LOOP_MS * rounds and not is_stack:
                yield rounds, own


def _made_of(costs: Sequence[Any]) -> str:
    parts = grouped(costs, lambda cost: cost.operator or "Python and calls outside torch")[:2]
    shares = [(name, total(own) / total(costs)) for name, own in parts]
    return ", ".join(f"{share:.0%} {name}" for name, share in shares if share >= 0.1)


def _edit(costs: Sequence[Any]) -> str:
    name = grouped(costs, lambda cost: cost.operator)[0][0]
    if total(filter(is_product, costs)) > total(costs) / 2:
        return "these are matrix products: use lower precision, or a smaller layer or input"
    known = (edit for pattern, edit in _EDITS.items() if re.search(pattern, name))
    return next(known, _BY_DEFAULT)


def _finding(profile: Profile, title: str, said: str, costs: Sequence[Any], **more: Any) -> Finding:
    ms, products = total(costs), total(filter(is_product, costs))
    where: Where | None = busiest_line(costs)
    inner = grouped(costs, lambda cost: cost.line)[0][0]
    inside = f" Most of it is at {inner}." if inner != where else ""
    backward = total(cost for cost in costs if cost.phase == "backward")
    passes = f", {backward / ms:.0%} of it in the backward pass" if backward > 0.1 * ms else ""
    made_of = f": {parts}" if (parts := _made_of(costs)) and title != _OPERATOR else ""
    likely = _OF_OTHER_WORK * (ms - products) + _OF_PRODUCTS * products
    return Finding(
        id="hot_operator" if title == _OPERATOR else "hot_line",
        title=title,
        evidence=f"{said} takes {of_step(profile, ms)}{passes}{made_of}.{inside}",
        saving_ms=_WITH_SIDE_EFFECTS * ms,
        where=where,
        **{"likely_ms": likely, "edit": _edit(costs), **more},
    )


def _is_hot(profile: Profile, costs: Sequence[Any]) -> bool:
    rest = total(cost for cost in costs if not is_product(cost))
    is_large = is_worth(profile, total(costs), HOT_WITH_PRODUCTS)
    return total(costs) > LEAST_MS and (is_large or is_worth(profile, rest, HOT_SHARE))


@hookimpl
def perfadvisor_advise(profile: Profile) -> list[Finding]:
    costs, found = _own_costs(profile), []
    for rounds, own in list(_loops(profile, costs)):
        if is_worth(profile, total(own), HOT_SHARE):
            said = f"A loop of about {rounds:,.0f} rounds a step"
            edit, likely = "do all its rounds in one call, on one tensor", _OF_A_LOOP * total(own)
            found.append(_finding(profile, "A Python loop", said, own, edit=edit, likely_ms=likely))
            costs = _without(costs, own)
    # An operator that is spread over several lines is one cause, and is named once.
    for name, own in grouped(costs, lambda cost: cost.operator):
        is_spread = total(grouped(own, lambda cost: cost.line)[0][1]) < 0.8 * total(own)
        if name and is_spread and not is_product(own[0]) and _is_hot(profile, own):
            own = _with_its_lines(costs, name)
            found.append(_finding(profile, _OPERATOR, f"{name}, with the rest of its lines,", own))
            costs = _without(costs, own)
    for (_, layer), own in grouped(costs, lambda cost: (cost.line, cost.layer))[:_MOST]:
        if _is_hot(profile, own):
            said = f"Its {layer}" if layer else "It"
            found.append(_finding(profile, "One line dominates", said, own))
    return found


def _with_its_lines(costs: Sequence[Any], operator: str) -> list[Any]:
    """An edit removes all of a line that is mostly this operator."""
    found = []
    for _, own in grouped(costs, lambda cost: (cost.line, cost.layer)):
        its = [cost for cost in own if cost.operator == operator]
        found += own if total(its) > total(own) / 2 else its
    return found


def _without(costs: Sequence[Any], taken: Sequence[Any]) -> list[Any]:
    gone = set(map(id, taken))
    return [cost for cost in costs if id(cost) not in gone]
