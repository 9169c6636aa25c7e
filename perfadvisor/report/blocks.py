"""The building blocks of a page. They hold plain text, which each output format escapes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from perfadvisor.report.terminal import Grid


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
    #: A function that draws the chart on matplotlib axes.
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
        """Whether the section is only a chart and its caption, and so useless without the chart."""
        kinds = {block.kind for block in self.blocks}
        return "chart" in kinds and "grid" not in kinds


def section(title: str, *blocks: Block | None, is_folded: bool = False) -> list[Section]:
    """Return a list with the section, or an empty list if all of its blocks are empty."""
    kept = list(filter(None, blocks))
    return [Section(title, kept, is_folded)] if kept else []


@dataclass
class Page:
    title: str
    answer: str
    sections: list[Section]
    warnings: list[str] = field(default_factory=list)
