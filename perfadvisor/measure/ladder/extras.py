"""Extra measurements after a ladder: the share of the device's peak rate, and other batch sizes."""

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
    """Set each rung's FLOP/s, as a share of the device's measured matmul rate."""
    # The FLOPs were counted on the baseline's batches, so rungs with other batches are skipped.
    change_batches = {rung.name for rung in result.rungs if rung.another_training}
    rungs = [rung for rung in result.rungs if rung.precision and rung.step_ms]
    rungs = [rung for rung in rungs if not change_batches & {rung.name, *rung.on_top_of}]
    rates = runner.matmul_rates({rung.precision for rung in rungs if rung.precision})
    result.flops_per_step, result.matmul_rates = flops, rates
    for rung in rungs:
        if rung.step_ms and (rate := rates.get(rung.precision or "")):
            rung.flop_share = flops / (rung.step_ms / 1000) / rate


def time_other_batch_sizes(
    runner: Runner, stack: Sequence[PluginInfo], usual: float
) -> list[BatchSize]:
    """Time the stack roughly at several multiples of the `usual` batch size, until one fails."""
    readings: list[BatchSize] = []
    for factor in BATCH_FACTORS:
        scaling = PluginInfo(name="batch_factor", location=_BATCH_FACTOR, choice=str(factor))
        try:
            with runner.start([scaling, *stack], Mode()) as worker:
                timed_worker = TimedWorker(worker, runner.timeouts)
                seconds = timed_worker.rough_step_seconds()
        except OutOfTime:
            break
        except WorkerFailed as failure:
            if failure.fault.kind == "out_of_memory":
                readings.append(
                    BatchSize(batch_size=round(usual * factor), failure="out of memory")
                )
            break
        batch = sum(block.samples for block in timed_worker.blocks) / sum(
            block.steps for block in timed_worker.blocks
        )
        if not batch or (factor != 1 and round(batch) == round(usual) != 1):
            break  # the script makes its batches without a DataLoader
        reading = BatchSize(batch_size=round(batch), samples_per_second=batch / seconds)
        reading.peak_memory_bytes = max(status.memory_bytes for status in timed_worker.statuses)
        readings.append(reading)
    return readings
