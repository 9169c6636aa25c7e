"""Writes a page as HTML or as Markdown."""

import itertools
import re
from collections.abc import Iterator

import jinja2
from markupsafe import Markup

from perfadvisor.report.blocks import Block, Chart, Code, Grid, Page, Prose
from perfadvisor.report.terminal import VERDICT_STYLES, text

#: Each chart is drawn at two widths, since a wide one is unreadable when scaled down to a phone.
_INCHES = {"wide": 8.6, "narrow": 3.7}
#: A GitHub comment is limited to 65,536 characters, and the raw rounds alone can exceed that.
_MAX_MARKDOWN_ROWS = 150


def _plain(value: object) -> object:
    return value if isinstance(value, Markup) else str(text(value))


def to_html(page: Page, whole: bool = True) -> str:
    """Render a full page or, if `whole` is false, only its text and tables, for a notebook."""
    numbers = itertools.count()

    def drawings(chart: Chart) -> Iterator[tuple[str, Markup]]:
        from perfadvisor.report.svg import draw_svg

        for size, inches in _INCHES.items():
            yield size, Markup(draw_svg(chart, inches, salt=str(next(numbers))))

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("perfadvisor.report"),
        autoescape=True,
        finalize=_plain,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = templates.get_template("page.html" if whole else "body.html")
    return template.render(page=page, whole=whole, drawings=drawings, verdicts=VERDICT_STYLES)


def _escaped(value: object) -> str:
    """Escape text for GitHub's Markdown, where $ starts a formula, @ a mention and : an emoji.

    A colon or `www.` could also turn text into a link.
    """
    line = " ".join(str(text(value)).split())
    line = line.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    line = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", r"\\\g<0>", line)
    return line.replace("@", "@<!-- -->")


def _markdown(block: Block) -> str:
    match block:
        case Prose():
            return _escaped(block.text)
        case Code():
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", block.text)), default=0))
            return f"{fence}{block.language}\n{text(block.text)}\n{fence}"
        case Grid(headings=[]):
            return "\n".join(f"- **{_escaped(a)}**: {_escaped(b)}" for a, b in block.rows)
        case Grid():
            rows = [[*map(_escaped, block.headings)], *([*map(_escaped, r)] for r in block.rows)]
            rows.insert(1, ["--:" if block.is_numeric(n) else "---" for n in range(len(rows[0]))])
            return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return ""


def to_markdown(page: Page) -> str:
    parts = [f"## {_escaped(page.title)}", f"**{_escaped(page.answer)}**"]
    parts += [f"> **Warning:** {_escaped(warning)}" for warning in page.warnings]
    for section in page.sections:
        grids = [block for block in section.blocks if isinstance(block, Grid)]
        body = list(filter(None, map(_markdown, section.blocks)))
        if section.is_picture or any(len(grid.rows) > _MAX_MARKDOWN_ROWS for grid in grids):
            continue
        if section.is_folded:
            parts += [f"<details><summary>{_escaped(section.title)}</summary>", *body, "</details>"]
        else:
            parts += [f"### {_escaped(section.title)}", *body] if section.title else body
    return "\n\n".join(parts) + "\n"
