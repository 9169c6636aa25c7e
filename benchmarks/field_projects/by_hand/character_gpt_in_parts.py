"""minGPT in less memory by hand: each batch in three parts, bf16, fused AdamW and fused GELU."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch
from shared import has_bf16, run_script, set_defaults

PARTS = 3

sys.path.append(str(Path.cwd()))
model = importlib.import_module("mingpt.model")
forward = model.GPT.forward


def in_parts(self: Any, tokens: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
    """Go backward through each part at once. The trainer's own backward pass then does nothing."""
    if targets is None:
        return forward(self, tokens)
    torch.nn.Module.zero_grad(self)
    total = torch.zeros(())
    for part, labels in zip(tokens.chunk(PARTS), targets.chunk(PARTS), strict=True):
        with torch.autocast("cpu", enabled=has_bf16()):
            loss = forward(self, part, labels)[1] * len(part) / len(tokens)
        loss.backward()
        total += loss.detach()
    return None, total.requires_grad_()


model.GPT.forward, model.GPT.zero_grad = in_parts, lambda *_, **__: None
model.NewGELU = lambda: torch.nn.GELU(approximate="tanh")
set_defaults(torch.optim.AdamW, "__init__", fused=True)
run_script()
