"""Shows a training's progress on stderr: a bar on a terminal, and plain lines in a log."""

import sys
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from perfadvisor.commands._progress.measuring import duration
from perfadvisor.protocol import Sendable
from perfadvisor.report import terminal
from perfadvisor.report.train_tables import epoch_line
from perfadvisor.results.training import Epoch
from perfadvisor.trainer.messages import Notice, Started, Stepped
from perfadvisor.workload.config import Config


class TrainDisplay:
    def __init__(self, config: Config, silent: bool) -> None:
        self.warnings: list[str] = []
        self._config = config
        self._console = terminal.console(stderr=True)
        self._console.quiet = silent
        self._shown = config.log_to_screen and not silent
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[figures]}"),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            disable=not (self._shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("starting", total=None, figures="")
        self._first_step: Stepped | None = None
        self._last_step = self._steps_per_epoch = 1

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @property
    def shows_header(self) -> bool:
        return self._shown and sys.stdout.isatty() and sys.stderr.isatty()

    def show_header(self, header: dict[str, str]) -> None:
        if self._shown:
            self._console.print(terminal.labelled(list(header.items())))

    def warn(self, text: str) -> None:
        self.warnings.append(text)
        self._console.print(terminal.text("Warning: ", "bold yellow") + terminal.text(text))

    def on_event(self, event: Sendable) -> None:
        match event:
            case Notice(is_warning=True):
                self.warn(event.text)
            case Notice():
                self._console.print(terminal.text(event.text), soft_wrap=True)
            case Started():
                self._last_step, self._steps_per_epoch = event.last_step, event.steps_per_epoch
                self._bar.update(self._task, total=event.last_step, completed=event.steps)
            case Stepped():
                self._stepped(event)
            case Epoch() if self._shown:
                self._console.print(terminal.text(epoch_line(event)), soft_wrap=True)

    def _stepped(self, event: Stepped) -> None:
        first = self._first_step = self._first_step or event
        steps, figures = event.steps, []
        if steps > first.steps:
            # This includes validation and saving, since they count toward the time left.
            seconds = (event.at_seconds - first.at_seconds) / (steps - first.steps)
            figures.append(f"{terminal.number(self._config.batch_size / seconds)} samples/s")
            figures.append(f"{duration(seconds * (self._last_step - steps))} left")
        epoch = (steps - 1) // self._steps_per_epoch + 1
        where = f"epoch {epoch}, step {steps:,} of {self._last_step:,}"
        self._bar.update(self._task, completed=steps, description=where, figures=", ".join(figures))
        if self._shown and self._bar.disable and event.loss is not None:
            line = ", ".join([f"{where}: loss {event.loss:.3f}", *figures])
            self._console.print(line, soft_wrap=True)
