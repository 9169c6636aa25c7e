"""Throughput and memory against the batch size."""

from collections.abc import Sequence

from perfadvisor.measure.cards import Card
from perfadvisor.measure.lab import Lab
from perfadvisor.measure.side import Side
from perfadvisor.measure.worker import Mode, Worker, WorkerFailed
from perfadvisor.report.results import BatchSize

BATCH_FACTORS = (0.5, 1, 2, 4)
_BATCH_FACTOR = "perfadvisor.worker.batch_factor"


def at_other_batches(lab: Lab, stack: Sequence[Card], usual: float) -> list[BatchSize]:
    """Rough readings, from half of the `usual` batch up to where it fails."""
    readings: list[BatchSize] = []
    for factor in BATCH_FACTORS:
        scaling = Card(name="batch_factor", location=_BATCH_FACTOR, choice=str(factor))
        try:
            with Worker(lab.scratch, lab.host, [scaling, *stack], Mode()) as worker:
                side = Side(worker, lab.patience)
                seconds = side.rough_step_seconds()
        except WorkerFailed as failure:
            if failure.lacks_room:
                readings.append(BatchSize(batch_size=round(usual * factor), failure="no room"))
            break
        batch = sum(t.samples for t in side.turns) / sum(t.steps for t in side.turns)
        if not batch or (factor != 1 and round(batch) == round(usual) != 1):
            break  # the script makes its batches without a DataLoader
        memory = max(status["memory_bytes"] for status in side.statuses)
        readings.append(
            BatchSize(
                batch_size=round(batch),
                samples_per_second=batch / seconds,
                peak_memory_bytes=memory,
            )
        )
    return readings
