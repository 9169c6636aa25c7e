"""Draw dropout's masks on a CPU with numpy's generator, which is often several times faster.

This replaces torch's kernel for `bernoulli_`, so it also reaches the dropout inside attention and
recurrent layers. Each mask is seeded from torch's generator, so seeds and checkpointing still work.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import timeit
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional

from perfadvisor import Optimization, Training, hookimpl, toolkit

#: A smaller mask is left to torch.
MIN_VALUES = 2**13
#: numpy must be this many times as fast as torch.
MIN_SPEEDUP = 1.5
_MAX_TIMED_VALUES = 2**20
_OPERATOR = "bernoulli_.float"
#: torch's own kernel comes back when a library is released.
_libraries: list[torch.library.Library] = []
#: For each training that was observed, the size of each mask in a forward pass.
_sizes: WeakKeyDictionary[Training, list[int]] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fast_dropout",
        summary="dropout's masks from a faster random number generator, on a CPU",
        conflicts=("compile", "compile_blocks", "compile_max_autotune", "compile_reduce_overhead"),
        hurts="Dropout, and any other large `bernoulli_` mask, uses different random numbers.",
        edit="draw each dropout mask with a numpy Generator",
        saves={"forward": 0.2},
        order=22,
        default_for=("script",),
    )


def _draw(mask: Tensor, p: float) -> Tensor:
    np = sys.modules["numpy"]
    generator = np.random.PCG64(int(torch.randint(2**62, (), device="cpu")))
    numbers = generator.random_raw((mask.numel() + 1) // 2).view(np.uint32)[: mask.numel()]
    is_kept = numbers < np.uint32(p * 2**32)
    return mask.copy_(torch.from_numpy(is_kept.view(np.uint8)).view(mask.shape))


def _replace_kernel(draw: Callable[[Tensor, float], Tensor | None]) -> torch.library.Library:
    """Let `draw` fill large masks, unless it returns None, while the returned library lives."""
    original = torch.library.get_kernel(f"aten::{_OPERATOR}", "CPU")

    def kernel(keys: Any, mask: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
        is_suitable = generator is None and mask.numel() >= MIN_VALUES and 0 < p < 1
        drawn = draw(mask, p) if is_suitable else None
        return original.call_boxed(keys, mask, p, generator=generator) if drawn is None else drawn

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is being overridden
        library.impl(_OPERATOR, kernel, "CPU", with_keyset=True)
    return library


def _why_not(training: Training) -> str | None:
    if training.host != "script" or training.device.type != "cpu":
        return "it is for a script on a CPU"
    if toolkit.is_compiled(training):
        return "a compiled model draws its own masks"
    has_all = hasattr(torch.library, "get_kernel") and sys.modules.get("numpy")
    return None if has_all else "it needs numpy, and torch 2.9 or later"


def _seconds_per_value(sizes: list[int]) -> tuple[float, float]:
    """Time a mask of the usual size: as it is drawn now, and with numpy."""
    mask = torch.empty(min(statistics.median_high(sizes), _MAX_TIMED_VALUES), device="cpu")
    with toolkit.keeping_random_state():
        now = min(timeit.repeat(lambda: mask.bernoulli_(0.9), number=1, repeat=3))
        with_numpy = min(timeit.repeat(lambda: _draw(mask, 0.9), number=1, repeat=3))
    return now / len(mask), with_numpy / len(mask)


@contextlib.contextmanager
def _noting_calls(sizes: list[int]) -> Iterator[None]:
    """Note the masks that dropout would draw, in a worker where the numerics check has it off."""
    dropout, attention = functional.dropout, functional.scaled_dot_product_attention

    def noted_dropout(
        input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        sizes.extend([input.numel()] if training and p else [])
        return dropout(input, p, training, inplace)

    def noted_attention(query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dropout_p") or any(args[2:3]):
            sizes.append(query[..., 0].numel() * key.shape[-2])
        return attention(query, key, *args, **kwargs)

    vars(functional).update(dropout=noted_dropout, scaled_dot_product_attention=noted_attention)
    try:
        yield
    finally:
        vars(functional).update(dropout=dropout, scaled_dot_product_attention=attention)


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    if _libraries or _why_not(training):
        yield
        return
    sizes: list[int] = []
    observing = [_replace_kernel(lambda mask, _: sizes.append(mask.numel()))]
    try:
        with _noting_calls(sizes) if training.is_checked else contextlib.nullcontext():
            yield
    finally:
        observing.clear()
        _sizes[training] = [size for size in sizes if size >= MIN_VALUES]


@hookimpl
def perfadvisor_unavailable(training: Training) -> str | None:
    if (why := _why_not(training)) or training not in _sizes or _libraries:
        return why
    if not _sizes[training]:
        return "the model has no large dropout"
    now, with_numpy = _seconds_per_value(_sizes[training])
    return None if now > MIN_SPEEDUP * with_numpy else "torch draws masks about as fast here"


@hookimpl
def perfadvisor_saving(training: Training) -> float | None:
    if not (sizes := _sizes.get(training)):
        return None
    now, with_numpy = _seconds_per_value(sizes)
    return (now - with_numpy) * sum(sizes) * max(1, training.backward_passes)


@hookimpl
def perfadvisor_model(training: Training) -> None:
    # The numerics check turns dropout off where it can, and needs the same masks elsewhere.
    if not (_libraries or _why_not(training)):
        _libraries.append(_replace_kernel((lambda *_: None) if training.is_checked else _draw))


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    return _libraries.clear


@hookimpl
def perfadvisor_in_effect() -> bool:
    return bool(_libraries)
