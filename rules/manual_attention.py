"""Attention is written as a product, a softmax and a second product, which could be fused."""

import re
from collections.abc import Sequence
from typing import Any

from perfadvisor import Finding, Profile, hookimpl, integrations

from .common import PASSES, busiest_line, grouped, of_step, total

_PRODUCT, _SOFTMAX = r"^aten::(bmm|baddbmm)$", r"^aten::_softmax$"
#: The fused operator saves the first share of these lines' time. On a CPU with dropout, it runs the
#: same operators, and saves only the second.
_SAVED_IF_FUSED, _SAVED_IF_UNFUSED = 0.5, 0.1


def _attention(costs: Sequence[Any]) -> list[Any]:
    """Return those of one function's costs that belong to handwritten attention."""

    def calls(pattern: str) -> list[Any]:
        return [c for c in costs if c.phase != "backward" and re.search(pattern, c.operator)]

    products, softmaxes = calls(_PRODUCT), calls(_SOFTMAX)
    if not softmaxes or calls("scaled_dot_product"):
        return []
    softmax_line = softmaxes[0].line.line
    before = [cost.line.line for cost in products if cost.line.line <= softmax_line]
    after = [cost.line.line for cost in products if cost.line.line >= softmax_line]
    if not (before and after) or sum(c.calls for c in products) < 1.9 * softmaxes[0].calls:
        return []
    first = max([line for line in before if line < softmax_line] or before)
    last = min([line for line in after if line > softmax_line] or after)
    # The projections may be on the same lines.
    is_projection = re.compile(r"^aten::(addmm|mm)$").search
    return [c for c in costs if first <= c.line.line <= last and not is_projection(c.operator)]


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    passes = (cost for cost in profile.costs if cost.phase in (*PASSES, "other"))
    functions = grouped(passes, lambda cost: (cost.line.file, cost.line.cell, cost.line.function))
    costs = [cost for _, group in functions for cost in _attention(group)]
    if not costs:
        return None
    ms, softmax = total(costs), [cost for cost in costs if re.search(_SOFTMAX, cost.operator)]
    evidence = f"From its first matrix product to its second, it takes {of_step(profile, ms)}."
    edit = "call torch.nn.functional.scaled_dot_product_attention"
    if softmax[0].layer == "MultiheadAttention":
        edit = "give MultiheadAttention need_weights=False"
    for framework in integrations():
        if any(f"{package}/" in softmax[0].line.file for package in framework.packages):
            edit = framework.remedies.get("sdpa", edit)
    stays_unfused = profile.device == "cpu" and any("bernoulli" in cost.operator for cost in costs)
    if stays_unfused:
        evidence += " On a CPU it is fused only without dropout, so expect the gain on a GPU."
    return Finding(
        id="manual_attention",
        title="Attention written by hand",
        evidence=evidence,
        saving_ms=ms,
        likely_ms=ms * (_SAVED_IF_UNFUSED if stays_unfused else _SAVED_IF_FUSED),
        optimizations=["sdpa"],
        edit=edit,
        where=busiest_line(softmax),
    )
