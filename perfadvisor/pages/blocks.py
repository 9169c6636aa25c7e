"""What a page is made of. Everything in it is plain text, and each format escapes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rich.table import Table


@dataclass
class Grid:
    #: With no headings, it is a list of labels and values.
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[bool] = ()
    kind: str = "grid"

    @staticmethod
    def of(table: Table) -> "Grid":
        """The terminal's tables, so that each is defined once."""
        columns = [[str(cell).strip() for cell in column.cells] for column in table.columns]
        headings = [" ".join(str(c.header).replace("\n/", "/").split()) for c in table.columns]
        numeric = [column.justify == "right" for column in table.columns]
        return Grid(
            headings if table.show_header else (), list(zip(*columns, strict=True)), numeric
        )


def facts(rows: Sequence[tuple[str, object]]) -> Grid | None:
    return Grid((), [(label, str(value)) for label, value in rows]) if rows else None


@dataclass
class Prose:
    text: str
    kind: str = "prose"


@dataclass
class Code:
    text: str
    language: str = "sh"
    kind: str = "code"


@dataclass
class Chart:
    description: str
    #: Draws on matplotlib's axes.
    draw: Callable[[Any], None]
    inches_high: float
    kind: str = "chart"


Block = Grid | Prose | Code | Chart


@dataclass
class Section:
    title: str
    blocks: list[Block]
    is_folded: bool = False

    @property
    def is_picture(self) -> bool:
        """Without its chart it would say nothing."""
        kinds = {block.kind for block in self.blocks}
        return "chart" in kinds and "grid" not in kinds


def section(title: str, *blocks: Block | Table | None, is_folded: bool = False) -> list[Section]:
    """A list of one, or of none if it would be empty."""
    kept = [Grid.of(each) if isinstance(each, Table) else each for each in blocks if each]
    return [Section(title, kept, is_folded)] if kept else []


@dataclass
class Page:
    title: str
    answer: str
    sections: list[Section]
    warnings: list[str] = field(default_factory=list)
