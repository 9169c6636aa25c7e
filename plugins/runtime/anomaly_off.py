"""Switch off autograd's anomaly detection, a debugging aid that is easily left on.

While it is on, autograd records a traceback for every operator and checks every gradient for NaN.
"""

from collections.abc import Callable
from functools import partial

import torch

from perfadvisor import Edit, Optimization, Training, hookimpl

_OFF = "torch.autograd.set_detect_anomaly(False)"


@hookimpl
def perfadvisor_describe() -> Optimization:
    return Optimization(
        name="anomaly_off",
        summary="autograd's anomaly detection off",
        aliases=("no_anomaly", "anomaly", "anomaly_detection_off", "detect_anomaly_off"),
        changes="nothing",
        hurts="A NaN in the backward pass no longer raises an error.",
        patch=(Edit("call", _OFF, "set_detect_anomaly"), Edit("call", _OFF, "detect_anomaly")),
        saves={"forward": 0.5, "backward": 0.5},
        own_options=("detect_anomaly=false",),
        order=2,
        default_for=("script",),
    )


@hookimpl
def perfadvisor_phase() -> None:
    # This runs in every phase, because a script may switch detection on again in every step.
    torch.set_anomaly_enabled(False, False)


@hookimpl
def perfadvisor_in_effect(training: Training) -> bool:
    return not training.detects_anomalies


@hookimpl
def perfadvisor_switch() -> Callable[[], None]:
    current = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    return partial(torch.set_anomaly_enabled, *current)
