"""The integration for Transformers: its models, its Trainer, and subclasses such as TRL's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

from perfadvisor import FrameworkRun, Integration, enclosing, hookimpl, is_instance

_OPTIONS = {
    "amp": {"bf16": "True"},
    "amp=fp16": {"fp16": "True"},
    "bf16": {"bf16": "True"},
    "fsdp_bf16": {"bf16": "True"},
    "tf32": {"tf32": "True"},
    "workers": {"dataloader_num_workers": "{choice}"},
    "persistent_workers": {"dataloader_persistent_workers": "True"},
    "pin_memory": {"dataloader_pin_memory": "True", "accelerator_config": '{"non_blocking": True}'},
    "compile": {"torch_compile": "True"},
    "compile_reduce_overhead": {"torch_compile_mode": '"reduce-overhead"'},
    "compile_max_autotune": {"torch_compile_mode": '"max-autotune-no-cudagraphs"'},
    "activation_checkpointing": {"gradient_checkpointing": "True"},
    "checkpointing_off": {"gradient_checkpointing": "False"},
    "ddp_no_unused": {"ddp_find_unused_parameters": "False"},
}
Switch = tuple[Any, Callable[[], Callable[[], object]]]


def _batches(size: int, accumulation: int) -> dict[str, str]:
    return {
        "per_device_train_batch_size": str(size),
        "gradient_accumulation_steps": str(accumulation),
    }


def _options(arguments: Any, model: Any) -> dict[str, dict[str, str]]:
    size, steps = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
    options = {**_OPTIONS, "accumulation_off": _batches(size * steps, 1)}
    for parts in (count for count in range(2, size + 1) if size % count == 0):
        options[f"micro_batches={parts}"] = _batches(size // parts, steps * parts)
    # The fused option is offered only for AdamW, since it would replace any other optimizer.
    if arguments.optim == "adamw_torch":
        options["fused_adam"] = {"optim": '"adamw_torch_fused"'}
    # TRL's option puts a batch into one row, where only flash attention skips the other samples.
    attention = getattr(getattr(model, "config", None), "_attn_implementation", None)
    if hasattr(arguments, "padding_free") and "flash" in str(attention):
        options["padding_free"] = {"padding_free": "True"}
    return options


def _companions(arguments: Any) -> dict[str, dict[str, str]]:
    if arguments.device.type == "cuda":
        # The Trainer turns TF32 on when it compiles, unless `tf32` is given.
        keep_fp32 = {"tf32": "False"} if arguments.tf32 is None else {}
        return dict.fromkeys(("torch_compile", "torch_compile_mode"), keep_fp32)
    if getattr(arguments, "use_cpu", True):
        return {}
    # Without `use_cpu`, the Trainer refuses 16-bit training on a machine with no GPU.
    return {name: {"use_cpu": "not torch.cuda.is_available()"} for name in ("bf16", "fp16")}


def _period(
    trainer: Any, strategy: Any, steps: float | None, epoch_steps: int | None
) -> int | None:
    """Return the steps between two evaluations or saves: 0 for never, and None if unknown."""
    if strategy == "steps" and steps:
        return math.ceil(steps * trainer.state.max_steps) if steps < 1 else int(steps)
    return epoch_steps if strategy == "epoch" else 0 if strategy == "no" else None


def _steps_in_an_epoch(trainer: Any) -> int | None:
    try:
        batches = len(trainer.callback_handler.train_dataloader)
    except TypeError:  # a streaming data set has no length
        return None
    return math.ceil(batches / int(trainer.args.gradient_accumulation_steps))


def _use_sdpa(model: Any) -> Callable[[], object]:
    model.set_attn_implementation("sdpa")
    return partial(model.set_attn_implementation, "eager")


def _with_eager_attention(model: Any) -> Iterator[Any]:
    """Yield the outermost models in `model` that use eager attention but support SDPA."""
    if not hasattr(model, "set_attn_implementation"):
        yield from (inner for child in model.children() for inner in _with_eager_attention(child))
        return
    is_eager = model.config._attn_implementation == "eager" and not model.config.output_attentions
    if is_eager and model._supports_sdpa:
        yield model


def _use_checkpointing(model: Any) -> Callable[[], object]:
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    disable = getattr(model, "activation_checkpointing_disable", None)
    return disable or model.gradient_checkpointing_disable  # type: ignore[no-any-return]


def _has_kv_cache(model: Any) -> bool:
    """Return whether the model has a key-value cache and its own checkpointing switch.

    Only that switch turns the cache off. It is not used for other models, where recomputation would
    update batch norm twice.
    """
    has_cache = hasattr(getattr(model, "config", None), "use_cache")
    return has_cache and bool(getattr(model, "supports_gradient_checkpointing", False))


def _stop_checkpointing(part: Any) -> Callable[[], object]:
    part.gradient_checkpointing = False
    return partial(setattr, part, "gradient_checkpointing", True)


class Transformers(Integration):
    name, title = "transformers", "Transformers"
    packages = ("transformers",)
    option_calls = {"transformers.training_args": "TrainingArguments.__post_init__"}
    remedies = {
        "sdpa": 'load the model with attn_implementation="sdpa"',
        "bucket_by_length": "the Trainer can group its samples by length",
    }

    def find_run(self, frames: Sequence[FrameType]) -> FrameworkRun | None:
        if (trainer := enclosing(frames, "Trainer", "transformers")) is None:
            return None
        arguments, epoch_steps = trainer.args, _steps_in_an_epoch(trainer)
        eval_strategy = getattr(arguments, "eval_strategy", None) or arguments.evaluation_strategy
        callbacks = trainer.callback_handler.callbacks
        return FrameworkRun(
            model=trainer.model,
            total_steps=trainer.state.max_steps - trainer.state.global_step,
            may_stop_early=any(
                "EarlyStopping" in type(callback).__name__ for callback in callbacks
            ),
            validates_every=_period(trainer, eval_strategy, arguments.eval_steps, epoch_steps),
            saves_every=_period(
                trainer, arguments.save_strategy, arguments.save_steps, epoch_steps
            ),
            configured=arguments,
            options=_options(arguments, trainer.model),
            companions=_companions(arguments),
        )

    def is_trainer(self, thing: Any) -> bool:
        return is_instance(thing, "Trainer", "transformers")

    def model_switches(self, model: Any, feature: str) -> list[Switch]:
        if feature == "sdpa":
            return [(part, partial(_use_sdpa, part)) for part in _with_eager_attention(model)]
        if feature == "checkpointing":
            outermost = list(filter(_has_kv_cache, model.modules()))[:1]
            return [(part, partial(_use_checkpointing, part)) for part in outermost]
        if feature == "no_checkpointing":
            parts = (p for p in model.modules() if getattr(p, "gradient_checkpointing", 0) is True)
            return [(part, partial(_stop_checkpointing, part)) for part in parts]
        return []


@hookimpl
def perfadvisor_integration() -> Integration:
    return Transformers()
