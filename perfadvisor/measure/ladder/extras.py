"""What follows a ladder: its distance from the device's limit, and other batch sizes."""

from collections.abc import Sequence

from perfadvisor.measure.runner import Runner
from perfadvisor.measure.timed_worker import TimedWorker
from perfadvisor.process.worker import OutOfTime, WorkerFailed
from perfadvisor.protocol import Mode
from perfadvisor.results.plugin_info import PluginInfo
from perfadvisor.results.search import BatchSize
from perfadvisor.results.timing import LadderResult

BATCH_FACTORS = (0.5, 1, 2, 4)
_BATCH_FACTOR = "perfadvisor.worker.batch_factor"


def add_flop_shares(result: LadderResult, runner: Runner, flops: int) -> None:
    # The FLOPs are those of the baseline's batches.
    others = {rung.name for rung in result.rungs if rung.another_training}
    timed = [rung for rung in result.rungs if rung.precision and rung.step_ms]
    timed = [rung for rung in timed if not others & {rung.name, *rung.on_top_of}]
    rates = runner.matmul_rates({rung.precision for rung in timed if rung.precision})
    result.flops_per_step, result.matmul_rates = flops, rates
    for rung in timed:
        if rung.step_ms and (rate := rates.get(rung.precision or "")):
            rung.flop_share = flops / (rung.step_ms / 1000) / rate


def at_other_batches(runner: Runner, stack: Sequence[PluginInfo], usual: float) -> list[BatchSize]:
    """Rough readings, from half of the `usual` batch up to where it fails."""
    readings: list[BatchSize] = []
    for factor in BATCH_FACTORS:
        scaling = PluginInfo(name="batch_factor", location=_BATCH_FACTOR, choice=str(factor))
        try:
            with runner.start([scaling, *stack], Mode()) as worker:
                timed = TimedWorker(worker, runner.timeouts)
                seconds = timed.rough_step_seconds()
        except OutOfTime:
            break
        except WorkerFailed as failure:
            if failure.fault.kind == "out_of_memory":
                readings.append(BatchSize(batch_size=round(usual * factor), failure="no room"))
            break
        batch = sum(t.samples for t in timed.blocks) / sum(t.steps for t in timed.blocks)
        if not batch or (factor != 1 and round(batch) == round(usual) != 1):
            break  # the script makes its batches without a DataLoader
        reading = BatchSize(batch_size=round(batch), samples_per_second=batch / seconds)
        reading.peak_memory_bytes = max(status.memory_bytes for status in timed.statuses)
        readings.append(reading)
    return readings
