"""A perfadvisor plugin. As a start it lets ReLU work in place; put your own idea here."""

import torch

from perfadvisor import Optimization, Training, hookimpl


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="my_idea",
        summary="ReLU without a copy",
        changes="nothing",
        hurts="when a ReLU's input is used again afterwards",
        edit="torch.nn.ReLU(inplace=True)",
        settings={"skip": 0},  # --set my_idea.skip=1 leaves the first ReLU alone
    )


def _layers(model: torch.nn.Module, settings: dict) -> list[torch.nn.ReLU]:
    found = [layer for layer in model.modules() if isinstance(layer, torch.nn.ReLU)]
    return found[settings["skip"] :]


@hookimpl
def perfadvisor_unavailable(training: Training, settings: dict) -> str | None:
    if training.models and not any(_layers(model, settings) for model in training.models):
        return "the model has no ReLU layer"
    return None


@hookimpl
def perfadvisor_model(model: torch.nn.Module, settings: dict) -> None:
    for layer in _layers(model, settings):
        layer.inplace = True


@hookimpl
def perfadvisor_in_effect(training: Training, settings: dict) -> bool:
    return all(layer.inplace for model in training.models for layer in _layers(model, settings))
