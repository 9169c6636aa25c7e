"""Defines the charts on the HTML pages."""

from collections.abc import Mapping, Sequence
from typing import Any

from perfadvisor.protocol import EPOCH_START
from perfadvisor.report.blocks import Chart
from perfadvisor.report.terminal import text
from perfadvisor.results.advice import Bar, Flame
from perfadvisor.results.base import Interval
from perfadvisor.results.timing import Round

_MAX_LABEL_CHARACTERS = 24
#: A rung slower than this is drawn at the edge, so that it does not squeeze the others together.
_MIN_SPEEDUP = 0.5
_VERDICTS = {"faster": "good", "slower": "bad", "unclear": "doubt", "changes_results": "bad"}
#: The order is fixed, so that a phase has the same colour in every chart.
_SERIES = ["data", "forward", "backward", "optimizer", "zero_grad", "compute", EPOCH_START, "other"]
_FLAME_KINDS = {
    "own": ("your line", "series1"),
    "library": ("library line", "series5"),
    "module": ("layer", "series2"),
    "operator": ("operator", "series0"),
}
_LETTERS_PER_INCH = 15.5
Line = Sequence[tuple[float, float]]


def _colour(name: str) -> str:
    from perfadvisor.report.svg import COLOURS

    return COLOURS[name]


def series_colour(name: str) -> str:
    known = {"copies": "epoch_start", "communication": "all_reduce"}.get(name, name)
    return _colour(f"series{_SERIES.index(known)}" if known in _SERIES else "doubt")


def _rows(axes: Any, labels: Sequence[str]) -> None:
    shown = [" ".join(str(text(label)).split()) for label in labels]
    shown = [
        s if len(s) <= _MAX_LABEL_CHARACTERS else s[: _MAX_LABEL_CHARACTERS - 1] + "…"
        for s in shown
    ]
    axes.set_yticks(range(len(labels)), shown)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x")


def _ratio_axis(axes: Any, low: float, high: float) -> None:
    """Make the x axis logarithmic, so that 2× and 0.5× are equally far from 1×."""
    low, high = max(_MIN_SPEEDUP, min(low, 0.93)) / 1.03, max(high, 1.07) * 1.03
    fine = (0.8, 0.9, 1, 1.1, 1.2) if high / low < 1.6 else (0.5, 0.7, 1, 1.4, 2, 3)
    coarse = (0.5, 1, 2, 4, 8) if high < 12 else (1, 3, 10, 30, 100, 1000)
    ticks = fine if high / low < 5 else coarse
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.axvline(1, color=_colour("faint"), linewidth=1)


def _height(rows: int, legend: bool = False) -> float:
    return 0.7 + 0.3 * rows + 0.6 * legend


def speedups(rows: Sequence[tuple[str, Interval, str | None]]) -> Chart | None:
    def draw(axes: Any) -> None:
        for row, (_, interval, verdict) in enumerate(rows):
            colour = _colour(_VERDICTS.get(verdict or "", "faint"))
            if interval.high < _MIN_SPEEDUP:
                axes.plot(_MIN_SPEEDUP, row, "<", color=colour, clip_on=False)
                axes.text(_MIN_SPEEDUP, row, f"   {interval.value:.2f}×", color=colour, va="center")
                continue
            axes.plot([interval.low, interval.high], [row, row], "|-", color=colour, linewidth=2)
            axes.plot(interval.value, row, "o", color=colour)
        _rows(axes, [label for label, _, _ in rows])
        _ratio_axis(axes, min(i.low for _, i, _ in rows), max(i.high for _, i, _ in rows))
        axes.set_xlabel("speedup, 95% interval")

    return Chart("Each speedup with its interval", draw, _height(len(rows))) if rows else None


