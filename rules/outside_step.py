"""Validation, saving, a rollout or logging takes much of the run."""

import re
from typing import Any

from perfadvisor import Finding, Profile, hookimpl

_ADVICE = {
    "validation": ("Validation", "validate less often, on fewer samples, or in larger batches"),
    "saving": ("Saving", "save less often, or in the background"),
    "periodic": ("Time outside the step", "do it less often, or in the background"),
    "epoch_start": ("Starting each epoch", "keep the loader's workers, or make the epochs longer"),
}
_ENVIRONMENT_STEP = re.compile(r"env\w*\.step\(")
_FOR_EPOCH_STARTS = ("persistent_workers", "no_workers")
_LIKELY_SHARE, _LIKELY_IF_ONCE = 0.6, 0.4
#: Smaller shares of the run are not reported, since every training has to validate and save.
_MIN_SHARE = 0.01


def _finding(work: Any, run_ms: float) -> Finding:
    title, edit = _ADVICE[work.kind]
    optimizations = list(_FOR_EPOCH_STARTS) if work.kind == "epoch_start" else []
    if any(_ENVIRONMENT_STEP.search(line.text) for line, _ in work.lines):
        edit = "step several environments at once, so that the model gets them as one batch"
        optimizations = ["more_envs"]
    duration = f"{work.seconds:,.2f} s" if work.seconds >= 1 else f"{1000 * work.seconds:,.1f} ms"
    if not work.is_finished:
        duration = f"over {duration}"
    share = f"{work.ms_a_step / run_ms:.0%}"
    every = f"every {work.every_steps:,.0f} steps" if work.every_steps >= 1.5 else "every step"
    evidence = f"It takes {duration} {every}, which is {share} of the run."
    if is_once := work.times_seen == 1:
        evidence = (
            f"It was seen once, for {duration}. If it comes {every}, that is {share} of the run."
        )
    evidence += " A faster step does not shorten it."
    if len(work.lines) > 1:
        evidence += " Of that: " + ", ".join(f"{s:.0%} at {at}" for at, s in work.lines) + "."
    return Finding(
        id="outside_step",
        title=title,
        evidence=evidence,
        saving_ms=work.ms_a_step,
        likely_ms=(_LIKELY_IF_ONCE if is_once else _LIKELY_SHARE) * work.ms_a_step,
        optimizations=optimizations,
        edit=edit,
        where=work.where,
        is_outside_step=True,
    )


@hookimpl
def perfadvisor_advise(profile: Profile) -> list[Finding]:
    run_ms = profile.step_ms + sum(work.ms_a_step for work in profile.outside)
    return [_finding(w, run_ms) for w in profile.outside if w.ms_a_step > _MIN_SHARE * run_ms]
