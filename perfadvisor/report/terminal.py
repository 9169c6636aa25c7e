"""Helpers shared by all output. Strings go through `Text`, so Rich never reads them as markup."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from perfadvisor.masking import masked
from perfadvisor.results.base import Interval, Result

#: The things that the terminal shows for a result, from top to bottom.
Lines = Iterator[RenderableType]
VERDICT_STYLES = {
    "faster": "bold green",
    "same": "bold green",
    "differs": "bold red",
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
    """Return `value` as text that is safe to show, with secrets masked."""
    # Control characters in a name or a script's output could rewrite the screen.
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", masked(str(value))), style=style)


def verdict_text(verdict: str | None) -> Text:
    return text(verdict or "", VERDICT_STYLES.get(verdict or "", ""))


def number(value: float | None) -> str:
    """Format a number with about three significant digits, and never with an exponent."""
    if value is None:
        return ""
    size = abs(value)
    return f"{value:,.{0 if size >= 99.95 else 1 if size >= 9.995 else 2}f}"


def ratio(interval: Interval | None) -> str:
    if interval is None:
        return ""
    return f"{number(interval.value)}× {number(interval.low)}–{number(interval.high)}"


@dataclass
class Grid:
    """A table that every output format can show. Without headings, it holds labels and values."""

    #: The headings of the text columns on the left. Any heading may contain a line break.
    left: Sequence[str] = ()
    #: The headings of the numeric columns, and then of the text columns after them.
    numbers: Sequence[str] = ()
    last: Sequence[str] = ()
    rows: list[list[Text]] = field(default_factory=list)
    #: In the terminal: the extra space between columns, and how many left columns never wrap.
    gap: int = 1
    unbroken: int = 0
    kind: str = "grid"

    def add(self, *cells: object, style: str = "") -> None:
        self.rows.append([cell if isinstance(cell, Text) else text(cell, style) for cell in cells])

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def headings(self) -> list[str]:
        headings = (*self.left, *self.numbers, *self.last)
        return [heading.replace("\n/", "/").replace("\n", " ") for heading in headings]

    def is_numeric(self, column: int) -> bool:
        return 0 <= column - len(self.left) < len(self.numbers)

    def __rich__(self) -> Table:
        if self.headings:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="bold")
            table.padding, table.pad_edge = (0, 0, 0, self.gap), False
        else:
            label = Column(style="bold", overflow="fold", max_width=24)
            table = Table.grid(label, Column(overflow="fold"), padding=(0, 2))
        for column, heading in enumerate((*self.left, *self.numbers, *self.last)):
            table.add_column(
                text(heading),
                justify="right" if self.is_numeric(column) else "left",
                no_wrap=not self.unbroken <= column < len(self.left),
                overflow="fold" if column < len(self.left) else "ellipsis",
            )
        for row in self.rows:
            table.add_row(*row)
        return table


def labelled(rows: Iterable[tuple[str, object]]) -> Grid:
    grid = Grid()
    for row in rows:
        grid.add(*row)
    return grid


def spaced(*grids: Grid) -> Lines:
    """Yield each grid that has rows, preceded by an empty line."""
    for grid in filter(None, grids):
        yield from ("", grid)


def unwrapped(line: Text) -> Text:
    """Keep a command or a path on one line, so that it can be copied."""
    line.no_wrap, line.overflow = True, "ignore"
    return line


def header_rows(result: Result) -> list[tuple[str, str]]:
    environment = result.environment
    hardware = ", ".join(dict.fromkeys(environment.gpus)) or environment.cpu
    machine = f"{hardware}, {environment.cores} CPU cores, torch {environment.torch}"
    if environment.allocator == "pinned":
        machine += "; glibc's allocator pinned for baseline and candidate"
    ranks = ("Ranks", environment.placement)
    return [*result.header.items(), ranks, ("Machine", machine if environment.torch else hardware)]


def header(result: Result) -> Grid:
    return labelled(header_rows(result))


def show(lines: Iterable[RenderableType], destination: Console | None = None) -> None:
    for line in lines:
        (destination or console()).print(line, crop=False, soft_wrap=getattr(line, "no_wrap", None))


def warn(warning: str) -> None:
    console(stderr=True).print(text("Warning: ", "bold yellow") + text(warning))
