"""Profiles a training itself: a warm-up, then a few traced steps."""

from collections.abc import Sequence
from pathlib import Path

from perfadvisor.measure.side import Side, Timeouts
from perfadvisor.measure.turns import Pace, take_turn
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import AskPlugin, Mode, Status, TakeTurn
from perfadvisor.results.cards import Card

#: Enough steps for a spread, and few enough for the trace to stay small.
FEWEST_STEPS, MOST_STEPS, TRACED_SECONDS = 3, 20, 2.0


def _record(side: Side, cards: Sequence[Card], folder: Path) -> set[str]:
    side.warm_up_alone()
    workers = side.status.loader_workers
    steps = round(TRACED_SECONDS / side.warm_up[-1].step_seconds)
    # Batches pile up while the profiler starts, and would hide a slow loader.
    pace = Pace(max(FEWEST_STEPS, workers, min(MOST_STEPS, steps)), lead_in=1 + 3 * workers)
    pace = side.shortened(pace)
    timeout = side.timeouts.seconds(side.worker.stack, pace.steps + pace.lead_in)
    request = TakeTurn(pace.steps, pace.lead_in, True, by_phase=False, trace_into=str(folder))
    take_turn(side.worker, request, timeout)
    side.refresh_status()
    ruled_out: set[str] = set()
    for card in cards:
        try:
            answer = side.worker.ask(AskPlugin(card.spec), timeout)[0]
        except WorkerFailed:
            return ruled_out | {card.name}  # a broken plugin must not cost the profile
        if answer.unavailable or answer.in_effect:
            ruled_out.add(card.name)
    return ruled_out


def record_traces(
    scratch: Scratch,
    target: Target,
    stack: Sequence[Card],
    cards: Sequence[Card],
    timeout: float | None,
) -> tuple[Path, set[str], list[Status]]:
    """Returns the folder of the traces, the `cards` not to advise, and the ranks' statuses."""
    timeouts = Timeouts(timeout, slow_start=True)
    while True:
        folder = scratch.new_folder()
        try:
            # The allocator stays as the user has it, or its page faults would not show.
            with Worker(scratch, target, stack, Mode(pin_allocator=False)) as worker:
                side = Side(worker, timeouts)
                return folder, _record(side, cards, folder), side.statuses
        except WorkerFailed as failure:
            if not timeouts.learn_length(failure):
                raise
