"""The script creates a new loader iterator for each batch."""

import re

from perfadvisor import Finding, Profile, hookimpl

from .common import busiest_line

_ONE_BATCH = re.compile(r"next\(\s*iter\(")
_MIN_SHARE = 0.02


@hookimpl
def perfadvisor_advise(profile: Profile) -> Finding | None:
    starts = [work for work in profile.outside if work.kind == "epoch_start"]
    costs = [cost for cost in profile.costs if _ONE_BATCH.search(cost.where.text)]
    if not (costs and starts and starts[0].every_steps < 1.5):
        return None
    ms = starts[0].ms_a_step
    if (share := ms / (ms + profile.step_ms)) < _MIN_SHARE:
        return None
    return Finding(
        id="iterator_every_step",
        title="A new iterator for each batch",
        evidence=f"Each step shuffles the data set and starts the loader again. With the batch "
        f"itself, that takes {ms:,.1f} ms, which is {share:.0%} of the run.",
        saving_ms=ms,
        likely_ms=0.7 * ms,
        is_outside_step=True,
        optimizations=["no_workers", "keep_iterator"],
        edit="create the iterator once, and again when it ends. Each sample then comes once in an "
        "epoch",
        where=busiest_line(costs),
    )
