"""Times a step as an expert would write it, with no data loading: bf16, a fused optimizer,
`torch.compile`, and one CUDA graph. Its code is model-written.

    expert.py resnet|mingpt RESULT.json   (for minGPT, run it in that project's folder)
    expert.py text FILE                   write a made-up text for minGPT to train on

Without a GPU it runs eagerly, at a small size.
"""

import importlib
import json
import random
import statistics
import string
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from perfadvisor.workload.models import resnet50

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
CHARACTERS = string.ascii_letters + string.digits + " ,!\n"
Setup = tuple[nn.Module, torch.optim.Optimizer, Callable[[Any], Tensor]]


def resnet() -> Setup:
    torch.backends.cudnn.benchmark = True
    size, layout = 256 if ON_GPU else 2, torch.channels_last
    model = resnet50(100).to(DEVICE, memory_format=layout)
    images = torch.randn(size, 3, 32, 32).to(DEVICE, memory_format=layout)
    labels = torch.randint(100, (size,), device=DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4, fused=True)
    return model, optimizer, lambda call: nn.functional.cross_entropy(call(images), labels)


def _fused_attention(layer: Any, values: Tensor) -> Tensor:
    rows, tokens, width = values.shape
    projected = layer.c_attn(values).view(rows, tokens, 3, layer.n_head, -1)
    attended = nn.functional.scaled_dot_product_attention(
        *projected.permute(2, 0, 3, 1, 4), dropout_p=layer.attn_dropout.p, is_causal=True
    )
    return layer.resid_dropout(layer.c_proj(attended.transpose(1, 2).reshape(rows, tokens, width)))


def mingpt() -> Setup:
    sys.path.insert(0, str(Path.cwd()))
    library: Any = importlib.import_module("mingpt.model")
    library.CausalSelfAttention.forward = _fused_attention
    config = library.GPT.get_default_config()
    config.merge_from_dict(
        {"model_type": "gpt-mini", "vocab_size": len(CHARACTERS), "block_size": 128}
    )
    model = library.GPT(config).to(DEVICE)
    batch = torch.randint(len(CHARACTERS), (2, 64 if ON_GPU else 2, 128), device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, fused=True, capturable=ON_GPU)
    clip = nn.utils.clip_grad_norm_
    optimizer.register_step_pre_hook(lambda *_: (clip(model.parameters(), 1.0), None)[1])
    return model, optimizer, lambda call: call(*batch)[1]


def step_ms(model: nn.Module, optimizer: torch.optim.Optimizer, loss_of: Any) -> float:
    call = torch.compile(model) if ON_GPU else model

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, ON_GPU, cache_enabled=False):
            loss = loss_of(call)
        loss.backward()
        optimizer.step()

    run, wait = step, torch.cuda.synchronize if ON_GPU else lambda: None
    if ON_GPU:
        wait()
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            for _ in range(5):
                step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            step()
        run = graph.replay
    times, steps = [], 30 if ON_GPU else 1
    for _ in range(5):
        wait()
        began = time.perf_counter()
        for _ in range(steps):
            run()
        wait()
        times.append(1000 * (time.perf_counter() - began) / steps)
    return statistics.median(times)


if __name__ == "__main__":
    kind, file = sys.argv[1], Path(sys.argv[2])
    if kind == "text":
        file.write_text("".join(random.Random(0).choices(CHARACTERS, k=10**6)))
    else:
        result = {"step_ms": step_ms(*{"resnet": resnet, "mingpt": mingpt}[kind]())}
        file.write_text(json.dumps(result))
        print(result)
