"""The integration for Ultralytics, whose trainer builds its own model, loader and optimizer."""

from __future__ import annotations

from collections.abc import Sequence
from types import FrameType, ModuleType
from typing import Any

from perfadvisor import FrameworkRun, Integration, enclosing, hookimpl, is_instance, turn_off

_OPTIONS = {
    "compile": {"compile": "True"},
    "compile_reduce_overhead": {"compile": '"reduce-overhead"'},
    "compile_max_autotune": {"compile": '"max-autotune-no-cudagraphs"'},
}
#: On a CPU, the trainer ignores or refuses these.
_CUDA_OPTIONS = {
    "amp": {"amp": '"bf16"'},
    "amp=fp16": {"amp": "True"},
    "bf16": {"amp": '"bf16"'},
    "nhwc": {"channels_last": "True"},
    "workers": {"workers": "{choice}"},
}
_CALLBACK = """\
def {name}(trainer):
\t{body}


{{owner}}.add_callback("on_train_start", {name})"""
_FUSE = 'for group in trainer.optimizer.param_groups:\n\t\tgroup["fused"] = True'
_CALLBACKS = {
    # When this runs, the EMA already has its own copy, so the saved model keeps the default layout.
    "nhwc": ("use_channels_last", "trainer.model.to(memory_format=torch.channels_last)"),
    "fused_adam": ("use_fused_optimizer", _FUSE),
    "fused_sgd": ("use_fused_optimizer", _FUSE),
}


def _count_steps(loop: FrameType) -> int | None:
    """Count the optimizer steps that remain, from the variables of the trainer's loop.

    The trainer accumulates more and more batches during warm-up, and across epoch boundaries.
    """
    variables, trainer = loop.f_locals, loop.f_locals["self"]
    if not {"nb", "nw", "ni"} <= variables.keys():  # this release has a different loop
        return None
    batches, warm_up, last_stepped = (
        variables["nb"] * trainer.epochs,
        variables["nw"],
        variables["ni"],
    )
    nominal = variables.get("acc0", trainer.args.nbs / trainer.batch_size)
    steps, accumulate = 1, trainer.accumulate
    for batch in range(last_stepped + 1, min(batches, warm_up + 1)):
        accumulate = max(1, round(1 + (nominal - 1) * batch / warm_up))
        if batch - last_stepped >= accumulate:
            steps, last_stepped = steps + 1, batch
    return int(steps + (batches - 1 - last_stepped) // accumulate)


def _disable_trackers(callbacks: ModuleType) -> None:
    """Disable the one function that adds trackers, telemetry and the Ultralytics platform."""
    turn_off(callbacks, {"add_integration_callbacks": None})


def _refuse_smaller_batches(module: ModuleType) -> None:
    """Fail where the trainer would halve its batch for lack of memory, and seem to be faster."""

    def count(_: Any, retries: int) -> None:
        if retries:
            raise MemoryError("out of memory, at which Ultralytics would halve the batch")

    module.BaseTrainer._oom_retries = property(lambda _: 0, count)


class Ultralytics(Integration):
    name, title = "ultralytics", "Ultralytics"
    packages = ("ultralytics",)
    variables = {"YOLO_AUTOINSTALL": "false"}
    offline_variables = {"YOLO_OFFLINE": "true"}
    guards = {
        "ultralytics.utils.callbacks.base": _disable_trackers,
        "ultralytics.engine.trainer": _refuse_smaller_batches,
    }
    remedies = {"cache_samples": 'train with cache="ram", which also changes what mosaic mixes'}
    option_calls = {"ultralytics.engine.model": "Model.train"}

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        if (trainer := enclosing(frames, "BaseTrainer", "ultralytics")) is None:
            return None
        loop = next((frame for frame in frames if frame.f_code.co_name == "_do_train"), None)
        arguments, epochs = trainer.args, trainer.epochs - trainer.start_epoch
        steps = _count_steps(loop) if loop and not arguments.time else None
        epoch_steps = max(1, round(steps / epochs)) if steps else None
        on_gpu = trainer.device.type == "cuda"
        return FrameworkRun(
            model=trainer.model,
            total_steps=steps,
            may_stop_early=0 < (arguments.patience or 0) < epochs - 1,
            validates_every=epoch_steps if arguments.val else 0,
            saves_every=epoch_steps if arguments.save else 0,
            options={**_OPTIONS, **(_CUDA_OPTIONS if on_gpu else {})},
            statements={
                optimization: _CALLBACK.format(name=name, body=body)
                for optimization, (name, body) in _CALLBACKS.items()
            },
        )

    def is_trainer(self, thing: Any) -> bool:
        return is_instance(thing, "BaseTrainer", "ultralytics")


@hookimpl
def perfadvisor_integration() -> Integration:
    return Ultralytics()
