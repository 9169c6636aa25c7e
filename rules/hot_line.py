"""One line, one loop or one operator takes much of the step."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from perfadvisor import Finding, Profile, Where, hookimpl

from .common import CLEANUP, busiest_line, grouped, is_product, is_worth, of_step, total

#: A line is hot above these shares of the step. The first leaves out matrix products and
#: convolutions. The second includes them, and is higher because some line has to do that work.
HOT_SHARE, HOT_WITH_PRODUCTS = 0.15, 0.5
#: Less than this could be the probe's own time.
MIN_MS = 0.5
#: A line that runs this often, and this briefly, pays mostly for Python and for dispatching.
LOOP_RUNS, LOOP_MS = 16, 0.6
#: An edit typically removes these shares of a loop, of other work, and of matrix products.
_SAVED_OF_LOOP, _SAVED_OF_OTHER, _SAVED_OF_PRODUCTS = 0.8, 0.6, 0.05
#: A line also slows those after it, through the caches and the allocator.
_WITH_SIDE_EFFECTS = 1.06
_MAX_LINES = 2
_OPERATOR_TITLE = "One operator dominates"
_EDITS = {
    "bernoulli|dropout": "dropout needs a random number for every value: apply it to a smaller "
    "tensor, or to fewer layers",
    "copy|clone|::cat$": "avoid the copy, or make it once outside the step",
}
#: With this share of zeros in its input, dropout on the other values alone is far cheaper.
_SPARSE_SHARE = 0.8
_DEFAULT_EDIT = "do it once if its result does not change, less often, or on fewer values"


def _covered_costs(profile: Profile) -> list[Any]:
    """Return the costs that this rule covers.

    Loading, clearing gradients, cleaning up and torch's own optimizers have their own rules.
    """
    has_rule = profile.count("range", r"^Optimizer\.step#(SGD|AdamW?)\.")
    skipped_phases = ["data", "zero_grad", "autograd", "compute"]
    if has_rule:
        skipped_phases.append("optimizer")
    costs = (cost for cost in profile.costs if cost.phase not in skipped_phases and cost.where.line)
    # The user cannot change a trainer's own bookkeeping.
    costs = (cost for cost in costs if cost.module or not cost.where.is_library)
    return [cost for cost in costs if not CLEANUP.search(cost.line.text)]


def _loops(profile: Profile, costs: Sequence[Any]) -> Iterator[tuple[float, list[Any]]]:
    """Yield the iterations per step and the costs of each Python loop with cheap iterations."""

    def outermost_repeated(cost: Any) -> tuple[str, str, Any] | None:
        frames = (frame for frame in cost.stack if profile.runs.get(frame, 0) >= LOOP_RUNS)
        return next(((frame.file, frame.function, frame.cell) for frame in frames), None)

    for function, loop_costs in grouped(costs, outermost_repeated):
        lines = {
            frame
            for cost in loop_costs
            for frame in cost.stack
            if (frame.file, frame.function, frame.cell) == function
        }
        if lines:
            iterations = profile.runs[
                max(lines, key=lambda frame: total(c for c in loop_costs if frame in c.stack))
            ]
            # A stack of layers is a loop too, but one that no edit removes.
            is_stack = (
                total(cost for cost in loop_costs if "*" in cost.module) > total(loop_costs) / 2
            )
            if (
                iterations >= LOOP_RUNS
                and total(loop_costs) < LOOP_MS * iterations
                and not is_stack
            ):
                yield iterations, loop_costs


def _made_of(costs: Sequence[Any]) -> str:
    """Describe the operators that take most of these costs, with their shares."""
    parts = grouped(costs, lambda cost: cost.operator or "Python and calls outside torch")[:2]
    shares = [(name, total(group) / total(costs)) for name, group in parts]
    return ", ".join(f"{share:.0%} {name}" for name, share in shares if share >= 0.1)


def _edit(profile: Profile, costs: Sequence[Any]) -> str:
    name = grouped(costs, lambda cost: cost.operator)[0][0]
    if total(filter(is_product, costs)) > total(costs) / 2:
        return "these are matrix products: use lower precision, or a smaller layer or input"
    zeros = getattr(profile.live.get("inspection"), "dropout_zeros", 0.0)
    if re.search("bernoulli|dropout", name) and zeros > _SPARSE_SHARE:
        return f"{zeros:.0%} of its input is zero: apply dropout only to the other values"
    known = (edit for pattern, edit in _EDITS.items() if re.search(pattern, name))
    return next(known, _DEFAULT_EDIT)


def _optimizations(profile: Profile, costs: Sequence[Any]) -> list[str]:
    name = grouped(costs, lambda cost: cost.operator)[0][0]
    if profile.device != "cpu" or not re.search("bernoulli|dropout", name):
        return []
    return ["sparse_dropout" if "is zero" in _edit(profile, costs) else "fast_dropout"]


def _finding(
    profile: Profile, title: str, subject: str, costs: Sequence[Any], **overrides: Any
) -> Finding:
    ms, products = total(costs), total(filter(is_product, costs))
    where: Where | None = busiest_line(costs)
    inner = grouped(costs, lambda cost: cost.line)[0][0]
    inside = f" Most of it is at {inner}." if inner != where else ""
    backward = total(cost for cost in costs if cost.phase == "backward")
    passes = f", {backward / ms:.0%} of it in the backward pass" if backward > 0.1 * ms else ""
    made_of = f": {parts}" if (parts := _made_of(costs)) and title != _OPERATOR_TITLE else ""
    likely = _SAVED_OF_OTHER * (ms - products) + _SAVED_OF_PRODUCTS * products
    return Finding(
        id="hot_operator" if title == _OPERATOR_TITLE else "hot_line",
        title=title,
        evidence=f"{subject} takes {of_step(profile, ms)}{passes}{made_of}.{inside}",
        saving_ms=_WITH_SIDE_EFFECTS * ms,
        where=where,
        optimizations=_optimizations(profile, costs),
        **{"likely_ms": likely, "edit": _edit(profile, costs), **overrides},
    )


def _is_hot(profile: Profile, costs: Sequence[Any]) -> bool:
    rest = total(cost for cost in costs if not is_product(cost))
    is_large = is_worth(profile, total(costs), HOT_WITH_PRODUCTS)
    return total(costs) > MIN_MS and (is_large or is_worth(profile, rest, HOT_SHARE))


@hookimpl
def perfadvisor_advise(profile: Profile) -> list[Finding]:
    costs, findings = _covered_costs(profile), []
    for iterations, group in list(_loops(profile, costs)):
        if is_worth(profile, total(group), HOT_SHARE):
            subject = f"A loop of about {iterations:,.0f} iterations a step"
            edit = "replace the loop with one call on one tensor"
            likely = _SAVED_OF_LOOP * total(group)
            findings.append(
                _finding(profile, "A Python loop", subject, group, edit=edit, likely_ms=likely)
            )
            costs = _without(costs, group)
    # An operator that is spread over several lines is one cause, and is named once.
    for name, group in grouped(costs, lambda cost: cost.operator):
        is_spread = total(grouped(group, lambda cost: cost.line)[0][1]) < 0.8 * total(group)
        if name and is_spread and not is_product(group[0]) and _is_hot(profile, group):
            group = _with_its_lines(costs, name)
            findings.append(
                _finding(profile, _OPERATOR_TITLE, f"{name}, with the rest of its lines,", group)
            )
            costs = _without(costs, group)
    for (_, layer), group in grouped(costs, lambda cost: (cost.line, cost.layer))[:_MAX_LINES]:
        if _is_hot(profile, group):
            subject = f"Its {layer}" if layer else "It"
            findings.append(_finding(profile, "One line dominates", subject, group))
    return findings


def _with_its_lines(costs: Sequence[Any], operator: str) -> list[Any]:
    """Return the operator's costs, and all costs of the lines that it dominates.

    An edit would remove such a line as a whole.
    """
    selected = []
    for _, line_costs in grouped(costs, lambda cost: (cost.line, cost.layer)):
        operator_costs = [cost for cost in line_costs if cost.operator == operator]
        selected += line_costs if total(operator_costs) > total(line_costs) / 2 else operator_costs
    return selected


def _without(costs: Sequence[Any], taken: Sequence[Any]) -> list[Any]:
    gone = set(map(id, taken))
    return [cost for cost in costs if id(cost) not in gone]
