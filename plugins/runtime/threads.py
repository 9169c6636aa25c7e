"""Another count of compute threads: fewer for small layers, more where cores stand idle."""

from __future__ import annotations

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

_applied: list[bool] = []


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="threads",
        summary="another count of CPU threads; a ladder finds it, or give threads=N",
        aliases=("num_threads", "cpu_threads", "thread_count"),
        after=("workers", "batch_augment"),
        hurts="threads that outnumber the free cores wait for each other",
        patch=(Edit("start", "torch.set_num_threads({choice})"),),
        saves={"forward": 0.1, "backward": 0.1},
        order=56,
        default_for=(),
    )


def _count(training: Training, choice: str | None) -> int:
    if choice is not None and not (choice.isdecimal() and int(choice)):
        raise ValueError(f"threads={choice} is not a count; write it like threads=4")
    return int(choice or training.cores)


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    return "the arithmetic runs on the GPU" if training.device.type == "cuda" else None


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    counts = dict.fromkeys(max(1, training.cores // share) for share in (1, 2, 4))
    return [str(count) for count in counts if count != torch.get_num_threads()]


@hookimpl
def perfadvisor_setup(training: Training, choice: str | None) -> None:
    torch.set_num_threads(_count(training, choice))
    _applied.append(True)


@hookimpl
def perfadvisor_in_effect(training: Training, choice: str | None) -> bool:
    if choice is None and not _applied:  # a baseline is best only if there is no other count to try
        return not perfadvisor_choices(training)
    return torch.get_num_threads() == _count(training, choice)
