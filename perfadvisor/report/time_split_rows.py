"""How a training's time is split, in words."""

from perfadvisor.findings import Outside
from perfadvisor.report.terminal import number
from perfadvisor.results.time_split import TimeSplit

_KINDS = {"periodic": "periodic work", "epoch_start": "starting an epoch"}
_LEAST_PERCENT = 0.5


def _percent(each: Outside, run: TimeSplit) -> float:
    return run.steps_percent * each.ms_a_step / run.step_ms


def _part(each: Outside, run: TimeSplit) -> str:
    at_least = "" if each.is_finished else "at least "
    length = (
        f"{number(each.seconds)} s" if each.seconds >= 1 else f"{number(1e3 * each.seconds)} ms"
    )
    facts = f"{at_least}{length} every {each.every_steps:,.0f} steps"
    facts += ", seen once" if each.times_seen == 1 else ""
    facts += f", at {each.where}" if each.where else ""
    return f"{_KINDS.get(each.kind, each.kind)} {at_least}{_percent(each, run):.0f}% ({facts})"


def time_split_rows(run: TimeSplit | None) -> list[tuple[str, str]]:
    if run is None:
        return []
    parts = [_part(each, run) for each in run.outside if _percent(each, run) >= _LEAST_PERCENT]
    return [
        ("Whole run", "; ".join([f"training steps {run.steps_percent:.0f}%", *parts])),
        ("Not seen", f"{run.unseen}; it was watched for {number(run.seconds_watched)} s"),
    ]
