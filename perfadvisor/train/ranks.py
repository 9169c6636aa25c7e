"""The coordinator's handle on the ranks of one training, from their start to their end."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from perfadvisor.errors import BadInput, Failure
from perfadvisor.measure.cards import Card, stack_label
from perfadvisor.measure.scratch import Kept, Scratch
from perfadvisor.train.out_folder import identity
from perfadvisor.worker.process import FOLDER_VARIABLE, describe_exit, first_failure_note
from perfadvisor.workload.host import WorkloadHost

Event = dict[str, Any]
_MODULE = "perfadvisor.train.launch"
_POLL_SECONDS = 0.05
#: A rank that lost its peer may end a moment before the peer's own end is seen.
_LAST_WORDS_SECONDS = 0.3
_STOPPING = (signal.SIGINT, signal.SIGTERM)


class RankDied(Failure):
    """The training can be started again from its last checkpoint."""


@dataclass(frozen=True)
class Plan:
    out: str
    steps: int | None = None
    resume_from: str | None = None
    #: For `check-resume`: a file for each step's fingerprints, and the step to be killed at.
    fingerprints: str | None = None
    crash_at: int | None = None


class Ranks:
    def __init__(
        self, scratch: Scratch, host: WorkloadHost, cards: Sequence[Card], timeout: float | None
    ) -> None:
        self._scratch, self._host, self._cards, self._timeout = scratch, host, cards, timeout
        #: The signal that made the training save and stop.
        self.stopped_by: int | None = None

    def _start(self, folder: Path, plan: Plan) -> dict[int, Kept]:
        host, placement = self._host, self._host.placement
        launch = host.launch(folder, self._cards, checking=False)
        instructions = {
            **launch.instructions,
            "label": stack_label(self._cards),
            "plugins": [card.to_load() for card in self._cards],
            "checking": False,
            "sync_ranges": False,
            "timeout": self._timeout,
            "plan": {
                **asdict(plan),
                "identity": identity(host.config, host.data.classes, host.data.checksum),
                "optimizations": [card.label for card in self._cards],
                "data": str(host.data.folder),
                "events": str(folder / "events"),
                "stop_file": str(folder / "stop"),
            },
        }
        (folder / "instructions.json").write_text(json.dumps(instructions))
        shared = {
            "TORCHINDUCTOR_CACHE_DIR": str(self._scratch.folder / "inductor"),
            **({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"} if plan.fingerprints else {}),
            **os.environ,
            "PYTHONUNBUFFERED": "1",
            **launch.variables,
        }
        trees = {}
        # Slurm signals every process of a job. Ours inherit this mask, so only we hear it, and
        # the ranks, their keepers and their loader workers all live until the checkpoint is saved.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            for rank in [placement.seat.rank] if placement.seat else range(placement.ranks):
                own = {FOLDER_VARIABLE: str(folder), "TMPDIR": str(folder)}
                own |= {"RANK": str(rank), "WORLD_SIZE": str(placement.ranks)}
                if launch.template:
                    trees[rank] = self._scratch.fork(_MODULE, shared, own, sys.stderr.buffer)
                else:
                    command = [sys.executable, "-P", "-m", _MODULE]
                    trees[rank] = self._scratch.start(command, shared | own, sys.stderr.buffer)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return trees

    @contextlib.contextmanager
    def _saving_on_signals(self, stop_file: Path) -> Iterator[None]:
        def stop(number: int, _: object) -> None:
            # Under torchrun and Slurm SIGTERM comes twice, so only Ctrl-C can insist.
            if self.stopped_by and number == signal.SIGINT and not self._host.placement.seat:
                raise SystemExit(128 + number)
            self.stopped_by = number
            stop_file.touch()

        before = {number: signal.signal(number, stop) for number in _STOPPING}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def run(self, plan: Plan, tell: Callable[[Event], None], saves_on_signal: bool) -> Event:
        """Returns the last event, "ended"."""
        folder = self._scratch.new_folder()
        (folder / "events").touch()
        with contextlib.ExitStack() as opened:
            events = opened.enter_context((folder / "events").open("rb"))
            trees = self._start(folder, plan)
            for tree in trees.values():
                opened.callback(tree.kill)
            unread = b""
            ended: Event | None = None
            while True:
                codes = [tree.exit_code() for tree in trees.values()]
                *lines, unread = (unread + events.read()).split(b"\n")
                for event in map(json.loads, lines):
                    if event["event"] == "refused":
                        raise (BadInput if event["code"] == 2 else Failure)(event["text"])
                    if event["event"] == "started" and saves_on_signal:
                        opened.enter_context(self._saving_on_signals(folder / "stop"))
                        saves_on_signal = False
                    ended = event if event["event"] == "ended" else ended
                    tell(event)
                if ended and None not in codes:
                    return ended
                if not ended and (any(codes) or None not in codes):
                    raise RankDied(_cause(folder, trees))
                time.sleep(_POLL_SECONDS)


def _cause(folder: Path, trees: dict[int, Kept]) -> str:
    """A rank that died without a word is the cause; the others only lost their peer."""
    time.sleep(_LAST_WORDS_SECONDS * (len(trees) > 1))
    codes = {rank: tree.exit_code() for rank, tree in trees.items()}
    silent = [f"rank {r} {describe_exit(c)}" for r, c in codes.items() if c not in (None, 0, 1)]
    return next(iter(silent), None) or first_failure_note(folder) or "a rank ended early"
