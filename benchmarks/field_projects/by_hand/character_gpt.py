"""minGPT by hand: fused AdamW, fused GELU, and bf16 if it pays.

Compiled blocks are left out: with cold caches they cost more than a run of this length gains.
"""

import importlib
import sys
from pathlib import Path

import torch
from shared import has_bf16, run_script, set_defaults

sys.path.append(str(Path.cwd()))
model = importlib.import_module("mingpt.model")
model.NewGELU = lambda: torch.nn.GELU(approximate="tanh")
if has_bf16():
    model.GPT.forward = torch.autocast("cpu", torch.bfloat16)(model.GPT.forward)
set_defaults(torch.optim.AdamW, "__init__", fused=True)
run_script()
