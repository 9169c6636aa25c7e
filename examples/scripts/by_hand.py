"""A loop that updates the weights by hand, without an optimizer object."""

import torch

model = torch.nn.Linear(16, 1)
for _ in range(1_000_000):
    inputs = torch.randn(64, 16)
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.001 * weight.grad
    model.zero_grad(set_to_none=False)
