"""Shows a measurement's progress on stderr: a line per rung, and on a terminal a live status."""

import contextlib
import os
import sys
import time
from typing import Self

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table

from perfadvisor.measure.budget import Budget, suggest_budget_flag
from perfadvisor.measure.stats import Estimate
from perfadvisor.report import terminal
from perfadvisor.report.ladder_table import progress_line
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.timing import LadderResult, Rung

_BAR_COLUMNS = 16


def duration(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds >= 300 else f"{seconds:.0f} s"


class Display:
    def __init__(self, began: float | None = None) -> None:
        """If `began`, the command's start time, is given, the status includes a progress bar."""
        self._began = began
        self.console = terminal.console(stderr=True)
        self._activity = self._pair = ""
        self._budget: Budget | None = None
        self._spinner = Spinner("dots")
        # Refresh rarely, since drawing takes CPU time from the workers.
        self._live = Live(
            console=self.console,
            get_renderable=self._render,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
        )

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def _render(self) -> RenderableType:
        line = self._activity + self._pair
        if self._budget:
            left = self._budget.left()
            line += f"; about {duration(left)} left" if left > 0 else "; finishing"
        self._spinner.text = terminal.text(line)
        if self._began is None or self._budget is None:
            return self._spinner
        spent = time.monotonic() - self._began
        bar = ProgressBar(spent + max(1.0, self._budget.left()), spent, width=_BAR_COLUMNS)
        grid = Table.grid(padding=(0, 1))
        grid.add_row(bar, self._spinner)
        return grid

    def show_discovery(self, header: dict[str, str]) -> None:
        for label in ("Model", "Loader", "Run", "Trainings"):
            if label in header:
                self.notice(f"{label}: {header[label]}")
        if header.get("Network", "").startswith("OPEN"):
            self.notice(f"Network: {header['Network']}")

    def activity(self, text: str) -> None:
        if self._began is not None and not self.console.is_terminal and text != self._activity:
            # A log cannot show the bar, so it gets a line for each activity.
            self.notice(f"{time.monotonic() - self._began:4.0f} s  {text}")
        self._activity, self._pair = text, ""

    def notice(self, text: str) -> None:
        self.console.print(terminal.text(text, "dim"))

    def count_down(self, budget: Budget) -> None:
        self._budget = budget

    def pair(self, number: int) -> None:
        self._pair = f", pair {number}"

    @property
    def shows_header(self) -> bool:
        """Whether stderr and stdout go to the same place, so that the header was already seen."""
        with contextlib.suppress(OSError, ValueError):  # A stream may have no file descriptor.
            return os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno())
        return False

    def expect(self, seconds: float) -> None:
        self.count_down(Budget(seconds, strict=False))

    def announce(self, seconds: float) -> None:
        self.expect(seconds)
        self.console.print(f"This will take about {duration(max(1, seconds))} more.")

    def warn_if_short(
        self, budget: Budget, min_seconds: float, wanted_seconds: float, start_seconds: float
    ) -> None:
        if budget.began + min_seconds > budget.deadline(start_seconds):
            self.console.print(
                f"A budget of {budget.seconds:g} s is too short for one verdict, which takes about "
                f"{duration(min_seconds)} here. The command will still stop on time. "
                f"For a verdict, give {suggest_budget_flag(wanted_seconds)}."
            )

    def early(self, plugin: PluginInfo, estimate: Estimate) -> None:
        """Show a rung's provisional verdict."""
        line = terminal.text(f"{plugin.label}: ", "bold") + terminal.verdict_text(estimate.verdict)
        figure = terminal.ratio(estimate.interval)
        self.console.print(line + terminal.text(f" so far, {figure}; this is not final"))

    def begin(self, result: LadderResult) -> None:
        self.console.print(terminal.header(result))
        self.console.print()
        for rung in result.rungs:
            self.rung_done(rung)

    def rung_done(self, rung: Rung) -> None:
        if rung.verdict in ("unavailable", "already_on"):
            return  # The final table lists these together in one row.
        line = progress_line(rung)
        if rung.verdict == "baseline" and rung.step_ms:
            figures = f"about {terminal.number(rung.step_ms)} ms a step"
            line = terminal.text("baseline: ", "bold") + terminal.text(figures)
        self.console.print(line)
