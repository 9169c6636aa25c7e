"""Describes how a training's time is split between its steps and the work between them."""

from perfadvisor.findings import Outside
from perfadvisor.report.terminal import number
from perfadvisor.results.time_split import TimeSplit

_KINDS = {"periodic": "periodic work", "epoch_start": "starting an epoch"}
_MIN_PERCENT = 0.5


def _percent(work: Outside, run: TimeSplit) -> float:
    return run.steps_percent * work.ms_a_step / run.step_ms


def _part(work: Outside, run: TimeSplit) -> str:
    at_least = "" if work.is_finished else "at least "
    length = (
        f"{number(work.seconds)} s" if work.seconds >= 1 else f"{number(1e3 * work.seconds)} ms"
    )
    facts = f"{at_least}{length} every {work.every_steps:,.0f} steps"
    facts += ", seen once" if work.times_seen == 1 else ""
    facts += f", at {work.where}" if work.where else ""
    return f"{_KINDS.get(work.kind, work.kind)} {at_least}{_percent(work, run):.0f}% ({facts})"


def time_split_rows(run: TimeSplit | None) -> list[tuple[str, str]]:
    if run is None:
        return []
    parts = [_part(work, run) for work in run.outside if _percent(work, run) >= _MIN_PERCENT]
    split = "; ".join([f"training steps {run.steps_percent:.0f}%", *parts])
    if run.missed_epoch_end:
        split = "; ".join(["unknown, since no epoch ended while it was observed", *parts])
    return [
        ("Whole run", split),
        ("Not seen", f"{run.unseen}; the run was observed for {number(run.seconds_watched)} s"),
    ]
