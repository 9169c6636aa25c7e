"""Runs one training from the coordinator: starts its ranks, and follows their events."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from perfadvisor.errors import BadInput, Failure
from perfadvisor.process.launcher import Processes
from perfadvisor.process.scratch import Scratch
from perfadvisor.protocol import Mode, Sendable, decode
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.trainer import messages
from perfadvisor.trainer.messages import Ended, Refused, Started, TrainPlan, TrainTarget
from perfadvisor.workload.target import WorkloadTarget

_POLL_SECONDS = 0.05


class RankDied(Failure):
    """A rank ended early. The training can be resumed from its last checkpoint."""


class TrainingRun:
    def __init__(
        self, scratch: Scratch, target: WorkloadTarget, plugins: Sequence[PluginInfo]
    ) -> None:
        self._scratch, self._target, self._plugins = scratch, target, plugins
        #: The signal that made the training save and stop.
        self.stopped_by: int | None = None

    def _start(self, plan: TrainPlan) -> Processes:
        labels = [plugin.label for plugin in self._plugins]
        target = TrainTarget(**vars(self._target), plan=plan, optimizations=labels)
        # Slurm sends SIGTERM to every process of a job. Child processes inherit this mask, so only
        # the coordinator gets it, and all the others live until the checkpoint is saved.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            mode = Mode(pin_allocator=False, show_output=True)
            return Processes(self._scratch, target, self._plugins, mode)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    @contextlib.contextmanager
    def _saving_on_signals(self, stop_file: Path) -> Iterator[None]:
        def stop(number: int, _: object) -> None:
            # A second Ctrl-C exits at once. Under torchrun and Slurm, a signal comes twice anyway.
            if self.stopped_by and number == signal.SIGINT and not self._target.placement.cluster:
                raise SystemExit(128 + number)
            self.stopped_by = number
            stop_file.touch()

        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(
        self, plan: TrainPlan, tell: Callable[[Sendable], None], saves_on_signal: bool
    ) -> Ended:
        with contextlib.ExitStack() as cleanup:
            ranks = cleanup.enter_context(contextlib.closing(self._start(plan)))
            events = cleanup.enter_context((ranks.folder / messages.EVENTS_FILE).open("rb"))
            unread = b""
            ended: Ended | None = None
            while True:
                codes = ranks.exit_codes()
                *lines, unread = (unread + events.read()).split(b"\n")
                for event in (decode(line, Sendable) for line in lines):
                    if isinstance(event, Refused):
                        raise (BadInput if event.exit_code == 2 else Failure)(event.text)
                    if isinstance(event, Started) and saves_on_signal:
                        cleanup.enter_context(
                            self._saving_on_signals(ranks.folder / messages.STOP_FILE)
                        )
                        saves_on_signal = False
                    ended = event if isinstance(event, Ended) else ended
                    tell(event)
                if ended and None not in codes:
                    return ended
                if not ended and (any(codes) or None not in codes):
                    raise RankDied(ranks.fault().text)
                time.sleep(_POLL_SECONDS)
