"""Change the number of CPU threads. Small layers want fewer, and idle cores allow more."""

from __future__ import annotations

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

_applied: list[bool] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="threads",
        summary="a different number of CPU threads; a ladder finds it, or give threads=N",
        aliases=("num_threads", "cpu_threads", "thread_count"),
        after=("workers", "batch_augment"),
        hurts="With more threads than free cores, the threads wait for each other.",
        patch=(Edit("start", "torch.set_num_threads({choice})"),),
        saves={"forward": 0.1, "backward": 0.1},
        order=56,
        default_for=(),
    )


def _thread_count(training: Training, choice: str | None) -> int:
    if choice is not None and not (choice.isdecimal() and int(choice)):
        raise ValueError(f"threads={choice} is not a count; write it like threads=4")
    return int(choice or training.cores)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return "the arithmetic runs on the GPU" if training.device.type == "cuda" else None


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    counts = dict.fromkeys(max(1, training.cores // divisor) for divisor in (1, 2, 4))
    return [str(count) for count in counts if count != torch.get_num_threads()]


@hookimpl
def perfadvisor_setup(training: Training, choice: str | None) -> None:
    torch.set_num_threads(_thread_count(training, choice))
    _applied.append(True)


@hookimpl
def perfadvisor_in_effect(training: Training, choice: str | None) -> bool:
    # A baseline already has the best count only if there is no other count to try.
    if choice is None and not _applied:
        return not perfadvisor_choices(training)
    return torch.get_num_threads() == _thread_count(training, choice)
