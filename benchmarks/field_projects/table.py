"""The scoreboard as a Markdown table."""

from field_projects.row import AFTER, BEFORE, BY_HAND, OFFER, PICKED, Row

_COLUMNS = (
    "project",
    "before, s",
    "after, s",
    "with its offer, s",
    "picked, s",
    "by hand, s",
    "of the picked's saving",
    "of the hand's saving",
    "perfadvisor, s",
    "foreseen, s",
    "handed over",
    "the result ran",
    "steps found / true",
    "remarks",
)
HEAD = f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


def _seconds(row: Row, version: str) -> str:
    if version in row.failures:
        return "failed"
    if not (runs := row.seconds.get(version)):
        return "–"
    spread = f" ({min(runs):.1f}–{max(runs):.1f}, {len(runs)} runs)" if len(runs) > 1 else ""
    return f"{row.median(version):.1f}{spread}"


def _ran(row: Row) -> str:
    if AFTER in row.seconds:
        return "yes"
    if AFTER in row.failures or "perfadvisor" in row.failures:
        return "**no**"
    return "–" if row.perfadvisor_seconds is None or row.handed_over else "nothing handed over"


def _steps(row: Row) -> str:
    true = row.project.total_steps
    if row.total_steps is None:
        return f"{'–' if row.perfadvisor_seconds is None else 'unknown'} / {true}"
    return f"{row.total_steps} / {true}" + ("" if row.total_steps == true else " **wrong**")


def line(row: Row) -> str:
    remarks = [f"{what} {failure}" for what, failure in row.failures.items()]
    cells = (
        row.project.name,
        *(_seconds(row, version) for version in (BEFORE, AFTER, OFFER, PICKED, BY_HAND)),
        *(
            "–" if share is None else f"{share:.0%}"
            for share in map(row.share_of, (PICKED, BY_HAND))
        ),
        "–" if row.perfadvisor_seconds is None else f"{row.perfadvisor_seconds:.0f}",
        " → ".join(dict.fromkeys(f"{s:.0f}" for s in row.foreseen.values() if s)) or "–",
        ", ".join(row.recommended) or "–",
        _ran(row),
        _steps(row),
        "; ".join(filter(None, [*remarks, row.project.remark])),
    )
    return f"| {' | '.join(cells)} |"
