"""Draws a chart as inline SVG whose colours are the page's, so that it follows light and dark."""

import io
import re
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from perfadvisor.report.blocks import Chart

#: Stand-ins, which become CSS variables of the same names.
_NAMES = ("ink", "faint", "rule", "good", "bad", "doubt", *(f"series{n}" for n in range(8)))
COLOURS = {name: f"#0102{number:02x}" for number, name in enumerate(_NAMES)}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # a plugin's name may have a $ in it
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
    """`salt` keeps the ids of a page's charts apart."""
    output = io.StringIO()
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that the browser has, and matplotlib has not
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
