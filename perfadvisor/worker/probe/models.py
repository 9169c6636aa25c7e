"""Finds the script's models under their wrappers, and hands them to the plugins."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from perfadvisor.worker.faults import describe_error
from perfadvisor.worker.plugin import Stack
from perfadvisor.worker.torch_compat import compiled_original, tree_map_only

_UNSUPPORTED = {
    "torch.distributed.pipelining": "pipeline parallelism",
    "deepspeed": "DeepSpeed",
    "fairscale": "FairScale",
    "megatron": "Megatron",
    "colossalai": "Colossal-AI",
    "horovod": "Horovod",
    "torch_xla": "XLA",
}


def unsupported_by(thing: Any) -> str | None:
    """Return why perfadvisor cannot work on this model, weight or optimizer, or None."""
    for kind in type(thing).__mro__:
        for package, name in _UNSUPPORTED.items():
            if f"{kind.__module__}.".startswith(package + "."):
                return (
                    f"the script uses {name}, which perfadvisor does not support. It works on "
                    "one device, with DDP, and with torch's own FSDP and DTensor"
                )
    return None


def has_weights(module: torch.nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def unwrap(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, (DistributedDataParallel, torch.nn.DataParallel)):
        return unwrap(module.module)
    compiled = compiled_original(module)
    return module if compiled is None else unwrap(compiled)


def apply_plugins(model: torch.nn.Module, stack: Stack) -> list[torch.Tensor]:
    """Run the plugins' `model` hooks, and return the weights whose memory layout changed."""
    before = {id(parameter): parameter.stride() for parameter in model.parameters()}
    stack.each("model", model=model)
    return [p for p in model.parameters() if before.get(id(p), p.stride()) != p.stride()]


def to_fp32(output: Any) -> Any:
    """Cast 16-bit outputs to fp32, as the script expects. BCELoss and `.numpy()` may need it."""
    halves = (torch.bfloat16, torch.float16)
    return tree_map_only(torch.Tensor, lambda t: t.float() if t.dtype in halves else t, output)


def drop_autocast(error: Exception, stack: Stack) -> bool:
    """In a real run, drop the autocast plugins if 16-bit types may have caused the error.

    Return whether any was dropped, in which case the forward pass should be retried.
    """
    if not (stack.training.is_real_run and re.search("BFloat16|Half|autocast", str(error))):
        return False
    culprits = [p for p in stack.plugins if "phase" in p.hooks and p.metadata().computes_in]
    for plugin in culprits:
        why = f"the model cannot run in 16 bits: {describe_error(error)}"
        stack.training.step_aside(plugin.metadata().name, why)
        stack.drop(plugin)
    if culprits:
        for replica in stack.training.replicas:
            # The failed forward pass has already synchronized the buffers with the other ranks.
            replica.require_forward_param_sync = False
    return bool(culprits)
