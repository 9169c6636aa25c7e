"""One `run` of the reference workload: a fixed warm-up, then the steps inside PROFILE."""

from collections.abc import Sequence
from pathlib import Path

from perfadvisor.errors import Failure
from perfadvisor.measure.cards import Card, describe_stack
from perfadvisor.measure.environment import describe_environment
from perfadvisor.measure.host import Host
from perfadvisor.measure.scratch import Scratch
from perfadvisor.measure.turns import Pace, take_turn
from perfadvisor.measure.worker import Mode, Worker, WorkerFailed
from perfadvisor.report.results import RunResult

FOREVER = float("inf")


def run_briefly(
    scratch: Scratch,
    host: Host,
    cards: Sequence[Card],
    mode: Mode,
    steps: int,
    warm_up: int,
    trace_into: Path | None,
) -> RunResult:
    warnings = []
    try:
        with Worker(scratch, host, cards, mode) as worker:
            worker.wait_until_ready(FOREVER)
            for card in cards:
                asked = worker.ask("survey", FOREVER, **card.to_load())
                if reason := asked[0].get("unavailable"):
                    warnings.append(f"{card.name} has no effect: {reason}.")
            if warm_up:
                take_turn(worker, Pace(warm_up), FOREVER, by_phase=False)
            turn = take_turn(
                worker, Pace(steps), FOREVER, measured=True, by_phase=False, trace_into=trace_into
            )
            statuses = worker.ask("status", FOREVER)
    except WorkerFailed as failure:
        raise Failure(f"the run failed: {failure.cause}") from None
    status = statuses[0]
    losses = [sum(step) / len(step) for step in zip(*(s["losses"] for s in statuses), strict=True)]
    starts = turn.epoch_starts * status["steps_per_epoch"]
    step_seconds = turn.step_seconds + (turn.epoch_start_seconds / starts if starts else 0)
    return RunResult(
        environment=describe_environment(host, statuses, mode.pin_allocator),
        settings={
            **host.settings(),
            **describe_stack(cards),
            "steps": steps,
            "warm_up": warm_up,
            "sync_ranges": mode.sync_ranges,
            "op_ranges": mode.op_ranges,
        },
        header=host.header(status),
        warnings=warnings,
        details={c.name: str(d) for c, d in zip(cards, status["details"], strict=True) if d},
        step_ms=1000 * step_seconds,
        samples_per_second=turn.samples / steps / step_seconds,
        peak_memory_bytes=max(each["memory_bytes"] for each in statuses),
        parameters=status["parameters"],
        warm_up_losses=list(losses[:warm_up]),
        losses=list(losses[warm_up:]),
    )
