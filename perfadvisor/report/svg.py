"""Draws a chart as inline SVG that uses the page's colours, in light and in dark mode."""

import io
import re
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from perfadvisor.report.blocks import Chart

#: Each name gets a placeholder colour, which the SVG replaces with the CSS variable of that name.
_NAMES = ("ink", "faint", "rule", "good", "bad", "doubt", *(f"series{n}" for n in range(8)))
COLOURS = {name: f"#0102{number:02x}" for number, name in enumerate(_NAMES)}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A plugin's name may contain a $.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    **dict.fromkeys(("text.color", "axes.labelcolor"), COLOURS["ink"]),
    **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), COLOURS["ink"]),
    **dict.fromkeys(
        ("axes.edgecolor", "grid.color", "xtick.color", "ytick.color"), COLOURS["rule"]
    ),
}


def draw_svg(chart: Chart, inches_wide: float, salt: str) -> str:
    """Return the chart as SVG. `salt` keeps the element ids of a page's charts distinct."""
    output = io.StringIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        # matplotlib warns about glyphs that its fonts lack, but the browser draws the text.
        warnings.simplefilter("ignore")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update({**_STYLE, "svg.hashsalt": salt})
        figure = Figure((inches_wide, chart.inches_high))
        axes = figure.subplots()
        chart.draw(axes)
        if labels := axes.get_legend_handles_labels()[1]:
            columns = min(len(labels), int(inches_wide / 1.2))
            figure.legend(
                loc="outside lower center", ncols=columns, columnspacing=1, handlelength=1
            )
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(output, format="svg", transparent=True, metadata=blank)
    svg = output.getvalue()
    svg = re.sub(
        r' xmlns(:xlink)?="[^"]*"|<style.*?</style>', "", svg[svg.index("<svg") :], flags=re.S
    )
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)
    for name, colour in COLOURS.items():
        svg = re.sub(rf"(fill|stroke): {colour}", rf"\1: var(--{name})", svg)
    return svg
