"""What all terminal output shares. Everything goes through `Text`, so that names stay text."""

import re
import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from perfadvisor.report.base import Interval, Result

VERDICT_STYLES = {
    "faster": "bold green",
    "slower": "red",
    "unclear": "yellow",
    "failed": "bold red",
    "changes_results": "bold red",
    "unavailable": "dim",
    "already_on": "dim",
}


def console(stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, markup=False, highlight=False, emoji=False, force_jupyter=False)


def text(value: object, style: str = "") -> Text:
    # Control characters in a name or a script's output could rewrite the screen.
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", str(value)), style=style)


def verdict_text(verdict: str | None) -> Text:
    return text(verdict or "", VERDICT_STYLES.get(verdict or "", ""))


def number(value: float | None) -> str:
    """About three significant digits, and never an exponent."""
    if value is None:
        return ""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2}f}"


def ratio(interval: Interval | None) -> str:
    if interval is None:
        return ""
    return f"{number(interval.value)}× {number(interval.low)}–{number(interval.high)}"


def table(left: Sequence[str], right: Sequence[str] = (), last: Sequence[str] = ()) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0, header_style="bold")
    for heading in left:
        made.add_column(text(heading), overflow="fold")
    for heading in right:
        made.add_column(text(heading), justify="right", no_wrap=True)
    for heading in last:
        made.add_column(text(heading), no_wrap=True)
    return made


def labelled(rows: Sequence[tuple[str, object]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", overflow="fold", max_width=24)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(text(label), value if isinstance(value, Text) else text(value))
    return grid


def header_rows(result: Result) -> list[tuple[str, str]]:
    environment = result.environment
    hardware = ", ".join(dict.fromkeys(environment.gpus)) or environment.cpu
    machine = f"{hardware}, {environment.cores} CPU cores, torch {environment.torch}"
    if environment.allocator == "pinned":
        machine += "; glibc's allocator pinned on both sides"
    ranks = ("Ranks", environment.placement)
    return [*result.header.items(), ranks, ("Machine", machine if environment.torch else hardware)]


def header(result: Result) -> Table:
    return labelled(header_rows(result))


def print_warnings(result: Result) -> None:
    for warning in result.warnings:
        console(stderr=True).print(text("Warning: ", "bold yellow") + text(warning))
