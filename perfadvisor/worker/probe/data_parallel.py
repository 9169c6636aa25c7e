"""Keeps plugins right under `nn.DataParallel`, which runs a copy of the model on each GPU."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from perfadvisor.worker.torch_compat import compiled_call, set_compiled_call, uncompiled_call


class ParallelCopies:
    def __init__(self) -> None:
        #: Whether each module had its own `forward` and a compiled call, before any plugin.
        self._as_written: WeakKeyDictionary[nn.Module, tuple[bool, bool]] = WeakKeyDictionary()
        self._models: WeakSet[nn.Module] = WeakSet()
        #: Whether a plugin, and not the script, has turned autocast on for the running pass.
        self.plugin_autocasts = False

    def note_before_plugins(self, model: nn.Module) -> None:
        self._models.add(model)
        for module in model.modules():
            self._as_written.setdefault(
                module, ("forward" in vars(module), compiled_call(module) is not None)
            )

    def replicate(self, original: Any, module: nn.Module) -> nn.Module:
        """Make a copy of a module, in the thread that called the `DataParallel`."""
        replica: nn.Module = original(module)
        # What a plugin has put in their place is bound to the first GPU's module.
        had_forward, was_compiled = self._as_written.get(module, (True, True))
        if not had_forward:
            vars(replica).pop("forward", None)
        if not was_compiled:
            set_compiled_call(replica, None)
        # torch passes on to its threads that autocast is on, but not its type, so bf16 would
        # become fp16 with no loss scaling.
        weight = next(module.parameters(), None)
        kind = weight.device.type if weight is not None else ""
        if self.plugin_autocasts and kind in ("cpu", "cuda") and module in self._models:
            dtype, call = torch.get_autocast_dtype(kind), compiled_call(replica)
            set_compiled_call(
                replica, _InAutocastType(kind, dtype, call or uncompiled_call(replica))
            )
        return replica


class _InAutocastType:
    def __init__(self, kind: str, dtype: torch.dtype, call: Any) -> None:
        self._kind, self._dtype, self._call = kind, dtype, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self._kind, self._dtype, torch.is_autocast_enabled(self._kind)):
            return self._call(*args, **kwargs)
