"""Turns a memory run into the figures of `advise`, and into the advice for a run that died."""

import collections
import shlex
from collections.abc import Sequence

from perfadvisor.errors import size_of
from perfadvisor.findings import Where
from perfadvisor.measure.between_steps import locator
from perfadvisor.measure.memory_run import MemoryRun
from perfadvisor.results.advice import Recommendation
from perfadvisor.results.memory import Memory, MemoryGrowth, MemoryLine
from perfadvisor.worker.profiling.messages import Frame

_MAX_LINES = 12
#: Growth is reported if it adds these bytes, and this share of the peak, over the run.
MIN_GROWN_BYTES, MIN_GROWN_SHARE = 2**26, 0.1
#: A run of unknown length is taken to have this many steps, to decide whether growth matters.
_USUAL_STEPS = 10_000


def _where(run: MemoryRun, frame: Frame | None) -> Where | None:
    return locator(run.copied_under)(frame) if frame else None


def _growth(
    run: MemoryRun, steps: int | None, epoch: int | None
) -> tuple[MemoryGrowth | None, int]:
    """Return the growth if it matters, and what it is known to add to the peak that was seen."""
    report = run.report
    if not (seen := report.growth):
        return None, 0
    horizon = epoch if seen.ends_with_epoch else steps
    grown = seen.bytes_per_step * (horizon or _USUAL_STEPS)
    added = round(seen.bytes_per_step * max(0, (horizon or 0) - report.steps))
    # Results that are kept for an epoch are the script's design. Their graphs are not.
    is_meant = seen.ends_with_epoch and not seen.has_graphs
    if is_meant or grown < max(MIN_GROWN_BYTES, MIN_GROWN_SHARE * report.peak_bytes):
        return None, added
    steps_left = max(0, report.limit_bytes - report.peak_bytes) / seen.bytes_per_step
    growth = MemoryGrowth(
        where=_where(run, seen.frame),
        bytes_per_step=round(seen.bytes_per_step),
        has_graphs=seen.has_graphs,
        ends_with_epoch=seen.ends_with_epoch,
        runs_out_at_step=report.steps + int(steps_left),
        lasts_steps=horizon,
    )
    return growth, added


def memory_of(run: MemoryRun, steps: int | None = None, epoch: int | None = None) -> Memory:
    """Return the figures for a run of this many `steps`, with `epoch` steps in each epoch."""
    report = run.report
    by_kind: collections.Counter[str] = collections.Counter()
    for tensors in report.tensors:
        by_kind[tensors.kind] += tensors.bytes
    growth, added = _growth(run, steps, epoch)
    # A GPU's or a killed process's last tensors may not have been touched, and so not be counted.
    seen_peak = max(report.peak_bytes, by_kind.total())
    named = {kind: by_kind[kind] for kind in ("weights", "gradients", "optimizer", "activations")}
    reserved, validation = report.reserved_bytes, report.validates_with_gradients
    return Memory(
        **named,  # type: ignore[arg-type]
        rest=seen_peak - sum(named.values()),
        peak_bytes=seen_peak + added,
        seen_peak_bytes=seen_peak,
        limit_bytes=report.limit_bytes,
        reserved_unused_bytes=None if reserved is None else max(0, reserved - report.peak_bytes),
        loader_worker_bytes=report.loader_worker_bytes,
        activity=report.activity,
        phase=report.phase or None,
        where=_where(run, report.frame),
        lines=[
            MemoryLine(
                kind=tensors.kind,
                where=_where(run, tensors.frame),
                bytes=tensors.bytes,
                count=tensors.count,
                largest=tensors.largest,
            )
            for tensors in report.tensors[:_MAX_LINES]
        ],
        tensor_bytes=report.tensor_bytes,
        step_curve=report.step_curve,
        growth=growth,
        validates_with_gradients=_where(run, validation),
        asked_bytes=report.asked_bytes if run.is_out_of_memory else None,
    )


def warnings_of(run: MemoryRun) -> list[str]:
    """Return why the real peak may be higher than the one that was seen."""
    if run.failure and not run.is_out_of_memory:
        return [f"The peak memory covers only the steps before a failure: {run.failure}."]
    if not run.is_complete:
        return ["The peak memory may be higher: there was no time to see the end of an epoch."]
    if not run.report.tried_largest_batch and run.report.steps:
        return ["The peak memory may be higher: not every sample's size could be read in time."]
    return []


def out_of_memory(
    run: MemoryRun, memory: Memory, smaller: tuple[int, MemoryRun] | None, arguments: Sequence[str]
) -> Recommendation:
    """Return the finding for a run that died. `smaller` is a divisor and a run that then fitted."""
    alive = memory.weights + memory.gradients + memory.optimizer + (memory.activations or 0)
    when = f"in step {run.report.steps or 1}" if memory.activity == "training" else ""
    evidence = f"It ran out {when or f'during {memory.activity}'}, with {size_of(alive)} of tensors"
    evidence += f" alive, of which {size_of(memory.activations or 0)} were activations."
    if memory.asked_bytes:
        evidence += f" It then asked for {size_of(memory.asked_bytes)}."
    elif run.failure:
        evidence += f" The size that it asked for is unknown: {run.failure.fault.text}."
    evidence += f" It can have about {size_of(memory.limit_bytes or 0)}."
    edit = "use a smaller model, or fewer bits for its weights and the optimizer's state"
    if memory.activity == "validation" and memory.validates_with_gradients:
        edit = "validate under torch.no_grad()"
    elif memory.activity == "start-up":
        edit = "load less at once, before the training begins"
    elif memory.growth:
        edit = f"keep less at {memory.growth.where}, where memory grows in every step"
    elif smaller:
        divisor, fitted = smaller
        activations = memory_of(fitted).activations or 0
        needed = fitted.report.peak_bytes + (divisor - 1) * activations
        batch = fitted.report.batch_size
        size = f"A batch of {-(-batch // divisor)}" if batch else f"1/{divisor} of the batch"
        evidence += f" {size} fits, with a peak of {size_of(fitted.report.peak_bytes)}."
        if activations:  # otherwise that peak came outside the steps
            evidence += f" The whole batch would need about {size_of(needed)}."
        edit = "accumulate gradients over smaller batches, or checkpoint the activations"
    return Recommendation(
        id="out_of_memory",
        title="Out of memory",
        evidence=evidence,
        saving_ms=0,
        saving_percent=0,
        max_speedup=1,
        optimizations=["micro_batches", "activation_checkpointing"] if smaller else [],
        edit=edit,
        command=shlex.join(["perfadvisor", "optimize", *arguments]) if smaller else None,
        where=memory.where,
        memory_bytes=memory.activations,
    )
