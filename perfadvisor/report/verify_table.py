"""Formats the result of `verify` for the terminal and as a page."""

from typing import Any

from rich.text import Text

from perfadvisor.report.blocks import Chart, Prose, Section, section
from perfadvisor.report.terminal import (
    Lines,
    labelled,
    number,
    ratio,
    spaced,
    text,
    unwrapped,
    verdict_text,
)
from perfadvisor.results.verify import Curves, VerifyResult

_COLUMNS, _ROWS = 64, 10
_BAND = "The band is the tolerance around the baseline. It is based on the baseline's reruns."


def _answer(result: VerifyResult) -> str:
    same = f"over {result.steps:,} steps, the loss stays within tolerance of the baseline's"
    return result.reason or same


def _rows(result: VerifyResult) -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [
        ("Verdict", verdict_text(result.verdict) + text(f": {_answer(result)}"))
    ]
    if result.speedup:
        baseline_times = ", ".join(map(number, result.baseline_seconds))
        times = (
            f": {number(result.candidate_seconds)} s against {baseline_times} s, start-up included"
        )
        speed = text(f"{ratio(result.speedup)} ") + verdict_text(result.speed_verdict)
        rows.append(("Whole run", speed + text(times)))
    return rows


def _plot(curves: Curves) -> Lines:
    """Draw the loss curves in text, for the terminal."""
    count, losses = len(curves.steps), [*curves.baseline, *curves.candidate]
    low, high = min(losses), max(losses)
    windows = [column * count // _COLUMNS for column in range(_COLUMNS)]

    def row_of(value: float) -> int:
        return round((high - value) / (high - low or 1) * (_ROWS - 1))

    def mark(row: int, window: int) -> tuple[str, str]:
        middle, allowed = curves.baseline[window], curves.tolerance[window]
        if row == row_of(curves.candidate[window]):
            return "x", "red" if abs(curves.candidate[window] - middle) > allowed else "green"
        if row == row_of(middle):
            return "o", ""
        return "." if row_of(middle + allowed) <= row <= row_of(middle - allowed) else " ", "dim"

    for row in range(_ROWS):
        label = {0: f"{high:.4g}", _ROWS - 1: f"{low:.4g}"}.get(row, "")
        yield unwrapped(Text.assemble(f"{label:>10} |", *(mark(row, window) for window in windows)))
    yield unwrapped(text(f"{'step':>10}  {curves.steps[0]:<8,}{curves.steps[-1]:>{_COLUMNS - 8},}"))
    yield text("Loss: x = candidate, o = baseline (where it differs), . = tolerance", "dim")


def verify_lines(result: VerifyResult) -> Lines:
    if result.curves:
        yield from ("", *_plot(result.curves))
    yield from spaced(labelled(_rows(result)))
    if result.log:
        yield unwrapped(text(f"Log: {result.log}"))


def _chart(curves: Curves) -> Chart:
    def draw(axes: Any) -> None:
        from perfadvisor.report.svg import COLOURS

        pairs = list(zip(curves.baseline, curves.tolerance, strict=True))
        band = [[middle + sign * allowed for middle, allowed in pairs] for sign in (-1, 1)]
        axes.fill_between(curves.steps, *band, color=COLOURS["rule"], label="tolerance")
        for place, rerun in enumerate(curves.reruns):
            label = None if place else "reruns"
            axes.plot(curves.steps, rerun, color=COLOURS["faint"], linewidth=0.6, label=label)
        axes.plot(curves.steps, curves.baseline, color=COLOURS["series0"], label="baseline")
        axes.plot(curves.steps, curves.candidate, "--", color=COLOURS["series1"], label="candidate")
        axes.set(xlabel="step", ylabel="training loss")
        axes.grid()

    return Chart("The training loss of each run", draw, 3.4)


def verify_page(result: VerifyResult) -> tuple[str, list[Section]]:
    plot = section("Loss", _chart(result.curves), Prose(_BAND)) if result.curves else []
    answer = f"{result.verdict.capitalize()}: {_answer(result)}."
    return answer, [*section("", labelled(_rows(result))), *plot]
