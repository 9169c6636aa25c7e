"""What all output shares. Everything goes through `Text`, so that names stay text."""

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

#: What the terminal shows of a result, from top to bottom.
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
    # Control characters in a name or a script's output could rewrite the screen.
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", masked(str(value))), style=style)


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


@dataclass
class Grid:
    """Rows under headings or, with no headings, labels and their values. Every format shows it."""

    left: Sequence[str] = ()
    #: The headings of columns of numbers, and of those after them. One may hold a line break.
    numbers: Sequence[str] = ()
    last: Sequence[str] = ()
    rows: list[list[Text]] = field(default_factory=list)
    #: For the terminal: the extra space between columns, and how many on the left never wrap.
    gap: int = 1
    unbroken: int = 0
    kind: str = "grid"

    def add(self, *cells: object, style: str = "") -> None:
        self.rows.append([cell if isinstance(cell, Text) else text(cell, style) for cell in cells])

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def headings(self) -> list[str]:
        every = (*self.left, *self.numbers, *self.last)
        return [each.replace("\n/", "/").replace("\n", " ") for each in every]

    def is_numeric(self, column: int) -> bool:
        return 0 <= column - len(self.left) < len(self.numbers)

    def __rich__(self) -> Table:
        if self.headings:
            made = Table(box=box.SIMPLE_HEAD, show_edge=False, header_style="bold")
            made.padding, made.pad_edge = (0, 0, 0, self.gap), False
        else:
            label = Column(style="bold", overflow="fold", max_width=24)
            made = Table.grid(label, Column(overflow="fold"), padding=(0, 2))
        for column, heading in enumerate((*self.left, *self.numbers, *self.last)):
            made.add_column(
                text(heading),
                justify="right" if self.is_numeric(column) else "left",
                no_wrap=not self.unbroken <= column < len(self.left),
                overflow="fold" if column < len(self.left) else "ellipsis",
            )
        for row in self.rows:
            made.add_row(*row)
        return made


def labelled(rows: Iterable[tuple[str, object]]) -> Grid:
    grid = Grid()
    for row in rows:
        grid.add(*row)
    return grid


def spaced(*grids: Grid) -> Lines:
    """Each that has rows, after an empty line."""
    for grid in filter(None, grids):
        yield from ("", grid)


def unwrapped(line: Text) -> Text:
    """For a command or a path, which must survive being copied."""
    line.no_wrap, line.overflow = True, "ignore"
    return line


def header_rows(result: Result) -> list[tuple[str, str]]:
    environment = result.environment
    hardware = ", ".join(dict.fromkeys(environment.gpus)) or environment.cpu
    machine = f"{hardware}, {environment.cores} CPU cores, torch {environment.torch}"
    if environment.allocator == "pinned":
        machine += "; glibc's allocator pinned on both sides"
    ranks = ("Ranks", environment.placement)
    return [*result.header.items(), ranks, ("Machine", machine if environment.torch else hardware)]


def header(result: Result) -> Grid:
    return labelled(header_rows(result))


def show(lines: Iterable[RenderableType], on: Console | None = None) -> None:
    for line in lines:
        (on or console()).print(line, crop=False, soft_wrap=getattr(line, "no_wrap", None))


def warn(warning: str) -> None:
    console(stderr=True).print(text("Warning: ", "bold yellow") + text(warning))
