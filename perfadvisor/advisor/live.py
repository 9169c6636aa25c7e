"""Profiles a training itself: a warm-up, then a few traced steps."""

from collections.abc import Sequence
from pathlib import Path

from perfadvisor.measure.cards import Card
from perfadvisor.measure.host import Host
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.side import Patience, Side
from perfadvisor.measure.turns import Pace, take_turn
from perfadvisor.measure.worker import Mode, Reply, Worker, WorkerFailed

#: Enough steps for a spread, and few enough for the trace to stay small.
FEWEST_STEPS, MOST_STEPS, TRACED_SECONDS = 3, 20, 2.0


def _record(side: Side, cards: Sequence[Card], folder: Path) -> set[str]:
    side.warm_up_alone()
    workers = side.status["loader_workers"]
    steps = round(TRACED_SECONDS / side.warm_up[-1].step_seconds)
    # Batches pile up while the profiler starts, and would hide a slow loader.
    pace = Pace(max(FEWEST_STEPS, workers, min(MOST_STEPS, steps)), lead_in=1 + 3 * workers)
    pace = side.shortened(pace)
    timeout = side.patience.seconds(side.worker.stack, pace.steps + pace.lead_in)
    take_turn(side.worker, pace, timeout, measured=True, by_phase=False, trace_into=folder)
    side.refresh_status()
    ruled_out: set[str] = set()
    for card in cards:
        try:
            answer = side.worker.ask("survey", timeout, **card.to_load())[0]
        except WorkerFailed:
            return ruled_out | {card.name}  # a broken plugin must not cost the profile
        if answer.get("unavailable") or answer.get("in_effect"):
            ruled_out.add(card.name)
    return ruled_out


def record_traces(
    scratch: Scratch,
    host: Host,
    stack: Sequence[Card],
    cards: Sequence[Card],
    timeout: float | None,
) -> tuple[Path, set[str], list[Reply]]:
    """Returns the folder of the traces, the `cards` not to advise, and the ranks' statuses."""
    patience = Patience(timeout, slow_start=True)
    while True:
        folder = scratch.new_folder()
        try:
            # The allocator stays as the user has it, or its page faults would not show.
            with Worker(scratch, host, stack, Mode(pin_allocator=False, alone=True)) as worker:
                side = Side(worker, patience)
                return folder, _record(side, cards, folder), side.statuses
        except WorkerFailed as failure:
            if not patience.learn_length(failure):
                raise
