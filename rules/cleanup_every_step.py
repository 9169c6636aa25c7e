"""The script collects garbage, or empties CUDA's cache, in every step."""

from perfadvisor import Finding, Profile, hookimpl

from .common import CLEANUP, EVERY_STEP, grouped, is_worth, of_step, total


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    costs = [
        cost
        for cost in profile.costs
        if CLEANUP.search(cost.line.text) and profile.runs.get(cost.line, 0) > EVERY_STEP
    ]
    if not is_worth(profile, ms := total(costs)):
        return None
    lines = [line for line, _ in grouped(costs, lambda cost: cost.line)]
    calls = dict.fromkeys(name for line in lines for name in CLEANUP.findall(line.text))
    return Finding(
        id="cleanup_every_step",
        title="Cleaning up in every step",
        evidence=f"Calling {' and '.join(calls)} in every step takes {of_step(profile, ms)}.",
        saving_ms=ms,
        optimizations=["cleanup_rarely"],
        edit="move the call out of the step, or make it once in some hundred steps",
        where=lines[0],
    )
