"""What a page is made of. Everything in it is plain text, and each format escapes it."""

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


def section(title: str, *blocks: Block | None, is_folded: bool = False) -> list[Section]:
    """A list of one, or of none if it would be empty."""
    kept = list(filter(None, blocks))
    return [Section(title, kept, is_folded)] if kept else []


@dataclass
class Page:
    title: str
    answer: str
    sections: list[Section]
    warnings: list[str] = field(default_factory=list)
