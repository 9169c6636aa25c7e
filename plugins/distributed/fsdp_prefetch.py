"""Make FSDP2 gather the next blocks' weights earlier, so that the all-gathers overlap compute."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from perfadvisor import Optimization, Training, hookimpl
from perfadvisor.toolkit import has_explicit_prefetch

from .fsdp_support import sharded, why_no_blocks

#: The sharded blocks in the order that they ran. It is removed once their prefetching is set up.
_order: WeakKeyDictionary[Training, list[Any]] = WeakKeyDictionary()


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="fsdp_prefetch",
        summary="FSDP2 starts the all-gathers of the next blocks early",
        aliases=("fsdp_explicit_prefetch", "forward_prefetch"),
        changes="nothing",
        hurts="Each prefetched block holds its unsharded weights, which takes more memory.",
        edit="for i, block in enumerate(blocks): block.set_modules_to_forward_prefetch("
        "blocks[i + 1 : i + 3]), and set_modules_to_backward_prefetch with the two before it",
        saves={"forward": 0.1, "backward": 0.05},
        settings={"blocks": 2},
        order=46,
        default_for=("script",),
    )


@hookimpl
@contextlib.contextmanager
def perfadvisor_watch(training: Training) -> Iterator[None]:
    ran: list[Any] = []
    with contextlib.ExitStack() as hooks:
        for block in sharded(training)[1:]:
            hooks.enter_context(
                block.register_forward_pre_hook(lambda module, _: ran.append(module))
            )
        yield
    _order[training] = list(dict.fromkeys(ran))


@hookimpl
def perfadvisor_phase(name: str, training: Training, settings: Mapping[str, Any]) -> None:
    blocks = _order.pop(training, []) if name == "step" else []
    count = settings["blocks"]
    for index, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(blocks[index + 1 :][:count])
        block.set_modules_to_backward_prefetch(blocks[:index][::-1][:count])


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return any(map(has_explicit_prefetch, sharded(training)))


perfadvisor_unavailable = hookimpl(why_no_blocks)
