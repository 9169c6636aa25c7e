"""Take each update's samples as one batch, in a script that accumulates them needlessly.

Only the script's or its framework's own options can do that, so this exists only as an edit.
"""

from __future__ import annotations

from perfadvisor import Optimization, Training, hookimpl, toolkit

_ACCUMULATION = (
    *("gradient_accumulation_steps", "grad_accum_steps", "accumulate_grad_batches"),
    *("accumulation_steps", "accum_steps", "accum_iter"),
)
_BATCH = ("per_device_train_batch_size", "train_batch_size", "batch_size")


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="accumulation_off",
        summary="one large batch in place of gradient accumulation, if there is enough memory",
        aliases=("no_accumulation",),
        conflicts=("micro_batches", "accumulate_no_sync"),
        hurts="Training may run out of memory on a device with less memory than this one.",
        edit="multiply the batch size by the accumulation steps, and set those to 1",
        own_options=tuple(
            " ".join([f"{name}=1", *(f"{batch}={{choice}}" for batch in _BATCH)])
            for name in _ACCUMULATION
        ),
        saves={"forward": 0.2, "backward": 0.2},
        only_as_edit=True,
        order=3,
        default_for=("script",),
    )


def _merged_size(training: Training) -> int:
    sizes = [toolkit.batch_size_of(loader) or 0 for loader in training.loaders]
    return sizes[0] * training.backward_passes if len(sizes) == 1 else 0


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    has_begun = training.optimizers or training.backward_passes
    if training.host != "script" or (has_begun and training.backward_passes < 2):
        return "no gradients are accumulated"
    if training.is_real_run:
        return "it works only as an edit, which optimize makes"
    layers = (layer for model in training.models for layer in model.modules())
    if any(isinstance(layer, toolkit.BatchNorm) and layer.training for layer in layers):
        return "batch norm over a larger batch would be another training"
    return "it needs one DataLoader" if has_begun and not _merged_size(training) else None


@hookimpl
def perfadvisor_choices(training: Training) -> list[str]:
    return [str(_merged_size(training))]


@hookimpl
def perfadvisor_in_effect() -> bool:
    return False
