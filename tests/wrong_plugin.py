"""Plugins that train another model: `--opt wrong=FAULT`."""

import torch

from perfadvisor import Optimization, hookimpl


@hookimpl
def perfadvisor_describe():
    return Optimization(name="wrong", summary="a planted fault")


def _layers(model, kind):
    return [layer for layer in model.modules() if isinstance(layer, kind)]


class _ForgetsItsMask(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.clamp(min=0)

    @staticmethod
    def backward(context, gradient):
        return gradient


@hookimpl
def perfadvisor_model(model, choice):
    if choice == "halved":
        for parameter in model.parameters():
            parameter.register_hook(lambda gradient: gradient / 2)
    elif choice == "frozen":
        getattr(model, "layer1", _layers(model, torch.nn.Conv2d)[0]).requires_grad_(False)
    elif choice == "backward":
        _layers(model, torch.nn.ReLU)[1].forward = _ForgetsItsMask.apply
    elif choice == "flipped":
        _layers(model, torch.nn.Conv2d)[0].weight.register_hook(lambda gradient: gradient.flip(3))
    elif choice == "statistics":
        for layer in _layers(model, torch.nn.BatchNorm2d):
            layer.momentum = 0.0
    elif choice == "no_statistics":
        torch.func.replace_all_batch_norm_modules_(model)
    elif choice == "nan":
        next(model.parameters()).register_hook(lambda gradient: gradient * torch.nan)


@hookimpl
def perfadvisor_optimizer(optimizer, choice):
    group = optimizer.param_groups[0]
    if choice == "rate":
        group["lr"] *= 1.05
    elif choice == "momentum":
        group["momentum"] = 0
    elif choice == "split":
        optimizer.add_param_group({"params": [group["params"].pop()], "weight_decay": 0})


@hookimpl
def perfadvisor_optimizer_step(optimizer, choice):
    """The same two faults, where reading the optimizer's settings cannot show them."""
    group = optimizer.param_groups[0]
    if choice == "hidden_rate":
        rate, group["lr"] = group["lr"], group["lr"] * 1.05
        optimizer.step()
        group["lr"] = rate
        return True
    if choice == "hidden_momentum":
        for state in optimizer.state.values():
            state["momentum_buffer"].zero_()
    return None


@hookimpl
def perfadvisor_zero_grad(choice):
    return choice == "stale" or None


@hookimpl
def perfadvisor_batch(batch, choice):
    if choice == "dropped":
        return [column[:-1] for column in batch]
    if choice == "repeated":
        return [torch.cat([column[:1], column[:-1]]) for column in batch]
    return None