def rounds(rows: Sequence[tuple[str, Sequence[Round]]]) -> Chart | None:
    def draw(axes: Any) -> None:
        all_ratios = []
        for row, (_, timed_rounds) in enumerate(rows):
            ratios = [max(_MIN_SPEEDUP, r.reference_ms / r.candidate_ms) for r in timed_rounds]
            pairs = timed_rounds[-1].pair + 1
            places = [row + 0.6 * ((r.pair + 0.5) / pairs - 0.5) for r in timed_rounds]
            axes.plot(ratios, places, ".", color=_colour("series0"), alpha=0.5, markersize=4)
            all_ratios += ratios
        _rows(axes, [label for label, _ in rows])
        _ratio_axis(axes, min(all_ratios), max(all_ratios))
        axes.set_xlabel("speedup in each round")

    return Chart("The speedup in each round", draw, _height(len(rows))) if rows else None


def phases(rows: Sequence[tuple[str, Mapping[str, float]]]) -> Chart | None:
    def draw(axes: Any) -> None:
        reached = [0.0] * len(rows)
        for name in dict.fromkeys(name for _, times in rows for name in times):
            widths = [times.get(name, 0.0) for _, times in rows]
            axes.barh(range(len(rows)), widths, 0.7, reached, color=series_colour(name), label=name)
            reached = [before + width for before, width in zip(reached, widths, strict=True)]
        _rows(axes, [label for label, _ in rows])
        axes.set_xlabel("ms per step")

    return Chart("Time in each phase", draw, _height(len(rows), legend=True)) if rows else None


def timeline(bars: Sequence[Bar]) -> Chart | None:
    lanes = list(dict.fromkeys(bar.lane for bar in bars))

    def draw(axes: Any) -> None:
        in_legend = set()
        for lane, name in dict.fromkeys((bar.lane, bar.name) for bar in bars):
            matching = [bar for bar in bars if (bar.lane, bar.name) == (lane, name)]
            axes.barh(
                lanes.index(lane),
                [bar.end_ms - bar.start_ms for bar in matching],
                [0.7 * max(0.05, bar.busy_share) for bar in matching],
                [bar.start_ms for bar in matching],
                color=series_colour(name),
                label=None if name == lane or name in in_legend else name,
            )
            in_legend.add(name)
        _rows(axes, lanes)
        axes.set_xlim(left=0)
        axes.set_xlabel("ms from the start of the step")

    return Chart("A timeline of one step", draw, _height(len(lanes), legend=True)) if bars else None


def flame(boxes: Sequence[Flame]) -> Chart:
    depth, end = 1 + max(box.depth for box in boxes), max(b.start_ms + b.ms for b in boxes)

    def draw(axes: Any) -> None:
        letters_across = _LETTERS_PER_INCH * (axes.figure.get_figwidth() - 0.3)
        for kind, (label, colour) in _FLAME_KINDS.items():
            if matching := [box for box in boxes if box.kind == kind]:
                widths = [box.ms - end / 600 for box in matching]
                rows, starts = [box.depth for box in matching], [box.start_ms for box in matching]
                axes.barh(rows, widths, 0.92, starts, color=_colour(colour), alpha=0.4, label=label)
        for box in boxes:
            name, room = " ".join(str(text(box.name)).split()), int(letters_across * box.ms / end)
            if room > 4:
                shown = name if len(name) < room else name[: room - 2] + "…"
                place = box.start_ms + end / 300, box.depth
                axes.text(*place, shown, va="center", size=7.5, family="monospace")
        axes.set(xlim=(0, end), ylim=(depth - 0.4, -0.6), yticks=[], xlabel="ms per step")
        axes.spines["left"].set_visible(False)

    return Chart("A flame graph of the step", draw, 1.3 + 0.24 * depth)


def curves(lines: Mapping[str, Line], x_label: str, y_label: str, from_zero: bool) -> Chart | None:
    lines = {name: points for name, points in lines.items() if points}

    def draw(axes: Any) -> None:
        for number, (name, points) in enumerate(lines.items()):
            is_ideal = name in ("ideal", "target")
            colour = _colour("faint" if is_ideal else f"series{number}")
            style = "--" if is_ideal else ".-" if len(points) < 40 else "-"
            axes.plot(*zip(*points, strict=True), style, color=colour, label=name)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.locator_params(axis="x", integer=True)
        axes.set_ylim(bottom=0 if from_zero else None)
        axes.grid()

    return Chart(f"{y_label} against {x_label}", draw, 3.0) if lines else None
