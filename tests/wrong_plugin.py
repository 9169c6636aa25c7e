"""Plugins that train another model: `--opt wrong=FAULT`."""

import re

import torch

from perfadvisor import Optimization, hookimpl


@hookimpl
def perfadvisor_describe():
    return Optimization(name="wrong", summary="a planted fault")


def _layers(model, kind):
    return [layer for layer in model.modules() if isinstance(layer, kind)]


def _activations(model):
    return [m for m in model.modules() if re.search("ReLU|GELU|SiLU|swish", type(m).__name__)]


def _first_matrix(model):
    """The layer, of any kind but a table."""
    layers = (m for m in model.modules() if not isinstance(m, torch.nn.Embedding))
    return next(m for m in layers if any(w.dim() > 1 and w.requires_grad for w in _own(m)[:1]))


def _own(layer):
    return list(layer.parameters(recurse=False))


def _forgetting_its_slope(forward):
    return lambda inputs: forward(inputs.detach().clone()) + (inputs - inputs.detach())


@hookimpl
def perfadvisor_in_effect(training, choice):
    """False where the model has no such part."""
    if choice == "backward" and not any(len(_activations(m)) > 1 for m in training.models):
        return False
    if choice == "statistics" and not any(
        _layers(m, torch.nn.BatchNorm2d) for m in training.models
    ):
        return False
    return None


@hookimpl
def perfadvisor_model(model, choice):
    if choice == "halved":
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter.register_hook(lambda gradient: gradient / 2)
    elif choice == "frozen":
        getattr(model, "layer1", _first_matrix(model)).requires_grad_(False)
    elif choice == "backward":
        for layer in _activations(model)[1:2]:
            layer.forward = _forgetting_its_slope(layer.forward)
    elif choice == "flipped":
        _own(_first_matrix(model))[0].register_hook(lambda gradient: gradient.flip(-1))
    elif choice == "statistics":
        for layer in _layers(model, torch.nn.BatchNorm2d):
            layer.momentum = 0.0
    elif choice == "no_statistics":
        torch.func.replace_all_batch_norm_modules_(model)
    elif choice == "nan":
        _own(_first_matrix(model))[0].register_hook(lambda gradient: gradient * torch.nan)


@hookimpl
def perfadvisor_optimizer(optimizer, choice):
    group = optimizer.param_groups[0]
    if choice == "rate":
        group["lr"] *= 1.05
    elif choice == "momentum" and "betas" in group:
        group["betas"] = 0.0, group["betas"][1]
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
            state.get("momentum_buffer", state.get("exp_avg")).zero_()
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
