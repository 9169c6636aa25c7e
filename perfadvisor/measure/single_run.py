"""`perfadvisor run` on the reference workload: a fixed warm-up, then the steps inside PROFILE."""

from collections.abc import Sequence

from perfadvisor.errors import Failure
from perfadvisor.measure.blocks import run_block
from perfadvisor.measure.environment import describe_environment
from perfadvisor.process.scratch import Scratch
from perfadvisor.process.target import Target
from perfadvisor.process.worker import Worker, WorkerFailed
from perfadvisor.protocol import AskPlugin, GetStatus, Mode, RunBlock, Status
from perfadvisor.results.plugin_info import PluginInfo, describe_stack
from perfadvisor.results.timing import RunResult

FOREVER = float("inf")


def run_result(
    target: Target,
    plugins: Sequence[PluginInfo],
    mode: Mode,
    statuses: list[Status],
    step_seconds: float,
    samples_per_step: float,
) -> RunResult:
    status = statuses[0]
    profiling = {
        name: value for name, value in vars(mode.profiling).items() if name != "trace_into"
    }
    return RunResult(
        environment=describe_environment(target, statuses, mode.pin_allocator),
        settings={**target.settings(), **describe_stack(plugins), **profiling},
        header=target.header(status, with_baseline=True),
        details={
            plugin.name: detail
            for plugin, detail in zip(plugins, status.details, strict=False)
            if detail
        },
        step_ms=1000 * step_seconds,
        samples_per_second=samples_per_step / step_seconds or None,
        peak_memory_bytes=max(rank.memory_bytes for rank in statuses),
        parameters=status.parameters,
        warm_up_losses=[],
        losses=[],
    )


def run_briefly(
    scratch: Scratch, target: Target, plugins: Sequence[PluginInfo], mode: Mode
) -> RunResult:
    warnings, profiling = [], mode.profiling
    steps, warm_up = profiling.steps or 1, profiling.warm_up
    try:
        with Worker(scratch, target, plugins, mode) as worker:
            worker.wait_until_ready(FOREVER)
            for plugin in plugins:
                if reason := worker.ask(AskPlugin(plugin.spec), FOREVER)[0].unavailable:
                    warnings.append(f"{plugin.name} has no effect: {reason}.")
            if warm_up:
                run_block(worker, RunBlock(warm_up, by_phase=False), FOREVER)
            request = RunBlock(
                steps, measured=True, by_phase=False, trace_into=profiling.trace_into
            )
            block = run_block(worker, request, FOREVER)
            statuses = worker.ask(GetStatus(), FOREVER)
    except WorkerFailed as failure:
        raise Failure(f"the run failed: {failure}") from None
    status = statuses[0]
    losses = [
        sum(step) / len(step) for step in zip(*(rank.losses for rank in statuses), strict=True)
    ]
    steps_in_new_epochs = block.epoch_starts * (status.steps_per_epoch or 0)
    step_seconds = block.step_seconds + (
        block.epoch_start_seconds / steps_in_new_epochs if steps_in_new_epochs else 0
    )
    result = run_result(target, plugins, mode, statuses, step_seconds, block.samples / steps)
    result.warnings = warnings
    result.warm_up_losses, result.losses = [*losses[:warm_up]], [*losses[warm_up:]]
    return result
